// An event's picture, with its box. It needs the token, so it is fetched, and only once it is about to be seen.

import { at } from "../camera/overlay.js";
import { h, patch, svg } from "../common/dom.js";
import { GatewayError, clusterNow, token } from "../common/gateway.js";

const AT_ONCE = 3; // A browser has six connections to a host, and the status needs one.
const ON_ITS_WAY_S = 60; // A picture may reach the history after its event.
const CATCHING_UP = "catching up"; // After an outage even an old one may, and the refusal then says so.
const WAIT_S = 5;
const TIMEOUT_MS = 30_000;
const RETRY_MS = 3000;

const pictures = new WeakMap(); // By their elements.
const inSight = new Set();
const observer = new IntersectionObserver(noteVisibility, { rootMargin: "200px" });
let fetching = 0;

export class EventPicture {
  #image = h("img", { alt: "" });
  #stage = h("span", { class: "stage", hidden: true }, this.#image);
  #note = h("span", { class: "note" });
  #isDropped = false;
  #event;
  /** Whether it waits for its turn to be fetched. */
  isDue = true;

  constructor(event) {
    this.#event = event;
    this.element = h("span", { class: "picture event-picture" }, this.#stage, this.#note);
    if (!event.picture) {
      patch(this.#note, event.muted ? "No picture in a cool-down" : "No picture");
      return;
    }
    if (event.box && event.width) this.#stage.append(box(event));
    pictures.set(this.element, this);
    observer.observe(this.element);
  }

  /** Gives back its memory. */
  drop() {
    this.#isDropped = true;
    observer.unobserve(this.element);
    inSight.delete(this);
    URL.revokeObjectURL(this.#image.src);
  }

  async fetch() {
    const { stream, picture, captured_at: capturedAt } = this.#event;
    const mayYetCome = clusterNow() - capturedAt < ON_ITS_WAY_S;
    this.isDue = false;
    try {
      const jpeg = await download(stream.split("/")[0], picture, mayYetCome ? WAIT_S : 0);
      if (!this.#isDropped) await this.#show(jpeg);
    } catch ({ status, message }) {
      const isGone = status === 403 || (status === 404 && !mayYetCome && !message.includes(CATCHING_UP));
      patch(this.#note, isGone ? "The picture is not kept" : "Waiting for the picture");
      if (!isGone) setTimeout(() => this.#retry(), RETRY_MS);
    }
  }

  async #show(jpeg) {
    URL.revokeObjectURL(this.#image.src);
    this.#image.src = URL.createObjectURL(jpeg);
    await this.#image.decode();
    this.#stage.style.setProperty("--ratio", this.#image.naturalWidth / this.#image.naturalHeight);
    this.#stage.hidden = false;
    patch(this.#note);
  }

  #retry() {
    this.isDue = true;
    fetchDue();
  }
}

async function download(tenant, id, waitS) {
  const response = await fetch(`v1/pictures/${encodeURIComponent(tenant)}/${encodeURIComponent(id)}?wait_s=${waitS}`, {
    headers: { Authorization: `Bearer ${token.get()}` },
    cache: "no-store", // It must not stay on this machine's disk after logging out.
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (!response.ok) throw new GatewayError(response.status, await response.text());
  return response.blob();
}

function noteVisibility(entries) {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting && target.isConnected) inSight.add(pictures.get(target));
    else inSight.delete(pictures.get(target));
  }
  fetchDue();
}

function fetchDue() {
  for (const picture of inSight) {
    if (fetching >= AT_ONCE) return;
    if (!picture.isDue) continue;
    fetching += 1;
    picture.fetch().finally(() => {
      fetching -= 1;
      fetchDue();
    });
  }
}

/** That of a `leave` is where the object was last seen, so it may be empty by now. */
function box({ type, box: [x1, y1, x2, y2], width, height }) {
  const place = { x: at(x1 / width), y: at(y1 / height), width: at((x2 - x1) / width), height: at((y2 - y1) / height) };
  return svg(
    "svg",
    { class: "overlay", "aria-hidden": "true" },
    svg("rect", { class: `event-box${type === "leave" ? " last-seen" : ""}`, ...place }),
  );
}
