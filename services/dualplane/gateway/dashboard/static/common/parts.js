// Small pieces that several panels use.

import { at } from "../camera/overlay.js";
import { h, svg } from "./dom.js";
import { count, duration, milliseconds, moment } from "./format.js";
import { clusterNow } from "./gateway.js";
import { isPastDeadline } from "./health.js";

export const state = (tone, word) => h("span", { class: `state ${tone}` }, word);

export const quiet = (...children) => h("p", { class: "quiet" }, children);

export const row = (left, right) => h("div", { class: "row" }, h("span", {}, left), h("span", {}, right));

export const heading = (title, note) => h("div", { class: "row heading" }, h("h2", {}, title), h("span", {}, note));

/** Commands stand between backticks. */
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

export const when = (unixS) => `${moment(unixS, clusterNow())}, ${duration(clusterNow() - unixS)} ago`;

export const sinceText = ({ since }) => (since ? `since ${when(since)}` : null);

/** A bar filled to `share`, with a tick at `mark`. The figures always stand beside it as text. */
export const meter = (share, { tone = "", mark = null } = {}) =>
  svg(
    "svg",
    { class: `meter ${tone}`, "aria-hidden": "true" },
    svg("rect", { class: "track", width: "100%", y: 2, height: 4, rx: 2 }),
    svg("rect", { class: "fill", width: at(Math.min(share, 1)), y: 2, height: 4, rx: 2 }),
    mark !== null && svg("rect", { class: "mark", x: at(Math.min(mark, 0.995)), width: 2, height: 8 }),
  );

export const loadMeter = (share) => meter(share, { tone: share > 1 ? "bad" : share > 0.9 ? "warn" : "" });

export function latencyText({ latency_ms: latency, deadline_ms: deadline }) {
  if (!latency) return null;
  return `p99 ${milliseconds(latency.p99)}${deadline ? ` of ${milliseconds(deadline)}` : ""}`;
}

export function latencyMeter(stream) {
  const share = stream.latency_ms && stream.deadline_ms ? stream.latency_ms.p99 / stream.deadline_ms : 0;
  return meter(share, { tone: isPastDeadline(stream) ? "bad" : share > 0.8 ? "warn" : "" });
}

/** A list that shows its first few items, and the others on request. */
export const folded = (items, shown) => [
  h("ul", { class: "list" }, items.slice(0, shown)),
  items.length > shown &&
    h(
      "details",
      {},
      h("summary", {}, `${count(items.length - shown)} more`),
      h("ul", { class: "list" }, items.slice(shown)),
    ),
];
