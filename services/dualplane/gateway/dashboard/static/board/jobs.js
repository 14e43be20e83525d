// Jobs that run or wait, with their predicted ends, and the latest that have ended, with their results.

import { byId, h, patch } from "../common/dom.js";
import { Fetched } from "../common/fetched.js";
import { clock, count, duration, sentence, timeSpan } from "../common/format.js";
import { clusterNow } from "../common/gateway.js";
import { folded, heading, meter, quiet, row, state, when } from "../common/parts.js";

const SHOWN = 4;
const KEPT = 100;
const ENDED_KEPT = 20;
const COUNTS_SHOWN = 6;
const PERIOD_S = 5; // A job may start and end between two statuses.
const DAY_S = 86_400;
const TONES = { running: "good", succeeded: "good", failed: "bad" };

export class JobsPanel {
  #open = [];
  #listed = new Fetched(() => this.#render());

  /** `open` are those of the status, which have not ended. */
  update(open) {
    const ids = new Set(open.map((job) => job.id));
    if (this.#open.some((job) => !ids.has(job.id))) this.#listed.expire();
    this.#open = open;
    this.#listed.keep(`v1/jobs?ended=${ENDED_KEPT}`, PERIOD_S);
    this.#render();
  }

  #render() {
    const { answer, failure } = this.#listed;
    const ended = (answer?.jobs ?? []).filter((job) => job.ended_at !== null).sort((a, b) => b.ended_at - a.ended_at);
    const open = this.#open
      .filter((job) => !ended.some((each) => each.id === job.id))
      .sort((a, b) => (b.state === "running") - (a.state === "running"));
    patch(
      byId("jobs"),
      heading("Jobs", open.length > 0 && `${count(open.length)} running or waiting`),
      open.length ? folded(open.slice(0, KEPT).map(item), SHOWN) : quiet("None is running or waiting."),
      failure && quiet("The jobs that have ended are not known now."),
      ended.length > 0 && h("div", { id: "ended-jobs" }, h("h3", {}, "Ended"), folded(ended.map(item), SHOWN)),
    );
  }
}

function item(job) {
  return h(
    "li",
    { "data-key": job.id },
    row(h("b", {}, job.name ?? job.id), state(TONES[job.state] ?? "idle", sentence(job.state))),
    job.state === "running" && meter(job.progress ?? 0),
    h("p", {}, job.ended_at === null ? prediction(job) : result(job)),
    job.reason && h("p", { class: job.state === "failed" ? "error" : "quiet" }, sentence(job.reason)),
    job.ended_at !== null && counts(job.counts),
    quiet(job.name && [h("code", {}, job.id), " · "], [job.tenant, job.runs, job.runner].filter(Boolean).join(" · ")),
  );
}

function prediction({ predicted_start: start, predicted_end: end }) {
  if (end === null) return "No end is predicted yet";
  const now = clusterNow();
  const ending = `ends in about ${duration(end - now)}${end - now < DAY_S ? `, at ${clock(end)}` : ""}`;
  if (start !== null && start > now) return `Starts in about ${duration(start - now)}, ${ending}`;
  return end < now ? "Should end any moment" : sentence(ending);
}

function result({ started_at: start, ended_at: end, exit_code: exitCode }) {
  const ran = start === null ? "never started" : `ran for ${timeSpan(end - start)}`;
  return [when(end), ran, exitCode !== null && `exit code ${exitCode}`].filter(Boolean).join(" · ");
}

function counts(found) {
  const line = (each) => row(each.zone ?? `${each.line}, ${each.direction.replaceAll("_", " ")}`, count(each.count));
  const others = found.length - COUNTS_SHOWN;
  return h("div", { class: "quiet" }, found.slice(0, COUNTS_SHOWN).map(line), others > 0 && `and ${others} more`);
}
