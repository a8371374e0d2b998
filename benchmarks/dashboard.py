"""Measures what the dashboard's page costs with 10,000 rounds and 256 workers, in Chromium.

Run it with `./dev run python benchmarks/dashboard.py`, after `./dev build`.
"""

import math
import random
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.dashboard import Browser, Dashboard
from support.server import Server
from support.stubs import Stream, Stubs

from gradwire.v1.reduce_pb2 import REPLY_NONE

ROUNDS, WORKERS, LIVE_SECONDS = 10_000, 256, 20
WEIGHTS = {"w": [1.0]}


def contribute(api: Stubs, rounds: int, workers: int) -> None:
    """Sends the workers' gradients in turn on one call, which is cheaper than a thread for each."""
    [request] = api.step_requests(WEIGHTS, reply=REPLY_NONE)
    first, call = api.version(), Stream(api.reduce.Step)
    for version in range(first, first + rounds):
        for worker in range(workers):
            header = request.header
            header.contributor.worker = f"worker-{worker}"
            header.contributor.metrics["loss"] = math.exp(-version / 3000) + random.random() / 5
            # A random staleness gives each cell of the grid its own shade, which is the most work.
            header.base.number = max(version - random.randrange(8), 1)
            call.send(type(request).FromString(request.SerializeToString()))
    call.close()
    list(call.call)


def busy_seconds(browser: Browser) -> float:
    """The processor time of the page's main thread: scripts, layout and painting."""
    metrics = browser.driver.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
    return next(each["value"] for each in metrics if each["name"] == "ThreadTime")


def poll_sizes(browser: Browser) -> list[int]:
    return browser.run(
        "return performance.getEntriesByType('resource')"
        ".filter((each) => each.name.includes('subject=')).map((each) => each.decodedBodySize)"
    )


def measure(api: Stubs, board: Dashboard, browser: Browser) -> None:
    api.train(WEIGHTS)
    contribute(api, ROUNDS, workers=1)
    browser.open(board.url)
    browser.shows("#learning-answer", f"{ROUNDS:,} rounds")
    print(f"the first poll: {poll_sizes(browser)[0] / 1e3:.0f} kB")
    api.configure(round={"size": WORKERS}, replace=True)
    contribute(api, 64, WORKERS)
    browser.shows("#workers", f"to {ROUNDS + 64:,}")

    browser.driver.execute_cdp_cmd("Performance.enable", {})
    polls, busy = len(poll_sizes(browser)), busy_seconds(browser)
    for _ in range(LIVE_SECONDS):
        began = time.monotonic()
        contribute(api, 2, WORKERS)
        time.sleep(max(began + 1 - time.monotonic(), 0))
    busy, sizes = busy_seconds(browser) - busy, poll_sizes(browser)[polls:]
    print(f"a poll, at two rounds a second: {statistics.mean(sizes) / 1e3:.0f} kB")
    print(f"the main thread's time for an update: {busy / len(sizes) * 1e3:.0f} ms")
    time.sleep(3)
    print(f"a poll with nothing new: {poll_sizes(browser)[-1] / 1e3:.1f} kB")


if __name__ == "__main__":
    server, browser = Server(), Browser()
    board = Dashboard(f"--server={server.address}")
    try:
        measure(Stubs(server.address), board, browser)
    finally:
        browser.driver.quit()
        board.stop()
        server.stop()
