// Builds and updates the DOM. Strings become text nodes, so nothing from the cluster is ever read as HTML.

const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);

/** An HTML element. An attribute or a child that is null, undefined or false is left out. */
export const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

/** Gives `parent` these children, changing only what differs, so that focus and selected text stay. */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  wanted.forEach((node, index) => {
    const present = parent.childNodes[index];
    if (!present) parent.append(node);
    else if (identity(present) === identity(node)) morph(present, node);
    else present.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** Runs `work` for a form, with its buttons off meanwhile, and shows in the form why it failed. */
export function onSubmit(form, work) {
  const error = form.querySelector(".error");
  form.addEventListener("reset", () => patch(error));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    patch(error);
    try {
      await work(form.elements);
    } catch (failure) {
      patch(error, failure.message);
    } finally {
      form.ariaBusy = null;
    }
  });
}

const isGiven = (value) => value !== null && value !== undefined && value !== false;

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter(isGiven)
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));

// With a `data-key`, a button that has the focus never comes to stand for something else.
const identity = (node) => `${node.nodeName} ${node.dataset?.key}`;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.onclick = value;
    else if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return element;
}

function morph(present, wanted) {
  if (present.nodeType === Node.TEXT_NODE) {
    if (present.data !== wanted.data) present.data = wanted.data;
    return;
  }
  for (const name of present.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "open") present.removeAttribute(name); // The user sets `open`.
  }
  for (const { name, value } of wanted.attributes) {
    if (present.getAttribute(name) !== value) present.setAttribute(name, value);
  }
  present.onclick = wanted.onclick;
  patch(present, [...wanted.childNodes]);
}
