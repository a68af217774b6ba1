/** `effect/workflow` on socket runners, with its messages in PostgreSQL. A runner takes any number of runs at once. */
import { NodeClusterSocket } from "@effect/platform-node"
import { PgClient } from "@effect/sql-pg"
import { Effect, Layer, ManagedRuntime, Option, Redacted, Schema } from "effect"
import { ClusterWorkflowEngine, RunnerAddress, ShardingConfig } from "effect/cluster"
import { Activity, Workflow } from "effect/workflow"
import { freePort, psql } from "../../../test/support/postgres.ts"
import type { MakeEngine } from "./engine.ts"

/** As in Cairn's runner. With the defaults it would wait longer, and encode the messages that stay in a process. */
const tuning = { refreshAssignmentsInterval: 500, entityMessagePollInterval: 500, simulateRemoteSerialization: false }

export const makeEngine: MakeEngine = ({ schema, url }, { nodes }, body) => {
  const success = Schema.Number
  const workflow = Workflow.make("waiting", {
    payload: { runId: Schema.String },
    success,
    idempotencyKey: ({ runId }) => runId
  })
  const handler = workflow.toLayer(
    Effect.fnUntraced(function* () {
      let value = 0
      for (let index = 0; index < nodes; index++) {
        value = yield* Activity.make({ name: `n${index}`, success, execute: body(value) })
      }
      return value
    })
  )
  const sql = PgClient.layer({ url: Redacted.make(url), startupParameters: { search_path: schema } })
  return {
    shards: ShardingConfig.defaults.shardsPerGroup,
    client: async () => {
      await psql(url, `CREATE SCHEMA ${schema}`)
      const runtime = ManagedRuntime.make(
        ClusterWorkflowEngine.layer.pipe(
          Layer.provide(NodeClusterSocket.layer({ clientOnly: true, shardingConfig: tuning })),
          Layer.provide(sql)
        )
      )
      await runtime.context()
      return {
        run: (runId) => runtime.runPromise(Effect.withTracerEnabled(workflow.execute({ runId }), false)),
        [Symbol.asyncDispose]: () => runtime.dispose()
      }
    },
    runner: async () => {
      const runnerAddress = Option.some(RunnerAddress.make("127.0.0.1", await freePort()))
      return handler.pipe(
        Layer.provide(ClusterWorkflowEngine.layer),
        Layer.provideMerge(NodeClusterSocket.layer({ shardingConfig: { ...tuning, runnerAddress } })),
        Layer.provide(sql)
      )
    }
  }
}
