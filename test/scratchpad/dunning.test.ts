import { expect, it } from "@effect/vitest"
import { Effect } from "effect"
import { TestConsole } from "effect/testing"
import { main } from "../../scratchpad/dunning.ts"

it.effect("dunning ends early for the customer who pays, and takes the new version's steps once upgraded", () =>
  Effect.gen(function* () {
    yield* main
    expect(yield* TestConsole.logLines).toEqual([
      "day 10, ann: reminder 1",
      "day 10, bob: reminder 1",
      "day 10, cy: reminder 1",
      "day 17, ann: receipt",
      "day 20, bob: reminder 2",
      "day 20, cy: reminder 2",
      "day 30, bob: last warning",
      "day 30, cy: suspended",
      "day 33, bob: suspended",
      "ann is paid",
      "bob is unpaid",
      "cy is unpaid"
    ])
  })
)
