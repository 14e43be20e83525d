// How each stream is doing, from the status alone.

import { byName, sentence } from "./format.js";

const RANK = { bad: 0, warn: 1, good: 2, idle: 3 };

/** The streams, each with a `tone`, a `word` and its `problems`. By name. */
export function judged(status) {
  const hits = status.problems.flatMap((problem) => problem.streams.map((name) => ({ name, problem })));
  const problems = Map.groupBy(hits, (hit) => hit.name);
  return status.streams
    .map((stream) => {
      const own = (problems.get(stream.name) ?? []).map((hit) => hit.problem);
      const [tone, word] = verdict(stream, own);
      if (tone === "good" && status.stale_since) return { ...stream, tone: "idle", word: "Was running", problems: own };
      return { ...stream, tone, word: sentence(word), problems: own };
    })
    .sort((a, b) => byName(a.name, b.name));
}

export const worstFirst = (streams) => streams.toSorted((a, b) => RANK[a.tone] - RANK[b.tone]);

export const isPastDeadline = (stream) =>
  Boolean(stream.latency_ms && stream.deadline_ms) && stream.latency_ms.p99 > stream.deadline_ms;

/** Why no new frame would come. */
export function whyNoFrames(stream, session) {
  if (!session.may_watch) return "This token may not see pictures";
  if (stream.tone !== "good") return stream.word;
  return stream.outcomes.still && !stream.latency_ms ? "Nothing moves" : null;
}

function verdict(stream, problems) {
  if (stream.state === "finished") return ["idle", "finished"];
  if (stream.state === "stalled") return ["bad", "stalled"];
  if (stream.state === "idle") return [problems.length ? "warn" : "idle", "idle"];
  if (stream.state !== "running") return [problems.length ? "bad" : "warn", stream.state];
  if (stream.camera && stream.camera !== "online") return [problems.length ? "bad" : "warn", stream.camera];
  if (stream.allowed_fps !== null && stream.allowed_fps < stream.fps) return ["warn", "slowed"];
  if (isPastDeadline(stream)) return ["warn", "late"];
  return problems.length ? ["bad", "problem"] : ["good", "running"];
}
