// The history's dates, such as `2026-05-04T09:30:00+02:00`. They are shown as written, in the site's time zone.

const format = (options) => new Intl.DateTimeFormat("en-GB", { ...options, timeZone: "UTC" });
const DAY = format({ day: "numeric", month: "short" });
const WEEKDAY = format({ weekday: "short", day: "numeric", month: "short" });

const midnight = (date) => new Date(`${date.slice(0, 10)}T00:00Z`);

export const unixS = (date) => Date.parse(date) / 1000;

export const dayOf = (date) => DAY.format(midnight(date));

export const weekdayOf = (date) => WEEKDAY.format(midnight(date)).replace(",", "");

export const minuteOf = (date) => date.slice(11, 16);

export const secondOf = (date) => date.slice(11, 19);

export const offsetOf = (date) => `UTC${date.match(/[+-]\d\d:\d\d$/)?.[0] ?? ""}`;

export const dayAndTime = (date) => `${weekdayOf(date)}, ${secondOf(date)}`;

/** Gives a function that writes a Unix time as the history would, but without the offset. */
export function datesIn(timeZone) {
  const writer = new Intl.DateTimeFormat("sv-SE", { dateStyle: "short", timeStyle: "medium", timeZone });
  return (atS) => writer.format(atS * 1000).replace(" ", "T");
}
