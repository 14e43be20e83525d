// Logs in, and then shows each new status in every panel.

import { Grid } from "./board/grid.js";
import { jobsPanel } from "./board/jobs.js";
import { movesPanel } from "./board/moves.js";
import { outcomesPanel } from "./board/outcomes.js";
import { problemsPanel } from "./board/problems.js";
import { summary } from "./board/summary.js";
import { tenantsPanel } from "./board/tenants.js";
import { workersPanel } from "./board/workers.js";
import { Detail } from "./camera/detail.js";
import { offerNewCamera } from "./camera/new-camera.js";
import { Previews } from "./camera/previews.js";
import { byId, h, patch } from "./common/dom.js";
import { judged } from "./common/health.js";
import { logIn, logOut } from "./common/login.js";
import { Polling } from "./common/polling.js";

const session = await logIn();
const previews = new Previews();
const polling = new Polling(show);
const actions = {
  open: (stream) => detail.open(stream),
  filter: (text) => grid.filter(text),
  refresh: () => polling.refresh(),
};
const detail = new Detail(session, previews, actions.refresh);
const grid = new Grid(session, previews, actions.open);
let latest = { tenants: [], models: [] };

function show(status) {
  latest = status;
  const streams = judged(status);
  const badge = status.stale_since ? "not live" : status.problems.length;
  document.title = badge ? `(${badge}) dualplane` : "dualplane";
  byId("problems").classList.toggle("is-bad", status.problems.length > 0);
  patch(byId("problems"), problemsPanel(status, actions.open));
  patch(byId("summary"), summary(status, streams));
  if (session.may_edit) patch(byId("workers"), workersPanel(status.workers, streams, actions));
  patch(byId("moves"), movesPanel(streams));
  patch(byId("outcomes"), outcomesPanel(streams));
  patch(byId("tenants"), tenantsPanel(status.tenants));
  patch(byId("jobs"), jobsPanel(status.jobs));
  grid.update(streams);
  detail.update(streams);
}

function showAdded(stream) {
  polling.refresh();
  detail.open(stream);
}

if (session.may_edit) offerNewCamera(session, () => latest, showAdded);
else byId("workers").remove();
const sectionLinks = [...document.querySelectorAll("aside section")].map((section) =>
  h("a", { href: `#${section.id}` }, section.ariaLabel),
);
patch(document.querySelector("nav"), sectionLinks);
patch(byId("who"), session.tenant ? `${session.role} of ${session.tenant}` : "admin of the cluster");
byId("log-out").onclick = () => logOut();
byId("board").hidden = false;
polling.run();
