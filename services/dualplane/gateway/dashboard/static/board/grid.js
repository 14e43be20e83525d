// The cameras, a page at a time. Only that page is in the DOM, and only its visible tiles get frames.

import { go } from "../common/address.js";
import { byId, h, patch } from "../common/dom.js";
import { count, plain } from "../common/format.js";
import { worstFirst } from "../common/health.js";
import { Tile } from "./tile.js";

const PAGE_TILES = 24;
const FEW_TILES = 4;
const SOME_TILES = 9;
const LARGE_FROM_PX = 400;

export class Grid {
  #streams = null;
  #tiles = new Map();
  #page = 0;
  #onScreen = new Set();
  #observer = new IntersectionObserver((entries) => this.#noteVisibility(entries));
  #session;
  #previews;
  #open;

  constructor(session, previews, open) {
    this.#session = session;
    this.#previews = previews;
    this.#open = open;
    byId("filter").oninput = () =>
      go({ view: "cameras", filters: { filter: byId("filter").value } }, { replace: true });
  }

  update(streams) {
    this.#streams = streams;
    this.#render();
  }

  /** Takes the address's `filter` and `page`. */
  show({ filter = "", page }) {
    if (byId("filter").value !== filter) byId("filter").value = filter;
    this.#page = Math.max(parseInt(page) || 1, 1) - 1;
    if (this.#streams) this.#render();
  }

  #render() {
    const words = plain(byId("filter").value).split(/\s+/);
    const matching = this.#streams.filter((stream) => matches(stream, words));
    const pages = Math.max(Math.ceil(matching.length / PAGE_TILES), 1);
    this.#page = Math.min(this.#page, pages - 1);
    const first = this.#page * PAGE_TILES;
    const ordered = pages > 1 ? worstFirst(matching) : matching; // Where all are in sight, none need jump about.
    const shown = ordered.slice(first, first + PAGE_TILES);
    this.#layOut(shown);
    this.#askForFrames();
    const step = (word, page) =>
      h("button", { disabled: page < 0 || page >= pages, onclick: () => this.#leafTo(page) }, word);
    const position = h("span", {}, `${first + 1}–${first + shown.length} of ${count(matching.length)}`);
    patch(byId("pager"), pages > 1 && [step("Previous", this.#page - 1), position, step("Next", this.#page + 1)]);
    patch(byId("cameras-note"), shown.length ? this.#previews.failure : this.#whyEmpty());
  }

  #leafTo(page) {
    go({ view: "cameras", filters: { filter: byId("filter").value, page: page && page + 1 } });
    byId("cameras").scrollIntoView();
  }

  #whyEmpty() {
    if (this.#streams.length) return "No camera matches the filter.";
    return `No cameras yet.${this.#session.may_edit ? " Add one here, or apply a site file." : ""}`;
  }

  #layOut(streams) {
    const list = byId("tiles");
    const names = new Set(streams.map((stream) => stream.name));
    for (const name of this.#tiles.keys()) if (!names.has(name)) this.#remove(name);
    list.className = streams.length <= FEW_TILES ? "few" : streams.length <= SOME_TILES ? "some" : "";
    const focused = list.querySelector(":focus");
    streams.forEach((stream, index) => {
      const tile = this.#tiles.get(stream.name) ?? this.#add(stream.name);
      tile.update(stream, this.#session);
      if (list.children[index] !== tile.element) list.insertBefore(tile.element, list.children[index] ?? null);
    });
    focused?.focus({ preventScroll: true }); // Moving an element takes its focus away.
  }

  #add(name) {
    const tile = new Tile(name, this.#open);
    this.#tiles.set(name, tile);
    this.#observer.observe(tile.element);
    return tile;
  }

  #remove(name) {
    const { element, picture } = this.#tiles.get(name);
    this.#tiles.delete(name);
    this.#observer.unobserve(element);
    this.#onScreen.delete(element);
    this.#previews.want(picture, null);
    element.remove();
  }

  #noteVisibility(entries) {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting && target.isConnected) this.#onScreen.add(target);
      else this.#onScreen.delete(target);
    }
    this.#askForFrames();
  }

  #askForFrames() {
    if (!this.#session.may_watch) return;
    for (const { element, picture } of this.#tiles.values()) {
      const size = element.clientWidth >= LARGE_FROM_PX ? "large" : "small";
      this.#previews.want(picture, this.#onScreen.has(element) ? size : null);
    }
  }
}

function matches(stream, words) {
  const text = plain([stream.name, stream.model, stream.word].join(" "));
  const worker = plain(stream.worker ?? ""); // As a whole, or worker-1 would also find worker-10's.
  return words.every((word) => text.includes(word) || word === worker);
}
