// Lies over a picture while a zone, a line or a mask is drawn. Its points are set by pointer or by keyboard.

import { at, unitLayer } from "../camera/overlay.js";
import { direction } from "../camera/regions.js";
import { patch, svg } from "../common/dom.js";

const CURSOR_STEP = 0.025;
const POINT_STEP = 0.01;
const MOST_CORNERS = 64;
const UNDO_STEPS = 100;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const within = (share) => Number(Math.min(Math.max(share, 0), 1).toFixed(3));

export class Sheet {
  #element = svg("svg", {
    class: "overlay sheet",
    tabindex: 0,
    role: "application",
    "aria-describedby": "region-help",
  });
  #earlier = [];
  #cursor = [0.5, 0.5];
  #selected = null;
  /** While a point is held: its `index`, the `offset` from the pointer to it, and whether it `hasMoved`. */
  #drag = null;
  #shape;
  #isNew;
  #changed;
  points = [];

  constructor(changed) {
    this.#changed = changed;
    this.#element.addEventListener("pointerdown", (event) => this.#hold(event));
    this.#element.addEventListener("pointermove", (event) => this.#move(event));
    this.#element.addEventListener("lostpointercapture", () => (this.#drag = null));
    this.#element.addEventListener("keydown", (event) => this.#press(event));
  }

  /** `shape` is `zone`, `line` or `mask`. */
  show(stage, shape, points) {
    this.#shape = shape;
    this.#isNew = points.length === 0;
    this.#earlier = [];
    this.#selected = null;
    this.#element.ariaLabel = `The ${shape}'s ${shape === "line" ? "ends" : "corners"}`;
    stage.append(this.#element);
    this.#draw(points);
    this.#element.focus({ preventScroll: true });
  }

  hide() {
    this.#drag = null;
    this.#element.remove();
  }

  get canUndo() {
    return this.#earlier.length > 0;
  }

  get hasSelection() {
    return this.#selected !== null;
  }

  undo() {
    this.#selected = null;
    if (this.canUndo) this.#draw(this.#earlier.pop());
  }

  reverse() {
    this.#selected = null;
    this.#change(this.points.toReversed());
  }

  removeSelected() {
    const points = this.points.filter((_, index) => index !== this.#selected);
    this.#selected = null;
    if (this.#element.contains(document.activeElement)) this.#element.focus({ preventScroll: true });
    this.#change(points);
  }

  #hold(event) {
    if (event.button !== 0 || !event.isPrimary) return;
    const place = this.#placeOf(event);
    const held = indexOf(event);
    this.#cursor = place.map(within);
    if (held === null && !this.#add(this.#cursor)) return;
    const index = (this.#selected = held ?? this.#selected);
    const offset = this.points[index].map((share, axis) => share - place[axis]);
    this.#drag = { index, offset, hasMoved: held === null };
    this.#element.setPointerCapture(event.pointerId);
    this.#draw(this.points);
  }

  #move(event) {
    const drag = this.#drag;
    if (!drag || !event.isPrimary || drag.index >= this.points.length) return;
    const point = this.#placeOf(event).map((share, axis) => within(share + drag.offset[axis]));
    if (drag.hasMoved) this.#draw(this.points.with(drag.index, point));
    else this.#change(this.points.with(drag.index, point));
    drag.hasMoved = true;
  }

  /** The keys act on the point that has the focus, and otherwise on the cross. */
  #press(event) {
    const index = indexOf(event);
    const arrow = ARROWS[event.key];
    const moved = (point, step) =>
      point.map((share, axis) => within(share + arrow[axis] * step * (event.shiftKey ? 4 : 1)));
    if (index !== null) this.#selected = index;
    if (arrow && index !== null) this.#change(this.points.with(index, moved(this.points[index], POINT_STEP)));
    else if (arrow) this.#cursor = moved(this.#cursor, CURSOR_STEP);
    else if (["Enter", " "].includes(event.key) && index === null) this.#add(this.#cursor);
    else if (["Delete", "Backspace"].includes(event.key) && index !== null) this.removeSelected();
    else if (event.key === "Backspace") this.undo();
    else return;
    event.preventDefault();
    this.#draw(this.points);
  }

  /** A new shape's corners are given in order. One that is there already gets the corner in its nearest side. */
  #add(point) {
    if (this.points.length >= (this.#shape === "line" ? 2 : MOST_CORNERS)) return false;
    this.#selected = this.#isNew || this.points.length < 3 ? this.points.length : nearestSide(this.points, point) + 1;
    this.#change(this.points.toSpliced(this.#selected, 0, point));
    return true;
  }

  #change(points) {
    this.#earlier = [...this.#earlier, this.points].slice(-UNDO_STEPS);
    this.#draw(points);
  }

  #placeOf({ clientX, clientY }) {
    const { left, top, width, height } = this.#element.parentNode.getBoundingClientRect();
    return [(clientX - left) / width, (clientY - top) / height];
  }

  #draw(points) {
    this.points = points;
    const isLine = this.#shape === "line";
    const { width, height } = this.#element.parentNode.getBoundingClientRect();
    const [x, y] = this.#cursor.map(at);
    const handle = ([across, down], index) =>
      svg(
        "g",
        {
          class: index === this.#selected ? "point selected" : "point",
          "data-index": index,
          tabindex: 0,
          role: "button",
          "aria-label": `${isLine ? "End" : "Corner"} ${index + 1}, ${at(across)} across and ${at(down)} down`,
        },
        svg("circle", { class: "reach", cx: at(across), cy: at(down), r: 16 }),
        svg("circle", { cx: at(across), cy: at(down), r: 6 }),
      );
    patch(
      this.#element,
      unitLayer(svg(isLine ? "polyline" : "polygon", { class: this.#shape, points })),
      svg("g", {}, isLine && points.length === 2 && direction(points, width / height)),
      svg("svg", { class: "cursor", x, y }, svg("path", { d: "M-10 0H10M0 -10V10" })),
      points.map(handle),
    );
    this.#changed();
  }
}

function indexOf({ target }) {
  const handle = target.closest(".point");
  return handle && Number(handle.dataset.index);
}

/** The index of the corner at which that side starts. */
function nearestSide(corners, [x, y]) {
  const distances = corners.map(([x1, y1], index) => {
    const [x2, y2] = corners[(index + 1) % corners.length];
    const [dx, dy] = [x2 - x1, y2 - y1];
    const along = Math.min(Math.max(((x - x1) * dx + (y - y1) * dy) / (dx * dx + dy * dy || 1), 0), 1);
    return Math.hypot(x - x1 - along * dx, y - y1 - along * dy);
  });
  return distances.indexOf(Math.min(...distances));
}
