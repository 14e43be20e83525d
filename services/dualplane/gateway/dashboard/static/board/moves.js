// Moves that are under way, and the latest that have ended.

import { h } from "../common/dom.js";
import { duration, shortName } from "../common/format.js";
import { clusterNow } from "../common/gateway.js";
import { folded, heading, quiet, row, state } from "../common/parts.js";

const SHOWN = 3;
const KEPT = 30;

export function movesPanel(streams) {
  const items = moveItems(streams);
  return [heading("Moves"), items.length ? folded(items, SHOWN) : quiet("No stream has moved.")];
}

export function moveItems(streams) {
  const underWay = streams
    .filter((stream) => stream.moving_to)
    .map(({ name, worker, moving_to: target }) => item(name, state("warn", "Moving"), `${worker} → ${target}`));
  const ended = streams
    .flatMap((stream) => stream.moves.map((move) => ({ ...move, name: stream.name })))
    .sort((a, b) => b.at - a.at)
    .slice(0, KEPT)
    .map(({ name, at, source, target, reason }) =>
      item(name, `${duration(clusterNow() - at)} ago`, `${source} → ${target}: ${reason}`),
    );
  return [...underWay, ...ended];
}

const item = (name, when, what) => h("li", {}, row(h("b", {}, shortName(name)), when), quiet(what));
