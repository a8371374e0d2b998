// Answers "Is it learning?", and shows the curves.
import { showAnswer } from "./answer.js";
import { Chart } from "./chart.js";
import { arrange, byId, filtered } from "./dom.js";
import { ago, byName, count, duration, names, number, short, whole } from "./format.js";
import { direction, mean, powerOfTwoAbove } from "./statistics.js";

const BUCKETS = 200;
// The time of one step says little, so the rate is averaged over more rounds.
const RATE_BUCKETS = 60;
const FEW_METRICS = 6;
const FEWEST_TO_JUDGE = 10;
// The metrics that best say whether a run is learning, best first, and the way that each should go.
const GOALS = [
  [/^loss$/i, -1],
  [/^(reward|return)$/i, 1],
  [/reward|return/i, 1],
  [/loss|error|perplexity/i, -1],
  [/(^|[^a-z])acc(uracy)?($|[^a-z])|score/i, 1],
  [/(?:)/, 0],
];

let charts = new Map();
let showsAll = false;
byId("more-charts").addEventListener("click", () => {
  showsAll = !showsAll;
});

export function showLearning(run) {
  const rank = ({ name }) => GOALS.findIndex(([pattern]) => pattern.test(name));
  const metrics = [...run.curves.metrics.values()]
    .map((curve) => ({ curve, name: curve.name, rank: rank(curve) }))
    .sort((a, b) => a.rank - b.rank || byName(a.name, b.name));
  showAnswer("learning-answer", "Is it learning?", findings(run, metrics));
  showCharts(run, metrics);
}

function findings(run, metrics) {
  const { curves, detail } = run;
  if (curves.times.rounds.length === 0) {
    const isOnlyServed = detail.model && !detail.model.configured;
    const headline = isOnlyServed ? "The server does not train it" : "No round has closed yet";
    const note = isOnlyServed ? "It has no optimizer here, and changes only by pushes." : "";
    return [{ level: "idle", headline, note }];
  }
  const found = [];
  const broken = metrics.filter(({ curve }) => !Number.isFinite(curve.values.at(-1)));
  if (broken.length > 0) {
    const { curve } = broken[0];
    const since = curve.rounds[curve.values.findLastIndex(Number.isFinite) + 1];
    const others = broken.slice(1).map(({ name }) => name);
    found.push({
      level: "bad",
      headline: `${short(curve.name)} is ${curve.values.at(-1)}`,
      note: `It has not been finite since round ${whole(since)}.${others.length > 0 ? ` The same goes for ${names(others)}.` : ""}`,
    });
  }
  if (curves.skippedInARow > 1) {
    found.push({
      level: "bad",
      headline: `The last ${whole(curves.skippedInARow)} rounds changed nothing`,
      note: "Their gradients were not finite, or had no weight.",
    });
  }
  const hasWorkers = detail.members.length > 0 || detail.openRound !== null;
  if (run.isIdle && hasWorkers)
    found.push({ level: "warn", headline: `No round for ${duration(Math.round(run.idleFor))}` });
  if (metrics.length === 0) {
    const note = "Workers can send a loss or a reward as a metric of each step or all-reduce.";
    found.push({ level: "idle", headline: "The workers report no metrics", note });
  } else if (metrics[0] !== broken[0]) {
    found.push(trendOf(metrics[0].curve, GOALS[metrics[0].rank][1]));
  }
  if (run.isIdle && !hasWorkers)
    found.push({ level: "idle", headline: `The last round was ${ago(run.idleFor)}` });
  if (!run.isIdle && curves.rate !== null && curves.skippedInARow <= 1)
    found.push({ level: "idle", headline: `${number(curves.rate)} ${paceOf(run)}` });
  return found;
}

const paceOf = (run) => (run.kind === "model" ? "steps a second" : "rounds a second");

// Compares the last fifth of the curve with the fifth before it, and then with the first fifth.
function trendOf(curve, goal) {
  const name = short(curve.name);
  const values = curve.values.filter(Number.isFinite);
  if (values.length < FEWEST_TO_JUDGE) {
    const note = "There are too few rounds to see a trend.";
    return { level: "idle", headline: `${name} is ${number(values.at(-1))}`, note };
  }
  const fifth = Math.floor(values.length / 5);
  const last = values.slice(-fifth);
  const lately = direction(values.slice(-2 * fifth, -fifth), last);
  const overall = direction(values.slice(0, fifth), last);
  const few = Math.min(Math.ceil(fifth / 4), 50);
  const [then, now] = [values.slice(0, few), values.slice(-few)].map((some) => number(mean(some)));
  const note = `From ${then} to ${now} in ${count(curve.rounds.at(-1) - curve.rounds[0] + 1, "round")}.`;
  const levelOf = (way) => (goal === 0 ? "idle" : way === goal ? "good" : "warn");
  if (lately !== 0)
    return {
      level: levelOf(lately),
      headline: `${name} is ${lately < 0 ? "falling" : "rising"}`,
      note,
    };
  if (overall === 0) return { level: levelOf(0), headline: `${name} is flat`, note };
  const headline = `${name} ${overall < 0 ? "fell" : "rose"}, and is level now`;
  return { level: levelOf(overall), headline, note };
}

function showCharts(run, metrics) {
  const { curves } = run;
  byId("learning").hidden = curves.times.rounds.length === 0;
  const newest = curves.times.rounds.at(-1) ?? 0;
  const first = Math.max(curves.times.rounds[0] ?? 0, newest - Number(byId("range").value) + 1);
  const width = powerOfTwoAbove((newest - first) / BUCKETS);
  const view = { first, last: Math.max(newest, first + 1), log: byId("log-scale").checked };

  const matching = filtered(byId("metric-filter"), metrics, FEW_METRICS);
  const more = byId("more-charts");
  more.hidden = matching.length <= FEW_METRICS + 1;
  const all = `${curves.hasMoreMetrics ? "the first" : "all"} ${matching.length} metrics`;
  more.textContent = showsAll ? "Show fewer metrics" : `Show ${all}`;
  const shown = matching.slice(0, showsAll || more.hidden ? Infinity : FEW_METRICS);

  const before = charts;
  charts = new Map();
  const draw = (curve, name, latest, buckets) => {
    if (curve.rounds.length === 0) return;
    charts.set(curve, before.get(curve) ?? new Chart(name));
    charts.get(curve).show({ ...view, latest, buckets });
  };
  for (const curve of [...shown.map((metric) => metric.curve), curves.norm])
    draw(curve, curve.name, curve.values.at(-1), () => curve.buckets(first, width));
  draw(curves.intervals, paceOf(run), run.isIdle ? 0 : curves.rate, () => {
    const buckets = curves.intervals.buckets(
      first,
      powerOfTwoAbove((newest - first) / RATE_BUCKETS),
    );
    const means = buckets.means.map((seconds) => 1 / seconds);
    return { ...buckets, means, lows: means.map(() => 0), highs: means };
  });
  for (const [curve, chart] of before) if (!charts.has(curve)) chart.destroy();
  arrange(
    byId("charts"),
    [...charts.values()].map((chart) => chart.node),
  );
}
