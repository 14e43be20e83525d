// Bars by hour or day. Time that was not watched is shaded, and a zero has a mark, so that neither looks like the other.

import { at } from "../camera/overlay.js";
import { h, svg } from "../common/dom.js";

const TOP = 8;
const BASE = 120;
const HEIGHT = 142;
const HEADROOM = 1.1; // So that the shading shows above the tallest bar.
const LEAST_SLOTS = 12;
const LEAST_SHADE = 0.004; // Of the chart's width, so that a short outage can be seen.

/**
 * Each slot has `values`, one for each series and null if there is none, the shares of its time that were `down` and
 * `off`, a `title`, and perhaps a `tick` and a `link`. `write` turns a value into text.
 */
export function barChart({ title, series, slots, write }) {
  const width = 1 / Math.max(slots.length, LEAST_SLOTS);
  const top = roundedUp(Math.max(0, ...slots.flatMap((slot) => slot.values)) * HEADROOM);
  const y = (value) => BASE - ((BASE - TOP) * value) / top;
  const rule = (value) => [
    svg("line", { class: "rule", x2: "100%", y1: y(value), y2: y(value) }),
    svg("text", { x: -6, y: y(value) + 4, "text-anchor": "end" }, write(value)),
  ];
  const key = (name, index) => h("span", { class: `key series-${index}` }, name);
  return h(
    "figure",
    { class: "chart" },
    h("figcaption", {}, h("b", {}, title), series.length > 1 && series.map(key)),
    svg(
      "svg",
      { height: HEIGHT, role: "img", "aria-label": `${title}. The table below has the figures.` },
      [0, top / 2, top].map(rule),
      slots.map((slot, index) => column(slot, index * width, width, y)),
    ),
  );
}

function column({ values, down, off, title, tick, link }, left, width, y) {
  const area = (kind, x, across) =>
    svg("rect", { class: kind, x: at(x), width: at(across), y: TOP, height: BASE - TOP });
  const shaded = (share) => Math.min(Math.max(share * width, LEAST_SHADE), width);
  const each = (0.76 * width) / values.length;
  const bar = (value, index) => {
    if (value === null) return null;
    const height = Math.max(BASE - y(value), value ? 3 : 1.5);
    const place = { x: at(left + 0.12 * width + index * each), width: at(each), y: BASE - height, height };
    return svg("rect", { class: `${value ? "value" : "value zero"} series-${index}`, ...place });
  };
  return svg(
    link ? "a" : "g",
    { class: "slot", href: link, tabindex: link && -1 },
    svg("title", {}, title),
    area("hover", left, width),
    off > 0 && area("off", left, shaded(off)),
    down > 0 && area("down", left + width - shaded(down), shaded(down)),
    values.map(bar),
    tick && svg("text", { x: at(left + width / 2), y: HEIGHT - 6, "text-anchor": "middle" }, tick),
  );
}

/** To a number whose half is round too. */
function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return (power < 10 ? [2, 4, 6, 8, 10] : [1, 2, 3, 4, 6, 8, 10]).find((step) => step * power >= value) * power;
}
