"""Times a step under each setting that limits a bad worker, against the plain mean.

The workers are threads of one process, on a server of their own. The settings take turns, so that
each ratio compares steps that were taken at about the same time.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import gradwire

SETTINGS = {
    "mean": {},
    "median": {"combine": "median"},
    "trimmed_mean": {"combine": "trimmed_mean"},
    "max_norm": {"max_norm": 1.0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=5)
    parser.add_argument(
        "--elements", type=int, default=25_557_032, help="the default is resnet50's"
    )
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    models = [
        torch.nn.ParameterDict({"w": torch.zeros(options.elements)}) for _ in range(options.workers)
    ]
    for model in models:
        model["w"].grad = torch.randn(options.elements)

    def work(address: str, model: torch.nn.Module, name: str) -> float:
        sgd, times = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
        with (
            gradwire.connect(address) as client,
            client.optimizer(
                name, model, sgd, workers=options.workers, **SETTINGS[name]
            ) as wrapped,
        ):
            for _ in range(9):
                began = time.perf_counter()
                assert wrapped.step().applied
                times.append(time.perf_counter() - began)
        return statistics.median(times[2:])

    seconds: dict[str, list[float]] = {name: [] for name in SETTINGS}
    for name in [*SETTINGS] * options.turns:
        with gradwire.serve() as server, ThreadPoolExecutor(options.workers) as threads:
            calls = [threads.submit(work, server.address, model, name) for model in models]
            seconds[name].append(statistics.median(call.result() for call in calls))
    for name, times in seconds.items():
        ratios = [own / mean for own, mean in zip(times, seconds["mean"], strict=True)]
        spread = f"{statistics.median(ratios):.2f} [{min(ratios):.2f}, {max(ratios):.2f}]"
        print(f"{name:13} {1e3 * statistics.median(times):7.1f} ms  {spread}")


if __name__ == "__main__":
    main()
