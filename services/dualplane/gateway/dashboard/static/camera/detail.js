// One camera up close, in a dialog.

import { facts } from "../board/facts.js";
import { byId, patch } from "../common/dom.js";
import { shortName } from "../common/format.js";
import { EDIT_TIMEOUT_S, call, cameraPath, streamPath } from "../common/gateway.js";
import { state } from "../common/parts.js";
import { CameraForm } from "../editing/camera-form.js";
import { SLOW_TIMEOUT_S } from "../editing/forms.js";
import { ask, withdrawQuestion } from "../editing/question.js";
import { RegionForm, shapeOf } from "../editing/region-form.js";
import { Picture } from "./picture.js";
import { openerId, settings } from "./settings.js";

export class Detail {
  #dialog = byId("detail");
  #regionForm = new RegionForm(
    () => this.#afterEdit(),
    (edited) => this.#afterDrawing(edited),
  );
  #cameraForm;
  #streams = [];
  /** While it is open: its `name` and `picture`, and what was fetched of it. */
  #shown = null;
  #session;
  #previews;
  #refresh;

  /** `closed` is called when the dialog has closed, whoever closed it. */
  constructor(session, previews, refresh, closed) {
    this.#session = session;
    this.#previews = previews;
    this.#refresh = refresh;
    this.#cameraForm = new CameraForm(session.catalog, () => this.#afterEdit());
    this.#dialog.querySelector(".close").onclick = () => this.#dialog.close();
    // The key too, since a browser lets a page refuse only one request to close in a row.
    document.addEventListener("keydown", (event) => event.key === "Escape" && this.#endOnlyTheDrawing(event));
    this.#dialog.addEventListener("cancel", (event) => this.#endOnlyTheDrawing(event));
    this.#dialog.addEventListener("close", () => {
      if (this.#dialog.open) return; // The event comes late, and another camera was opened meanwhile.
      this.#shown = null;
      this.#stopEditing();
      previews.only(null);
      closed();
    });
  }

  open(name) {
    const picture = new Picture(name);
    this.#stopEditing();
    this.#shown = { name, picture, camera: null, explanation: null, isFetching: false, edits: 0 };
    byId("detail-picture").replaceChildren(picture.element);
    patch(byId("detail-title"), shortName(name));
    this.update(this.#streams);
    this.#dialog.showModal();
    if (this.#session.may_watch) this.#previews.only(picture);
  }

  close() {
    this.#dialog.close();
  }

  /** That of the open camera, or undefined. Its `stream` is the camera's name. */
  get picture() {
    return this.#shown?.picture;
  }

  update(streams) {
    this.#streams = streams;
    if (!this.#shown) return;
    this.#render();
    if (this.#stream) this.#fetch(this.#shown);
  }

  get #stream() {
    return this.#streams.find((stream) => stream.name === this.#shown?.name);
  }

  async #fetch(shown) {
    if (shown.isFetching) return;
    shown.isFetching = true;
    if (this.#session.may_watch) await this.#fetchCamera(shown);
    shown.explanation = await renewed(`v1/streams/${streamPath(shown.name)}/explanation`, shown.explanation);
    shown.isFetching = false;
    if (shown === this.#shown) this.#render();
  }

  async #fetchCamera(shown) {
    const { edits } = shown;
    const camera = await renewed(cameraPath(shown.name), shown.camera);
    if (edits === shown.edits) shown.camera = camera; // Otherwise it may be from before an edit.
    if (shown === this.#shown) this.#render();
  }

  #render() {
    const stream = this.#stream;
    const { picture, camera, explanation } = this.#shown;
    const { editing } = this.#regionForm;
    if (stream) picture.update(stream, this.#session);
    if (camera) picture.showRegions(editing ? without(camera, editing) : camera);
    patch(byId("detail-state"), stream ? state(stream.tone, stream.word) : state("idle", "Not in the cluster"));
    patch(byId("detail-facts"), stream && facts(stream, camera, explanation));
    this.#dialog.classList.toggle("is-drawing", editing !== null);
    const actions = this.#session.may_edit ? this.#actions() : null;
    patch(byId("detail-settings"), stream && camera && settings(camera, actions));
  }

  #actions() {
    const { name, picture, camera } = this.#shown;
    const deleting = (path) => async () => {
      await call("DELETE", path, { timeoutS: SLOW_TIMEOUT_S });
      await this.#afterEdit();
    };
    return {
      edit: () => this.#cameraForm.open(name, camera),
      draw: (kind, region) => {
        this.#regionForm.start(picture, camera, kind, region);
        this.#render();
        this.#dialog.scrollTo(0, 0);
      },
      erase: (kind, region) =>
        ask({
          title: `Remove the ${shapeOf(kind)} “${region}”?`,
          text: AFTER_REMOVAL[kind],
          verb: `Remove ${shapeOf(kind)}`,
          action: deleting(cameraPath(name, kind, region)),
        }),
      revert: (...region) =>
        ask({
          title: `Revert ${region.length ? `the ${shapeOf(region[0])} “${region[1]}”` : "the settings"}?`,
          text: "What was edited here is discarded, and the site file's values apply again.",
          verb: "Revert",
          action: deleting(cameraPath(name, ...region, "edits")),
        }),
      remove: () => this.#askToRemove(name, camera.has_source ? "camera" : "stream"),
    };
  }

  #askToRemove(name, noun) {
    const action = async () => {
      await call("DELETE", `v1/streams/${streamPath(name)}`, { timeoutS: EDIT_TIMEOUT_S });
      this.#refresh();
      if (this.#shown?.name === name) this.close();
    };
    const title = `Remove the ${noun} “${shortName(name)}”?`;
    ask({ title, text: AFTER_REMOVAL[noun], verb: `Remove ${noun}`, action });
  }

  async #afterEdit() {
    this.#refresh();
    if (!this.#shown) return;
    this.#shown.edits += 1;
    await this.#fetchCamera(this.#shown);
  }

  #afterDrawing({ kind, name }) {
    if (!this.#shown) return;
    this.#render();
    byId(openerId(kind, name))?.focus({ preventScroll: true });
  }

  #endOnlyTheDrawing(event) {
    if (this.#regionForm.editing || (event.repeat && this.#dialog.open)) event.preventDefault();
    this.#regionForm.stop();
  }

  #stopEditing() {
    this.#regionForm.stop();
    this.#cameraForm.close();
    withdrawQuestion();
  }
}

const AFTER_REMOVAL = {
  zones: "It gives no more events, and the visits in it end now.",
  lines: "Its crossings are no longer counted.",
  masks: "What it hides is seen again, and can raise alarms.",
  camera: "It is no longer watched. Its settings, zones, lines and masks are lost.",
  stream: "Its zones, lines and masks are lost. Stop its producer first, or that may make the stream again.",
};

/** If it fails so will the status, which says so. */
const renewed = (path, old) => call("GET", path).catch(() => old);

/** The region that is being edited is drawn by its form. */
const without = (camera, { kind, name }) => ({
  ...camera,
  [kind]: Object.fromEntries(Object.entries(camera[kind]).filter(([other]) => other !== name)),
});
