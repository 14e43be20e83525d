// How the history is asked, and what is said while it has no good answer.

import { h } from "../common/dom.js";
import { duration, sentence } from "../common/format.js";
import { quiet, withCode } from "../common/parts.js";

const CURRENT_S = 15;

/** Parameters that are empty are left out. */
export const question = (route, parameters) =>
  `v1/${route}?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`;

/** Whether a stream's frames are looked at now. If not, nobody knows who is in its zones. */
export const isWatched = ({ state, camera }) => state === "running" && (camera ?? "online") === "online";

/** Of a `Fetched`. Null if its answer is whole. */
export function notice({ answer, failure }) {
  if (failure) return failureNotice(failure);
  if (!answer) return quiet("Loading…");
  return answer.behind
    ? h("p", { class: "notice warn", role: "status" }, "The history is catching up, so the latest may be missing.")
    : null;
}

function failureNotice({ status, message }) {
  return h(
    "p",
    { class: "notice bad", role: "alert" },
    withCode(sentence(message)),
    ".",
    status >= 500 && " Cameras and alarms go on without it.",
  );
}

/** A large answer costs the history more, so it is asked for less often. */
export const periodFor = (rows, leastS) => Math.max(leastS, (rows?.length ?? 0) / 100);

/** For an answer that is so large that its "now" may be long ago. */
export function ageNote(rows) {
  const periodS = periodFor(rows, 0);
  const words = `These figures are up to ${duration(periodS)} old. Choose fewer cameras for newer ones.`;
  return periodS > CURRENT_S && h("p", { class: "notice warn" }, words);
}
