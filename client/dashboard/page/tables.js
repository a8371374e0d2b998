// Shows how full each queue and replay is, and how fast data flows through it.
import { byId, clipped, element, fill, meter } from "./dom.js";
import { bytes, count, number, short, whole } from "./format.js";

// Rates are measured over about this many seconds.
const RATE_WINDOW = 5;
const MAX_ROWS = 50;
const FLOWS = ["added", "taken", "dropped"];
// What the page says of each cause for which a queue drops items.
const DROPS = {
  droppedOverflow: ["is dropping items", "Its consumers do not keep up."],
  droppedStale: ["is dropping stale items", "They are older than a drain's not_older_than."],
  droppedExpired: ["is dropping incomplete groups", "They had no new item within group_timeout."],
};
const COUNTERS = [...FLOWS, ...Object.keys(DROPS)];

// The counters of the last few polls, for each table.
let samples = new Map();

// Returns the poll's tables, each with its `share` of its capacity, its `rates` a second, which are
// null at first, and a `finding` if something is wrong with it.
export function measureTables(tables) {
  const now = performance.now() / 1000;
  const before = samples;
  samples = new Map();
  return tables.map((table) => {
    // A counter that has gone down belongs to a new table, or to a restarted server.
    const earlier = (before.get(table.name) ?? []).filter((sample) =>
      COUNTERS.every((counter) => sample[counter] <= table[counter]),
    );
    while (earlier.length > 1 && now - earlier[0].time > RATE_WINDOW) earlier.shift();
    samples.set(table.name, [...earlier, { ...table, time: now }]);
    const [old] = earlier;
    const rateOf = (counter) => [counter, (table[counter] - old[counter]) / (now - old.time)];
    const rates = old ? Object.fromEntries(COUNTERS.map(rateOf)) : null;
    const share = Math.max(
      table.size / table.capacity,
      table.maxBytes && table.bytes / table.maxBytes,
    );
    const measured = { ...table, rates, share };
    return { ...measured, finding: findingOf(measured) };
  });
}

function findingOf(table) {
  const { name, kind, size, bytes, capacity, maxBytes, dropsOldest, lent, setAside, rates } = table;
  // A replay is meant to be full, and to overwrite its oldest rows.
  if (kind === "replay") return null;
  const warn = (words, note) => ({
    level: "warn",
    headline: `Queue ${short(name)} ${words}`,
    words,
    note,
  });
  if (setAside > 0)
    return warn(`has set ${count(setAside, "item")} aside`, "Their delivery failed too often.");
  if (rates?.dropped > 0) {
    const [mainCause] = Object.keys(DROPS).sort((a, b) => rates[b] - rates[a]);
    return warn(...DROPS[mainCause]);
  }
  // Lent items count toward the bytes, but not toward the capacity.
  const isFull = size - lent >= capacity || (maxBytes > 0 && bytes + bytes / size > maxBytes);
  return isFull && !dropsOldest ? warn("is full", "Its producers have to wait.") : null;
}

export function showTables(tables) {
  byId("tables").hidden = tables.length === 0;
  const shown = tables.toSorted((a, b) => !a.finding - !b.finding).slice(0, MAX_ROWS);
  const head = [
    element("th", "Name"),
    element("th", "Fill"),
    ["In/s", "Out/s", "Dropped/s"].map((title) => element("th number", title)),
    element("th"),
  ];
  fill(
    byId("tables"),
    element("h2", "Queues and replays"),
    element("table", element("tr", head), shown.map(rowOf)),
    tables.length > shown.length &&
      element("p muted", `and ${whole(tables.length - shown.length)} more`),
  );
}

function rowOf(table) {
  const { rates, finding } = table;
  const kind = `${table.durable ? "durable " : ""}${table.kind}`;
  const filled = `${whole(table.size)} of ${whole(table.capacity)}`;
  const remarks = [
    table.lent > 0 && `${whole(table.lent)} lent`,
    table.incomplete > 0 && `${whole(table.incomplete)} in incomplete groups`,
  ];
  return element(
    "tr",
    element("td", element("div pair", clipped("span", table.name), element("span muted", kind))),
    element(
      "td",
      element("div pair", clipped("span", filled), element("span muted", bytes(table.bytes))),
      meter(table.share, finding?.level ?? ""),
    ),
    FLOWS.map((counter) => element("td number", rates ? number(rates[counter]) : "–")),
    finding
      ? element(`td flagged ${finding.level}`, finding.words.replace(/^(is|has) /, ""))
      : element("td muted", remarks.filter(Boolean).join(", ")),
  );
}
