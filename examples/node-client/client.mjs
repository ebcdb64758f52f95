// Strop from Node 18 or later, with no packages. docs/reference/sdk.md describes the protocol.
import { createHash, randomUUID } from "node:crypto";

const sha256 = (data) => createHash("sha256").update(data).digest();

export const bucket = (salt, unit) => sha256(`${salt}:${unit}`).readUInt32BE(0) % 10000;

export function versionFor(routing, runId, subject) {
  const unit = routing.by_run || !subject ? runId : subject;
  return bucket(routing.salt, unit) < routing.share * 100 ? routing.live : routing.stable;
}

export class Agent {
  #routing;
  #versions = new Map();

  constructor(name, { STROP_URL, STROP_TOKEN, STROP_WORKSPACE = "default" } = process.env) {
    this.base = `${STROP_URL}/v1/agents/${name}`;
    this.headers = {
      Authorization: `Bearer ${STROP_TOKEN}`,
      "Strop-Workspace": STROP_WORKSPACE,
      "Content-Type": "application/json",
    };
  }

  // The first call returns at once, and later ones when the routing changes. Call it in a loop.
  async refresh() {
    const routing = await this.#request(this.#routing ? `/routing?after=${this.#routing.revision}&wait=25` : "/routing");
    const versions = new Map();
    for (const [version, listed] of Object.entries(routing.versions)) {
      versions.set(version, this.#versions.get(version) ?? (await this.#download(version, listed.files)));
    }
    this.#routing = routing;
    this.#versions = versions;
  }

  // `answer` gets the files of the version that was picked. Returns the record to send.
  async run(input, subject, answer) {
    const id = randomUUID();
    const version = versionFor(this.#routing, id, subject);
    const run = { id, version, revision: this.#routing.revision, subject, input };
    try {
      run.output = await answer(this.#versions.get(String(version)));
    } catch (error) {
      run.error = String(error?.stack ?? error);
    }
    return run;
  }

  // `kind` is "runs" or "feedback". Give each item an id, and it is safe to send again.
  send(kind, items) {
    return this.#request(`/${kind}`, { method: "POST", body: JSON.stringify(items) });
  }

  async #download(version, listed) {
    const { files } = await this.#request(`/versions/${version}/download`);
    return Object.fromEntries(
      Object.entries(listed).map(([path, { hash }]) => {
        const content = Buffer.from(files[path].content, "base64");
        if (sha256(content).toString("hex") !== hash) throw new Error(`${path} does not match its hash`);
        return [path, content.toString()];
      }),
    );
  }

  async #request(path, options = {}) {
    const response = await fetch(this.base + path, { ...options, headers: this.headers });
    const body = await response.json();
    if (!response.ok) throw new Error(body.error);
    return body;
  }
}
