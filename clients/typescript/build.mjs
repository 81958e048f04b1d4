// Compiles src into dist, as ES modules and as CommonJS. npm runs this before it packs or installs the directory.

import { execFileSync, execSync } from "node:child_process";
import { existsSync, rmSync, writeFileSync } from "node:fs";

const compiler = "node_modules/typescript/bin/tsc";
/**
 * Standard output is left to `npm pack`, which prints the tarball's name there.
 * @type {import("node:child_process").ExecSyncOptions}
 */
const options = { stdio: ["ignore", process.stderr, process.stderr] };

if (!existsSync(compiler)) {
  // The flags override those that the outer npm command passes on through the environment.
  execSync(
    "npm ci --prefix . --include=dev --include=optional --ignore-scripts --no-dry-run --no-global --no-audit",
    options,
  );
}
rmSync("dist", { recursive: true, force: true });
execFileSync(process.execPath, [compiler], options);
execFileSync(process.execPath, [compiler, "--module", "commonjs", "--outDir", "dist/cjs"], options);
writeFileSync("dist/cjs/package.json", '{ "type": "commonjs" }\n');
