// Numbers, times and names as people read them. The server sends NaN and the infinities as their names.

const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const MOST_DIGITS = 18;
const WHOLE = new Intl.NumberFormat("en-US");

export const count = (value) => WHOLE.format(value);
export const compact = (value) => (value < 10_000 ? count(Math.round(value)) : COMPACT.format(value));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const naturally = new Intl.Collator("en", { numeric: true }).compare;

export function number(given, digits = 4) {
  if (given == null) return "–";
  const value = Number(given);
  const size = Math.abs(value);
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return value.toExponential(digits - 2);
  return size >= 10 ** digits ? count(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

/** Returns what writes any of `values` with enough digits to tell it from all the others. */
export function distinctly(values, least = 4) {
  const rising = [...new Set(values.filter(Number.isFinite))].sort((a, b) => a - b);
  const places = new Map(rising.map((value, at) => [value, at]));
  return (value) => {
    const neighbours = places.has(value) ? [rising[places.get(value) - 1], rising[places.get(value) + 1]] : [];
    let digits = least;
    while (digits < MOST_DIGITS && neighbours.some((other) => number(other, digits) === number(value, digits))) digits += 1;
    return number(value, digits);
  };
}

/** How many digits show where a value lies within this range, which may be narrow and far from 0. */
export function digitsWithin([low, high]) {
  const shared = high > low ? Math.floor(Math.log10(Math.max(-low, high) / (high - low))) : 0;
  return clamp(3 + shared, 4, MOST_DIGITS);
}

export function duration(seconds) {
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.max(0, Math.round(seconds / size))} ${unit}`;
}

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${number(value / 1000 ** power, 3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export const moment = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

/** An id as people read it. A string is quoted where it would read like another id, as "1" does beside 1. */
export function idName(text) {
  if (text.startsWith("~")) return text.slice(1);
  return /^(-?\d[\d.e+-]*|true|false|null|["[{].*)$/s.test(text) ? JSON.stringify(text) : text;
}

export const lifeName = ({ agent, life }) => `${idName(agent)}, life ${life}`;

/** The return of a life or an episode that has ended, for each objective. */
export const totalText = ({ total_reward: total, total_reward_vector: vector }, digits) => (vector ?? [total]).map((one) => (one === null ? "unknown" : number(one, digits))).join(", ");

export function winnersText({ winners, more_winners: more }) {
  if (!winners?.length) return winners ? "nobody" : "no result";
  return winners.map((name) => name.replace(/^~/, "")).join(", ") + (more ? ` and ${count(more)} more` : "");
}

/** The least and the greatest of the finite values; [0, 0] if there is none. */
export function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return low <= high ? [low, high] : [0, 0];
}

/** Where `value` lies between two others, from 0 to 1. In halves, since the span of the largest floats would overflow. */
export const share = (value, [low, high]) => (high > low ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5);

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

/** The place of the value that is nearest to `wanted`. */
export function nearest(values, wanted) {
  let best = 0;
  values.forEach((value, at) => {
    if (Math.abs(value - wanted) < Math.abs(values[best] - wanted)) best = at;
  });
  return best;
}
