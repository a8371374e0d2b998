// Answers "Who is slow, or gone?", and shows the open round, the grid, and the joins and leaves.
import { showAnswer } from "./answer.js";
import { TROUBLES } from "./attendance.js";
import { arrange, byId, clipped, element, fill, filtered } from "./dom.js";
import { ago, byName, count, duration, names, short, whole } from "./format.js";
import { Grid, legend } from "./grid.js";
import { awaited, NOISE, workerFindings } from "./worker_findings.js";

// Up to this many workers each have a named row. Of more, only those that stand out do.
const ALL_NAMED = 20;
const FEW_NAMED = 8;
const ROW_HEIGHT = 15;
const CROWD_HEIGHT = 260;
const CHANGES_SHOWN = 5;
// Joins or leaves that are at most this many seconds apart share a line.
const TOGETHER = 2;

const rows = [];
const crowd = new Grid(byId("crowd").querySelector("canvas"));

export function showWorkers(run) {
  const workers = run.attendance.summarize();
  const findings = workerFindings(run, workers);
  showAnswer("workers-answer", "Who is slow, or gone?", findings);
  byId("workers").hidden = workers.length === 0 && !run.detail.openRound;
  fill(byId("open-round"), describeOpenRound(run, workers));
  showGrid(run, workers, findings);
  showChanges(run);
}

function describeOpenRound(run, workers) {
  const round = run.detail.openRound;
  if (!round) return element("span muted", "No round is open.");
  const { tag, size, arrived, age } = round;
  const name = tag === "" ? "The open round" : `The open round, tagged ${short(tag)},`;
  const seats = `${whole(arrived.length)} of ${whole(size || arrived.length + round.awaited.length)}`;
  const waits = run.attendance.asynchronous ? "" : `, and waits for ${awaited(run, workers).words}`;
  return `${name} has ${seats} after ${duration(age)}${waits}.`;
}

function showGrid(run, workers, findings) {
  const { attendance } = run;
  const { asynchronous, firstRound, lastRound, roundsPerColumn } = attendance;
  const levels = new Map();
  for (const { level, workers: flagged = [] } of findings)
    for (const name of flagged) if (!levels.has(name)) levels.set(name, level);
  const matching = filtered(byId("worker-filter"), workers, ALL_NAMED);
  const named = matching.length <= ALL_NAMED ? matching : standouts(matching, levels);
  const others = matching.filter((worker) => !named.includes(worker));

  const span =
    lastRound === 0 ? "no rounds yet" : `rounds ${whole(firstRound)} to ${whole(lastRound)}`;
  const titles = [count(workers.length, "worker"), span, asynchronous ? "staleness" : "lateness"];
  fill(
    byId("worker-head"),
    titles.map((title) => element("span clipped", title)),
  );
  const view = {
    attendance,
    firstRound,
    roundsPerColumn,
    width: byId("worker-head").children[1].clientWidth,
    // Where workers take turns, a gradient is normally about one column's rounds behind.
    darkest: asynchronous ? 6 * roundsPerColumn : Math.max(0.75 * run.curves.period, 3 * NOISE),
  };
  named.forEach((worker, i) => {
    rows[i] ??= newRow();
    showRow(rows[i], worker, levels.get(worker.name), run);
    rows[i].grid.draw([worker], view, ROW_HEIGHT);
  });
  arrange(
    byId("worker-rows"),
    rows.slice(0, named.length).map(({ node }) => node),
  );
  byId("crowd").hidden = others.length === 0;
  fill(byId("crowd").firstChild, count(others.length, "other"));
  const rowHeight = Math.min(Math.floor(CROWD_HEIGHT / others.length), 4);
  if (others.length > 0) crowd.draw(others, view, rowHeight * others.length || CROWD_HEIGHT);
  fill(byId("legend"), legend(view));
}

// Returns the workers that the findings name, in their order, and then the slowest of the others.
function standouts(workers, levels) {
  const places = new Map([...levels.keys()].map((name, place) => [name, place]));
  const placeOf = ({ name }) => places.get(name) ?? places.size;
  return workers
    .toSorted((a, b) => placeOf(a) - placeOf(b) || (b.delay ?? 0) - (a.delay ?? 0))
    .slice(0, FEW_NAMED);
}

function newRow() {
  const [name, delay, remark] = [element("div"), element("span"), element("div")];
  const grid = new Grid(element("canvas"));
  return {
    node: element("div worker", name, grid.canvas, delay, remark),
    name,
    grid,
    delay,
    remark,
  };
}

function showRow(row, worker, level, run) {
  const isSilent = !worker.isMember && worker.events.length === 0;
  const isHere = worker.isMember || (worker.leftAt === null && !isSilent && !run.isIdle);
  fill(row.name, clipped(`div dot ${level ?? (isHere ? "good" : "idle")}`, worker.name));
  const format = run.attendance.asynchronous ? whole : duration;
  fill(row.delay, worker.delay === undefined ? "–" : format(worker.delay));
  const remarks = [...worker.troubles].map(
    ([what, times]) => `${times} ${TROUBLES.get(what).words}`,
  );
  const stoodOut = run.outliers.roundsOf(worker.name);
  if (stoodOut > 0) remarks.unshift(`outlier in ${count(stoodOut, "round")}`);
  if (worker.leftAt !== null) remarks.unshift(`left ${ago(run.detail.time - worker.leftAt)}`);
  else if (isSilent) remarks.push(`last seen ${ago(run.detail.time - worker.seenAt)}`);
  fill(row.remark, clipped(level ? `div flagged ${level}` : "div muted", remarks.join(", ")));
}

function showChanges(run) {
  const lines = [];
  for (const { name, what, time } of run.attendance.changes) {
    const line = lines.at(-1);
    if (line?.what === what && time - line.time <= TOGETHER) line.workers.add(name);
    else lines.push({ what, time, workers: new Set([name]) });
  }
  fill(
    byId("changes"),
    lines.length > 0 && element("h3", "Joins and leaves"),
    lines
      .slice(-CHANGES_SHOWN)
      .reverse()
      .map(({ what, time, workers }) =>
        element(
          "p pair",
          element("span", `${names([...workers].sort(byName))} ${what}`),
          element("span muted", ago(run.detail.time - time)),
        ),
      ),
  );
}
