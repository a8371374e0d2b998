// The values that a subject's rounds have had, which the page gathers from one poll to the next.
import { lowerBound, median } from "./statistics.js";

const MAX_ROUNDS = 100_000;
const MAX_METRICS = 256;

// One value for each of some rounds, in the order of the rounds' numbers.
export class Curve {
  rounds = [];
  values = [];

  constructor(name) {
    this.name = name;
  }

  add(round, value) {
    this.rounds.push(round);
    this.values.push(value);
  }

  // Keeps only the rounds from `first` to `last`.
  keep(first, last) {
    const [start, end] = [lowerBound(this.rounds, first), lowerBound(this.rounds, last + 1)];
    this.rounds = this.rounds.slice(start, end);
    this.values = this.values.slice(start, end);
  }

  // Sums up each `width` rounds from round `first` on, so that drawing takes the same time however
  // long the run is. `broken` has a round from each bucket that holds a NaN or an infinity.
  buckets(first, width) {
    const result = { rounds: [], means: [], lows: [], highs: [], broken: [] };
    const { rounds, values } = this;
    for (let i = lowerBound(rounds, first); i < rounds.length; ) {
      const end = (Math.floor(rounds[i] / width) + 1) * width;
      let [count, mean, low, high, broken] = [0, 0, Infinity, -Infinity, null];
      for (; i < rounds.length && rounds[i] < end; i++) {
        if (!Number.isFinite(values[i])) {
          broken = rounds[i];
          continue;
        }
        count++;
        mean += values[i] / count - mean / count;
        low = Math.min(low, values[i]);
        high = Math.max(high, values[i]);
      }
      if (broken !== null) result.broken.push(broken);
      result.rounds.push(rounds[i - 1]);
      result.means.push(count > 0 ? mean : null);
      result.lows.push(count > 0 ? low : null);
      result.highs.push(count > 0 ? high : null);
    }
    return result;
  }
}

export class Curves {
  metrics = new Map();
  hasMoreMetrics = false;
  norm = new Curve("gradient norm");
  // When each round closed.
  times = new Curve();
  // The seconds from the step before to each step. A skipped round is not a step.
  intervals = new Curve();
  // The number of rounds at the end of the run that were skipped.
  skippedInARow = 0;
  #steppedAt = null;

  // Appends the `rounds` of a poll.
  add({ numbers, times, norms, skipped, metrics }) {
    const skips = new Set(skipped);
    numbers.forEach((round, i) => {
      // Rounds are missing if the server forgot them before the page asked.
      if (round !== this.times.rounds.at(-1) + 1) this.#steppedAt = null;
      this.times.add(round, times[i]);
      if (norms[i] !== null) this.norm.add(round, Number(norms[i]));
      this.skippedInARow = skips.has(round) ? this.skippedInARow + 1 : 0;
      if (skips.has(round)) return;
      if (this.#steppedAt !== null)
        this.intervals.add(round, Math.max(times[i] - this.#steppedAt, 1e-6));
      this.#steppedAt = times[i];
    });
    for (const { name, rounds, values } of metrics) {
      if (!this.metrics.has(name) && this.metrics.size < MAX_METRICS)
        this.metrics.set(name, new Curve(name));
      const curve = this.metrics.get(name);
      if (curve) for (const [i, round] of rounds.entries()) curve.add(round, Number(values[i]));
      else this.hasMoreMetrics = true;
    }
    if (this.times.rounds.length > 1.1 * MAX_ROUNDS)
      this.keep(this.times.rounds.at(-MAX_ROUNDS), Infinity);
  }

  // Keeps only the rounds from `first` to `last`.
  keep(first, last) {
    for (const curve of [this.norm, this.times, this.intervals, ...this.metrics.values()])
      curve.keep(first, last);
    for (const [name, curve] of this.metrics)
      if (curve.rounds.length === 0) this.metrics.delete(name);
    this.#steppedAt = null;
  }

  // The usual number of seconds from one step to the next, lately. 0 if that is not known.
  get period() {
    return median(this.intervals.values.slice(-50)) ?? 0;
  }

  // The steps a second, over the last steps that add up to five seconds.
  get rate() {
    const { values } = this.intervals;
    let [steps, seconds] = [0, 0];
    while (steps < values.length && seconds < 5) seconds += values.at(-++steps);
    return steps > 0 ? steps / seconds : null;
  }
}
