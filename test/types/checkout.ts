/** Compiled, never run: a whole program with no annotation and no cast. types.test.ts reads its declarations. */
import { Context, Effect, Layer, Schedule, Schema } from "effect"
import { Codec, Durable, Graph, Node, Slot } from "effect-cairn"
import { SqliteStore } from "effect-cairn/sqlite"

export class Order extends Schema.Class<Order>("Order")({ cents: Schema.Number }) {}
export class Receipt extends Schema.Class<Receipt>("Receipt")({ id: Schema.String }) {}
export class Declined extends Schema.TaggedError<Declined>()("Declined", { code: Schema.Number }) {}
export class Flaky extends Schema.TaggedError<Flaky>()("Flaky", {}) {}
export class Bank extends Context.Service<
  Bank,
  { readonly charge: (order: Order, key: string) => Effect.Effect<Receipt, Declined | Flaky> }
>()("Bank") {}

declare const order: Order
declare const sendEmail: (receipt: Receipt) => Effect.Effect<void>

export const Checkout = Graph.make(
  { name: "checkout", version: "1", input: { order: Order }, error: Declined },
  function* ({ order }) {
    const receipt = yield* Node.make("charge", {
      needs: { order },
      success: Receipt,
      run: ({ order }, { idempotencyKey }) => Bank.use((bank) => bank.charge(order, idempotencyKey))
    }).pipe(
      Node.timeout("5 seconds"),
      Node.retry({ times: 3, schedule: Schedule.exponential("100 millis"), while: (e) => e._tag !== "Declined" })
    )
    const gift = yield* Node.make("gift", {
      needs: { order, receipt },
      success: Schema.String,
      run: ({ order }) => (order.cents < 5000 ? Node.skip : Effect.succeed("mug"))
    })
    yield* Node.make("email", { needs: { receipt }, run: ({ receipt }) => sendEmail(receipt) })
    return { receipt, gift: Slot.optional(gift) }
  }
)

export const running = Durable.run(Checkout, { runId: "order-17", input: { order } })

export const handled = running.pipe(
  Effect.catchReason("ScopeFailure", "Declined", (declined) => Effect.succeed(declined.code)),
  Effect.catchTags({
    Busy: ({ owner }) => Effect.succeed(owner?.pid ?? 0),
    NotFound: ({ runId }) => Effect.succeed(runId),
    Conflict: ({ mismatch }) => Effect.succeed(mismatch),
    CheckpointFailure: ({ hint }) => Effect.succeed(hint),
    ScopeFailure: ({ reason }) => Effect.succeed(reason._tag)
  }),
  Effect.provide(Layer.mergeAll(SqliteStore.layer({ filename: "runs.db" }), Codec.layerJson))
)

declare const cents: Slot.Slot<number>

export const doubled = Node.make("doubled", {
  needs: { cents },
  when: ({ cents }) => cents > 0,
  success: Schema.Number,
  run: ({ cents }) => Effect.succeed(2 * cents)
}).pipe(Node.timeout("1 second"))
