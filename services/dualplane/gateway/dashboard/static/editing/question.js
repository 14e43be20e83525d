// Asks before something is removed. A refusal is shown with the question, and goes with it.

import { byId, patch } from "../common/dom.js";
import { onSlowSubmit, resetOnClose } from "./forms.js";

const dialog = byId("question");
const form = dialog.querySelector("form");
let asked = null;

resetOnClose(dialog);
onSlowSubmit(form, async (fields, { signal, report }) => {
  report("Working");
  patch(fields.close, "Close"); // It is too late to cancel.
  await asked();
  if (!signal.aborted) dialog.close();
});

/** `action` runs if the button with the word `verb` is pressed. */
export function ask({ title, text, verb, action }) {
  asked = action;
  form.reset();
  patch(byId("question-title"), title);
  patch(byId("question-text"), text);
  patch(form.elements.close, action ? "Cancel" : "Close");
  patch(form.elements.yes, verb);
  form.elements.yes.hidden = !action;
  dialog.showModal();
}

export const tell = (title, text) => ask({ title, text, action: null });

/** For when what it is about has left the screen. */
export const withdrawQuestion = () => dialog.close();
