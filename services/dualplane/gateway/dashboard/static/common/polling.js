// Keeps the status current while the tab is visible, and says plainly when it is not current.

import { byId, patch } from "./dom.js";
import { call, clusterNow } from "./gateway.js";
import { logOut } from "./login.js";
import { when } from "./parts.js";

const PERIOD_MS = 1000;
const MS_PER_STREAM = 5; // A large cluster's status costs the gateway more, so it is asked less often.
const FRESH_MS = 10_000;

export class Polling {
  #show;
  #heardAt = null;
  #last = null; // The last status, as it is shown if no other comes.
  #hurried = false;
  #wake = () => {};

  constructor(show) {
    this.#show = show;
    document.addEventListener("visibilitychange", () => this.refresh());
  }

  refresh() {
    this.#hurried = true;
    this.#wake();
  }

  async run() {
    for (;;) {
      this.#hurried = false;
      const pauseMs = document.hidden ? FRESH_MS : await this.#poll();
      if (this.#hurried) continue;
      await new Promise((resolve) => {
        this.#wake = resolve;
        setTimeout(resolve, pauseMs);
      });
    }
  }

  async #poll() {
    if (Date.now() - this.#heardAt > FRESH_MS && byId("lost").hidden) showLink("warn", "Connecting");
    let status;
    try {
      status = await call("GET", "v1/status");
    } catch (error) {
      if (error.status === 401) logOut("The token was revoked. Log in with another.");
      const age = this.#last ? ` Nothing here is live: it is as of ${when(this.#last.stale_since)}.` : "";
      showLink("bad", "Offline", `Lost the gateway.${age} Trying again.`);
      if (this.#last) this.#render(this.#last);
      return PERIOD_MS;
    }
    this.#heardAt = Date.now();
    this.#last = { ...status, stale_since: status.stale_since ?? clusterNow() };
    if (status.stale_since) {
      const age = `These figures are old: they are as of ${when(status.stale_since)}.`;
      showLink("bad", "Not live", `The gateway cannot hear the cluster. ${age}`);
    } else showLink("good", "Live");
    this.#render(status);
    return Math.max(PERIOD_MS, status.streams.length * MS_PER_STREAM);
  }

  #render(status) {
    try {
      this.#show(status);
    } catch (error) {
      reportError(error);
      showLink("bad", "Not live", "This page cannot show the gateway's answer. Load it again.");
    }
  }
}

function showLink(tone, word, warning = null) {
  byId("link").className = `state ${tone}`;
  patch(byId("link"), word);
  patch(byId("lost"), warning);
  byId("lost").hidden = !warning;
  document.body.classList.toggle("stale", tone !== "good");
}
