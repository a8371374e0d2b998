"""Times handing a model's weights from one process to another on the same host.

The time runs from the start of the writer's call until the reader has the values in its own
existing tensors.
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import subprocess
import tempfile
import time

import safetensors.torch
import torch
from peers import WARM_UP
from python_workers import server_on

import gradwire


@contextlib.contextmanager
def file_in_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield f"{folder}/model.safetensors"


def through_gradwire(address, tensors):
    client = gradwire.connect(address)
    return lambda: client.push("bench", tensors), lambda: client.pull("bench", into=tensors)


def through_safetensors(path, tensors):
    def read():
        # The file is mapped, so `copy_` makes the reader's only copy.
        with safetensors.safe_open(path, "pt") as file:
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name))

    return lambda: safetensors.torch.save_file(tensors, path), read


SIDES = {
    "gradwire": (lambda: server_on(0, "cpu"), through_gradwire),
    "safetensors": (file_in_memory, through_safetensors),
}


def model_of(job):
    return {f"w{index}": torch.zeros(shape) for index, shape in enumerate(job.shapes)}


def read_each_version(job, place, writer):
    tensors = model_of(job)
    _, read = SIDES[job.side][1](place, tensors)
    for version in iter(writer.recv, None):
        read()
        writer.send(time.perf_counter())
        assert all(
            each.min() == version + i == each.max() for i, each in enumerate(tensors.values())
        )
        writer.send(None)


def write_each_version(job, place, reader):
    """Yields the milliseconds of each write, and of each write and read together."""
    tensors = model_of(job)
    write, _ = SIDES[job.side][1](place, tensors)
    for version in range(WARM_UP + job.steps):
        for index, tensor in enumerate(tensors.values()):
            tensor.fill_(version + index)
        began = time.perf_counter()
        write()
        written = time.perf_counter()
        reader.send(version)
        yield 1e3 * (written - began), 1e3 * (reader.recv() - began)
        # The reader checks the values outside the timed part.
        reader.recv()
    reader.send(None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=SIDES)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--copies", type=int, default=2, help="of the model; two of gpt2 are 1 GB")
    parser.add_argument("--steps", type=int, default=5)
    job = parser.parse_args()
    shapes = json.loads(subprocess.check_output(["gradwire", "bench-shapes", job.model]))
    job.shapes = shapes * job.copies
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with SIDES[job.side][0]() as place:
        context.Process(target=read_each_version, args=(job, place, theirs), daemon=True).start()
        theirs.close()
        times = list(write_each_version(job, place, ours))[WARM_UP:]
    write_ms, ms = map(statistics.median, zip(*times, strict=True))
    print(json.dumps({"ms": ms, "write_ms": write_ms}))


if __name__ == "__main__":
    main()
