// The code that a tenant can copy. Each snippet reads its key from the environment. None contains the portal's token,
// which soon expires and can create keys.

/** Quotes a word for a POSIX shell. */
const quote = (/** @type {string} */ word) => `'${word.replaceAll("'", `'\\''`)}'`;

/**
 * Returns each snippet by its name.
 * @param {string} url The public listener's URL. @param {string} collection
 * @returns {Record<string, {description: string, source: string}>}
 */
export function snippets(url, collection) {
  const feed = quote(`${url}/feed/${collection}`);
  const [urlLiteral, nameLiteral] = [url, collection].map((value) => JSON.stringify(value));
  return {
    curl: {
      description:
        "Prints the feed's first page, with one change on each line. To continue, add ?cursor= and the last line's cursor.",
      source: `curl --header "Authorization: Bearer $SCROLLGATE_KEY" \\\n  ${feed}\n`,
    },
    mirror: {
      description:
        "Copies the collection into SQLite, and verifies it. Add --follow to keep it up to date. It needs the scrollgate command.",
      source: `scrollgate mirror ${feed} --into sqlite:copy.db\n`,
    },
    Python: {
      description:
        "Keeps a verified copy in memory. Call sync again to update it. It needs the scrollgate library for Python.",
      source: `import os

from scrollgate import Client

client = Client(${urlLiteral}, os.environ["SCROLLGATE_KEY"])
replica = client.replica(${nameLiteral})
replica.sync()
print(len(replica.objects), "objects, verified")
client.close()
`,
    },
    TypeScript: {
      description:
        "Keeps a verified copy in memory. Call sync again to update it. It needs the scrollgate library for TypeScript.",
      source: `import { Client } from "scrollgate";

const client = new Client(${urlLiteral}, process.env.SCROLLGATE_KEY ?? "");
const replica = client.replica(${nameLiteral});
await replica.sync();
console.log(replica.objects.size, "objects, verified");
await client.close();
`,
    },
  };
}
