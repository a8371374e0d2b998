// The workers that the server has named as outliers, which the page gathers from the rounds.
import { ago, count, names, number, whole } from "./format.js";

const MAX_WORKERS = 256;
// One bad round can ruin a run, so a worker stays a finding for this many rounds and seconds.
const RECENT_ROUNDS = 64;
const RECENT_SECONDS = 600;

export class Outliers {
  // For each worker, in how many rounds it was an outlier, and its last one. The newest is last.
  #workers = new Map();

  // Takes in the `rounds` of a poll.
  add({ outliers, numbers, times }) {
    for (const [name, round, norm, weight, usualNorm, usualWeight] of outliers) {
      const rounds = this.roundsOf(name) + 1;
      const time = times[round - numbers[0]] ?? times.at(-1);
      this.#workers.delete(name);
      this.#workers.set(name, { name, rounds, round, time, norm, weight, usualNorm, usualWeight });
      if (this.#workers.size > MAX_WORKERS) this.#workers.delete(this.#workers.keys().next().value);
    }
  }

  roundsOf(name) {
    return this.#workers.get(name)?.rounds ?? 0;
  }

  // Returns the finding about recent outliers, or null.
  finding({ closedRounds, time: now }) {
    const recent = [...this.#workers.values()]
      .filter(
        ({ round, time }) => closedRounds - round < RECENT_ROUNDS || now - time < RECENT_SECONDS,
      )
      .sort((a, b) => b.rounds - a.rounds || b.round - a.round);
    if (recent.length === 0) return null;
    const list = recent.map(({ name }) => name);
    const { rounds, round, time, norm, weight, usualNorm, usualWeight } = recent[0];
    const sent = (size, share) => `norm ${number(Number(size))} and weight ${number(share)}`;
    const others = usualNorm === null ? "" : `, and the others ${sent(usualNorm, usualWeight)}`;
    // The server has one other ground for naming a worker.
    const isUsual = usualNorm !== null && norm <= 10 * usualNorm && weight <= 10 * usualWeight;
    const hint = isUsual ? " Its gradients may be pointing against the others'." : "";
    return {
      level: "bad",
      headline: `${names(list)} ${list.length > 1 ? "are outliers" : "is an outlier"}`,
      note: `In round ${whole(round)}, ${ago(now - time)}, ${names(list.slice(0, 1))} had ${sent(norm, weight)}${others}. It stood out in ${count(rounds, "round")}.${hint}`,
      workers: list,
    };
  }
}
