// Tells the gateway which pictures are on screen, and hands them their frames. With none, the socket is closed.

import { token } from "../common/gateway.js";

const MAX_WATCHED = 32;
const MAX_LARGE = 4;
const BEAT_MS = 3000;
// A browser does not tell a page why its socket was refused.
const NO_SOCKET = "No connection for pictures. Close some dashboards, or let your proxy pass WebSocket.";

export class Previews {
  #pictures = new Map(); // Those on screen, each with the size that suits it.
  #asked = new Map();
  #socket = null;
  #only = null;
  /** Why no pictures come, or null. */
  failure = null;

  constructor() {
    document.addEventListener("visibilitychange", () => this.#reconcile());
    setInterval(() => this.#beat(), BEAT_MS);
  }

  /** With a size of null, the picture has left the screen. */
  want(picture, size) {
    if (size) this.#pictures.set(picture, size);
    else this.#pictures.delete(picture);
    this.#reconcile();
  }

  /** While this picture covers the others, they get no frames. Null ends that. */
  only(picture) {
    // Asked for anew, a stream's last frame comes at once, with its regions as they are now.
    for (const each of [this.#only, picture]) if (this.#asked.has(each?.stream)) this.#asked.set(each.stream, "anew");
    this.#only = picture;
    this.#reconcile();
  }

  #wanted() {
    if (document.hidden) return new Map();
    if (this.#only) return new Map([[this.#only.stream, "large"]]);
    const shown = [...this.#pictures].slice(0, MAX_WATCHED);
    return new Map(shown.map(([picture, size]) => [picture.stream, shown.length > MAX_LARGE ? "small" : size]));
  }

  #reconcile() {
    const wanted = this.#wanted();
    if (document.hidden) this.#socket?.close();
    else if (wanted.size && !this.#socket) this.#connect();
    if (this.#socket?.readyState !== WebSocket.OPEN) return;
    // First what is let go, so that the gateway's limits hold at every step.
    for (const [stream, size] of this.#asked) if (wanted.get(stream) !== size) this.#send({ stream, size: null });
    for (const [stream, size] of wanted) if (this.#asked.get(stream) !== size) this.#send({ stream, size });
    this.#asked = wanted;
  }

  #beat() {
    if (this.#socket?.readyState === WebSocket.OPEN) {
      if (this.#asked.size) this.#send({});
      else this.#socket.close();
    }
    this.#reconcile();
  }

  #connect() {
    const url = new URL("dashboard/api/previews", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = new WebSocket(url, ["dualplane", token.get()]);
    socket.binaryType = "arraybuffer";
    socket.onopen = () => {
      this.failure = null;
      this.#reconcile();
    };
    socket.onerror = () => (this.failure = document.hidden ? null : NO_SOCKET);
    socket.onmessage = ({ data }) => this.#receive(data);
    socket.onclose = () => (this.#socket = null); // The next beat connects again.
    this.#socket = socket;
    this.#asked = new Map();
  }

  #send(wish) {
    this.#socket.send(JSON.stringify(wish));
  }

  #receive(data) {
    const end = 4 + new DataView(data).getUint32(0);
    const preview = JSON.parse(new TextDecoder().decode(data.slice(4, end)));
    const jpeg = new Blob([data.slice(end)], { type: "image/jpeg" });
    for (const picture of new Set([...this.#pictures.keys(), this.#only])) {
      if (picture?.stream === preview.stream) picture.show(preview, jpeg);
    }
  }
}
