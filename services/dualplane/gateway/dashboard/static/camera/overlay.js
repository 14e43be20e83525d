// What the model found in a frame: boxes, outlines, key points and tracks' trails. Points run from 0 to 1.

import { svg } from "../common/dom.js";
import { percent } from "../common/format.js";

const COLOURS = 6;
const TRAIL_POINTS = 12;
const LABELS_SHOWN = 12;
const LEAST_POINT_SCORE = 0.5;

export const at = (share) => `${(share * 100).toFixed(2)}%`;

/** A layer in which polygons can be given in shares of the frame. */
export const unitLayer = (...shapes) => svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" }, shapes);

/** The trails of the tracks in this preview: where each has stood, oldest first. */
export function extendTrails(trails, preview) {
  const tracked = preview.detections.filter((each) => each.track_id !== null);
  return new Map(
    tracked.map((each) => {
      const [left, , right, bottom] = edges(each, preview);
      return [each.track_id, [...(trails.get(each.track_id) ?? []), [(left + right) / 2, bottom]].slice(-TRAIL_POINTS)];
    }),
  );
}

export function overlay(preview, trails) {
  const trail = (each) => svg("polyline", { class: `trail ${colour(each)}`, points: trails.get(each.track_id) });
  return [
    unitLayer(
      preview.detections.filter((each) => trails.has(each.track_id)).map(trail),
      preview.detections.filter((each) => each.outline).map((each) => outline(each, preview)),
    ),
    preview.detections.map((each, rank) => box(each, preview, rank < LABELS_SHOWN)),
    preview.classes.map((each) => svg("text", { x: 8, y: 18 }, `${each.label} ${percent(each.score)}`)),
  ];
}

const edges = ({ box: [x1, y1, x2, y2] }, { width, height }) => [x1 / width, y1 / height, x2 / width, y2 / height];

const colour = ({ label }) => `colour-${[...label].reduce((total, each) => total + each.codePointAt(0), 0) % COLOURS}`;

function outline(detection, { width, height }) {
  const points = detection.outline.map(([x, y]) => [x / width, y / height]);
  return svg("polygon", { class: `outline ${colour(detection)}`, points });
}

const keyPoints = ({ keypoints = [] }, { width, height }) =>
  keypoints
    .filter(([, , score]) => score >= LEAST_POINT_SCORE)
    .map(([x, y]) => svg("circle", { cx: at(x / width), cy: at(y / height), r: 2.5 }));

function box(detection, preview, isLabelled) {
  const [left, top, right, bottom] = edges(detection, preview);
  const track = detection.track_id === null ? null : `#${detection.track_id}`;
  const words = [detection.label, track, detection.classes[0]?.label].filter(Boolean).join(" ");
  return svg(
    "g",
    { class: `box ${colour(detection)}` },
    svg("rect", { x: at(left), y: at(top), width: at(right - left), height: at(bottom - top) }),
    keyPoints(detection, preview),
    isLabelled && svg("text", { x: at(left), y: at(top), dx: 3, dy: top < 0.1 ? 13 : -4 }, words),
  );
}
