"""Trains, pulls and queues at once while workers and the server are killed, stopped and cut off.

The first half has every kind of fault. In the second one server lives on, so that its memory can be
judged. A slow machine runs over the time, until both halves have done their least work. The seed
fixes the faults, their victims and the bytes at which they strike, but not the order of events.

GRADWIRE_TEST_BUILD names the build. With GRADWIRE_TEST_SANITIZER set, calls get longer before they
count as hung, and resident memory is not judged.
"""

import argparse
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
import workers
from cluster import Cluster
from promises import REAL_WORK, SANITIZED, BrokenPromiseError, no_hang, require

LEAST_WORK = {
    "plain steps applied": 50,
    "overlap steps applied": 50,
    "all-reduces": 50,
    "pushes": 10,
    "pulls": 50,
    "items accepted": 100,
    "items removed": 50,
    # These show that faults struck where they matter.
    "plain steps stale": 1,
    "items lent again": 1,
    "interrupted calls": 1,
}


class Soak:
    def __init__(self, cluster, seed, seconds):
        self.cluster, self.seed, self.seconds = cluster, seed, seconds
        self.fired = Counter()
        self.recent = []
        self.memory_course = "resident memory was not judged"
        self.started = time.monotonic()

    def elapsed(self):
        return time.monotonic() - self.started

    def run(self):
        cluster = self.cluster
        self._start()
        self._inject(
            "first half",
            (*faults.ALL, *faults.QUICK, faults.kill_server),
            lambda: self.elapsed() >= self.seconds / 2 and len(self.fired) == len(faults.ALL),
        )
        self._inject("second half", (*faults.SPARING_THE_SERVER, *faults.QUICK), self._is_over)
        if not SANITIZED:
            self.memory_course = memory.check_level(cluster.memory_samples)
        for worker in cluster.workers:
            cluster.end_worker(worker, signal.SIGKILL)
        self._settle_accounts()
        cluster.signal_server_to_end(signal.SIGTERM)
        cluster.await_server_exit(0)
        for kind, least in LEAST_WORK.items():
            done = cluster.audit.counts[kind]
            require(done >= least, REAL_WORK, f"it has {done} {kind}, and needs {least}")

    def summary(self):
        def listed(counts):
            return "".join(f"\n  {count:7} {kind}" for kind, count in sorted(counts.items()))

        checked = listed(self.cluster.audit.counts)
        return f"faults:{listed(self.fired)}\nchecked:{checked}\n{self.memory_course}"

    def _start(self):
        cluster = self.cluster
        cluster.start_server()
        with no_hang("the first push"), cluster.connect() as client:
            workers.publish(client, 0)
        for worker in cluster.workers:
            cluster.start_worker(worker)
        cluster.await_progress("at the start")
        self.started = time.monotonic()

    def _is_over(self):
        return self.elapsed() >= self.seconds and memory.can_be_judged(self.cluster.memory_samples)

    def _inject(self, half, deck, is_done):
        # Each half has its own generator, so its faults do not depend on the machine's speed.
        generator = random.Random(f"{self.seed} {half}")
        while True:
            for fault in generator.sample(deck, len(deck)):
                if is_done():
                    return
                self.recent = [*self.recent[-4:], f"{fault.__name__} at {self.elapsed():.1f} s"]
                fault(self.cluster, generator)
                self.fired[fault.__name__] += 1
                self.cluster.await_progress(f"after {fault.__name__}")
                self.cluster.pause(generator.uniform(0, 0.5))

    def _settle_accounts(self):
        audit = self.cluster.audit
        with no_hang("the last pulls and drains"), self.cluster.connect() as client:
            for name in ledger.MODELS:
                audit.check_final_weights(client.pull(name, framework="numpy"))
            queue = workers.open_queue(client)
            while len(queue):
                asked_at = time.monotonic()
                set_aside = queue.info().set_aside > 0
                with queue.drain(wait=1, set_aside=set_aside, framework="numpy") as items:
                    audit.lent([item.id for item in items], asked_at)
                    audit.consumed([(workers.key_of(item), item.id) for item in items])
        audit.check_items()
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
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"soak: --seconds {options.seconds:g} --seed {options.seed}", flush=True)
    # So that no stopped process outlives this one.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("soak: terminated"))
    with tempfile.TemporaryDirectory(prefix="gradwire-soak-") as folder:
        cluster = Cluster(folder, options.seed, options.seconds)
        soak = Soak(cluster, options.seed, options.seconds)
        try:
            soak.run()
        except BrokenPromiseError as error:
            log = cluster.server.log().splitlines()[-60:] if cluster.server else []
            print(soak.summary(), "the end of the server's log:", *log, sep="\n")
            print("the last faults:", ", ".join(soak.recent), flush=True)
            sys.exit(f"BROKEN after {soak.elapsed():.0f} s with seed {options.seed}: {error}")
        finally:
            cluster.close()
    print(f"{soak.summary()}\nevery promise held for {soak.elapsed():.0f} s")


if __name__ == "__main__":
    main()
