// One event up close, in a dialog.

import { href, leaveItem } from "../common/address.js";
import { byId, h, patch } from "../common/dom.js";
import { Fetched } from "../common/fetched.js";
import { count, sentence, shortName, timeSpan } from "../common/format.js";
import { quiet, row } from "../common/parts.js";
import { notice, question } from "./answers.js";
import { headline } from "./event-list.js";
import { EventPicture } from "./event-picture.js";
import { dayAndTime, datesIn, offsetOf } from "./site-time.js";

const RETRY_S = 3;
const AROUND_S = 300;

export class EventDialog {
  #dialog = byId("event");
  #fetched = new Fetched(() => this.#render());
  #id = null;
  #picture = null;

  constructor() {
    this.#dialog.querySelector(".close").onclick = () => this.#dialog.close();
    this.#dialog.addEventListener("close", () => {
      if (!this.#dialog.open) leaveItem("events"); // The event comes late, and another may have been opened.
    });
  }

  /** Null closes it. */
  show(id) {
    if (id === this.#id) return;
    this.#id = id;
    this.#picture?.drop();
    this.#picture = null;
    byId("event-picture").replaceChildren();
    this.#fetched.keep(null);
    if (!id) return this.#dialog.close();
    this.update();
    this.#render();
    if (!this.#dialog.open) this.#dialog.showModal();
  }

  /** Asks until it has the event, which never changes. */
  update() {
    if (this.#id && !this.#picture) this.#fetched.keep(question("events", { id: this.#id, muted: true }), RETRY_S);
  }

  #render() {
    const { answer } = this.#fetched;
    const event = answer?.events[0];
    if (event && !this.#picture) {
      this.#picture = new EventPicture(event);
      byId("event-picture").append(this.#picture.element);
    }
    patch(byId("event-title"), event ? headline(event) : "Event");
    const missing = answer && quiet("There is no such event. It may be older than the history keeps.");
    patch(byId("event-facts"), event ? facts(event, answer.timezone) : [notice(this.#fetched), missing]);
  }
}

function facts(event, timezone) {
  const { stream, time, seconds, occupancy, track_id: track } = event;
  const fact = (term, value) => (value ? row(h("span", { class: "quiet" }, term), value) : null);
  const [since, until] = [-AROUND_S, AROUND_S + 60].map((s) => datesIn(timezone)(event.captured_at + s).slice(0, 16));
  return [
    h(
      "div",
      { class: "facts" },
      fact("Camera", h("a", { href: href({ view: "cameras", item: stream }) }, shortName(stream))),
      fact("Time", `${dayAndTime(time)} (${time.slice(0, 4)}, ${offsetOf(time)})`),
      fact("Type", event.type),
      fact("Zone", event.zone),
      fact("Line", event.line),
      fact("Object", [event.label, track !== null && `#${track}`].filter(Boolean).join(" ")),
      fact("In the zone for", seconds && `${event.seen === false ? "at least " : ""}${timeSpan(seconds)}`),
      fact("Then in the zone", occupancy !== undefined && count(occupancy)),
      fact("Dashed box", event.type === "leave" && event.box && "Where it was last seen"),
      fact("Reason", event.reason && sentence(event.reason)),
      fact("Alarm", event.muted && "None, since the zone was cooling down"),
      fact("Id", h("code", {}, event.id)),
    ),
    h(
      "p",
      { class: "links" },
      h("a", { href: href({ view: "events", filters: { stream, since, until } }) }, "Events around this time"),
    ),
  ];
}
