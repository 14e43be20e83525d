// The Events view. A page of events stays as it is while it is read, and says when there are newer ones.

import { href } from "../common/address.js";
import { byId, h, patch } from "../common/dom.js";
import { Fetched } from "../common/fetched.js";
import { quiet } from "../common/parts.js";
import { notice, question } from "./answers.js";
import { EventDialog } from "./event-dialog.js";
import { EventList } from "./event-list.js";
import { Filters } from "./filters.js";

const PAGE_EVENTS = 24;
const PERIOD_S = 2;
const TYPES = { "": "All", enter: "Entered", leave: "Left", dwell: "Stayed", cross: "Crossed", camera: "Camera" };
const FIELDS = [
  { name: "type", label: "Type", options: TYPES },
  { name: "zone", label: "Zone" },
  { name: "line", label: "Line" },
  { name: "label", label: "Label" },
  { name: "muted", label: "In a cool-down", options: { "": "Hidden", true: "Shown" } },
];

export class EventsView {
  #form = new Filters("events", "Any time", FIELDS);
  #fetched = new Fetched(() => this.#arrived());
  #list = new EventList();
  #dialog = new EventDialog();
  #head = h("div", { class: "view-head" });
  #pager = h("div", { class: "pager" });
  #cursorsBefore = new Map();
  #filters = {};
  #path = null;
  #page = null; // The answer that is shown.

  constructor() {
    byId("events-view").append(this.#form.element, this.#head, this.#list.element, this.#pager);
  }

  show(place) {
    this.#dialog.show(place?.item ?? null);
    this.#filters = place?.filters ?? {};
    const { stream, since, until, type, zone, line, label, muted, cursor } = this.#filters;
    const asked = { stream, since, until, type, zone, line, label, muted, cursor, limit: PAGE_EVENTS };
    const path = place && question("events", asked);
    if (path === this.#path) return;
    this.#path = path;
    this.#page = null;
    this.#form.show(this.#filters);
    this.#fetched.keep(path, PERIOD_S);
    this.#render();
  }

  update({ streams }) {
    this.#form.suggest(
      "stream",
      streams.map((stream) => stream.name),
    );
    this.#fetched.keep(this.#path, PERIOD_S);
    this.#dialog.update();
  }

  #arrived() {
    const { answer } = this.#fetched;
    if (answer && !this.#page?.events.length) this.#page = answer;
    for (const name of ["zone", "line", "label"])
      this.#form.suggest(name, answer?.events.map((each) => each[name]) ?? []);
    this.#render();
  }

  #render() {
    const page = this.#page;
    const filters = this.#filters;
    this.#list.show(page?.events ?? [], (event) => href({ view: "events", item: event.id, filters }));
    patch(
      this.#head,
      page && h("div", { class: "row" }, quiet(`Newest first. Times are in ${page.timezone}.`), this.#newer()),
      notice(this.#fetched),
      page?.events.length === 0 && h("p", { class: "empty" }, this.#whyEmpty()),
    );
    if (page?.next) this.#cursorsBefore.set(page.next, filters.cursor);
    const step = (word, cursor) =>
      h("a", { class: "button", href: href({ view: "events", filters: { ...filters, cursor } }) }, word);
    const before = this.#cursorsBefore.get(filters.cursor);
    patch(
      this.#pager,
      filters.cursor && step("Newest"),
      before && step("Newer", before),
      page?.next && step("Older", page.next),
    );
  }

  #newer() {
    const { answer } = this.#fetched;
    const shown = this.#page?.events ?? [];
    const ids = new Set(shown.map((event) => event.id));
    const lastS = this.#page?.next ? shown.at(-1).captured_at : -Infinity; // What is older belongs to the next page.
    const unseen = answer?.events.filter((each) => !ids.has(each.id) && each.captured_at >= lastS);
    if (!unseen?.length) return null;
    const onclick = () => {
      this.#page = answer;
      this.#render();
    };
    const number = `${unseen.length}${unseen.length === PAGE_EVENTS ? " or more" : ""}`;
    return h("button", { class: "primary small", onclick }, `Show ${number} new`);
  }

  #whyEmpty() {
    if (Object.keys(this.#filters).length) return "No event matches these filters.";
    return "No events yet. They come from a camera's zones and lines.";
  }
}
