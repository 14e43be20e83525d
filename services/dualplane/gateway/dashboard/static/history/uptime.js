// The Uptime view: for each camera a strip of time, with the spells in which it was down. The worst come first.

import { at } from "../camera/overlay.js";
import { href } from "../common/address.js";
import { byId, h, patch, svg } from "../common/dom.js";
import { Fetched } from "../common/fetched.js";
import { byName, count, counted, sentence, shortName, timeSpan } from "../common/format.js";
import { quiet, row, state, withCode } from "../common/parts.js";
import { ageNote, notice, periodFor, question } from "./answers.js";
import { Filters } from "./filters.js";
import { paged } from "./paging.js";
import { dayAndTime, datesIn, dayOf, minuteOf, secondOf, unixS } from "./site-time.js";

const PAGE_CAMERAS = 25;
const SPELLS_LISTED = 100;
const PERIOD_S = 5;
const LEAST_WIDTH = 0.004; // Of the strip, so that a short spell can be seen.
const TICKS = 6;
const DAY_MIN = 1440;
const STEPS_MIN = [1, 2, 5, 10, 15, 30, 60, 120, 180, 240, 360, 720, DAY_MIN];
const CAUSES = {
  camera: "The camera gave no picture",
  no_frames: "No frames were sent",
  overloaded: "Overloaded",
  failed: "Frames failed",
  dualplane: "dualplane was not running it",
};

export class UptimeView {
  #form = new Filters("uptime", "Today", []);
  #fetched = new Fetched(() => this.#render());
  #body = h("div", { class: "view" });
  #filters = {};
  #path = null;

  constructor() {
    byId("uptime-view").append(this.#form.element, this.#body);
  }

  show(place) {
    this.#filters = place?.filters ?? {};
    const { stream, since, until } = this.#filters;
    this.#path = place && question("uptime", { stream, since, until });
    this.#form.show(this.#filters);
    this.#fetched.keep(this.#path, PERIOD_S);
    this.#render();
  }

  update({ streams }) {
    this.#form.suggest(
      "stream",
      streams.map((stream) => stream.name),
    );
    this.#fetched.keep(this.#path, periodFor(spellsOf(this.#fetched.answer), PERIOD_S));
  }

  #render() {
    const { answer } = this.#fetched;
    patch(
      this.#body,
      h("div", { class: "view-head" }, answer && [legend(answer), ageNote(spellsOf(answer))], notice(this.#fetched)),
      answer && this.#cameras(answer),
    );
  }

  #cameras({ streams, timezone }) {
    if (!streams.length) return h("p", { class: "empty" }, "There was no such camera then.");
    const fromS = Math.min(...streams.map((stream) => unixS(stream.start)));
    const toS = Math.max(fromS + 1, ...streams.map((stream) => unixS(stream.end)));
    const x = (atS) => (atS - fromS) / (toS - fromS);
    const marks = ticks(fromS, toS, timezone).map(([atS, words]) => [x(atS), words]);
    const ordered = streams.toSorted((a, b) => a.share - b.share || byName(a.stream, b.stream));
    const [shown, pager] = paged(ordered, PAGE_CAMERAS, { view: "uptime", filters: this.#filters });
    return [
      h(
        "ul",
        { class: "list card" },
        shown.map((stream) => camera(stream, x, marks)),
      ),
      pager,
    ];
  }
}

const spellsOf = (answer) => answer?.streams.flatMap((stream) => stream.spells);

const causeWords = (cause) => CAUSES[cause] ?? sentence(cause);

const legend = ({ timezone }) =>
  h(
    "p",
    { class: "legend quiet" },
    h("span", {}, `Times are in ${timezone}.`),
    h("span", { class: "key up" }, "Up"),
    Object.entries(CAUSES).map(([cause, words]) => h("span", { class: `key cause-${cause}` }, words)),
  );

function camera({ stream, start, end, share, down_s: downS, spells }, x, marks) {
  const span = (kind, from, to, ...children) => {
    const width = Math.max(x(unixS(to)) - x(unixS(from)), LEAST_WIDTH);
    return svg(
      "rect",
      { class: kind, x: at(Math.min(x(unixS(from)), 1 - width)), width: at(width), height: 20 },
      children,
    );
  };
  const drawn = (spell) =>
    span(
      `spell cause-${spell.cause}`,
      spell.start,
      spell.end,
      svg("title", {}, `${causeWords(spell.cause)}\n${period(spell)}`),
    );
  const mark = ([share, words]) => [
    svg("line", { class: "rule", x1: at(share), x2: at(share), y1: 20, y2: 24 }),
    svg(
      "text",
      { x: at(share), y: 36, "text-anchor": share < 0.04 ? "start" : share > 0.96 ? "end" : "middle" },
      words,
    ),
  ];
  const name = h("a", { href: href({ view: "cameras", item: stream }) }, h("b", {}, shortName(stream)));
  const up = `${Math.floor(share * 1000) / 10}% up`; // Rounded down, so that 100% means never down.
  const unlisted = spells.length - SPELLS_LISTED;
  return h(
    "li",
    { class: "uptime", "data-key": stream },
    row([name, spells.at(-1)?.ongoing && state("bad", "Down now")], h("b", {}, up)),
    svg(
      "svg",
      { class: "strip", height: 40, "aria-hidden": "true" },
      svg("rect", { class: "off", width: "100%", height: 20 }),
      span("up", start, end),
      spells.map(drawn),
      marks.map(mark),
    ),
    spells.length > 0 &&
      h(
        "details",
        {},
        h("summary", {}, `Down ${counted(spells.length, "time")}, for ${timeSpan(downS)} in all`),
        h("ul", { class: "list" }, spells.slice(-SPELLS_LISTED).reverse().map(listed)),
        unlisted > 0 && quiet(`And ${count(unlisted)} before these. Choose an earlier time to see them.`),
      ),
  );
}

const period = ({ start, end, seconds, ongoing }) =>
  `${dayAndTime(start)} to ${ongoing ? "now" : dayOf(end) === dayOf(start) ? secondOf(end) : dayAndTime(end)} · ${timeSpan(seconds)}`;

const listed = (spell) =>
  h(
    "li",
    { class: "spell-words" },
    h("span", { class: `key cause-${spell.cause}` }, causeWords(spell.cause)),
    h("span", {}, period(spell)),
    quiet(withCode(sentence(spell.reason))),
  );

/** Round times of the site's clock, as pairs of a Unix time and its words. */
function ticks(fromS, toS, timezone) {
  const dateAt = datesIn(timezone);
  const spanMin = (toS - fromS) / 60;
  const stepMin = STEPS_MIN.find((step) => spanMin / step <= TICKS) ?? DAY_MIN * Math.ceil(spanMin / DAY_MIN / TICKS);
  const clockS = (atS) => unixS(`${dateAt(atS)}Z`); // What the site's clock reads, as if it were UTC's.
  const roundS = Math.min(stepMin, DAY_MIN) * 60;
  const found = [];
  for (let readS = Math.ceil(clockS(fromS) / roundS) * roundS; readS <= clockS(toS); readS += stepMin * 60) {
    const nearS = readS - (clockS(readS) - readS);
    const atS = readS - (clockS(nearS) - nearS);
    found.push([atS, minuteOf(dateAt(atS)) === "00:00" ? dayOf(dateAt(atS)) : minuteOf(dateAt(atS))]);
  }
  return found;
}
