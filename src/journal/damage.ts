import type { Hint } from "../Errors.ts"

const DAMAGE: ReadonlySet<Hint> = new Set(["checksum mismatch", "missing revision", "damaged record", "newer format"])

/** Whether a fault lies in one run's record, and not in the store or the way to it. */
export const isDamage = (hint: Hint): boolean => DAMAGE.has(hint)
