// A long list, a page at a time. The page's number is in the address.

import { href } from "../common/address.js";
import { h } from "../common/dom.js";
import { count } from "../common/format.js";

/** The items of the page that `place` names, and the links to the others. */
export function paged(items, size, place) {
  const pages = Math.max(Math.ceil(items.length / size), 1);
  const page = Math.min(Math.max(parseInt(place.filters.page) || 1, 1), pages);
  const first = (page - 1) * size;
  const shown = items.slice(first, first + size);
  const step = (word, to) =>
    to >= 1 &&
    to <= pages &&
    h("a", { class: "button", href: href({ ...place, filters: { ...place.filters, page: to } }) }, word);
  const position = h("span", {}, `${first + 1}–${first + shown.length} of ${count(items.length)}`);
  return [
    shown,
    pages > 1 && h("div", { class: "pager" }, step("Previous", page - 1), position, step("Next", page + 1)),
  ];
}
