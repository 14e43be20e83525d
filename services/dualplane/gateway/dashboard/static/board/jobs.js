// Jobs that have not ended, with their predicted ends.

import { h } from "../common/dom.js";
import { clock, counted, duration, sentence } from "../common/format.js";
import { clusterNow } from "../common/gateway.js";
import { folded, heading, meter, quiet, row, state } from "../common/parts.js";

const SHOWN = 4;
const KEPT = 100;
const DAY_S = 86_400;

export function jobsPanel(jobs) {
  const ordered = jobs.toSorted((a, b) => (b.state === "running") - (a.state === "running")).slice(0, KEPT);
  if (!jobs.length) return [heading("Jobs"), quiet("None is running or waiting.")];
  return [heading("Jobs", counted(jobs.length, "job")), folded(ordered.map(item), SHOWN)];
}

function item(job) {
  const isRunning = job.state === "running";
  return h(
    "li",
    {},
    row(h("b", {}, job.name ?? job.id), state(isRunning ? "good" : "idle", sentence(job.state))),
    isRunning && meter(job.progress ?? 0),
    h("p", {}, prediction(job)),
    quiet([job.tenant, job.runs, job.runner, job.reason].filter(Boolean).join(" · ")),
  );
}

function prediction({ predicted_start: start, predicted_end: end }) {
  if (end === null) return "No end is predicted yet";
  const now = clusterNow();
  const ending = `ends in about ${duration(end - now)}${end - now < DAY_S ? `, at ${clock(end)}` : ""}`;
  if (start !== null && start > now) return `Starts in about ${duration(start - now)}, ${ending}`;
  return end < now ? "Should end any moment" : sentence(ending);
}
