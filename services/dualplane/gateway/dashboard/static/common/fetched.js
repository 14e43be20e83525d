// The latest answer to one question that the page asks again and again.

import { call } from "./gateway.js";

const TIMEOUT_S = 30;

export class Fetched {
  /** The last answer to the present question, or null. It is dropped when the question fails. */
  answer = null;
  /** The `GatewayError` of the last try, or null. */
  failure = null;
  #question = null;
  #arrived;

  /** `arrived` is called after each answer or failure. */
  constructor(arrived) {
    this.#arrived = arrived;
  }

  /** Asks, unless it has asked the same within `periodS`. A null `path` only forgets the last question. */
  keep(path, periodS) {
    if (path !== this.#question?.path) {
      this.answer = this.failure = null;
      this.#question = { path, dueAt: 0, isOpen: false };
    }
    const question = this.#question;
    if (path && !question.isOpen && performance.now() >= question.dueAt) this.#ask(question, periodS);
  }

  /** The next `keep` asks, however recent the answer. */
  expire() {
    if (this.#question) this.#question.dueAt = 0;
  }

  async #ask(question, periodS) {
    Object.assign(question, { isOpen: true, dueAt: performance.now() + periodS * 1000 });
    const outcome = await call("GET", question.path, { timeoutS: TIMEOUT_S }).then(
      (answer) => ({ answer, failure: null }),
      (failure) => ({ answer: null, failure }),
    );
    question.isOpen = false;
    if (question !== this.#question) return;
    Object.assign(this, outcome);
    this.#arrived();
  }
}
