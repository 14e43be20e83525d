// Logs in, shows the view that the address names, and gives it each new status.

import { Board } from "./board/board.js";
import { href, onAddress } from "./common/address.js";
import { byId, h, patch } from "./common/dom.js";
import { counted, sentence } from "./common/format.js";
import { logIn, logOut } from "./common/login.js";
import { Polling } from "./common/polling.js";
import { CountsView } from "./history/counts.js";
import { EventsView } from "./history/events.js";
import { UptimeView } from "./history/uptime.js";

const session = await logIn();
const polling = new Polling(update);
/** Each has `show(address)`, which is given null while another is shown, and `update(status)`. */
const views = {
  cameras: new Board(session, () => polling.refresh()),
  ...(session.may_watch && { events: new EventsView(), counts: new CountsView() }),
  uptime: new UptimeView(),
};
let place = null;
let latest = null;

function show(address) {
  byId("not-allowed").hidden = address.view in views;
  const isNewView = address.view !== place?.view;
  place = address;
  for (const name in views) byId(`${name}-view`).hidden = name !== place.view;
  for (const name in views) if (name !== place.view) views[name].show(null);
  views[place.view]?.show(place);
  if (isNewView && latest) views[place.view]?.update(latest);
  showHeader();
}

function update(status) {
  latest = status;
  views[place.view]?.update(status);
  showHeader();
}

function showHeader() {
  const problems = latest?.problems.length;
  const badge = latest?.stale_since ? "not live" : problems;
  document.title = `${badge ? `(${badge}) ` : ""}${sentence(place.view)} · dualplane`;
  const { stream, since, until } = place.filters; // From one view of the history to another, these stay.
  const link = (view) =>
    h(
      "a",
      {
        href: href({ view, filters: view === "cameras" ? {} : { stream, since, until } }),
        "aria-current": view === place.view && "page",
      },
      sentence(view),
      view === "cameras" &&
        problems > 0 &&
        h("span", { class: "badge", title: counted(problems, "problem") }, problems),
    );
  patch(byId("views"), Object.keys(views).map(link));
}

patch(byId("who"), session.tenant ? `${session.role} of ${session.tenant}` : "admin of the cluster");
byId("log-out").onclick = () => logOut();
byId("board").hidden = false;
onAddress(show);
polling.run();
