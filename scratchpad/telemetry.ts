// Sends the spans, logs and metrics of a run to an OpenTelemetry collector.
//
//   node -C cairn-source scratchpad/telemetry.ts http://127.0.0.1:4318
import { Effect, Layer, Schema } from "effect"
import { Codec, Durable, Graph, MemoryStore, Node } from "effect-cairn"
import { FetchHttpClient } from "effect/http"
import { Otlp } from "effect/observability"

class Flaky extends Schema.TaggedError<Flaky>()("Flaky", { message: Schema.String }) {}

const Charge = Graph.make({ name: "charge", version: "1", input: { card: Schema.String } }, function* ({ card }) {
  const receipt = yield* Node.make("charge", {
    needs: { card },
    success: Schema.String,
    run: ({ card }, { attempt }) =>
      attempt === 1 ? Effect.fail(new Flaky({ message: `No answer for ${card}` })) : Effect.succeed(`Paid with ${card}`)
  }).pipe(Node.retry({ times: 2 }))
  yield* Node.make("email", { needs: { receipt }, run: () => Effect.log("Receipt sent") })
  return { receipt }
})

const exporter = Otlp.layerJson({ baseUrl: process.argv[2], resource: { serviceName: "shop" } }).pipe(
  Layer.provide(FetchHttpClient.layer)
)

await Durable.run(Charge, { runId: "order-17", input: { card: "4242-4242-4242-4242" } }).pipe(
  Effect.provide(Layer.mergeAll(MemoryStore.layer, Codec.layerJson, exporter)),
  Effect.runPromise
)
