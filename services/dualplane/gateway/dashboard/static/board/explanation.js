// What `dualplane explain` says of a stream. Each part is left out until the gateway has answered.

import { h } from "../common/dom.js";
import { milliseconds, sentence, sum } from "../common/format.js";
import { meter, quiet, row } from "../common/parts.js";

const STAGES = {
  link_ms: "Broker and network",
  queue_ms: "Waiting for a device",
  decode_ms: "Decoding",
  infer_ms: "Model",
  rest_ms: "The rest",
};

export function placement(explanation) {
  if (!explanation) return null;
  const others = explanation.elsewhere.map((other) => quiet(h("b", {}, other.name), `: ${other.why_not}`));
  return [
    h("p", {}, sentence(explanation.placement)),
    others.length > 0 && h("details", {}, h("summary", {}, "Why not elsewhere"), others),
  ];
}

export function time(explanation) {
  const stages = explanation?.stages;
  if (!stages) return null;
  const wholeMs = sum(Object.keys(STAGES).map((stage) => stages[stage])) || 1;
  const stage = ([key, name]) => [row(name, milliseconds(stages[key])), meter(stages[key] / wholeMs)];
  const work = Object.entries(stages.by_stage_ms).map(([name, ms]) => row(sentence(name), `${ms} ms`));
  return [
    h("h3", {}, "Where a frame's time goes"),
    h("div", { class: "quiet" }, Object.entries(STAGES).map(stage)),
    work.length > 0 && [h("h3", {}, "Work on a frame, by stage"), h("div", { class: "quiet" }, work)],
  ];
}
