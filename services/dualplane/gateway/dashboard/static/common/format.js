// Numbers, times and names as people read them.

export const count = (number) => number.toLocaleString("en-US");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const percent = (share) => `${Math.round(share * 100)}%`;

export const rate = (fps) => (fps >= 100 ? count(Math.round(fps)) : fps.toFixed(1));

export const milliseconds = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${Number((ms / 1000).toFixed(1))} s`);

export const megabits = (bytesPerS) => `${rate(bytesPerS / 125_000)} Mbit/s`;

export const gibibytes = (bytes) => (bytes / 2 ** 30).toFixed(1);

export const clock = (unixS) => new Date(unixS * 1000).toLocaleTimeString([], { hourCycle: "h23" });

/** With the day, unless it is the day of `nowS`. */
export function moment(unixS, nowS) {
  const day = (at) => new Date(at * 1000).toLocaleDateString([], { dateStyle: "medium" });
  return day(unixS) === day(nowS) ? clock(unixS) : `${day(unixS)} ${clock(unixS)}`;
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.max(Math.round(seconds), 0)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  return seconds < 48 * 3600 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

/** In two units, for a time that is a result rather than an age. */
export function timeSpan(seconds) {
  const whole = Math.round(seconds);
  const parts = { d: whole / 86400, h: (whole / 3600) % 24, min: (whole / 60) % 60, s: whole % 60 };
  const units = Object.entries(parts).map(
    ([unit, number]) => Math.floor(number) > 0 && `${Math.floor(number)} ${unit}`,
  );
  const first = units.findIndex(Boolean);
  return first < 0
    ? "0 s"
    : units
        .slice(first, first + 2)
        .filter(Boolean)
        .join(" ");
}

export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export const byName = new Intl.Collator(undefined, { numeric: true }).compare;

export const shortName = (stream) => stream.replace(/^default\//, "");

export const fullName = (stream) => (stream.includes("/") ? stream : `default/${stream}`);

// Letters that are typed as plain ones, and yet have no accent that Unicode can take off.
const PLAIN_LETTERS = { ß: "ss", æ: "ae", œ: "oe", ø: "o", đ: "d", ð: "d", þ: "th", ł: "l", ı: "i", ς: "σ", "’": "'" };

/** Without case and accents, for searching. */
export const plain = (text) =>
  text
    .normalize("NFKD")
    .toLowerCase()
    .replace(/\p{Mark}/gu, "")
    .replace(/[^ -~]/g, (letter) => PLAIN_LETTERS[letter] ?? letter);

export const sentence = (text) => (text.startsWith("dualplane") ? text : text.charAt(0).toUpperCase() + text.slice(1));
