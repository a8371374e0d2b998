// Polls `gradwire dashboard` once a second, and hands each answer to the parts of the page.
import { byId, darkScheme, element, fill } from "./dom.js";
import { bytes, count, whole } from "./format.js";
import { showHealth } from "./health.js";
import { showLearning } from "./learning.js";
import { showNotices } from "./notices.js";
import { Run } from "./run.js";
import { showSubjects, sortSubjects } from "./subjects.js";
import { measureTables, showTables } from "./tables.js";
import { showWorkers } from "./workers.js";

const POLL_EVERY_MS = 1000;
const GIVE_UP_AFTER_MS = 30_000;

// The last answer, the last one in which some server answered, and why the last poll got none.
let poll = null;
let known = null;
let failure = null;
// The chosen model or group.
let run = null;
let pollNow = () => {};

function choose(key) {
  run = key ? new Run(key) : null;
  pollNow();
}

function keyInUrl() {
  try {
    return decodeURI(location.hash.slice(1));
  } catch {
    return location.hash.slice(1);
  }
}

async function fetchPoll(asked) {
  try {
    const signal = AbortSignal.timeout(GIVE_UP_AFTER_MS);
    const response = await fetch(`poll?${asked?.query ?? ""}`, { signal });
    if (response.ok) return { answer: await response.json(), why: null };
    return { why: response.status === 403 ? "restarted" : "gone" };
  } catch {
    return { why: "gone" };
  }
}

async function update() {
  const asked = run;
  const { answer, why } = await fetchPoll(asked);
  // The user may have chosen another subject meanwhile.
  if (asked !== run) return;
  failure = why;
  if (answer) {
    poll = { ...answer, subjects: sortSubjects(answer.subjects, poll?.subjects) };
    if (poll.detail) run.update(poll.detail);
    if (poll.servers.some(({ state }) => state === "ok"))
      known = { ...poll, tables: measureTables(poll.tables) };
    if (!run && poll.subjects.length > 0) return choose(poll.subjects[0].key);
  }
  show();
}

function show() {
  if (document.hidden || !(poll || failure)) return;
  showNotices(poll, failure, run);
  const shown = run?.detail ? run : null;
  document.title = shown ? `${shown.name} · Gradwire` : "Gradwire";
  for (const id of ["heading", "learning-answer", "workers-answer"]) byId(id).hidden = !shown;
  for (const id of ["learning", "workers"]) byId(id).hidden ||= !shown;
  for (const id of ["health-answer", "health"]) byId(id).hidden = !known;
  if (!known) return;
  const isLive = !failure && poll.servers === known.servers;
  byId("empty").hidden = !isLive || shown !== null || known.subjects.length > 0;
  document.querySelector("main").className = isLive && (!shown || poll.detail) ? "" : "outdated";
  showSubjects(known.subjects, run?.key);
  showHealth(known, known.tables, shown);
  showTables(known.tables);
  if (!shown) return;
  fill(
    byId("heading"),
    element("h1", shown.name),
    element("span muted", factsOf(shown).join(" · ")),
  );
  showLearning(shown);
  showWorkers(shown);
}

function factsOf({ detail: { model, shards, closedRounds }, attendance }) {
  const facts = model
    ? [
        `version ${whole(model.version)}`,
        model.configured && count(model.steps, "step"),
        bytes(model.bytes),
      ]
    : ["all-reduce group", count(closedRounds, "round")];
  return [
    ...facts,
    model && attendance.asynchronous && attendance.size > 1 && "asynchronous",
    shards > 1 && `${shards} shards`,
  ].filter(Boolean);
}

addEventListener("hashchange", () => choose(keyInUrl()));
for (const type of ["input", "resize", "visibilitychange"]) addEventListener(type, show);
byId("more-charts").addEventListener("click", show);
darkScheme.addEventListener("change", show);

choose(keyInUrl());
for (;;) {
  const due = new Promise((resolve) => {
    pollNow = resolve;
    setTimeout(resolve, POLL_EVERY_MS);
  });
  // A fault in drawing one answer must not end the polling.
  await update().catch(reportError);
  await due;
}
