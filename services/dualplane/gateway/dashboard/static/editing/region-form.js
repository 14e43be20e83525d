// The form that draws or edits a zone, a line or a mask. Of one that is there, it sends only what was changed.

import { byId, patch } from "../common/dom.js";
import { EDIT_TIMEOUT_S, call, cameraPath } from "../common/gateway.js";
import { fill, onSlowSubmit, showFor } from "./forms.js";
import { Sheet } from "./sheet.js";

export const shapeOf = (kind) => kind.slice(0, -1);

/** As the site file has it, such as `90s` or `5min`. */
export function durationText(seconds) {
  if (!seconds) return null;
  return seconds % 3600 === 0 ? `${seconds / 3600}h` : seconds % 60 === 0 ? `${seconds / 60}min` : `${seconds}s`;
}

function labelsIn(text) {
  const labels = [...new Set(text.split(/[,;]/).map((label) => label.trim()))].filter(Boolean);
  return labels.some((label) => /^(all|\*)$/i.test(label)) ? [] : labels;
}

/** A bare number is seconds, and 0 is none. The gateway reads those with a unit. */
const durationIn = (text) => (/^[\d.]*$/.test(text) && !isNaN(text) ? Number(text) || null : text);

/** By key, what the gateway is sent for the text in its field. */
const READERS = {
  labels: labelsIn,
  dwell: durationIn,
  cooldown: durationIn,
  schedule: (text) => (/^(always)?$/i.test(text) ? null : text),
  only: (text) => text || null,
};

export class RegionForm {
  #form = byId("region-form");
  #sheet = new Sheet(() => this.#afterDrawing());
  #changed;
  #ended;
  /** While it is open: the `stream`, the `kind` of region, and unless that is new its `name` and first `points`. */
  editing = null;

  /** `saved` is awaited after a change, and `ended` is called with `editing` once the form has closed. */
  constructor(saved, ended) {
    const buttons = this.#form.elements;
    this.#ended = ended;
    buttons.undo.onclick = () => this.#sheet.undo();
    buttons.drop.onclick = () => this.#sheet.removeSelected();
    buttons.reverse.onclick = () => this.#sheet.reverse();
    buttons.cancel.onclick = () => this.stop();
    onSlowSubmit(this.#form, async (fields, { signal }) => {
      await this.#save(fields, signal);
      await saved();
      if (!signal.aborted) this.stop();
    });
  }

  /** `kind` is `zones`, `lines` or `masks`. Without a `name`, the region is new. */
  start(picture, camera, kind, name = null) {
    const region = name === null ? { points: [], labels: [] } : camera[kind][name];
    const shape = shapeOf(kind);
    this.editing = { stream: picture.stream, kind, name, points: region.points };
    this.#changed = fill(this.#form, {
      labels: region.labels.join(", "),
      dwell: durationText(region.dwell),
      cooldown: durationText(region.cooldown),
      schedule: region.schedule?.join("; "),
      only: region.only,
    });
    const isInFile = name !== null && camera.origins[kind][name] !== "drawn";
    showFor(this.#form, shape, name === null && "new", isInFile && "file");
    patch(byId("region-title"), name === null ? `New ${shape}` : `Edit the ${shape} “${name}”`);
    const { timezone } = camera;
    patch(byId("schedule-zone"), timezone ? `Times are in ${timezone}.` : "It needs a timezone in the site file.");
    patch(this.#form.elements.save, `Save ${shape}`);
    this.#form.hidden = false;
    this.#sheet.show(picture.stage, shape, region.points);
  }

  stop() {
    const { editing } = this;
    if (!editing) return;
    this.editing = null;
    this.#form.reset();
    this.#form.hidden = true;
    this.#sheet.hide();
    this.#ended(editing);
  }

  #save(fields, signal) {
    const { stream, kind, name } = this.editing;
    const { points } = this.#sheet;
    if (kind === "lines" && points.length < 2) throw new Error("A line needs two ends; click them on the picture.");
    if (kind !== "lines" && points.length < 3) {
      throw new Error(`A ${shapeOf(kind)} needs three corners or more; click them on the picture.`);
    }
    const body = Object.fromEntries(this.#changed().map((key) => [key, READERS[key](fields[key].value.trim())]));
    if (points !== this.editing.points) body.points = points;
    const request = { signal, timeoutS: EDIT_TIMEOUT_S };
    if (name !== null) return call("PATCH", cameraPath(stream, kind, name), { ...request, body });
    return call("POST", cameraPath(stream, kind), { ...request, body: { ...body, name: fields.region.value.trim() } });
  }

  #afterDrawing() {
    this.#form.elements.undo.disabled = !this.#sheet.canUndo;
    this.#form.elements.drop.disabled = !this.#sheet.hasSelection;
    this.#form.dispatchEvent(new Event("input")); // The points are part of the form, so its error may be out of date.
  }
}
