import { expect, it } from "@effect/vitest"
import { Effect } from "effect"
import { TestConsole } from "effect/testing"
import { main } from "../../scratchpad/crash.ts"

it.effect("the crash example catches the charge without a key, and passes the one with it", () =>
  Effect.gen(function* () {
    yield* main
    expect(yield* TestConsole.logLines).toEqual([
      [
        'Graph "careless" goes wrong after a crash just before commit 2.',
        "  The invariant does not hold: the customer paid 8400 cents for an order of 4200",
        "  Under way at the crash: charge",
        "  Bodies that ran twice: charge",
        '  To run this case alone, pass seed: "before-2"'
      ].join("\n"),
      'Graph "careful" survives 8 crashes. Bodies that can run twice: charge'
    ])
  })
)
