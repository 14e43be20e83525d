// Gets a token from the address, from this tab's storage or from the user, and finds out what it may do.

import { address, href } from "./address.js";
import { byId, onSubmit, patch } from "./dom.js";
import { call, token } from "./gateway.js";

const LOGOUT_REASON = "dualplane-logout-reason";

/** Resolves with the session, however many tries that takes. */
export async function logIn() {
  takeTokenFromAddress();
  addEventListener("hashchange", () => takeTokenFromAddress() && location.reload());
  let failure = sessionStorage.getItem(LOGOUT_REASON);
  sessionStorage.removeItem(LOGOUT_REASON);
  if (token.get()) {
    try {
      return await openSession(token.get());
    } catch (error) {
      failure = error.message;
    }
  }
  return askUser(failure);
}

/** Loads the page afresh, so that nothing that this token saw is left for the next. */
export function logOut(reason = "") {
  token.forget();
  sessionStorage.setItem(LOGOUT_REASON, reason);
  if (!reason) history.replaceState(null, "", location.pathname); // Whoever was thrown out wants to come back.
  location.reload();
}

function takeTokenFromAddress() {
  const { view, item, filters } = address();
  const given = filters.token ?? new URLSearchParams(location.hash.slice(1)).get("token");
  if (given) {
    const rest = filters.token ? href({ view, item, filters: { ...filters, token: null } }) : "";
    history.replaceState(null, "", location.pathname + rest);
    token.set(given);
  }
  return given;
}

async function openSession(text) {
  const refusal = new Error("That token is wrong, or was revoked.");
  if (!/^[ -~]+$/.test(text)) throw refusal; // No header can hold it.
  token.set(text);
  try {
    return await call("GET", "dashboard/api/session");
  } catch (error) {
    if (error.status === 401 || error.status === 403) token.forget();
    throw error.status === 401 ? refusal : error;
  }
}

function askUser(failure) {
  const form = byId("login");
  patch(form.querySelector(".error"), failure || null);
  form.hidden = false;
  form.elements.token.focus();
  return new Promise((resolve) =>
    onSubmit(form, async (fields) => {
      resolve(await openSession(fields.token.value.trim().replace(/^DUALPLANE_TOKEN=/, "")));
      form.remove();
    }),
  );
}
