// The Counts view: a card for each zone and line.

import { byId, h, patch } from "../common/dom.js";
import { Fetched } from "../common/fetched.js";
import { byName, sum } from "../common/format.js";
import { ageNote, isWatched, notice, periodFor, question } from "./answers.js";
import { countCard, timeSlots } from "./count-card.js";
import { Filters } from "./filters.js";
import { offsetOf, pager } from "./paging.js";

const PAGE_CARDS = 8;
const PERIOD_S = 5;
const BY_DAY = ["7d", "30d"];
const FIELDS = [
  { name: "by", label: "By", options: { hour: "Hour", day: "Day" } },
  { name: "zone", label: "Zone" },
  { name: "line", label: "Line" },
  { name: "label", label: "Label" },
  { name: "total", label: "Cameras", options: { "": "Each", true: "Added up" } },
];

export class CountsView {
  #form = new Filters("counts", "Today", FIELDS);
  #fetched = new Fetched(() => this.#render());
  #body = h("div", { class: "view" });
  #filters = {};
  #path = null;
  #watched = new Set(); // The streams whose frames are looked at now.

  constructor() {
    byId("counts-view").append(this.#form.element, this.#body);
  }

  show(place) {
    this.#filters = place?.filters ?? {};
    const { stream, since, until, zone, line, label, total } = this.#filters;
    const by = this.#filters.by ?? (BY_DAY.includes(since) ? "day" : "hour");
    const page = { offset: offsetOf(this.#filters, PAGE_CARDS), limit: PAGE_CARDS };
    this.#path = place && question("counts", { stream, since, until, by, zone, line, label, total, ...page });
    this.#form.show(this.#filters, { by });
    this.#fetched.keep(this.#path, PERIOD_S);
    this.#render();
  }

  update({ streams }) {
    this.#watched = new Set(streams.filter(isWatched).map((stream) => stream.name));
    this.#form.suggest(
      "stream",
      streams.map((stream) => stream.name),
    );
    this.#fetched.keep(this.#path, periodFor(this.#fetched.answer?.rows, PERIOD_S));
  }

  #render() {
    const { answer } = this.#fetched;
    patch(
      this.#body,
      h("div", { class: "view-head" }, answer && [legend(answer), ageNote(answer.rows)], notice(this.#fetched)),
      answer && this.#cards(answer),
    );
  }

  #cards(answer) {
    const filters = this.#filters;
    const groups = Map.groupBy(answer.rows, ({ stream, zone, line }) =>
      [stream, zone ?? line, zone === null].join("\n"),
    );
    const links = pager(answer.regions, PAGE_CARDS, { view: "counts", filters });
    const nothing = "Nothing was counted then. Counts come from a camera's zones and lines.";
    if (!groups.size) return links || h("p", { class: "empty" }, nothing);
    const ordered = [...groups.keys()].sort(byName).map((key) => groups.get(key));
    for (const name of ["zone", "line"])
      this.#form.suggest(
        name,
        ordered.map(([first]) => first[name]),
      );
    const slots = timeSlots(answer);
    const occupancy = answer.behind ? [] : answer.occupancy.filter((each) => this.#watched.has(each.stream));
    const card = (rows) => countCard(rows, slots, insideNow(rows[0], occupancy), filters);
    return [h("ul", { class: "view" }, ordered.map(card)), links];
  }
}

/** Null if that is not known. */
function insideNow({ stream, zone }, occupancy) {
  const own = occupancy.filter((each) => each.zone === zone && (stream === null || each.stream === stream));
  return own.length ? sum(own.map((each) => each.objects)) : null;
}

const legend = ({ by, timezone }) =>
  h(
    "p",
    { class: "legend quiet" },
    h("span", {}, `By ${by}, in ${timezone}.`),
    h("span", { class: "key down" }, "Camera down: not counted"),
    h("span", { class: "key off" }, "Off: not drawn yet, or outside its schedule"),
  );
