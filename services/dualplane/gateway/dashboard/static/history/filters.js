// The form above a view of the history. It shows the address's filters, and a change to it changes the address.

import { go, href } from "../common/address.js";
import { h, patch } from "../common/dom.js";
import { plain, shortName } from "../common/format.js";

const PERIODS = {
  "Last hour": { since: "1h" },
  Today: { since: "today" },
  Yesterday: { since: "yesterday", until: "yesterday" },
  "Last 24 hours": { since: "24h" },
  "Last 7 days": { since: "7d" },
  "Last 30 days": { since: "30d" },
};
const CUSTOM = "From and to";
const MAX_SUGGESTIONS = 1000;

export class Filters {
  #form = h("form", { class: "filters", role: "search" });
  #clear = h("a", { class: "clear" }, "Clear filters");
  #suggestions = new Map(); // By a field's name: its `list` element and its `values`.
  #filters = {};
  #view;
  #periods;

  /**
   * `fields` follow the camera and the time. Each has a `name` and a `label`, and a choice has `options` by their value.
   * `usual` names the period that the gateway takes if it is given none.
   */
  constructor(view, usual, fields) {
    this.#view = view;
    this.#periods = { ...PERIODS, [usual]: {} };
    const periods = Object.fromEntries([...Object.keys(this.#periods), CUSTOM].map((name) => [name, name]));
    const all = [
      { name: "stream", label: "Camera", placeholder: "All, or: dock-*" },
      { name: "period", label: "Time", options: periods },
      { name: "since", label: "From", type: "datetime-local" },
      { name: "until", label: "To", type: "datetime-local" },
      ...fields,
    ];
    this.#form.append(...all.map((field) => this.#field(field)), this.#clear);
    this.#form.onsubmit = (event) => event.preventDefault();
    this.#form.onchange = ({ target }) => this.#take(target);
    this.#form.oninput = ({ target }) => target.type === "search" && !target.value && this.#take(target);
    this.#clear.href = href({ view });
    this.element = this.#form;
  }

  /** `implied` has the values that hold without being in the address. */
  show(filters, implied = {}) {
    const { since = "", until = "" } = (this.#filters = filters);
    const { elements } = this.#form;
    const isSame = (period) => (period.since ?? "") === since && (period.until ?? "") === until;
    const preset = Object.keys(this.#periods).find((name) => isSame(this.#periods[name]));
    const isEditing = [elements.since, elements.until].includes(document.activeElement);
    const shown = { ...filters, stream: shortName(filters.stream ?? ""), period: (!isEditing && preset) || CUSTOM };
    for (const field of elements) {
      const value = shown[field.name] ?? implied[field.name] ?? "";
      if (field.type !== "datetime-local") field.value = value;
      else if (field !== document.activeElement) showTime(field, preset ? "" : value);
    }
    this.#showTimes();
    this.#clear.hidden = !Object.keys(filters).some((name) => name in elements);
  }

  /** Adds to what a field offers. */
  suggest(name, found) {
    const { list, values } = this.#suggestions.get(name);
    const before = values.size;
    for (const value of found) if (value && values.size < MAX_SUGGESTIONS) values.add(value);
    const option = (value) => h("option", { value: name === "stream" ? shortName(value) : value });
    if (values.size > before) patch(list, [...values].sort().map(option));
  }

  #field({ name, label, options, type = "search", placeholder = "All" }) {
    const id = `${this.#view}-${name}`;
    const labelled = (...control) => h("div", { class: `field ${name}` }, h("label", { for: id }, label), control);
    if (options) {
      const option = ([value, words]) => h("option", { value }, words);
      return labelled(h("select", { id, name }, Object.entries(options).map(option)));
    }
    if (type !== "search") return labelled(h("input", { id, name, type }));
    const list = h("datalist", { id: `${id}-list` });
    this.#suggestions.set(name, { list, values: new Set() });
    const typing = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
    return labelled(h("input", { id, name, type, placeholder, list: list.id, ...typing }), list);
  }

  #showTimes() {
    const { period, since, until } = this.#form.elements;
    for (const field of [since, until]) field.parentElement.hidden = period.value !== CUSTOM;
  }

  #take({ name, value, type }) {
    if (name === "period" && value === CUSTOM) return this.#showTimes();
    const isTime = type === "datetime-local";
    const wasPreset = Object.values(PERIODS).some((each) => each.since === this.#filters.since);
    const change = name === "period" ? this.#periods[value] : { [name]: this.#meant(name, value.trim()) };
    const dropped = name === "period" || (isTime && wasPreset) ? { since: null, until: null } : {};
    const filters = { ...this.#filters, cursor: null, page: null, ...dropped, ...change };
    go({ view: this.#view, filters }, { replace: isTime && !wasPreset && name in this.#filters });
  }

  /** `entree` stands for the camera Entrée, unless another name is spelled just so. */
  #meant(name, typed) {
    const known = [...(this.#suggestions.get(name)?.values ?? [])];
    const spellings = (value) => (name === "stream" ? [value, shortName(value), value.split("/")[1]] : [value]);
    const exact = known.find((value) => value === typed || (name === "stream" && shortName(value) === typed));
    const near = known.filter((value) => spellings(value).some((each) => plain(each) === plain(typed)));
    return exact ?? (near.length === 1 ? near[0] : typed);
  }
}

/** An address may have a time that such a field cannot hold, such as `3h`. Then its label says it. */
function showTime(field, text) {
  field.value = /^\d{4}-\d\d-\d\dT/.test(text) ? text.slice(0, 16) : "";
  const [label] = field.labels;
  if (text && !field.value) label.dataset.typed = text;
  else delete label.dataset.typed;
}
