/** Tools for testing graphs and stores. They depend on no test framework. */
export * as CrashTest from "./testing/CrashTest.ts"
export * as FaultyStore from "./testing/FaultyStore.ts"
export { type ConformanceOptions, type SharedStore, storeConformance } from "./testing/storeConformance.ts"
export { untilIdle } from "./testing/untilIdle.ts"
