// Warns when Node exits while producers hold changes. A missing `close()` would otherwise lose them without a sign.

import { nodeProcess } from "./node.js";

let unsent = 0;

function warn(): void {
  console.warn(`scrollgate: exiting with unsent changes (${unsent}); await the producer's flush() or close()`);
}

/** Adds to the number of changes that all producers hold. `difference` is negative for changes that have left. */
export function countUnsent(difference: number): void {
  if (unsent === 0) nodeProcess?.on?.("exit", warn);
  unsent += difference;
  if (unsent === 0) nodeProcess?.off?.("exit", warn);
}
