// A camera's zones, lines and masks, its settings, and how they stand to the site file.

import { h } from "../common/dom.js";
import { percent } from "../common/format.js";
import { quiet, row } from "../common/parts.js";
import { durationText, shapeOf } from "../editing/region-form.js";

const KINDS = ["zones", "lines", "masks"];
const ORIGINS = { file: "from the site file", edited: "from the site file, and edited here" };

/** The id of the button that opens a region's form, or without a name the form for a new one. */
export const openerId = (kind, name) => (name === null ? `draw-${kind}` : `edit-${kind}-${name}`);

/**
 * `actions` is null for a token that may change nothing. It has `draw(kind, name)`, `erase(kind, name)`,
 * `revert(kind, name)`, `edit()` and `remove()`. Without its arguments, `revert` is for the settings.
 */
export const settings = (camera, actions) => [
  regions(camera, actions),
  actions && ownSettings(camera, actions),
  camera.site_text && siteText(camera),
  actions && removal(camera, actions),
];

const heading = (title, ...buttons) => h("div", { class: "section-head" }, h("h3", {}, title), h("span", {}, buttons));

const button = (word, onclick, more = {}) => h("button", { class: "small", onclick, ...more }, word);

function regions(camera, actions) {
  const draw = (kind) =>
    button(`Draw a ${shapeOf(kind)}`, () => actions.draw(kind, null), { id: openerId(kind, null) });
  const items = KINDS.flatMap((kind) => Object.keys(camera[kind]).map((name) => region(camera, kind, name, actions)));
  return h(
    "section",
    { "data-key": "regions" },
    heading("Zones, lines and masks", actions && KINDS.map(draw)),
    items.length ? h("ul", { class: "list" }, items) : quiet("None."),
  );
}

function region(camera, kind, name, actions) {
  const { labels, dwell, schedule, cooldown, only } = camera[kind][name];
  const origin = camera.origins[kind][name];
  const facts = [
    labels.join(", ") || (only ? `only ${only}` : "all labels"),
    dwell && `dwell ${durationText(dwell)}`,
    schedule && `on ${schedule.join("; ")}`,
    cooldown && `cool-down ${durationText(cooldown)}`,
    ORIGINS[origin],
  ];
  const act = (word, action, more) =>
    button(word, () => action(kind, name), { "aria-label": `${word} ${shapeOf(kind)} ${name}`, ...more });
  return h(
    "li",
    { "data-key": `${kind} ${name}` },
    row(
      [h("b", {}, name), h("span", { class: "tag" }, shapeOf(kind)), quiet(facts.filter(Boolean).join(" · "))],
      actions && [
        act("Edit", actions.draw, { id: openerId(kind, name) }),
        origin === "edited" && act("Revert", actions.revert),
        origin === "drawn" && act("Remove", actions.erase, { class: "small danger" }),
      ],
    ),
  );
}

function ownSettings({ settings: now, has_source: hasSource, from_site: fromSite }, actions) {
  const threshold = now.threshold ?? now.model_threshold;
  const facts = [
    `Deadline ${durationText(now.deadline)}`,
    threshold !== null && `threshold ${percent(threshold)}`,
    hasSource && (now.motion ? "only frames with motion" : "no motion gate"),
    now.pictures && now.tenant_has_pictures ? "events with pictures" : "events without pictures",
  ];
  const isEdited = fromSite && now.edited.length > 0;
  return h(
    "section",
    { "data-key": "settings" },
    heading(
      "Settings",
      button("Edit", actions.edit, { "aria-label": "Edit settings" }),
      isEdited && button("Revert", () => actions.revert(), { "aria-label": "Revert settings" }),
    ),
    quiet(facts.filter(Boolean).join(" · ")),
    isEdited && quiet(`Edited here, and not as in the site file: ${now.edited.join(", ")}.`),
  );
}

const siteText = (camera) =>
  h(
    "section",
    { "data-key": "site-text" },
    heading("Not in the site file"),
    quiet(
      "What was made here stays through ",
      h("code", {}, "apply"),
      camera.from_site ? ", until the file changes the same key" : [", even with ", h("code", {}, "--prune")],
      `. To keep it in the site file, add this${camera.from_site ? " to the stream's entry" : ""}:`,
    ),
    h("pre", { tabindex: 0 }, camera.site_text),
  );

function removal(camera, actions) {
  const noun = camera.has_source ? "camera" : "stream";
  const where = [
    `This ${noun} comes from the site file. To remove it, delete it there or in the file's camera list, and run `,
    h("code", {}, "dualplane apply --prune"),
    ".",
  ];
  return h(
    "section",
    { class: "removal", "data-key": "removal" },
    camera.from_site ? quiet(where) : h("button", { class: "danger", onclick: actions.remove }, `Remove ${noun}`),
  );
}
