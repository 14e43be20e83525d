// The first view: problems, cameras and the panels beside them, and over them one camera's details.

import { Detail } from "../camera/detail.js";
import { Previews } from "../camera/previews.js";
import { address, go, leaveItem } from "../common/address.js";
import { byId, h, patch } from "../common/dom.js";
import { fullName } from "../common/format.js";
import { judged } from "../common/health.js";
import { ModelsDialog } from "../editing/models.js";
import { offerNewCamera } from "../editing/new-camera.js";
import { Activity } from "../history/activity.js";
import { Grid } from "./grid.js";
import { JobsPanel } from "./jobs.js";
import { movesPanel } from "./moves.js";
import { OutcomesPanel } from "./outcomes.js";
import { problemsPanel } from "./problems.js";
import { summary } from "./summary.js";
import { tenantsPanel } from "./tenants.js";
import { WorkersPanel } from "./workers.js";

const open = (stream) => go({ ...address(), view: "cameras", item: stream });

function filter(text) {
  go({ view: "cameras", filters: { filter: text } });
  byId("cameras").scrollIntoView();
}

export class Board {
  #status = null;
  #wanted; // The camera that the address names, or null for none. Undefined once the dialog agrees.
  #jobs = new JobsPanel();
  #outcomes = new OutcomesPanel();
  #workers = null;
  #activity = null;
  #grid;
  #detail;

  /** `refresh` asks for a new status at once. */
  constructor(session, refresh) {
    const previews = new Previews();
    this.#grid = new Grid(session, previews, open);
    this.#detail = new Detail(session, previews, refresh, () => leaveItem("cameras"));
    if (session.may_watch) this.#activity = new Activity();
    if (session.may_edit) {
      this.#workers = new WorkersPanel({ open, filter, refresh });
      const showAdded = (stream) => {
        refresh();
        open(stream);
      };
      offerNewCamera(session, () => this.#status ?? { tenants: [], models: [] }, showAdded);
      new ModelsDialog(session, refresh);
    } else byId("workers").remove();
    const jump = (section) => h("button", { onclick: () => section.scrollIntoView() }, section.ariaLabel);
    patch(byId("sections"), [...document.querySelectorAll("aside section")].map(jump));
  }

  show(place) {
    if (place) this.#grid.show(place.filters);
    this.#wanted = place?.item ? fullName(place.item) : null;
    this.#showWanted();
  }

  update(status) {
    this.#status = status;
    const streams = judged(status).map((each) => ({ ...each, pastOutcomes: () => this.#outcomes.of(each.name) }));
    byId("problems").classList.toggle("is-bad", status.problems.length > 0);
    patch(byId("problems"), problemsPanel(status, open));
    patch(byId("summary"), summary(status, streams));
    this.#workers?.update(status, streams);
    patch(byId("moves"), movesPanel(streams));
    this.#outcomes.update();
    patch(byId("tenants"), tenantsPanel(status.tenants));
    this.#jobs.update(status.jobs);
    this.#grid.update(streams);
    this.#detail.update(streams);
    this.#showWanted();
  }

  /** Not before the first status, or the camera would seem not to exist. */
  #showWanted() {
    if (this.#wanted && !this.#status) return;
    if (this.#wanted === null) this.#detail.close();
    else if (this.#wanted && this.#wanted !== this.#openPicture?.stream) this.#detail.open(this.#wanted);
    this.#wanted = undefined;
    this.#activity?.update(this.#openPicture, this.#status?.streams ?? []);
  }

  get #openPicture() {
    return byId("detail").open ? this.#detail.picture : null;
  }
}
