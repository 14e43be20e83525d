// The form that edits a camera's settings. It sends only what was changed, and is never sent a password.

import { byId, patch } from "../common/dom.js";
import { percent, shortName } from "../common/format.js";
import { call, cameraPath } from "../common/gateway.js";
import { SLOW_TIMEOUT_S, fill, onSlowSubmit, options, resetOnClose, showFor } from "./forms.js";

const inPercent = (share) => (share === null ? null : Number((100 * share).toFixed(4)));
const numberIn = (field, unit = 1) => (field.value === "" ? null : Number((field.valueAsNumber * unit).toFixed(6)));

/** By field, what the gateway is sent when it has changed. */
const CHANGES = {
  source: (field) => ({ source: field.value }),
  username: (field) => ({ username: field.value || null }),
  password: (field) => ({ password: field.value }),
  forget: () => ({ password: null }),
  model: (field) => ({ model: field.value }),
  fps: (field) => ({ fps: numberIn(field) }),
  deadline: (field) => ({ deadline: numberIn(field) }),
  threshold: (field) => ({ threshold: numberIn(field, 0.01) }),
  motion: (field) => ({ motion: field.checked }),
  sensitivity: (field) => ({ sensitivity: numberIn(field, 0.01) }),
  pictures: (field) => ({ pictures: field.checked }),
};

export class CameraForm {
  #dialog = byId("edit-camera");
  #form = this.#dialog.querySelector("form");
  #catalog;
  #stream;
  #camera;
  #changed;

  /** `saved` is awaited after a change. */
  constructor(catalog, saved) {
    this.#catalog = catalog;
    resetOnClose(this.#dialog);
    this.#form.addEventListener("input", () => this.#showFields());
    onSlowSubmit(this.#form, async (fields, { signal, report }) => {
      const changed = this.#changed().filter((name) => !fields[name].disabled);
      const body = Object.assign({}, ...changed.map((name) => CHANGES[name](fields[name])));
      if (body.model) report(`Loading and timing the model ${body.model}`);
      await call("PATCH", cameraPath(this.#stream), { body, signal, timeoutS: SLOW_TIMEOUT_S });
      await saved();
      if (!signal.aborted) this.close();
    });
  }

  open(stream, camera) {
    const { settings } = camera;
    const fields = this.#form.elements;
    this.#stream = stream;
    this.#camera = camera;
    this.#form.reset();
    fields.model.replaceChildren(...options([...settings.models, ...this.#catalog]));
    fields.password.placeholder = settings.has_password ? "kept if left blank" : "none";
    fields.threshold.placeholder = `the model's, ${inPercent(settings.model_threshold)}`;
    this.#changed = fill(this.#form, {
      source: camera.source,
      username: settings.username,
      password: null,
      forget: false,
      model: settings.model,
      fps: settings.fps,
      deadline: settings.deadline,
      threshold: inPercent(settings.threshold),
      motion: settings.motion,
      sensitivity: inPercent(settings.sensitivity),
      pictures: settings.pictures,
    });
    const own = Object.entries(settings.label_thresholds).map(([label, least]) => `${label} ${percent(least)}`);
    patch(byId("own-thresholds"), own.length > 0 && `Except for ${own.join(", ")}.`);
    patch(byId("edit-camera-title"), `Edit ${shortName(stream)}`);
    this.#showFields();
    this.#dialog.showModal();
  }

  close() {
    this.#dialog.close();
  }

  #showFields() {
    const { settings, source, has_source: hasSource, from_site: fromSite } = this.#camera;
    const fields = this.#form.elements;
    const shown = {
      [hasSource ? "source" : "pushed"]: true,
      login: hasSource && (fields.source.value.includes("://") || settings.has_password),
      cut: source?.includes("..."),
      password: settings.has_password,
      detector: settings.model_threshold !== null,
      motion: hasSource && fields.motion.checked,
      file: fromSite,
      "tenant-without-pictures": !settings.tenant_has_pictures,
    };
    showFor(this.#form, ...Object.keys(shown).filter((word) => shown[word]));
    fields.password.disabled ||= fields.forget.checked;
  }
}
