// The form that adds a camera.

import { byId } from "../common/dom.js";
import { shortName } from "../common/format.js";
import { call, streamPath } from "../common/gateway.js";
import { SLOW_TIMEOUT_S, onSlowSubmit, options, resetOnClose } from "./forms.js";
import { makeUnlessCancelled } from "./undo.js";

/** `latest` gives the newest status, and `added` is told the new stream's name. */
export function offerNewCamera(session, latest, added) {
  const dialog = byId("new-camera");
  const form = dialog.querySelector("form");
  const loadedModels = () => latest().models.map((model) => model.name);

  byId("add-camera").hidden = false;
  byId("add-camera").onclick = () => {
    form.elements.tenant.replaceChildren(...options(["default", ...latest().tenants.map((tenant) => tenant.name)]));
    form.elements.model.replaceChildren(...options([...loadedModels(), ...session.catalog]));
    dialog.showModal();
  };
  resetOnClose(dialog);

  onSlowSubmit(form, async (fields, { signal, report }) => {
    const name = `${fields.tenant.value}/${fields.camera.value.trim().normalize()}`;
    const camera = {
      source: fields.source.value.trim(),
      username: fields.username.value || null,
      password: fields.password.value || null,
      model: fields.model.value,
      fps: fields.fps.valueAsNumber,
      track: fields.track.checked,
    };
    const request = { body: { name, camera }, timeoutS: SLOW_TIMEOUT_S };
    if (!loadedModels().includes(camera.model)) {
      report(`Downloading and trying the model ${camera.model}`);
      await call("POST", "dashboard/api/cameras/prepare", { ...request, signal });
    }
    report("Adding the camera");
    const made = { path: `v1/streams/${streamPath(name)}`, what: `camera ${shortName(name)}`, signal };
    await makeUnlessCancelled(made, () => call("POST", "dashboard/api/cameras", request));
    dialog.close();
    added(name);
  });
}
