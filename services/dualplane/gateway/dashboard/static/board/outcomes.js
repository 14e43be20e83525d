// What became of the frames: by status, and those that were not ok by reason.

import { h } from "../common/dom.js";
import { count, sentence, sum } from "../common/format.js";
import { heading, meter, quiet, row } from "../common/parts.js";

const TONES = { ok: "good", still: "", late: "warn", dropped: "warn" };
// An `ok` frame may have ended after its deadline, so the page does not call it that.
const WORDS = { ok: "Analysed", still: "No motion", late: "Skipped as late" };

export function outcomesPanel(streams) {
  const reasons = totals(streams.map((stream) => stream.reasons));
  const reason = ([text, number]) => row(sentence(text), count(number));
  return [
    heading("Outcomes", "since each stream last moved"),
    byStatus(streams),
    reasons.length > 0 && [h("h3", {}, "Not analysed, by reason"), h("div", { class: "quiet" }, reasons.map(reason))],
  ];
}

export function byStatus(streams) {
  const statuses = totals(streams.map((stream) => stream.outcomes));
  const frames = sum(statuses.map(([, number]) => number));
  if (!frames) return quiet("No frames yet.");
  return statuses.map(([status, number]) => [
    row(WORDS[status] ?? sentence(status.replace("_", " ")), `${count(number)} · ${((number / frames) * 100).toFixed(1)}%`),
    meter(number / frames, { tone: TONES[status] ?? "bad" }),
  ]);
}

/** Pairs of a name and its total, largest first. */
function totals(counters) {
  const found = new Map();
  for (const [name, number] of counters.flatMap(Object.entries)) found.set(name, (found.get(name) ?? 0) + number);
  return [...found].filter(([, number]) => number).sort((a, b) => b[1] - a[1]);
}
