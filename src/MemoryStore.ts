/**
 * A store that lives and dies with the process: for tests, and for work that need not survive a restart.
 *
 * It uses no timers and its operations complete synchronously, so tests under `TestClock` are deterministic. The one
 * exception is a session's `close`, which yields to the event loop once, so that a loop of runs cannot starve it.
 */
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { Store } from "./Store.ts"
import { makeMemoryStore } from "./store/memory/store.ts"

/**
 * Makes an empty store. Keep the value to let several separately provided programs see the same runs.
 *
 * ```ts
 * const store = yield* MemoryStore.make
 * yield* program.pipe(Effect.provideService(Store, store))
 * ```
 *
 * It has no SQL, so `Node.transaction` cannot run on it.
 */
export const make: Effect.Effect<Store.Service> = Effect.sync(makeMemoryStore)

/**
 * Provides an empty `Store`.
 *
 * ```ts
 * program.pipe(Effect.provide(Layer.mergeAll(MemoryStore.layer, Codec.layerJson)))
 * ```
 *
 * Each build starts empty: a `run` and its `resume` must sit under the same `Effect.provide`.
 */
export const layer: Layer.Layer<Store> = Layer.effect(Store, make)
