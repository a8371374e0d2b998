// What each worker did in a subject's latest rounds, which the page gathers from the servers' events.
import { byName } from "./format.js";
import { median, powerOfTwoAbove } from "./statistics.js";

// The number of cells in each row of the grid.
export const COLUMNS = 64;
const MAX_EVENTS_EACH = 1024;
const MAX_CHANGES = 1024;
// A worker that has left, and has no round in the grid, keeps its row for this many seconds.
const KEEP_ROW_FOR = 600;

// Says how each event that is not an ordinary contribution is described and colored.
export const TROUBLES = new Map([
  ["missed", { words: "missed", shade: "missed" }],
  ["not_finite", { words: "with NaN", shade: "not-finite" }],
  ["timed_out", { words: "timed out", shade: "uncounted" }],
  ["stale", { words: "stale", shade: "uncounted" }],
  ["late", { words: "too late", shade: "uncounted" }],
  ["partial", { words: "partial", shade: "uncounted" }],
  ["skipped", { words: "skipped", shade: "uncounted" }],
]);

export class Attendance {
  // The joins and leaves, oldest first.
  changes = [];
  // True if no worker waits for another, so that staleness matters instead of lateness.
  asynchronous = false;
  lastRound = 0;
  #workers = new Map();
  // The last round that closed, and its number of contributions.
  #closed = { round: 0, seats: 1 };

  // Takes in a poll's `detail`.
  add({ events, members, time: now, shards }) {
    for (const [name, what, round, time, lateness, staleness] of events) {
      const worker = this.#worker(name);
      worker.seenAt = Math.max(worker.seenAt, time);
      if (what === "joined" || what === "left") {
        worker.leftAt = what === "left" ? time : null;
        worker.since = this.lastRound;
        this.changes.push({ name, what, time });
        continue;
      }
      this.lastRound = Math.max(this.lastRound, round);
      if (what === "applied") {
        this.asynchronous = lateness === null;
        this.#closed = { round, seats: round === this.#closed.round ? this.#closed.seats + 1 : 1 };
      }
      // Two shards' reports of one contribution may come in different polls.
      const same =
        shards > 1 && worker.events.findLast((each) => each.round === round && each.what === what);
      if (same) same.lateness &&= Math.max(same.lateness, lateness);
      else worker.events.push({ what, round, time, lateness, staleness });
    }
    this.changes = this.changes.slice(-MAX_CHANGES);
    const present = new Set(members);
    for (const name of present) this.#worker(name);
    const { firstRound } = this;
    for (const worker of this.#workers.values()) {
      worker.isMember = present.has(worker.name);
      if (worker.isMember) worker.leftAt = null;
      worker.events = worker.events
        .filter(({ round }) => round >= firstRound)
        .slice(-MAX_EVENTS_EACH);
      if (!worker.isMember && worker.events.length === 0 && now - worker.seenAt > KEEP_ROW_FOR)
        this.#workers.delete(worker.name);
    }
  }

  // Forgets the rounds, whose numbers are about to be used again.
  forgetRounds() {
    for (const worker of this.#workers.values()) Object.assign(worker, { since: 0, events: [] });
    this.lastRound = 0;
  }

  // Where workers take turns, a column holds enough rounds for each to have had one.
  get roundsPerColumn() {
    return this.asynchronous ? powerOfTwoAbove(this.#workers.size / this.#closed.seats) : 1;
  }

  // The first round of the grid's first column.
  get firstRound() {
    const width = this.roundsPerColumn;
    return Math.max(Math.ceil(this.lastRound / width) - COLUMNS, 0) * width + 1;
  }

  // Returns the workers in name order. Each has its usual `delay`, which is its median lateness or
  // staleness, and the count of each of its `troubles`.
  summarize() {
    const workers = [...this.#workers.values()].sort((a, b) => byName(a.name, b.name));
    return workers.map((worker) => {
      const delays = [];
      const troubles = new Map();
      for (const event of worker.events) {
        if (TROUBLES.has(event.what)) troubles.set(event.what, (troubles.get(event.what) ?? 0) + 1);
        if (this.delayOf(event) !== null) delays.push(this.delayOf(event));
      }
      return { ...worker, delay: median(delays), troubles };
    });
  }

  delayOf(event) {
    return this.asynchronous ? event.staleness : event.lateness;
  }

  // Returns the worker's entry. `since` is the last round before it appeared.
  #worker(name) {
    const since = this.lastRound;
    if (!this.#workers.has(name))
      this.#workers.set(name, {
        name,
        since,
        events: [],
        isMember: false,
        leftAt: null,
        seenAt: 0,
      });
    return this.#workers.get(name);
  }

  get size() {
    return this.#workers.size;
  }
}
