// What happens at the camera that is open: its latest events, who is in its zones, and today's crossings.

import { href } from "../common/address.js";
import { byId, h, patch } from "../common/dom.js";
import { Fetched } from "../common/fetched.js";
import { quiet, row } from "../common/parts.js";
import { isWatched, notice, question } from "./answers.js";
import { EventList } from "./event-list.js";

const SHOWN = 4;
const PERIOD_S = 0.5; // So with every status.

export class Activity {
  #events = new Fetched(() => this.#render());
  #counts = new Fetched(() => this.#render());
  #list = new EventList();
  #head = h("div", {});
  #picture = null;
  #isWatched = false;

  constructor() {
    byId("detail-events").append(this.#head, this.#list.element);
  }

  /** `picture` is that of the open camera, if there is one. */
  update(picture, streams) {
    const stream = picture?.stream;
    this.#isWatched = streams.some((each) => each.name === stream && isWatched(each));
    this.#picture = picture;
    this.#events.keep(stream ? question("events", { stream, limit: SHOWN }) : null, PERIOD_S);
    this.#counts.keep(stream ? question("counts", { stream, by: "day" }) : null, PERIOD_S);
    this.#render();
  }

  #render() {
    const filters = { stream: this.#picture?.stream };
    const events = this.#events.answer?.events;
    this.#list.show(events ?? [], (event) => href({ view: "events", item: event.id, filters }));
    if (!this.#picture) return;
    const zone = otherZone(this.#events.answer);
    const link = (view, words) => h("a", { href: href({ view, filters }) }, words);
    const links = h(
      "span",
      { class: "links" },
      link("events", "All"),
      link("counts", "Counts"),
      link("uptime", "Uptime"),
    );
    patch(
      this.#head,
      row(h("h3", {}, "Latest events", zone && h("span", { class: "quiet" }, ` in ${zone} time`)), links),
      notice(this.#events),
      events?.length === 0 && quiet("None yet. They come from this camera's zones and lines."),
    );
    this.#picture.showActivity(activity(this.#counts.answer, this.#isWatched));
  }
}

/** The site's time zone, if the other times in the details, which are the browser's, are in another. */
const otherZone = (answer) => answer?.timezone !== Intl.DateTimeFormat().resolvedOptions().timeZone && answer?.timezone;

function activity(counts, isCurrent) {
  if (!counts) return {};
  const lines = counts.rows.filter((each) => each.line !== null && each.left_to_right !== null);
  const occupancy = isCurrent && !counts.behind ? counts.occupancy : [];
  return {
    occupied: Object.fromEntries(occupancy.map(({ zone, objects }) => [zone, objects])),
    crossings: Object.fromEntries(lines.map((each) => [each.line, each])),
  };
}
