// Decides which workers are outliers, slow or gone, and whom the open round waits for.
import { TROUBLES } from "./attendance.js";
import { ago, count, duration, names, whole } from "./format.js";
import { median } from "./statistics.js";

// Lateness below this many seconds is the scheduler's noise, however short the rounds are.
export const NOISE = 0.02;
// A worker's trouble is reported if it was in more than this share of its rounds in the grid.
const TROUBLE_SHARE = 0.1;
// A worker that has left is a warning for this many seconds.
const MISS_FOR = 120;

// Returns the findings, gravest first. One that is about `workers` lists them.
export function workerFindings(run, workers) {
  const found = [
    run.outliers.finding(run.detail),
    stall(run, workers),
    ...troubles(workers),
    departures(run, workers),
    stragglers(run, workers),
  ].filter(Boolean);
  const { members } = run.detail;
  const active = workers.filter((each) => each.events.length > 0 && each.leftAt === null).length;
  const present = members.length || (run.isIdle ? 0 : active);
  if (found.length > 0)
    return [...found, { level: "idle", headline: `${count(present, "worker")} in all` }];
  if (present === 0) {
    const left = run.attendance.changes.findLast(({ what }) => what === "left");
    const note = left ? `The last one left ${ago(run.detail.time - left.time)}.` : "";
    return [{ level: "idle", headline: "No workers", note }];
  }
  if (run.isIdle) return [{ level: "idle", headline: `${count(present, "worker")} connected` }];
  const all = present === 2 ? "Both" : `All ${whole(present)}`;
  const headline = present === 1 ? "One worker, and no trouble" : `${all} workers keep up`;
  const worst = Math.max(0, ...workers.map(({ delay }) => delay ?? 0));
  const note = run.attendance.asynchronous
    ? `The stalest is usually ${count(worst, "version")} behind.`
    : `The last is usually ${duration(worst)} after the first.`;
  return [{ level: "good", headline, note: present > 1 && worst > 0 ? note : "" }];
}

// Returns the workers that the open round waits for, and the words for them. A round of fixed size
// cannot name a worker that is not a member, so those are the ones that came to earlier rounds.
export function awaited(run, workers) {
  const { size, arrived, awaited: members } = run.detail.openRound;
  const unnamed = Math.max(size - arrived.length - members.length, 0);
  const hasSeat = new Set(arrived);
  const absent = workers
    .filter(({ name, isMember, events }) => !isMember && !hasSeat.has(name) && events.length > 0)
    .sort((a, b) => b.events.at(-1).round - a.events.at(-1).round)
    .slice(0, unnamed);
  const list = [...members, ...absent.map(({ name }) => name)];
  const unknown = unnamed - absent.length;
  const words = [list.length > 0 && names(list), unknown > 0 && count(unknown, "more worker")];
  return { list, words: words.filter(Boolean).join(" and ") || "its workers to come back" };
}

function stall(run, workers) {
  const round = run.detail.openRound;
  if (!round || round.age < Math.max(2, 3 * run.curves.period)) return null;
  // Nobody is held up by a round that collects asynchronous contributions.
  if (run.attendance.asynchronous) return null;
  const { list, words } = awaited(run, workers);
  const left = round.timeout - round.age;
  return {
    level: round.age > Math.max(30, 10 * run.curves.period) ? "bad" : "warn",
    headline: `Waiting ${duration(Math.round(round.age))} for ${words}`,
    note: left > 0 ? `The round times out in ${duration(Math.ceil(left))}.` : "",
    workers: list,
  };
}

function troubles(workers) {
  const sentences = [
    ["not_finite", "bad", "sent NaN or infinite gradients"],
    ["missed", "warn", "missed rounds"],
    ["timed_out", "warn", "waited in rounds that timed out"],
    ["stale", "warn", "sent gradients too stale to count"],
    ["late", "warn", "came too late to count"],
    ["partial", "warn", "counted only in part"],
  ];
  return sentences.map(([what, level, words]) => {
    const share = ({ troubles, events }) => (troubles.get(what) ?? 0) / events.length;
    const some = workers
      .filter((each) => each.leftAt === null && share(each) > 0)
      .filter((each) => share(each) > TROUBLE_SHARE || each.events.at(-1).what === what)
      .sort((a, b) => share(b) - share(a));
    if (some.length === 0) return null;
    const list = some.map(({ name }) => name);
    const [{ troubles, events }] = some;
    const note = `${some.length > 1 ? "At worst, " : ""}${whole(troubles.get(what))} of the last ${whole(events.length)} ${TROUBLES.get(what).words}.`;
    return { level, headline: `${names(list)} ${words}`, note, workers: list };
  });
}

function departures(run, workers) {
  const { time, members, openRound } = run.detail;
  // If everyone has left, the run is over and nobody is missing.
  if (members.length === 0 && !openRound) return null;
  const gone = workers
    .filter(({ leftAt }) => leftAt !== null && time - leftAt < MISS_FOR)
    .sort((a, b) => b.leftAt - a.leftAt);
  if (gone.length === 0) return null;
  const list = gone.map(({ name }) => name);
  return {
    level: "warn",
    headline: `${names(list)} left ${ago(time - gone[0].leftAt)}`,
    workers: list,
  };
}

function stragglers(run, workers) {
  const here = workers.filter(({ leftAt }) => leftAt === null);
  const slow = run.attendance.asynchronous
    ? slowToContribute(run.attendance, here)
    : slowToArrive(run, here);
  if (run.isIdle || slow.workers.length === 0) return null;
  const list = slow.workers.map(({ name }) => name);
  const headline = `${names(list)} ${list.length > 1 ? "are" : "is"} slow`;
  return { level: "warn", headline, note: slow.note(slow.workers[0]), workers: list };
}

// A worker is slow if it usually costs a quarter of the round, and is far behind the middle worker.
function slowToArrive(run, workers) {
  const timed = workers.filter(({ delay, events }) => delay !== undefined && events.length >= 3);
  const { period } = run.curves;
  const least = Math.max(NOISE, period / 4, 3 * median(timed.map(({ delay }) => delay)));
  return {
    workers: timed.filter(({ delay }) => delay > least).sort((a, b) => b.delay - a.delay),
    note: ({ delay }) =>
      `It comes ${duration(delay)} after the first, in rounds of ${duration(period)}.`,
  };
}

// Where nobody waits, a worker is slow if it contributes a third as often as the middle worker.
function slowToContribute({ firstRound, lastRound }, workers) {
  const usual = -median(workers.map(({ events }) => -events.length));
  // A newcomer has had only some of the grid's rounds in which to contribute.
  const due = ({ since }) =>
    usual * Math.min((lastRound - since) / (lastRound - firstRound + 1), 1);
  const isSlow = (worker) => due(worker) >= 10 && worker.events.length < due(worker) / 3;
  return {
    workers: workers
      .filter((worker) => isSlow(worker) && (worker.isMember || worker.events.length > 0))
      .sort((a, b) => a.events.length - b.events.length),
    note: (worker) =>
      `It sent ${count(worker.events.length, "gradient")} while others sent ${whole(due(worker))} each.`,
  };
}
