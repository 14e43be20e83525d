// Each worker with its load, devices, lanes and streams, and the button that drains or forgets it.

import { h } from "../common/dom.js";
import { counted, gibibytes, megabits, percent, sentence, shortName } from "../common/format.js";
import { EDIT_TIMEOUT_S, call } from "../common/gateway.js";
import { folded, heading, loadMeter, quiet, row, state } from "../common/parts.js";

const SHOWN = 6;
const STREAMS_SHOWN = 6;
const TONES = { up: "good", silent: "bad", draining: "warn" };

let refusal = null; // Why the last press of a button failed, and on which worker.

/** `actions` has `open(stream)`, `filter(text)` and `refresh()`. */
export function workersPanel(workers, streams, actions) {
  const held = Map.groupBy(streams, (stream) => stream.worker);
  const items = workers.map((worker) => workerItem(worker, held.get(worker.name) ?? [], actions));
  return [heading("Workers"), items.length ? folded(items, SHOWN) : quiet("None is running.")];
}

function workerItem(worker, streams, actions) {
  const [verb, method, path] = nextStep(worker);
  const onclick = () => press(worker.name, method, path, actions);
  const name = h("b", { title: `on ${worker.host}` }, worker.name);
  return h(
    "li",
    { class: "worker", "data-key": worker.name },
    row(
      [name, state(TONES[worker.state] ?? "idle", sentence(worker.state))],
      h("button", { class: "small", "aria-label": `${verb} ${worker.name}`, onclick }, verb),
    ),
    h("p", { class: "error", role: "alert" }, refusal?.worker === worker.name && refusal.message),
    h("div", { class: "quiet" }, row(counted(worker.streams, "stream"), `load ${percent(worker.load)}`)),
    loadMeter(worker.load),
    h("div", { class: "quiet" }, worker.devices.map(device), worker.lanes.map(lane)),
    streamChips(worker, streams, actions),
  );
}

function nextStep({ state: now }) {
  if (now === "silent") return ["Forget", "DELETE", ""];
  return now.startsWith("drain") ? ["Resume", "DELETE", "/drain"] : ["Drain", "PUT", "/drain"];
}

async function press(worker, method, path, actions) {
  refusal = null;
  try {
    await call(method, `v1/workers/${encodeURIComponent(worker)}${path}`, { timeoutS: EDIT_TIMEOUT_S });
  } catch (error) {
    refusal = { worker, message: error.message };
  }
  actions.refresh();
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
