// One camera up close, in a dialog.

import { facts } from "../board/facts.js";
import { byId, h, patch } from "../common/dom.js";
import { shortName } from "../common/format.js";
import { EDIT_TIMEOUT_S, call, streamPath } from "../common/gateway.js";
import { state } from "../common/parts.js";
import { Drawing } from "./drawing.js";
import { Picture } from "./picture.js";
import { settings } from "./settings.js";

export class Detail {
  #dialog = byId("detail");
  #drawing = new Drawing(() => this.#afterDrawing());
  #streams = [];
  /** While it is open: its `name` and `picture`, what was fetched of it, and why the last change failed. */
  #shown = null;
  #session;
  #previews;
  #refresh;

  /** `closed` is called when the dialog has closed, whoever closed it. */
  constructor(session, previews, refresh, closed = () => {}) {
    this.#session = session;
    this.#previews = previews;
    this.#refresh = refresh;
    this.#dialog.querySelector(".close").onclick = () => this.#dialog.close();
    this.#dialog.addEventListener("close", () => {
      if (this.#dialog.open) return; // The event comes late, and another camera was opened meanwhile.
      this.#shown = null;
      this.#drawing.stop();
      previews.only(null);
      closed();
    });
  }

  open(name) {
    const picture = new Picture(name);
    this.#shown = { name, picture, camera: null, explanation: null, refusal: null, isFetching: false };
    this.#drawing.stop();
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
    // If one fails so will the status, which says so.
    const renewed = (route, old) => call("GET", route).catch(() => old);
    const path = streamPath(shown.name);
    if (this.#session.may_watch) shown.camera = await renewed(`dashboard/api/cameras/${path}`, shown.camera);
    shown.explanation = await renewed(`v1/streams/${path}/explanation`, shown.explanation);
    shown.isFetching = false;
    if (shown === this.#shown) this.#render();
  }

  #render() {
    const stream = this.#stream;
    const { picture, camera, explanation, refusal } = this.#shown;
    if (stream) picture.update(stream, this.#session);
    patch(byId("detail-state"), stream ? state(stream.tone, stream.word) : state("idle", "Not in the cluster"));
    patch(byId("detail-facts"), stream && facts(stream, camera, explanation));
    byId("detail-settings").hidden = this.#drawing.isActive;
    patch(
      byId("detail-settings"),
      h("p", { class: "error", role: "alert" }, refusal),
      stream && camera && settings(camera, this.#session.may_edit ? this.#actions() : null),
    );
  }

  #actions() {
    const { name, picture } = this.#shown;
    return {
      draw: () => {
        this.#shown.refusal = picture.stage.hidden ? "There is no picture to draw on yet." : null;
        if (!picture.stage.hidden) this.#drawing.start(picture);
        this.#render();
      },
      erase: (zone) => this.#delete(`dashboard/api/cameras/${streamPath(name)}/zones/${encodeURIComponent(zone)}`),
      remove: async () => {
        if (!confirm(`Remove the camera ${shortName(name)}, with its zones?`)) return;
        if (await this.#delete(`v1/streams/${streamPath(name)}`)) this.#dialog.close();
      },
    };
  }

  async #delete(path) {
    const shown = this.#shown;
    shown.refusal = await call("DELETE", path, { timeoutS: EDIT_TIMEOUT_S }).then(
      () => null,
      (error) => error.message,
    );
    this.#refresh();
    return !shown.refusal;
  }

  #afterDrawing() {
    this.update(this.#streams);
    byId("draw-zone")?.focus();
  }
}
