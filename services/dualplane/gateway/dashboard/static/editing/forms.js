// Forms whose work may take long. Each shows how far it is, and stops that work when it is cancelled.

import { h, onSubmit, patch } from "../common/dom.js";
import { duration } from "../common/format.js";

/** A model may have to be downloaded, or loaded on the workers. */
export const SLOW_TIMEOUT_S = 900;

const SHOW_TIME_FROM_S = 3;

/**
 * Runs `work(fields, {signal, report})` on submit. `report(words, share)` shows the present step, and a reset of the
 * form aborts `signal`. An error is about what was submitted, so it goes as soon as any of that changes.
 */
export function onSlowSubmit(form, work) {
  const error = form.querySelector(".error");
  const progress = h("div", { class: "progress", hidden: true });
  let attempt = null;
  error.before(progress);
  form.addEventListener("input", () => patch(error));
  form.addEventListener("reset", () => attempt?.abort());
  onSubmit(form, async (fields) => {
    const { signal } = (attempt = new AbortController());
    const cancelled = new Promise((resolve) => signal.addEventListener("abort", resolve));
    const startedMs = performance.now();
    let step = ["Saving"];
    const show = () => patch(progress, progressBar((performance.now() - startedMs) / 1000, ...step));
    const report = (...next) => {
      step = next;
      if (!signal.aborted) show();
    };
    const timer = setInterval(show, 1000);
    show();
    progress.hidden = false;
    try {
      await Promise.race([work(fields, { signal, report }), cancelled]);
    } finally {
      clearInterval(timer);
      progress.hidden = true;
      patch(progress);
      requestAnimationFrame(() => error.textContent && form.lastElementChild.scrollIntoView({ block: "nearest" }));
    }
  });
}

const progressBar = (takenS, words, share = null) => [
  h("progress", { value: share, "aria-label": words }),
  h("span", { role: "status" }, `${words}…`),
  h("span", {}, takenS >= SHOW_TIME_FROM_S && duration(takenS)),
];

/** Resets the dialog's form however the dialog closes, so no work goes on and no password stays in the page. */
export function resetOnClose(dialog) {
  const form = dialog.querySelector("form");
  const close = () => {
    form.reset();
    dialog.close();
  };
  dialog.querySelector(".close").onclick = close;
  dialog.addEventListener("cancel", (event) => event.target === dialog && close());
  dialog.addEventListener("close", () => dialog.open || form.reset());
}

/** Sets the fields that `values` names, and returns a function that gives the names of those changed since. */
export function fill(form, values) {
  const property = (field) => (field.type === "checkbox" ? "checked" : "value");
  const read = (name) => form.elements[name][property(form.elements[name])];
  for (const [name, value] of Object.entries(values)) form.elements[name][property(form.elements[name])] = value ?? "";
  const first = new Map(Object.keys(values).map((name) => [name, read(name)]));
  return () => [...first.keys()].filter((name) => read(name) !== first.get(name));
}

/** Shows only those parts of `parent` whose `data-for` has one of these words. */
export function showFor(parent, ...words) {
  for (const part of parent.querySelectorAll("[data-for]")) {
    part.hidden = !part.dataset.for.split(" ").some((word) => words.includes(word));
    for (const field of part.querySelectorAll("input, select")) field.disabled = part.hidden;
  }
}

export const options = (names) => [...new Set(names)].map((name) => h("option", {}, name));
