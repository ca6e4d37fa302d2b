// A small Rollbook client, made from the protos alone. It records the whole episodes of one agent.
// Each call waits until the server has its batch on disk, and throws if it has not. It does not reconnect.

import { randomBytes } from "node:crypto";
import { fileURLToPath } from "node:url";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const PROTOS = fileURLToPath(new URL("../../protos", import.meta.url));
const HEARTBEAT_MILLISECONDS = 10_000;

const definition = protoLoader.loadSync("rollbook/v1/service.proto", { includeDirs: [PROTOS], keepCase: true });
const { RollbookService } = grpc.loadPackageDefinition(definition).rollbook.v1;

const now = () => Date.now() * 1000;

// Columns. Typed arrays have the byte order of the machine, which on x86 and ARM is the little-endian one required.
const bytes = (array) => Buffer.from(array.buffer);
const numbers = (dtype, array, shape = []) => ({ kind: "KIND_ARRAY", dtype, shape, data: bytes(array) });
const bool = (values) => numbers("bool", Uint8Array.from(values, Boolean));
const int32 = (values) => numbers("int32", Int32Array.from(values));
const int64 = (values) => numbers("int64", BigInt64Array.from(values, BigInt));
const float64 = (values) => numbers("float64", Float64Array.from(values));
const vectors = (rows) => numbers("float64", Float64Array.from(rows.flatMap((row) => [...row])), [rows[0].length]);
const text = (values) => ({
  kind: "KIND_TEXT",
  data: Buffer.from(values.join("")),
  lengths: bytes(Uint32Array.from(values, (value) => Buffer.byteLength(value))),
});

/** Start a run. `url` and `token` are by default those of ROLLBOOK_URL and ROLLBOOK_TOKEN. */
export async function init({ url = process.env.ROLLBOOK_URL, token = process.env.ROLLBOOK_TOKEN, ...about }) {
  const run = new Run(url || "grpc://127.0.0.1:7655", token);
  await run.begin(about);
  return run;
}

class Run {
  #client;
  #call;
  #responses;
  #heartbeat;
  #stream;
  #latest = Promise.resolve(); // the last batch that was queued
  #number = 0;
  #steps = 0;
  #episodes = 0;
  #recordedAt = 0;

  constructor(url, token) {
    const credentials = url.startsWith("grpcs://") ? grpc.credentials.createSsl() : grpc.credentials.createInsecure();
    const metadata = new grpc.Metadata();
    if (token) metadata.set("authorization", `Bearer ${token}`);
    this.#client = new RollbookService(url.replace(/^grpcs?:\/\//, ""), credentials);
    this.#call = this.#client.Record(metadata);
    this.#responses = this.#call[Symbol.asyncIterator]();
  }

  async begin({ project, name, group, config = {} }) {
    const id = randomBytes(8).toString("hex");
    const writer = { id, project, run: id, name, group, config: JSON.stringify(config), started_at_micros: now() };
    this.#call.write({ hello: { writer } });
    await this.#receive("welcome");
    this.#stream = { id: `env.${id}.0`, name: "env", phase: "train", lanes: 1, sample: 1, created_at_micros: now() };
    await this.#send({ streams: [this.#stream] });
    // A heartbeat that fails is reported by the next call, which is queued behind it.
    this.#heartbeat = setInterval(() => this.#send({}).catch(() => {}), HEARTBEAT_MILLISECONDS).unref();
  }

  /**
   * Record an episode that has ended. Each of `steps` has the `obs` that was acted on, which is an array of numbers, a
   * whole `action`, a `reward`, `terminated` and `truncated`. `finalObs` followed the last step.
   */
  async episode(steps, finalObs, startedAt = Date.now()) {
    const { id: stream, phase } = this.#stream;
    const [rows, last] = [steps.length, steps.at(-1)];
    const each = (field) => steps.map((step) => step[field]);
    const life = { episode: int64([this.#episodes]), agent: text(["agent"]), life: int32([0]) };
    const lane = int32([0]);
    const transitions = {
      spans: { count: 1, ...life, lane, t: int64([0]), rows: int64([rows]) },
      obs: vectors(each("obs")),
      action: int64(each("action")),
      reward: float64(each("reward")),
      terminated: bool(each("terminated")),
      truncated: bool(each("truncated")),
    };
    const summary = {
      total_reward: float64([each("reward").reduce((sum, reward) => sum + reward, 0)]),
      length: int64([rows]),
      outcome: text([last.terminated ? "terminated" : last.truncated ? "truncated" : "interrupted"]),
      has_steps: bool([true]),
      step: int64([this.#steps + rows]), // where the episode lies on a curve
      started_at: int64([startedAt * 1000]),
      ended_at: int64([now()]),
    };
    const batch = {
      steps: [{ stream, phase, rows, ...transitions }],
      finals: [{ stream, rows: 1, ...life, obs: vectors([finalObs]) }],
      episodes: [{ stream, phase, rows: 1, ...life, lane, ...summary }],
    };
    this.#steps += rows;
    this.#episodes += 1;
    this.#recordedAt = now();
    await this.#send(batch);
  }

  /** Log a number at the current step. */
  async log(name, value) {
    this.#recordedAt = now();
    const row = { name: text([name]), step: int64([this.#steps]), value: float64([value]), time: int64([now()]) };
    await this.#send({ metrics: [{ rows: 1, ...row }] });
  }

  /** End the run, and wait until all of it is Parquet. */
  async finish({ failed = false } = {}) {
    clearInterval(this.#heartbeat);
    try {
      await this.#send({}, failed ? "END_FAILED" : "END_FINISHED");
      await this.#receive("flushed");
    } finally {
      this.#call.end();
      this.#client.close();
    }
  }

  /** Send a batch once the one before it is acknowledged. After one has failed, all later ones fail too. */
  #send(rows, end) {
    const totals = { clock: this.#steps, steps: this.#steps, episodes: this.#episodes };
    const status = { time_micros: now(), recorded_at_micros: this.#recordedAt, ...totals, end };
    const batch = { number: ++this.#number, status, ...rows };
    this.#latest = this.#latest.then(async () => {
      this.#call.write({ batch });
      const { refusal } = await this.#receive("ack");
      if (refusal) throw new Error(`the server refused batch ${batch.number}: ${refusal}`);
    });
    return this.#latest;
  }

  async #receive(kind) {
    const { value } = await this.#responses.next();
    if (!value?.[kind]) throw new Error(`the server sent no ${kind}, but ${JSON.stringify(value ?? "nothing")}`);
    return value[kind];
  }
}
