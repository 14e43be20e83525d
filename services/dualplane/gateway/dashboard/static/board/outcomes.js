// What became of the frames, from the history: by status, and those that were not analysed by reason.

import { byId, h, patch } from "../common/dom.js";
import { Fetched } from "../common/fetched.js";
import { count, sentence, sum } from "../common/format.js";
import { meter, quiet, row } from "../common/parts.js";
import { notice, periodFor, question } from "../history/answers.js";

const TONES = { ok: "good", still: "", late: "warn", dropped: "warn", unknown: "warn" };
// An `ok` frame may have ended after its deadline, so the page does not call it that.
const WORDS = { ok: "Analysed", still: "No motion", late: "Skipped as late", unknown: "Not reported" };
// By `since`: its words, and the seconds from one asking to the next.
const PERIODS = { "1h": ["Last hour", 3], "24h": ["Last 24 hours", 30], "7d": ["Last 7 days", 120] };

export class OutcomesPanel {
  #fetched = new Fetched(() => this.#render());
  #period = h(
    "select",
    { class: "small", "aria-label": "Period of the outcomes" },
    Object.entries(PERIODS).map(([value, [words]]) => h("option", { value }, words)),
  );
  #body = h("div", {});

  constructor() {
    this.#period.onchange = () => this.update();
    byId("outcomes").append(h("div", { class: "row heading" }, h("h2", {}, "Outcomes"), this.#period), this.#body);
  }

  update() {
    const since = this.#period.value;
    const periodS = periodFor(this.#fetched.answer?.rows, PERIODS[since][1]);
    this.#fetched.keep(question("outcomes", { since, by: "stream" }), periodS);
    this.#render();
  }

  /** For `streamOutcomes`. */
  of(stream) {
    const { answer, failure } = this.#fetched;
    const rows = answer?.rows.filter((each) => each.stream === stream);
    return { period: PERIODS[this.#period.value][0], rows, failure };
  }

  #render() {
    const rows = this.#fetched.answer?.rows ?? [];
    const reasons = byReason(rows).map(([reason, frames]) => row(sentence(reason), count(frames)));
    const ofJobs = sum(rows.filter((each) => each.job).map((each) => each.frames));
    patch(
      this.#body,
      notice(this.#fetched),
      this.#fetched.answer && byStatus(rows),
      ofJobs > 0 && quiet(`Of these, ${count(ofJobs)} were frames of jobs.`),
      reasons.length > 0 && [h("h3", {}, "Not analysed, by reason"), h("div", { class: "quiet" }, reasons)],
    );
  }
}

/** In a camera's details. `explanation` says what the reasons mean, once it has been fetched. */
export function streamOutcomes({ rows, failure }, explanation) {
  if (!rows) return quiet(failure ? "Not known while the history is not available." : "Loading…");
  const explained = ([reason, frames]) => {
    const meaning = explanation?.not_ok.find((each) => each.reason === reason)?.meaning;
    return quiet(h("b", {}, `${sentence(reason)}, ${count(frames)}`), meaning && `: ${meaning}`);
  };
  return [byStatus(rows), byReason(rows).map(explained)];
}

function byStatus(rows) {
  const all = sum(rows.map((each) => each.frames));
  if (!all) return quiet("No frames.");
  return totals(rows, "status").map(([status, frames]) => [
    row(
      WORDS[status] ?? sentence(status.replace("_", " ")),
      `${count(frames)} · ${((frames / all) * 100).toFixed(1)}%`,
    ),
    meter(frames / all, { tone: TONES[status] ?? "bad" }),
  ]);
}

const byReason = (rows) =>
  totals(
    rows.filter((each) => each.reason),
    "reason",
  );

/** Pairs of a value of this field and its frames, largest first. */
const totals = (rows, field) =>
  [...Map.groupBy(rows, (each) => each[field])]
    .map(([value, own]) => [value, sum(own.map((each) => each.frames))])
    .filter(([, frames]) => frames)
    .sort((a, b) => b[1] - a[1]);
