// Events as cards with pictures. A card is made once, so its picture is fetched once.

import { h } from "../common/dom.js";
import { sentence, shortName, timeSpan } from "../common/format.js";
import { EventPicture } from "./event-picture.js";
import { dayAndTime } from "./site-time.js";

export class EventList {
  element = h("ul", { class: "events" });
  #cards = new Map();

  /** `linkTo` gives an event's address. */
  show(events, linkTo) {
    const ids = new Set(events.map((event) => event.id));
    for (const [id, { element, picture }] of this.#cards) {
      if (ids.has(id)) continue;
      picture.drop();
      element.remove();
      this.#cards.delete(id);
    }
    events.forEach((event, index) => {
      if (!this.#cards.has(event.id)) this.#cards.set(event.id, card(event));
      const { element, link } = this.#cards.get(event.id);
      link.setAttribute("href", linkTo(event));
      const present = this.element.children[index] ?? null;
      if (present !== element) this.element.insertBefore(element, present);
    });
  }
}

/** In a few words, such as "Person entered step". */
export function headline({ type, label, zone, line, direction, seconds, seen, state }) {
  const who = sentence(label ?? "something");
  const stay = seconds === null ? "" : timeSpan(seconds);
  if (type === "enter") return `${who} entered ${zone}`;
  if (type === "dwell") return `${who} has been in ${zone} for ${stay}`;
  if (type === "leave" && seen === false) return `${who} is no longer seen in ${zone}`;
  if (type === "leave") return `${who} left ${zone}${stay && ` after ${stay}`}`;
  if (type === "cross") return `${who} crossed ${line}, ${direction.replaceAll("_", " ")}`;
  if (type === "camera") return `Camera: ${state.replaceAll("_", " ")}`;
  return sentence([type, label, zone, line].filter(Boolean).join(" "));
}

function card(event) {
  const picture = new EventPicture(event);
  const caption = h(
    "span",
    { class: "caption" },
    h("b", {}, headline(event)),
    h("span", { class: "camera" }, shortName(event.stream)),
    h("time", { class: "quiet", datetime: event.time }, dayAndTime(event.time)),
  );
  const link = h("a", { class: "event card" }, picture.element, caption);
  return { picture, link, element: h("li", { "data-key": event.id }, link) };
}
