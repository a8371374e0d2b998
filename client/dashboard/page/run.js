// Everything that the page knows of the chosen model or group.
import { Attendance } from "./attendance.js";
import { Curves } from "./curves.js";
import { Outliers } from "./outliers.js";

export class Run {
  curves = new Curves();
  attendance = new Attendance();
  outliers = new Outliers();
  // The last poll's `detail`, as client/dashboard/detail.cc makes it. Null before the first.
  detail = null;
  // The last rollback that the page saw: its `time`, the version that it went back `from`, and
  // whether it is known to have come from a crash.
  rollback = null;

  // `key` is such as "model/resnet".
  constructor(key) {
    this.key = key;
    this.name = key.slice(key.indexOf("/") + 1);
    this.kind = key.startsWith("group/") ? "group" : "model";
  }

  // The parameters with which a poll asks only for what is new.
  get query() {
    return new URLSearchParams({ subject: this.key, ...this.detail?.next });
  }

  update(detail) {
    const before = this.detail;
    const isSameModel = detail.model && before?.next.id === detail.next.id;
    const startsOver = before && detail.afterRound !== before.next.round;
    if (isSameModel && (startsOver || before.next.epoch !== detail.next.epoch)) {
      // The page may have older rounds than the server does, and those are still true.
      this.curves.keep(0, (detail.rounds.numbers[0] ?? detail.closedRounds + 1) - 1);
      this.attendance.forgetRounds();
      this.outliers = new Outliers();
      // Only a crash uses version numbers again. `gradwire rollback` makes a new version.
      const from = before.model.version;
      this.rollback = { from, time: detail.time, isCrash: detail.model.version <= from };
    } else if (startsOver || before?.next.id !== detail.next.id) {
      this.curves = new Curves();
      this.attendance = new Attendance();
      this.outliers = new Outliers();
      this.rollback = null;
    }
    this.curves.add(detail.rounds);
    this.attendance.add(detail);
    this.outliers.add(detail.rounds);
    this.detail = detail;
  }

  // The seconds since the last round closed, or null if none has.
  get idleFor() {
    const closedAt = this.curves.times.values.at(-1);
    return closedAt === undefined ? null : this.detail.time - closedAt;
  }

  // Whether rounds have stopped, as judged by their usual pace.
  get isIdle() {
    return this.idleFor === null || this.idleFor > Math.max(10, 5 * this.curves.period);
  }
}
