"""Trains, pulls and queues at once while workers and the server are killed, stopped and cut off.

The first half has every kind of fault. In the second one server lives on, so that its memory can be
judged. A run goes beyond its seconds or its faults until both halves have done their least work.
The seed fixes the faults and their victims, but not the order of events.

GRADWIRE_TEST_BUILD names the build. With GRADWIRE_TEST_SANITIZER set, calls get longer before they
count as hung, and resident memory is not judged.
"""

import argparse
import math
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))
sys.path.append(str(Path(__file__).resolve().parents[3] / "client" / "python"))

import faults
import ledger
import memory
from cluster import Cluster
from promises import KEPT, REAL_WORK, SANITIZED, BrokenPromiseError, no_hang, require
from roles import SUBJECTS
from workers import deltas, groups, items, weights

# By subject. The counts of 1 show that faults struck where they matter.
LEAST_WORK = {
    "plain": {
        "plain steps applied": 50,
        "plain steps stale": 1,
        "interrupted calls": 1,
        "victims with shared memory": 10,
        "victims without shared memory": 10,
    },
    "overlap": {"overlap steps applied": 50},
    "backward": {
        "backward steps applied": 50,
        "steps sent during backward": 10,
        "gradients changed after they had left": 1,
    },
    "stepping": {"stepping steps applied": 50, "optimizer states loaded by a new worker": 1},
    "streaming": {"streaming steps applied": 50, "streaming steps stale": 1},
    "retries": {"steps of the retrier": 10},
    "reductions": {"all-reduces": 50},
    "weights": {"pushes": 10, "pulls": 50},
    "deltas": {
        "delta pushes": 20,
        "delta pulls": 20,
        "updates from deltas": 20,
        "local writes undone": 10,
    },
    "items": {"items accepted": 100, "items removed": 50, "items lent again": 1},
    "groups": {
        "groups scored": 30,
        "grouped items removed": 50,
        "grouped items lent again": 1,
        "groups resumed by a new sampler": 1,
    },
}
# A run that lacks some of that work after so many faults of its second half will never do it.
_MOST_FAULTS_FOR_LEAST_WORK = 200


class Soak:
    def __init__(self, cluster, options):
        self.cluster, self.options = cluster, options
        self.fired = Counter()
        self.recent = []
        self.memory_course = "resident memory was not judged"
        self.started = time.monotonic()
        # The allowance for growth is that of the whole work.
        self._judges_memory = not SANITIZED and options.subjects == SUBJECTS

    def elapsed(self):
        return time.monotonic() - self.started

    def run(self):
        cluster = self.cluster
        self._start()
        self._inject(
            faults.of_first_half,
            lambda _: self._share_done() >= 0.5 and len(self.fired) == len(faults.ALL),
        )
        self._inject(faults.of_second_half, self._is_over)
        if self._judges_memory:
            self.memory_course = memory.check_level(cluster.memory_samples)
        cluster.end_workers(cluster.workers, signal.SIGKILL)
        self._settle_accounts()
        cluster.signal_server_to_end(signal.SIGTERM)
        cluster.await_server_exit(0)

    def summary(self):
        def listed(counts):
            return "".join(f"\n  {count:7} {kind}" for kind, count in sorted(counts.items()))

        checked = listed(self.cluster.audit.counts)
        return f"faults:{listed(self.fired)}\nchecked:{checked}\n{self.memory_course}"

    def _start(self):
        cluster = self.cluster
        cluster.start_server()
        with no_hang("the first push"), cluster.connect() as client:
            weights.publish(client, 0)
            deltas.publish(client, 0)
        for worker in cluster.workers:
            cluster.start_worker(worker)
        cluster.await_progress("at the start")
        self.started = time.monotonic()

    def _share_done(self):
        if self.options.faults:
            return self.fired.total() / self.options.faults
        return self.elapsed() / self.options.seconds

    def _is_over(self, faults_in_half):
        counts = self.cluster.audit.counts
        lacking = [
            f"{counts[kind]} {kind} of {least}"
            for subject in self.options.subjects
            for kind, least in LEAST_WORK[subject].items()
            if counts[kind] < least
        ]
        is_hopeless = lacking and faults_in_half >= _MOST_FAULTS_FOR_LEAST_WORK
        require(not is_hopeless, REAL_WORK, f"it has only {', '.join(lacking)}")
        lacks_samples = self._judges_memory and not memory.can_be_judged(
            self.cluster.memory_samples
        )
        return self._share_done() >= 1 and not lacking and not lacks_samples

    def _inject(self, half, is_done):
        # Each half has its own generator, so its faults do not depend on the machine's speed.
        generator = random.Random(f"{self.options.seed} {half.__name__}")
        for number, fault in enumerate(half(generator)):
            if is_done(number):
                return
            self.recent = [*self.recent[-4:], f"{fault.__name__} at {self.elapsed():.1f} s"]
            fault(self.cluster, generator)
            self.fired[fault.__name__] += 1
            self.cluster.await_progress(f"after {fault.__name__}")

    def _settle_accounts(self):
        cluster, audit = self.cluster, self.cluster.audit
        for worker in cluster.workers:
            if worker.assignment.role == "sampler":
                with no_hang("the last puts"), cluster.connect(worker.name) as client:
                    queue, serial = groups.open_queue(client), audit.begun[worker.name]
                    # The queue may have no room until then.
                    groups.empty(client, audit.report)
                    groups.put_group(queue, audit.report, worker.name, serial)
        with no_hang("the last pulls and drains"), cluster.connect() as client:
            for name in weights.ledgers_on(client):
                audit.check_final_weights(client.pull(name, framework="numpy"))
            items.empty(client, audit.report)
            groups.empty(client, audit.report)
            left = len(groups.open_queue(client))
            require(not left, KEPT, f"{left} items are in groups that will never be complete")
        audit.items.check()
        audit.groups.check()
        # A memory session would be one more open call.
        with (
            no_hang("the memory to be given back"),
            self.cluster.connect(shared_memory=False) as client,
        ):
            memory.check_all_given_back(client)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--faults", type=int, help="end after so many faults, whatever the time")
    parser.add_argument(
        "--subjects", nargs="+", choices=SUBJECTS, default=SUBJECTS, help="run only these"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    length = f"--faults {options.faults}" if options.faults else f"--seconds {options.seconds:g}"
    print(f"soak: {length} --seed {options.seed}", flush=True)
    # A fault takes each trainer a few turns, and seldom less than a second.
    columns = ledger.COLUMNS * math.ceil((options.faults or options.seconds) / 1500)
    # So that no stopped process outlives this one.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("soak: terminated"))
    with tempfile.TemporaryDirectory(prefix="gradwire-soak-") as folder:
        cluster = Cluster(folder, options.seed, options.subjects, columns)
        soak = Soak(cluster, options)
        try:
            soak.run()
        except BrokenPromiseError as error:
            log = cluster.server.log().splitlines()[-60:] if cluster.server else []
            print(soak.summary(), "the end of the server's log:", *log, sep="\n")
            print("the last faults:", ", ".join(soak.recent), flush=True)
            sys.exit(f"BROKEN after {soak.elapsed():.0f} s with seed {options.seed}: {error}")
        finally:
            cluster.close()
    print(soak.summary())
    print(f"every promise held for {soak.fired.total()} faults in {soak.elapsed():.0f} s")


if __name__ == "__main__":
    main()
