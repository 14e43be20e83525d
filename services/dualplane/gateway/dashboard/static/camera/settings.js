// A camera's zones, and how it stands to the site file.

import { h } from "../common/dom.js";
import { quiet, row } from "../common/parts.js";

/** `actions` has `draw()`, `erase(zone)` and `remove()`, and is null for a token that may change nothing. */
export function settings(camera, actions) {
  const zone = (name) => {
    const isDrawn = camera.drawn_zones.includes(name);
    const erase = { class: "small", "aria-label": `Remove zone ${name}`, onclick: () => actions.erase(name) };
    const end = isDrawn ? actions && h("button", erase, "Remove") : h("span", { class: "quiet" }, "from the site file");
    return h("li", { "data-key": name }, row(name, end));
  };
  return [
    row(h("h3", {}, "Zones"), actions && h("button", { id: "draw-zone", onclick: actions.draw }, "Draw a zone")),
    camera.zones.length ? h("ul", { class: "list" }, camera.zones.map(zone)) : quiet("None."),
    camera.site_text && siteText(camera),
    actions &&
      camera.has_source &&
      !camera.from_site &&
      h("div", { class: "buttons" }, h("button", { class: "danger", onclick: actions.remove }, "Remove camera")),
  ];
}

const siteText = (camera) => [
  h("h3", {}, "Not in the site file"),
  quiet(
    "What was made here stays through ",
    h("code", {}, "apply"),
    ", even with ",
    h("code", {}, "--prune"),
    `. To keep it in the site file, add this${camera.from_site ? " to the stream's entry" : ""}:`,
  ),
  h("pre", { tabindex: 0 }, camera.site_text),
];
