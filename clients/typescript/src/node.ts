// What the library uses of Node when it runs there. An import of a `node:` module would break bundlers and browsers.

interface NodeGlobals {
  process?: Partial<Record<"on" | "off", (event: "beforeExit" | "exit", listener: () => void) => unknown>> & {
    getBuiltinModule?(
      name: "node:crypto",
    ): { hash?(algorithm: string, data: Uint8Array, encoding: string): string } | undefined;
    getBuiltinModule?(name: "node:buffer"): { Buffer: NodeBufferClass } | undefined;
  };
}

interface NodeBufferClass {
  from(buffer: ArrayBufferLike, offset: number, length: number): Uint8Array;
  byteLength(text: string): number;
  isBuffer(bytes: unknown): boolean;
  prototype: { toString(encoding: "utf8", start: number, end: number): string };
}

export const nodeProcess = (globalThis as NodeGlobals).process;

// `getBuiltinModule` exists since Node 20.16. Earlier releases run the same code as browsers, which is slower.
export const nodeHash = nodeProcess?.getBuiltinModule?.("node:crypto")?.hash;
export const NodeBuffer = nodeProcess?.getBuiltinModule?.("node:buffer")?.Buffer;
