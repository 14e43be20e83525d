// Calls to the gateway. The token stays in this tab, and travels only in a header.

const TOKEN = "dualplane-token";
const TIMEOUT_S = 5;
const UPLOAD_TIMEOUT_S = 3600;
const NO_ANSWER = "the gateway did not answer; check that it runs, and your connection";

export const EDIT_TIMEOUT_S = 30;

/** `status` is 0 if the gateway did not answer. */
export class GatewayError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (text) => sessionStorage.setItem(TOKEN, text),
  forget: () => sessionStorage.removeItem(TOKEN),
};

let clockOffsetS = 0;

/** Unix time by the gateway's clock, to within a second or two. */
export const clusterNow = () => Date.now() / 1000 + clockOffsetS;

export const streamPath = (stream) => stream.split("/").map(encodeURIComponent).join("/");

/** Of a camera's settings, or of what `below` names in them. */
export const cameraPath = (stream, ...below) =>
  ["dashboard/api/cameras", streamPath(stream), ...below.map(encodeURIComponent)].join("/");

export async function call(method, path, { body, timeoutS = TIMEOUT_S, signal, keepalive } = {}) {
  let response, text;
  try {
    response = await fetch(path, {
      method,
      headers: { Authorization: `Bearer ${token.get()}`, "Content-Type": "application/json" },
      body: body && JSON.stringify(body),
      cache: "no-store",
      keepalive,
      signal: AbortSignal.any([AbortSignal.timeout(timeoutS * 1000), signal].filter(Boolean)),
    });
    text = await response.text();
  } catch {
    throw new GatewayError(0, NO_ANSWER);
  }
  const offsetS = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  clockOffsetS = Math.abs(offsetS) > 3 ? offsetS : 0;
  const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
  const reply = isJson && text ? JSON.parse(text) : null;
  if (!response.ok) throw new GatewayError(response.status, reply?.error ?? `the answer was ${response.status}`);
  return reply;
}

/** Posts a file, and calls `sent` with the bytes that have left so far, which `fetch` cannot tell. */
export function upload(path, file, { signal, sent }) {
  signal.throwIfAborted();
  const request = new XMLHttpRequest();
  request.open("POST", path);
  request.setRequestHeader("Authorization", `Bearer ${token.get()}`);
  request.setRequestHeader("Content-Type", "application/octet-stream");
  request.responseType = "json";
  request.timeout = UPLOAD_TIMEOUT_S * 1000;
  request.upload.onprogress = ({ loaded }) => sent(loaded);
  signal.addEventListener("abort", () => request.abort());
  return new Promise((resolve, reject) => {
    request.onloadend = () => {
      const { status, response } = request;
      const byProxy = status === 413 ? "a proxy refused the file's size; raise its limit" : `the answer was ${status}`;
      if (status === 200) resolve(response);
      else reject(new GatewayError(status, status ? (response?.error ?? byProxy) : NO_ANSWER));
    };
    request.send(file);
  });
}
