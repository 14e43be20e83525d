// The form that adds a camera.

import { byId, h, onSubmit } from "../common/dom.js";
import { call } from "../common/gateway.js";

const TIMEOUT_S = 900; // A model from the catalog may have to be downloaded first.

/** `latest` gives the newest status, and `added` is told the new stream's name. */
export function offerNewCamera(session, latest, added) {
  const dialog = byId("new-camera");
  const form = dialog.querySelector("form");
  const options = (names) => [...new Set(names)].map((name) => h("option", {}, name));

  byId("add-camera").hidden = false;
  byId("add-camera").onclick = () => {
    const { tenants, models } = latest();
    form.elements.tenant.replaceChildren(...options(["default", ...tenants.map((tenant) => tenant.name)]));
    form.elements.model.replaceChildren(...options([...models.map((model) => model.name), ...session.catalog]));
    dialog.showModal();
  };
  dialog.querySelector(".close").onclick = () => dialog.close();
  dialog.addEventListener("close", () => form.reset()); // No password stays in the page.

  onSubmit(form, async (fields) => {
    const name = `${fields.tenant.value}/${fields.camera.value.trim().normalize()}`;
    const camera = {
      source: fields.source.value.trim(),
      username: fields.username.value || null,
      password: fields.password.value || null,
      model: fields.model.value,
      fps: fields.fps.valueAsNumber,
      track: fields.track.checked,
    };
    await call("POST", "dashboard/api/cameras", { body: { name, camera }, timeoutS: TIMEOUT_S });
    dialog.close();
    added(name);
  });
}
