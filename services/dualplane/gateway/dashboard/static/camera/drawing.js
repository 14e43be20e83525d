// Draws a zone on a picture, by pointer or by keyboard.

import { byId, onSubmit, patch, svg } from "../common/dom.js";
import { EDIT_TIMEOUT_S, call, streamPath } from "../common/gateway.js";
import { at, unitLayer } from "./overlay.js";

const STEP = 0.025;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const within = (share) => Number(Math.min(Math.max(share, 0), 1).toFixed(3));

export class Drawing {
  #form = byId("zone-form");
  #sheet = svg("svg", {
    class: "overlay sheet",
    tabindex: 0,
    role: "application",
    "aria-label": "The zone's corners",
    "aria-describedby": "zone-help",
  });
  #corners = [];
  #cursor = [0.5, 0.5];
  #stream = null;
  #ended;

  /** `ended` is called once the zone is saved or given up. */
  constructor(ended) {
    this.#ended = ended;
    this.#sheet.addEventListener("click", (event) => this.#click(event));
    this.#sheet.addEventListener("keydown", (event) => this.#press(event));
    this.#form.elements.undo.onclick = () => this.#setCorners(this.#corners.slice(0, -1));
    this.#form.elements.cancel.onclick = () => this.stop();
    onSubmit(this.#form, (fields) => this.#save(fields));
  }

  get isActive() {
    return this.#stream !== null;
  }

  start(picture) {
    this.#stream = picture.stream;
    this.#form.hidden = false;
    picture.stage.append(this.#sheet);
    this.#setCorners([]);
    this.#sheet.focus();
  }

  stop() {
    if (!this.isActive) return;
    this.#stream = null;
    this.#form.reset();
    this.#form.hidden = true;
    this.#sheet.remove();
    this.#ended();
  }

  async #save(fields) {
    if (this.#corners.length < 3) throw new Error("A zone needs three corners or more; click them on the picture.");
    const labels = fields.labels.value.split(",").map((label) => label.trim());
    const body = { name: fields.zone.value.trim(), labels: labels.filter(Boolean), points: this.#corners };
    await call("POST", `dashboard/api/cameras/${streamPath(this.#stream)}/zones`, { body, timeoutS: EDIT_TIMEOUT_S });
    this.stop();
  }

  #click({ clientX, clientY }) {
    const { left, top, width, height } = this.#sheet.parentNode.getBoundingClientRect();
    this.#cursor = [within((clientX - left) / width), within((clientY - top) / height)];
    this.#setCorners([...this.#corners, this.#cursor]);
  }

  #press(event) {
    const arrow = ARROWS[event.key];
    const step = event.shiftKey ? 4 * STEP : STEP;
    if (arrow) this.#cursor = this.#cursor.map((share, axis) => within(share + arrow[axis] * step));
    else if (event.key === "Enter" || event.key === " ") this.#corners.push(this.#cursor);
    else if (event.key === "Backspace") this.#corners.pop();
    else return;
    event.preventDefault();
    this.#setCorners(this.#corners);
  }

  #setCorners(corners) {
    this.#corners = corners;
    const [x, y] = this.#cursor.map(at);
    patch(
      this.#sheet,
      unitLayer(svg("polygon", { class: "zone", points: corners })),
      svg("svg", { class: "cursor", x, y }, svg("path", { d: "M-10 0H10M0 -10V10" })),
      corners.map(([across, down]) => svg("circle", { cx: at(across), cy: at(down), r: 4 })),
    );
  }
}
