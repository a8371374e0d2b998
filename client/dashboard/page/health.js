// Answers "Is anything about to break?", and shows the memory, the checkpoint and the readers.
import { showAnswer } from "./answer.js";
import { byId, clipped, element, fill, meter } from "./dom.js";
import { ago, bytes, count, duration, names, short, whole } from "./format.js";

// The shares of a memory limit at which it becomes a warning, and a danger.
const TIGHT = 0.85;
const FULL = 0.95;
// Work that has gone unsaved for this many seconds is a warning.
const LONG_UNSAVED = 1800;
// The version before the newest is often still on its way to the workers.
const USUALLY_HELD = 1;
const MAX_LINES = 6;

// `run` is null if no model or group is shown.
export function showHealth({ servers, subjects }, tables, run) {
  const answering = servers.filter(({ state }) => state === "ok");
  const model = run?.detail.model;
  const findings = [
    ...servers
      .filter(({ state }) => state !== "ok")
      .map(({ address }) => ({
        level: "bad",
        headline: `The shard at ${short(address)} is not answering`,
      })),
    saveFailures(subjects),
    ...answering.flatMap((server) => memoryFindings(server, servers.length > 1)),
    ...tables.map(({ finding }) => finding),
    ...(model ? modelFindings(run) : []),
  ].filter(Boolean);
  const used = Math.max(...answering.map(({ reserved, limit }) => reserved / limit));
  const memory = `${percent(used)} of the memory is in use`;
  if (findings.length === 0) {
    const crash = model ? ` A crash would lose ${lossOf(run)}.` : "";
    findings.push({
      level: "good",
      headline: "Nothing is close to a limit",
      note: `${memory}.${crash}`,
    });
  } else if (used < TIGHT) {
    findings.push({ level: "idle", headline: memory });
  }
  showAnswer("health-answer", "Is anything about to break?", findings);
  fill(
    byId("health"),
    element("h2", "Memory and state"),
    memorySection(answering, servers.length > 1, tables.length > 0),
    model && [checkpointSection(run), readersSection(run)],
  );
}

const percent = (share) => (share > 0 && share < 0.01 ? "Under 1%" : `${whole(100 * share)}%`);
const levelOf = (share) => (share >= FULL ? "bad" : share >= TIGHT ? "warn" : "");

function saveFailures(subjects) {
  const failing = subjects.filter(({ saveError }) => saveError);
  if (failing.length === 0) return null;
  const headline = `${names(failing.map(({ name }) => name))} cannot be saved`;
  return { level: "bad", headline, note: failing[0].saveError };
}

function memoryFindings(server, isShard) {
  const limits = [
    ["Memory", server.reserved, server.limit, "--memory-limit"],
    ["The tables' memory", server.tableBytes, server.tableLimit, "--table-memory"],
  ];
  return limits.map(([what, used, limit, flag]) => {
    const level = levelOf(used / limit);
    const headline = `${what} is ${percent(used / limit)} full${isShard ? ` on ${short(server.address)}` : ""}`;
    return level && { level, headline, note: `The server's ${flag} is ${bytes(limit)}.` };
  });
}

function modelFindings(run) {
  const { version, oldestShardVersion, savedVersion, savedAge, heldVersions } = run.detail.model;
  const warn = (headline, note) => ({ level: "warn", headline, note });
  return [
    run.isIdle &&
      version > oldestShardVersion &&
      run.detail.openRound === null &&
      warn(
        `The shards are at versions ${whole(oldestShardVersion)} to ${whole(version)}`,
        "Pulls fail until a worker brings them level.",
      ),
    heldVersions.length > USUALLY_HELD &&
      warn(
        `Slow readers hold ${count(heldVersions.length, "old version")}`,
        "The server cuts them off if it needs the memory.",
      ),
    savedVersion === 0 &&
      warn(
        "A crash would lose the whole model",
        "Nothing is saved. Give the server a --state-dir.",
      ),
    savedVersion > 0 &&
      savedVersion < version &&
      savedAge > LONG_UNSAVED &&
      warn(`A crash would lose ${lossOf(run)}`, "Lower the server's --checkpoint-seconds."),
  ];
}

function lossOf(run) {
  const { version, savedVersion, savedAge } = run.detail.model;
  if (savedVersion === 0) return "the whole model";
  if (savedVersion >= version) return "nothing";
  return `${count(version - savedVersion, "version")}, from the last ${duration(Math.ceil(savedAge))}`;
}

function gauge(name, used, limit) {
  return [
    element("p pair", clipped("span", name), element("span", `${bytes(used)} of ${bytes(limit)}`)),
    meter(used / limit, levelOf(used / limit)),
  ];
}

const line = (name, value) => element("p pair", clipped("span", name), element("span", value));

function memorySection(servers, areShards, hasTables) {
  const fullest = servers.toSorted((a, b) => b.reserved / b.limit - a.reserved / a.limit);
  const shown = servers.length > MAX_LINES ? fullest.slice(0, MAX_LINES) : servers;
  const total = (value) => bytes(servers.reduce((sum, server) => sum + value(server), 0));
  const withTables = servers.filter(
    ({ tableBytes }, i) => tableBytes > 0 || (hasTables && i === 0),
  );
  return element(
    "div",
    element("h3", shown.length < servers.length ? "Memory of the fullest shards" : "Memory"),
    shown.map(({ address, reserved, limit }) =>
      gauge(areShards ? address : "Reserved", reserved, limit),
    ),
    withTables.map(({ tableBytes, tableLimit }) => gauge("Tables", tableBytes, tableLimit)),
    line(
      "Resident",
      total(({ resident }) => resident),
    ),
    servers.some(({ gpu }) => gpu) &&
      line(
        "GPU",
        `${total(({ gpu }) => gpu?.allocated ?? 0)} in tensors, ${total(({ gpu }) => gpu?.reserved ?? 0)} reserved`,
      ),
  );
}

function checkpointSection(run) {
  const { savedVersion } = run.detail.model;
  return element(
    "div",
    element("h3", "Checkpoint"),
    savedVersion > 0 && element("p", `Version ${whole(savedVersion)} is on the disk.`),
    element("p", `A crash would lose ${lossOf(run)}.`),
  );
}

function readersSection(run) {
  const { readers, members, time, model } = run.detail;
  // A member that has yet to take its first step has pulled too.
  const oldestFirst = readers
    .filter(([name]) => !members.includes(name))
    .sort((a, b) => a[1] - b[1]);
  const shown = oldestFirst.slice(0, MAX_LINES);
  const held = model.heldVersions;
  const behind = (version) =>
    version >= model.version ? "newest" : `${whole(model.version - version)} behind`;
  const kind = (name) => (Object.hasOwn(model.subscribers, name) ? "subscribed, updated " : "");
  return element(
    "div",
    element("h3", "Versions that readers hold"),
    shown.map(([name, version, pulledAt]) =>
      line(name, `${whole(version)} (${behind(version)}), ${kind(name)}${ago(time - pulledAt)}`),
    ),
    shown.length < oldestFirst.length &&
      element("p muted", `and ${count(oldestFirst.length - shown.length, "newer reader")}`),
    shown.length === 0 && element("p muted", "No reader has pulled lately."),
    held.length > USUALLY_HELD &&
      element(
        "p flagged warn",
        `Downloads keep versions ${names(held.map(whole))} in memory, up to ${bytes(held.length * model.bytes)}.`,
      ),
  );
}
