// One zone or line: its totals, its charts, and the same figures as a table.

import { href } from "../common/address.js";
import { h } from "../common/dom.js";
import { count, shortName, sum, timeSpan } from "../common/format.js";
import { barChart } from "./bar-chart.js";
import { dayOf, minuteOf, offsetOf, weekdayOf } from "./site-time.js";

const TICKS = 6;
const HOUR_STEPS = [1, 2, 3, 4, 6, 12];

const decimal = (number) => count(Number(number.toFixed(number < 0.1 ? 2 : 1)));
const seconds = (value) => (value < 10 ? `${decimal(value)} s` : timeSpan(value));
const inMinutes = (value) => value / 60;

// By a row's fields: the words in a chart's key, those in a table's head, and how a value is written.
const MEASURES = {
  entered: ["Entered", "Entered", count],
  left: ["Left", "Left", count],
  mean_occupancy: ["Mean", "Mean inside", decimal],
  peak_occupancy: ["Most", "Most inside", count],
  mean_dwell_s: ["Mean", "Mean dwell", seconds],
  longest_dwell_s: ["Longest", "Longest dwell", seconds],
  left_to_right: ["Left to right", "Left to right", count],
  right_to_left: ["Right to left", "Right to left", count],
};
const ZONE_CHARTS = {
  Visits: ["entered", "left"],
  Occupancy: ["mean_occupancy", "peak_occupancy"],
  "Dwell time": ["mean_dwell_s", "longest_dwell_s"],
};
const LINE_CHARTS = { Crossings: ["left_to_right", "right_to_left"] };

/** `rows` are all of one zone or line, `slots` are from `timeSlots`, and `inside` is how many are in the zone now. */
export function countCard(rows, slots, inside, filters) {
  const [{ stream, zone, line }] = rows;
  const byStart = new Map(rows.map((row) => [row.start, row]));
  const eventsOf = ({ start, end }) => {
    const period = { since: start, until: end ?? filters.until };
    const same = { stream: stream ?? filters.stream, zone, line, label: filters.label, muted: true };
    return href({ view: "events", filters: { ...same, ...period } });
  };
  const own = slots.map((slot) => ({ ...slot, row: byStart.get(slot.start), link: eventsOf(slot) }));
  const charts = zone === null ? LINE_CHARTS : ZONE_CHARTS;
  const camera = stream ? h("a", { href: href({ view: "cameras", item: stream }) }, shortName(stream)) : "all cameras";
  return h(
    "li",
    { class: "card counted", "data-key": JSON.stringify([stream, zone, line]) },
    h("h2", {}, zone ?? line, h("span", { class: "quiet" }, zone === null ? " line of " : " zone of ", camera)),
    totals(rows, inside),
    h(
      "div",
      { class: "charts" },
      Object.entries(charts).map(([title, fields]) => chart(title, fields, own)),
    ),
    h("details", {}, h("summary", {}, "Table"), table(Object.values(charts).flat(), own)),
  );
}

/** The hours or days of an answer, each with its `start`, the `end` that the next gives it, a `name` and a `tick`. */
export function timeSlots({ rows, by }) {
  const starts = [...new Set(rows.map((row) => row.start))].sort((a, b) => Date.parse(a) - Date.parse(b));
  const ticks = by === "day" ? everyFew(starts) : hourTicks(starts);
  const hours = Map.groupBy(starts, (start) => start.slice(0, 16)); // When the clocks go back, one comes twice.
  return starts.map((start, index) => {
    const hour = `, ${minuteOf(start)}${hours.get(start.slice(0, 16)).length > 1 ? ` ${offsetOf(start)}` : ""}`;
    const isDay = by === "day" || (minuteOf(start) === "00:00" && index > 0) || starts.length > 72;
    const tick = ticks.has(start) && (isDay ? dayOf(start) : minuteOf(start));
    return { start, end: starts[index + 1], name: weekdayOf(start) + (by === "day" ? "" : hour), tick };
  });
}

function everyFew(starts) {
  const step = Math.ceil(Math.max(starts.length, 12) / TICKS);
  return new Set(starts.filter((_, index) => index % step === 0));
}

function hourTicks(starts) {
  const hour = (start) => Number(start.slice(11, 13));
  const step = HOUR_STEPS.find((each) => Math.max(starts.length, 12) / each <= TICKS);
  if (step) return new Set(starts.filter((start) => starts.length === 1 || hour(start) % step === 0));
  const midnights = starts.filter((start) => hour(start) === 0);
  return new Set(midnights.filter((_, index) => index % Math.ceil(midnights.length / TICKS) === 0));
}

function totals(rows, inside) {
  const known = (field) => rows.map((row) => row[field]).filter((value) => value !== null);
  const over = (field, combine) => (known(field).length ? MEASURES[field][2](combine(known(field))) : "–");
  const most = (values) => Math.max(...values);
  const downS = sum(known("down_s"));
  const figures =
    rows[0].zone === null
      ? { "Left to right": over("left_to_right", sum), "Right to left": over("right_to_left", sum) }
      : {
          Entered: over("entered", sum),
          "Inside now": inside === null ? "–" : count(inside),
          "Most inside": over("peak_occupancy", most),
          "Longest dwell": over("longest_dwell_s", most),
        };
  const figure = ([term, value], tone) => h("div", { class: tone }, h("dt", {}, term), h("dd", {}, value));
  return h(
    "dl",
    { class: "totals" },
    Object.entries(figures).map((each) => figure(each)),
    downS >= 1 && figure([rows[0].stream ? "Camera down" : "Cameras down, added up", timeSpan(downS)], "bad"),
  );
}

function chart(title, fields, slots) {
  const isTime = fields[0].endsWith("_s");
  const isLong = isTime && slots.some(({ row }) => fields.some((field) => row?.[field] > 180));
  const scaled = (value) => (isLong && value !== null ? inMinutes(value) : value);
  const column = ({ row, name, tick, link }) => {
    const wholeS = row ? row.watched_s + row.down_s + row.off_s : 0;
    const given = fields.filter((field) => (row?.[field] ?? null) !== null);
    const figures = given.map((field) => `${MEASURES[field][1]}: ${MEASURES[field][2](row[field])}`);
    return {
      values: fields.map((field) => scaled(row?.[field] ?? null)),
      down: row?.down_s >= 1 ? row.down_s / wholeS : 0,
      off: !wholeS ? 1 : row.off_s >= 1 ? row.off_s / wholeS : 0,
      title: [name, ...figures, notWatched(row)].filter(Boolean).join("\n"),
      tick,
      link,
    };
  };
  return barChart({
    title: isTime ? `${title}, ${isLong ? "min" : "s"}` : title,
    series: fields.map((field) => MEASURES[field][0]),
    slots: slots.map(column),
    write: (value) => value.toLocaleString("en-US", { notation: "compact" }),
  });
}

function notWatched(row) {
  if (!row) return "Off";
  const part = (word, timeS) =>
    timeS >= 1 && (timeS > row.watched_s + row.down_s + row.off_s - 1 ? word : `${word} for ${timeSpan(timeS)}`);
  return [part("Down", row.down_s), part("Off", row.off_s)].filter(Boolean).join(", ");
}

function table(fields, slots) {
  const cell = (row, field) => h("td", {}, (row?.[field] ?? null) === null ? "–" : MEASURES[field][2](row[field]));
  const line = ({ row, name, link }) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, h("a", { href: link }, name)),
      fields.map((field) => cell(row, field)),
      h("td", { class: row?.down_s >= 1 && "error" }, notWatched(row)),
    );
  const heads = ["Start", ...fields.map((field) => MEASURES[field][1]), "Not watched"];
  const head = h(
    "tr",
    {},
    heads.map((words) => h("th", { scope: "col" }, words)),
  );
  return h(
    "div",
    { class: "scrolls", tabindex: 0 },
    h("table", {}, h("thead", {}, head), h("tbody", {}, slots.map(line))),
  );
}
