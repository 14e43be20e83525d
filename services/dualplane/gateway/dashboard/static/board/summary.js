// The cluster in four figures.

import { h } from "../common/dom.js";
import { count, percent, rate, shortName, sum } from "../common/format.js";
import { latencyText } from "../common/parts.js";

export function summary(status, streams) {
  const well = streams.filter((stream) => stream.tone === "good").length;
  const up = status.workers.filter((worker) => worker.state === "up");
  const running = status.jobs.filter((job) => job.state === "running").length;
  const busiest = Math.max(0, ...up.map((worker) => worker.load));
  return [
    figure("Cameras running well", status.stale_since ? "–" : count(well), `of ${count(streams.length)}`),
    figure("Frames a second", rate(sum(streams.map((stream) => stream.fps)))),
    nearestDeadline(streams),
    status.workers.length
      ? figure("Workers up", count(up.length), `of ${status.workers.length}, busiest at ${percent(busiest)}`)
      : figure("Jobs running", count(running), `of ${count(status.jobs.length)}`),
  ];
}

const figure = (term, value, note) =>
  h("div", { class: "card" }, h("dt", {}, term), h("dd", {}, h("b", {}, value), note));

function nearestDeadline(streams) {
  const share = (stream) => stream.latency_ms.p99 / stream.deadline_ms;
  const [nearest] = streams.filter((each) => each.latency_ms && each.deadline_ms).sort((a, b) => share(b) - share(a));
  const note = nearest && `${shortName(nearest.name)}, ${latencyText(nearest)}`;
  return figure("Most of a deadline used", nearest ? percent(share(nearest)) : "–", note);
}
