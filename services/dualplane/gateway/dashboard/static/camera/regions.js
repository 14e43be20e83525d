// A stream's masks, zones and lines, as they are drawn over its frames. Points run from 0 to 1.

import { svg } from "../common/dom.js";
import { count } from "../common/format.js";
import { at, unitLayer } from "./overlay.js";

const ARROW_PX = 14;

/** `ratio` is the frame's width over its height. `activity` has `occupied` by zone, and `crossings` by line. */
export function regionsOverlay(regions, ratio, { occupied = {}, crossings = {} }) {
  const [masks, zones, lines] = [regions.masks, regions.zones, regions.lines].map(Object.entries);
  const [inside, crossed] = [occupied, crossings].map((each) => new Map(Object.entries(each)));
  const lit = (name) => (inside.get(name) ? " occupied" : "");
  const zoneWords = (name) => (inside.get(name) ? `${name} · ${count(inside.get(name))}` : name);
  return [
    unitLayer(
      masks.map(([, mask]) => svg("polygon", { class: hidesAll(mask) ? "mask" : "mask partial", points: mask.points })),
      zones.map(([name, { points }]) => svg("polygon", { class: `zone${lit(name)}`, points })),
      lines.map(([, { points }]) => svg("polyline", { class: "line", points })),
    ),
    masks.map(([name, mask]) => maskName(name, mask)),
    zones.map(([name, { points }]) => shapeName(zoneWords(name), points, lit(name))),
    lines.map(([name, { points }]) => [shapeName(name, points, ""), direction(points, ratio, crossed.get(name))]),
  ];
}

/** An arrow across a line, the way of a `left_to_right` crossing. A count is on the side that it leads to. */
export function direction([[x1, y1], [x2, y2]], ratio, counts) {
  const angle = Math.atan2((x2 - x1) * ratio, y1 - y2);
  const words = (side, text, number) => {
    const [x, y] = [Math.cos(angle), Math.sin(angle)].map((share) => side * share);
    const anchor = x > 0.4 ? "start" : x < -0.4 ? "end" : "middle";
    const place = { x: x * (ARROW_PX + 6), y: y * (ARROW_PX + 10) + 4, "text-anchor": anchor };
    return svg("text", { class: "crossings", ...place }, counts ? `${text} ${count(number ?? 0)}` : text);
  };
  return svg(
    "svg",
    { class: "direction", x: at((x1 + x2) / 2), y: at((y1 + y2) / 2) },
    svg("path", { d: `M-${ARROW_PX} 0H${ARROW_PX}m-7 -5l7 5l-7 5`, transform: `rotate(${(angle * 180) / Math.PI})` }),
    words(1, "L→R", counts?.left_to_right),
    counts && words(-1, "R→L", counts.right_to_left),
  );
}

const hidesAll = ({ only, labels }) => !only && !labels.length;

/** In its middle, since the name at a corner could be taken for that of the area beside it. */
function maskName(name, mask) {
  const [x, y] = [0, 1].map((axis) => mask.points.reduce((sum, point) => sum + point[axis], 0) / mask.points.length);
  const [across, anchor] = x > 0.85 ? [0.99, "end"] : x < 0.15 ? [0.01, "start"] : [x, "middle"];
  const words = hidesAll(mask) ? name : `${name} (${mask.labels.join(", ") || mask.only})`;
  return svg("text", { class: "mask-name", x: at(across), y: at(y), dy: 4, "text-anchor": anchor }, words);
}

function shapeName(words, points, lit) {
  const [x, y] = points.reduce((lowest, point) => (point[1] > lowest[1] ? point : lowest));
  const toTheLeft = x > 0.7;
  const place = { x: at(x), y: at(Math.max(y, 0.15)), dx: toTheLeft ? -6 : 6, dy: -6 };
  return svg("text", { class: `shape-name${lit}`, "text-anchor": toTheLeft ? "end" : "start", ...place }, words);
}
