// A long list, a page at a time. The page's number is in the address.

import { href } from "../common/address.js";
import { h } from "../common/dom.js";
import { count } from "../common/format.js";

const askedPage = (filters) => Math.max(parseInt(filters.page) || 1, 1);

/** How many items come before the page that `filters` names. */
export const offsetOf = (filters, size) => (askedPage(filters) - 1) * size;

/** The items of the page that `place` names, and the links to the others. */
export function paged(items, size, place) {
  const page = Math.min(askedPage(place.filters), Math.max(Math.ceil(items.length / size), 1));
  return [items.slice((page - 1) * size, page * size), pager(items.length, size, place, page)];
}

/** The links to the pages before and after, in a list of `total` items. */
export function pager(total, size, place, page = askedPage(place.filters)) {
  const pages = Math.ceil(total / size);
  const step = (word, to) =>
    to >= 1 &&
    to <= pages &&
    h("a", { class: "button", href: href({ ...place, filters: { ...place.filters, page: to } }) }, word);
  const range = page <= pages && `${(page - 1) * size + 1}–${Math.min(page * size, total)} of ${count(total)}`;
  const links = [step("Previous", Math.min(page - 1, pages)), h("span", {}, range), step("Next", page + 1)];
  return total > 0 && Math.max(page, pages) > 1 && h("div", { class: "pager" }, links);
}
