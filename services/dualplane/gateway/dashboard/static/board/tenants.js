// What each tenant uses of the workers, against its guarantee.

import { h } from "../common/dom.js";
import { counted, megabits, percent } from "../common/format.js";
import { folded, heading, meter, quiet, row } from "../common/parts.js";

const SHOWN = 6;

export const tenantsPanel = (tenants) => [
  heading("Tenants", "use against guarantee"),
  folded(tenants.map(item), SHOWN),
];

function item({ name, used, guaranteed, ceiling, streams, bytes_per_s: bytesPerS }) {
  const facts = [
    guaranteed ? `${percent(guaranteed)} guaranteed` : "no guarantee",
    guaranteed > 0 && used - guaranteed >= 0.01 && `borrows ${percent(used - guaranteed)}`,
    ceiling < 1 && `at most ${percent(ceiling)}`,
    counted(streams, "stream"),
    megabits(bytesPerS),
  ];
  return h(
    "li",
    {},
    row(h("b", {}, name), `uses ${percent(used)}`),
    meter(used, { mark: guaranteed || null }),
    quiet(facts.filter(Boolean).join(" · ")),
  );
}
