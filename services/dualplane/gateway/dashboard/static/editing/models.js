// The dialog that lists the cluster's models, uploads one, and removes one.

import { byId, h, patch } from "../common/dom.js";
import { count, counted, sentence } from "../common/format.js";
import { call, upload } from "../common/gateway.js";
import { quiet, row } from "../common/parts.js";
import { SLOW_TIMEOUT_S, onSlowSubmit, resetOnClose } from "./forms.js";
import { ask } from "./question.js";
import { makeUnlessCancelled, undone } from "./undo.js";

const MIB = 2 ** 20;
const MOST_LABELS_BYTES = 4 * MIB;
const OPTIONS = ["labels", "decoder", "scale", "colour"];

const modelPath = (name) => `dashboard/api/models/${encodeURIComponent(name)}`;
const mebibytes = (bytes) => (bytes < 10 * MIB ? (bytes / MIB).toFixed(1) : count(Math.round(bytes / MIB)));

export class ModelsDialog {
  #dialog = byId("models");
  #form = this.#dialog.querySelector("form");
  /** The `file` that the gateway has, and its `sha256`. It is kept, so that a mended option needs no second upload. */
  #uploaded = null;
  #discarding = null;
  #suggestedName = "";
  #mostBytes;
  #refresh;

  /** `refresh` asks for a new status at once. */
  constructor(session, refresh) {
    const fields = this.#form.elements;
    this.#mostBytes = session.max_model_bytes;
    this.#refresh = refresh;
    byId("show-models").hidden = false;
    byId("show-models").onclick = () => {
      this.#dialog.showModal();
      this.#list();
    };
    resetOnClose(this.#dialog);
    fields.file.addEventListener("change", () => this.#suggestName());
    this.#form.addEventListener("input", () => patch(byId("model-added")));
    this.#form.addEventListener("reset", () => {
      patch(byId("model-added"));
      this.#discard();
    });
    addEventListener("pagehide", () => this.#discard());
    onSlowSubmit(this.#form, (_, task) => this.#add(fields, task));
  }

  #suggestName() {
    const { file, model } = this.#form.elements;
    if (model.value && model.value !== this.#suggestedName) return;
    const stem = file.files[0]?.name.replace(/\.onnx$/i, "") ?? "";
    model.value = this.#suggestedName = stem.replace(/[^\w.-]+/g, "-").replace(/^[_.-]+/, "").slice(0, model.maxLength);
  }

  async #add(fields, { signal, report }) {
    const [file] = fields.file.files;
    const size = `${mebibytes(file.size)} MiB`;
    const name = fields.model.value.trim();
    const given = OPTIONS.map((key) => [key, fields[key].value.trim()]).filter(([, value]) => value);
    const body = { name, options: Object.fromEntries(given), labels_file: await labelsFile(fields.names.files[0]) };
    if (!file.size) throw new Error(`${file.name} is empty; choose an ONNX file.`);
    if (file.size > this.#mostBytes) {
      throw new Error(`${file.name} has ${size}, and a model may have ${mebibytes(this.#mostBytes)} MiB at most.`);
    }
    if (this.#uploaded?.file !== file) {
      this.#discard();
      report("Uploading", 0);
      await Promise.all([this.#discarding, undone(modelPath(name))]); // Either may delete the very same file.
      const sent = (bytes) => report(`Uploading, ${mebibytes(bytes)} of ${size}`, bytes / file.size);
      this.#uploaded = { file, ...(await upload("dashboard/api/model-files", file, { signal, sent })) };
    }
    report("Loading the model and trying it on pictures");
    const request = { body: { ...body, sha256: this.#uploaded.sha256 }, timeoutS: SLOW_TIMEOUT_S };
    const model = await makeUnlessCancelled({ path: modelPath(name), what: `model ${name}`, signal }, () =>
      call("POST", "dashboard/api/models", request),
    ).catch((error) => {
      if (signal.aborted) throw error;
      if (error.status === 404) this.#uploaded = null;
      if (/\b(decoder|scale|colour)\b/.test(error.message)) this.#form.querySelector("details").open = true;
      throw error;
    });
    this.#uploaded = null;
    this.#form.reset();
    patch(byId("model-added"), `Added ${model.name}. Choose it when you add or edit a camera.`);
    this.#refresh();
    this.#list();
  }

  /** If this fails, the file merely stays on the gateway's disk. */
  #discard() {
    if (!this.#uploaded) return;
    const path = `dashboard/api/model-files/${this.#uploaded.sha256}`;
    this.#uploaded = null;
    this.#discarding = call("DELETE", path, { timeoutS: SLOW_TIMEOUT_S, keepalive: true }).catch(() => {});
  }

  async #list() {
    const list = (models) => h("ul", { class: "list" }, models.map((each) => this.#item(each)));
    const content = await call("GET", "dashboard/api/models").then(
      (models) => (models.length ? list(models) : quiet("None yet.")),
      (error) => h("p", { class: "error" }, sentence(error.message)),
    );
    patch(byId("model-list"), content);
  }

  #item(model) {
    const { name, decoder, finds, note, users } = model;
    const remove = () =>
      ask({
        title: `Remove the model “${name}”?`,
        text: "Its file is deleted from the gateway.",
        verb: "Remove model",
        action: async () => {
          await call("DELETE", modelPath(name), { timeoutS: SLOW_TIMEOUT_S });
          this.#refresh();
          await this.#list();
        },
      });
    const label = `Remove model ${name}`;
    const button = h("button", { class: "small danger", "aria-label": label, onclick: remove }, "Remove");
    const facts = [
      model.from_site ? "from the site file" : model.is_uploaded ? "uploaded" : "from the catalog",
      decoder,
      finds?.length && counted(finds.length, "label"),
      users.length && `used by ${users[0]}${users.length > 1 ? ` and ${count(users.length - 1)} more` : ""}`,
    ];
    return h(
      "li",
      { "data-key": name },
      row([h("b", {}, name), quiet(facts.filter(Boolean).join(" · "))], !model.from_site && !users.length && button),
      model.is_uploaded && !model.from_site && note && quiet(`${sentence(note)}.`),
    );
  }
}

/** As bytes, since the gateway knows more encodings than the page does. */
async function labelsFile(file) {
  if (!file) return null;
  if (file.size > MOST_LABELS_BYTES) throw new Error(`${file.name} is too large; give one with a label a line.`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  return { name: file.name, base64: btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")) };
}
