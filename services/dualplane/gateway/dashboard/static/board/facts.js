// The figures of one stream, beside its picture.

import { h } from "../common/dom.js";
import { count, milliseconds, percent, rate } from "../common/format.js";
import { latencyMeter, latencyText, meter, quiet, row, sinceText } from "../common/parts.js";
import { placement, time } from "./explanation.js";
import { moveItems } from "./moves.js";
import { streamOutcomes } from "./outcomes.js";
import { causeAndFix } from "./problems.js";

/** `stream` has `pastOutcomes()` from the board. `camera` and `explanation` are null until they have been fetched. */
export function facts(stream, camera, explanation) {
  const fact = (term, value) => (value ? row(h("span", { class: "quiet" }, term), value) : null);
  const allowed = stream.allowed_fps === null ? "" : `, held to ${rate(stream.allowed_fps)}`;
  const past = stream.pastOutcomes();
  const moves = moveItems([stream]);
  return [
    h("div", { class: "stream-problems" }, stream.problems.map(causeAndFix)),
    h(
      "div",
      { class: "facts" },
      fact(stream.word, sinceText(stream)),
      fact("Source", camera && (camera.has_source ? camera.source : "pushed by a producer")),
      fact("Model", stream.model),
      fact("Worker", stream.worker),
      fact("Delivery", stream.delivery),
      fact("Frames a second", rate(stream.fps) + allowed),
    ),
    section("The last 10 s", misses(stream), latency(stream), time(explanation)),
    section(`Outcomes, ${past.period.toLowerCase()}`, streamOutcomes(past, explanation)),
    section("Placement and moves", placement(explanation), h("ul", { class: "list" }, moves)),
  ];
}

const section = (title, ...children) => h("section", {}, h("h3", {}, title), children);

/** From the same counts as the problem that says so. */
function misses({ missed }) {
  if (!missed) return null;
  const all = missed.skipped + missed.overdue;
  const part = (words, frames) => frames > 0 && row(words, count(frames));
  return h(
    "div",
    { id: "misses" },
    row("Missed the deadline", `${count(all)} of ${count(missed.frames)} · ${percent(all / missed.frames)}`),
    meter(all / missed.frames, { tone: "bad" }),
    h("div", { class: "quiet" }, part("Analysed, but too late", missed.overdue), part("Skipped", missed.skipped)),
  );
}

const latency = (stream) =>
  stream.latency_ms
    ? [row(`p50 ${milliseconds(stream.latency_ms.p50)}`, latencyText(stream)), latencyMeter(stream)]
    : quiet("No frame was run in the last seconds.");
