// One camera in the grid.

import { Picture } from "../camera/picture.js";
import { h, patch } from "../common/dom.js";
import { rate, shortName } from "../common/format.js";
import { latencyMeter, latencyText, row, sinceText, state } from "../common/parts.js";

export class Tile {
  #caption = h("div", { class: "caption" });
  #open;

  constructor(name, open) {
    this.#open = () => open(name);
    this.picture = new Picture(name);
    this.element = h("li", {}, this.picture.element, this.#caption);
  }

  update(stream, session) {
    const place = stream.moving_to ? `moving to ${stream.moving_to}` : (stream.worker ?? "no worker");
    const name = h("button", { class: "name", title: stream.name, onclick: this.#open }, shortName(stream.name));
    const note = sinceText(stream) ?? latencyText(stream) ?? "\u00a0";
    this.element.className = `tile card is-${stream.tone}`;
    this.picture.update(stream, session);
    patch(
      this.#caption,
      row(name, state(stream.tone, stream.word)),
      h("div", { class: "quiet" }, row(place, `${rate(stream.fps)} fps`), row(note)),
      latencyMeter(stream),
    );
  }
}
