// What is wrong, each with its fix.

import { h } from "../common/dom.js";
import { count, counted, sentence, shortName } from "../common/format.js";
import { folded, heading, quiet, sinceText, state, withCode } from "../common/parts.js";

const SHOWN = 3;
const STREAMS_SHOWN = 3;

/** `open` shows a stream, given its name. */
export function problemsPanel({ problems, stale_since: isStale }, open) {
  if (!problems.length) return isStale ? state("warn", "Problems are not known now") : state("good", "No problems");
  const items = problems.map((problem) => h("li", {}, subject(problem, open), causeAndFix(problem)));
  return [heading(counted(problems.length, "problem")), folded(items, SHOWN)];
}

export const causeAndFix = (problem) => [
  h("div", {}, h("p", {}, sentence(problem.message)), problem.since ? quiet(sentence(sinceText(problem))) : null),
  h("p", { class: "fix" }, h("b", {}, "Fix"), " ", withCode(problem.fix)),
];

function subject(problem, open) {
  const { streams } = problem;
  const link = (name, style) =>
    h("button", { class: style, "data-key": name, onclick: () => open(name) }, shortName(name));
  if (problem.subject === `stream ${streams[0]}`) return h("div", {}, link(streams[0], "name"));
  const others = streams.length - STREAMS_SHOWN;
  return h(
    "div",
    { class: "subject" },
    h("b", {}, problem.subject),
    streams.slice(0, STREAMS_SHOWN).map((name) => link(name, "chip")),
    others > 0 && h("span", { class: "quiet" }, `and ${count(others)} more`),
  );
}
