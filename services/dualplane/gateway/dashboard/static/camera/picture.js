// One stream's newest frame with its overlay. A frame that is no longer new says how old it is.

import { h, patch, svg } from "../common/dom.js";
import { duration } from "../common/format.js";
import { whyNoFrames } from "../common/health.js";
import { extendTrails, overlay } from "./overlay.js";
import { regionsOverlay } from "./regions.js";

const FRESH_S = 5;
const FRESH_FRAMES = 2; // A slow camera's picture is not old while the next is not due.
const USUAL_RATIO = 16 / 9;

export class Picture {
  #canvas = h("canvas", { "aria-hidden": "true" });
  #regionsOverlay = svg("svg", { class: "overlay", "aria-hidden": "true" });
  #overlay = svg("svg", { class: "overlay", "aria-hidden": "true" });
  #note = h("span", { class: "note" });
  #trails = new Map();
  #preview = null;
  #regions = null;
  #activity = {};
  #shownAt = null;
  #decoding = false;
  #next = null;
  #whyNoFrames = null;
  #freshS = FRESH_S;

  constructor(stream) {
    this.stream = stream;
    this.stage = h("span", { class: "stage", hidden: true }, this.#canvas, this.#regionsOverlay, this.#overlay);
    this.element = h("span", { class: "picture" }, this.stage, this.#note);
  }

  /** Of the frames that come while one is decoded, only the newest is shown. */
  async show(preview, jpeg) {
    this.#next = [preview, jpeg];
    if (this.#decoding) return;
    this.#decoding = true;
    try {
      while (this.#next) {
        const [newest, image] = this.#next;
        this.#next = null;
        this.#draw(newest, await createImageBitmap(image));
      }
    } finally {
      this.#decoding = false;
    }
  }

  /** Nothing in it waits, so the frame and its boxes reach the screen together. */
  #draw(preview, bitmap) {
    Object.assign(this.#canvas, { width: bitmap.width, height: bitmap.height });
    this.#canvas.getContext("2d").drawImage(bitmap, 0, 0);
    bitmap.close();
    if (this.#ageS > this.#freshS) this.#trails.clear();
    this.#trails = extendTrails(this.#trails, preview);
    patch(this.#overlay, overlay(preview, this.#trails));
    this.#preview = preview;
    this.#drawRegions();
    this.#shownAt = Date.now() - 1000 * preview.age_s;
    this.#annotate();
  }

  update(stream, session) {
    this.#whyNoFrames = whyNoFrames(stream, session);
    this.#freshS = Math.max(FRESH_S, stream.fps > 0 ? FRESH_FRAMES / stream.fps : 0);
    this.#annotate();
  }

  /** Takes `{occupied: {zone: n}, crossings: {line: {left_to_right, right_to_left}}}`. */
  showActivity(activity) {
    this.#activity = activity;
    this.#drawRegions();
  }

  /** From now on these are drawn, at once, in place of the `zones`, `lines` and `masks` that come with a frame. */
  showRegions(regions) {
    this.#regions = regions;
    this.#drawRegions();
  }

  #drawRegions() {
    const regions = this.#regions ?? this.#preview;
    if (!regions) return;
    const ratio = this.#preview ? this.#preview.width / this.#preview.height : USUAL_RATIO;
    patch(this.#regionsOverlay, regionsOverlay(regions, ratio, this.#activity));
    this.stage.style.setProperty("--ratio", ratio);
    this.stage.hidden = false;
  }

  #annotate() {
    const isOld = this.#ageS > this.#freshS;
    const age = this.#shownAt && `${duration(this.#ageS)} old`;
    patch(this.#note, isOld && ([this.#whyNoFrames, age].filter(Boolean).join(" · ") || "Waiting for a frame"));
    this.element.classList.toggle("old", isOld);
  }

  get #ageS() {
    return (Date.now() - this.#shownAt) / 1000;
  }
}
