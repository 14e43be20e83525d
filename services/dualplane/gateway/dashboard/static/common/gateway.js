// Calls to the gateway. The token stays in this tab, and travels only in a header.

const TOKEN = "dualplane-token";
const TIMEOUT_S = 5;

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

export async function call(method, path, { body, timeoutS = TIMEOUT_S } = {}) {
  let response, text;
  try {
    response = await fetch(path, {
      method,
      headers: { Authorization: `Bearer ${token.get()}`, "Content-Type": "application/json" },
      body: body && JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.timeout(timeoutS * 1000),
    });
    text = await response.text();
  } catch {
    throw new GatewayError(0, "the gateway did not answer; check that it runs, and your connection");
  }
  const offsetS = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  clockOffsetS = Math.abs(offsetS) > 3 ? offsetS : 0;
  const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
  const reply = isJson && text ? JSON.parse(text) : null;
  if (!response.ok) throw new GatewayError(response.status, reply?.error ?? `the answer was ${response.status}`);
  return reply;
}
