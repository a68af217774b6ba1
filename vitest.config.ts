import { defineConfig } from "vitest/config"

// "effect-cairn" resolves to src/ under this condition, so tests and examples need no build.
const conditions = ["cairn-source"]

export default defineConfig({
  resolve: { conditions },
  ssr: { resolve: { conditions } },
  test: {
    include: ["test/**/*.test.ts"],
    globalSetup: ["test/support/globalSetup.ts"],
    testTimeout: 60_000,
    hookTimeout: 60_000
  }
})
