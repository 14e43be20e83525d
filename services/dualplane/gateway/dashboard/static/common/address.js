// The page's address says what it shows: `#/VIEW/ITEM?FILTERS`. The item, if there is one, is open in a dialog.
// All of it is behind the `#`, so it needs no route on the gateway, and works behind any proxy's prefix.

const VIEWS = ["cameras", "events", "counts", "uptime"];
const HOME = VIEWS[0];

let changed = () => {};

/** Its `view`, its `item` or null, and its `filters` as an object. */
export function address() {
  const [, view, item, query] = location.hash.match(/^#\/([^/?]*)\/?([^?]*)\??(.*)$/) ?? [];
  if (!VIEWS.includes(view)) return { view: HOME, item: null, filters: {} };
  return { view, item: decoded(item) || null, filters: Object.fromEntries(new URLSearchParams(query)) };
}

export function href({ view, item = null, filters = {} }) {
  const query = String(new URLSearchParams(Object.entries(filters).filter(([, value]) => value)));
  const path = [view, ...(item?.split("/") ?? [])].map(encodeURIComponent).join("/");
  return `#/${path}${query && `?${query}`}`;
}

/** Calls `show` with the address, now and whenever it changes. */
export function onAddress(show) {
  changed = () => show(address());
  addEventListener("hashchange", changed);
  document.addEventListener("click", followLink);
  changed();
}

/** With `replace`, Back does not return to the present address. */
export function go(place, { replace = false } = {}) {
  visit(href(place), replace);
}

/** For when a dialog has closed: returns to where it was opened, or else to the view behind it. */
export function leaveItem(view) {
  const now = address();
  if (now.view !== view || !now.item) return;
  if (history.state?.cameFromPage) history.back();
  else go({ ...now, item: null }, { replace: true });
}

function visit(hash, replace) {
  if (replace || hash === location.hash) history.replaceState(history.state, "", hash);
  else history.pushState({ cameFromPage: true }, "", hash);
  changed();
}

/** The browser would follow it too, but without the mark that tells `leaveItem` that Back stays on this page. */
function followLink(event) {
  const hash = event.target.closest("a[href^='#/']")?.getAttribute("href");
  if (!hash || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  visit(hash, false);
  if (!address().item) scrollTo(0, 0);
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // Typed by hand, with a bare `%`.
  }
}
