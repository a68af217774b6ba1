/** The entry point of a job's process. See job.ts. */
import { once } from "node:events"

// A job never outlives the process that started it.
process.on("disconnect", () => process.exit(1))

const [{ argument, module, name }] = await once(process, "message")
const jobs = await import(module)
const result: unknown = await jobs[name](argument)
process.send!({ result }, () => process.exit(0))
