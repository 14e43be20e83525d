// A request that has left cannot be called back. If its form is cancelled meanwhile, what it made is removed again.

import { EDIT_TIMEOUT_S, call } from "../common/gateway.js";
import { tell } from "./question.js";

const undoing = new Map();

/** Resolves when nothing that was cancelled is left at this path. */
export const undone = (path) => undoing.get(path);

/** Gives the result of `make()`. `path` deletes what that made, and `what` names it. */
export async function makeUnlessCancelled({ path, what, signal }, make) {
  await undone(path);
  signal.throwIfAborted();
  const made = make();
  const remove = () =>
    call("DELETE", path, { timeoutS: EDIT_TIMEOUT_S }).catch((error) =>
      tell(`The ${what} was added after all`, `It could not be removed again: ${error.message}`),
    );
  const undo = () => undoing.set(path, made.then(remove, () => {}).finally(() => undoing.delete(path)));
  signal.addEventListener("abort", undo);
  const result = await made.finally(() => signal.removeEventListener("abort", undo));
  signal.throwIfAborted();
  return result;
}
