// Each worker with its load, devices, lanes and streams, and the buttons that drain, resume or forget it.

import { byId, h, patch } from "../common/dom.js";
import { counted, gibibytes, megabits, percent, sentence, shortName } from "../common/format.js";
import { EDIT_TIMEOUT_S, call } from "../common/gateway.js";
import { folded, heading, loadMeter, quiet, row, state } from "../common/parts.js";
import { ask } from "../editing/question.js";

const SHOWN = 6;
const STREAMS_SHOWN = 6;
const TONES = { up: "good", silent: "bad", draining: "warn" };
// After a press a button means the opposite, or is another worker's. So for a moment none can be pressed.
const REST_MS = 1000;
const FAILURE_SHOWN_MS = 10_000;
const STEPS = { Drain: ["PUT", "/drain"], Resume: ["DELETE", "/drain"], Forget: ["DELETE", ""] };

export class WorkersPanel {
  #status;
  #streams;
  #isResting = false;
  #refusal = null; // The last press that failed: its `worker`, `verb` and `error`, and `at` what time.
  #actions;

  /** `actions` has `open(stream)`, `filter(text)` and `refresh()`. */
  constructor(actions) {
    this.#actions = actions;
  }

  update(status, streams) {
    this.#status = status;
    this.#streams = Map.groupBy(streams, (stream) => stream.worker);
    if (this.#refusal && !this.#isResting && !stillHolds(this.#refusal, status)) this.#refusal = null;
    this.#render();
  }

  #render() {
    const items = this.#status.workers.map((worker) => this.#item(worker));
    patch(byId("workers"), heading("Workers"), items.length ? folded(items, SHOWN) : quiet("None is running."));
  }

  #item(worker) {
    const button = (verb) => {
      const act = () => (verb === "Forget" ? this.#askToForget(worker.name) : this.#press(worker.name, verb));
      const onclick = (event) => event.detail <= 1 && act();
      const aria = { "aria-label": `${verb} ${worker.name}`, "aria-disabled": this.#isResting && "true" };
      return h("button", { class: "small", ...aria, onclick }, verb);
    };
    const name = h("b", { title: `on ${worker.host}` }, worker.name);
    const isSilent = worker.state === "silent";
    return h(
      "li",
      { class: "worker", "data-key": worker.name },
      row(
        [
          name,
          state(TONES[worker.state] ?? "idle", sentence(worker.state)),
          isSilent && worker.drained && state("idle", "Drained"),
        ],
        verbs(worker).map(button),
      ),
      h("p", { class: "error", role: "alert" }, this.#refusal?.worker === worker.name && this.#refusal.error.message),
      isSilent && worker.drained && quiet("If it comes back, it takes no streams until it is resumed."),
      h("div", { class: "quiet" }, row(counted(worker.streams, "stream"), `load ${percent(worker.load)}`)),
      loadMeter(worker.load),
      h("div", { class: "quiet" }, worker.devices.map(device), worker.lanes.map(lane)),
      streamChips(worker, this.#streams.get(worker.name) ?? [], this.#actions),
    );
  }

  #askToForget(worker) {
    if (this.#isResting) return;
    const text = "It is no longer missed. If it comes back, it joins again.";
    ask({ title: `Forget ${worker}?`, text, verb: "Forget worker", action: () => this.#press(worker, "Forget") });
  }

  async #press(worker, verb) {
    if (this.#isResting) return;
    this.#isResting = true;
    this.#refusal = null;
    this.#render();
    const [method, path] = STEPS[verb];
    try {
      await call(method, `v1/workers/${encodeURIComponent(worker)}${path}`, { timeoutS: EDIT_TIMEOUT_S });
    } catch (error) {
      this.#refusal = { worker, verb, error, at: performance.now() };
    }
    this.#render();
    this.#actions.refresh();
    setTimeout(() => {
      this.#isResting = false;
      this.#render();
    }, REST_MS);
  }
}

function verbs({ state: now, drained }) {
  if (now === "silent") return drained ? ["Resume", "Forget"] : ["Forget"];
  return now.startsWith("drain") ? ["Resume"] : ["Drain"];
}

/** Whether the button would still be refused. Where the status cannot tell, the words stay for a short while. */
function stillHolds({ worker: name, verb, error, at }, { workers, services }) {
  const worker = workers.find((each) => each.name === name);
  if (!worker || !verbs(worker).includes(verb)) return false;
  if (verb !== "Drain" || error.status !== 409) return performance.now() - at < FAILURE_SHOWN_MS;
  const hasTarget = workers.some((each) => each !== worker && each.state === "up");
  const hasMigrator = services.some((each) => each.role === "migrator" && each.state === "up");
  return worker.streams > 0 && !(hasTarget && hasMigrator);
}

function device({ id, name, slots, health, fault }) {
  const { memory_used_bytes: used, memory_bytes: memory, temperature_c: celsius, throttled } = health;
  const facts = [
    memory && used !== null ? `${gibibytes(used)} of ${gibibytes(memory)} GiB` : counted(slots, "slot"),
    celsius !== null && `${Math.round(celsius)} °C`,
    throttled && "throttled",
  ];
  return row(`${id} · ${name}`, fault ? state("bad", "Faulty") : facts.filter(Boolean).join(" · "));
}

function lane({ address, interface: nic, up, received_bytes_per_s: carried, capacity_bytes_per_s: capacity }) {
  const use = megabits(carried) + (capacity ? ` · ${percent(carried / capacity)}` : "");
  return row(`lane ${nic ? `${nic} ` : ""}· ${address.replace(/^\w+:\/\//, "")}`, up ? use : state("bad", "Down"));
}

function streamChips(worker, streams, { open, filter }) {
  const chip = ({ name, moving_to: target }) => {
    const words = [shortName(name), target && ` → ${target}`];
    return h("button", { class: "chip", "data-key": name, onclick: () => open(name) }, words);
  };
  const others = streams.length - STREAMS_SHOWN;
  return h(
    "div",
    { class: "chips" },
    streams.slice(0, STREAMS_SHOWN).map(chip),
    others > 0 && h("button", { class: "chip", onclick: () => filter(worker.name) }, `${others} more`),
  );
}
