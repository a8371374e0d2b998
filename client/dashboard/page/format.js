// Formats values for people to read.

const grouped = new Intl.NumberFormat("en");

export const byName = new Intl.Collator("en", { numeric: true }).compare;

export const whole = (value) => grouped.format(Math.round(value));

// Returns text such as "1 round" or "1,200 rounds".
export const count = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;

// Returns a number to `digits` significant digits, or in full if it is from 1,000 to a million.
export function number(value, digits = 3) {
  if (!Number.isFinite(value)) return String(value);
  const size = Math.abs(value);
  if (size >= 1e6 || (size < 1e-3 && size > 0))
    return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  return size >= 1000 ? whole(value) : String(Number(value.toPrecision(digits)));
}

// A line never breaks between a figure and its unit.
const withUnit = (figure, unit) => `${figure}\u00a0${unit}`;

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return withUnit(number(value / 1024 ** power), units[power]);
}

export function duration(seconds) {
  if (seconds < 0.995) return withUnit(number(Math.round(seconds * 1e4) / 10, 2), "ms");
  if (seconds < 99.5) return withUnit(number(seconds, 2), "s");
  if (seconds < 5970) return withUnit(whole(seconds / 60), "min");
  if (seconds < 172800) return withUnit(number(seconds / 3600, 2), "h");
  return withUnit(whole(seconds / 86400), "days");
}

export const ago = (seconds) => (seconds < 2 ? "just now" : `${duration(Math.round(seconds))} ago`);

// Shortens a long name for use in a sentence, and keeps its end, where names tend to differ. It
// also replaces control characters, some of which would reverse the text that follows.
export function short(name) {
  const letters = [...name.replace(/[\p{Cc}\p{Bidi_Control}]/gu, "\ufffd")];
  if (letters.length > 40) letters.splice(22, letters.length - 36, "…");
  return letters.join("") || '""';
}

// Returns a list such as "a and b", or "a, b, c and 12 more".
export function names(list, most = 3) {
  const shown = list.slice(0, list.length > most + 1 ? most : list.length).map(short);
  if (shown.length < list.length) shown.push(`${whole(list.length - most)} more`);
  const last = shown.pop();
  return shown.length > 0 ? `${shown.join(", ")} and ${last}` : last;
}
