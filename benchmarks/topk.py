"""Counts the bytes that topk moves, for docs/benchmarks.md: python benchmarks/topk.py [ROW...]

Four workers train gpt2, from its initial weights, on real text. Their bytes are counted in a TCP
relay, with all headers of gRPC, and compared with the model's own size in float32.
"""

import argparse
import concurrent.futures
import contextlib
import copy
import socket
import threading
from pydoc_data.topics import topics

import torch
import transformers

import gradwire

WORKERS, CONTEXT = 4, 64
TEXT = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()
ROWS = "gradients", "drifts", "all-reduce"


class CountingRelay:
    """Passes connections on to a server. `moved` has the bytes so far, up and down."""

    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self._server, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.moved, self._lock = [0, 0], threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            ends = self._listener.accept()[0], socket.create_connection(self._server)
            for direction in 0, 1:
                threading.Thread(target=self._pass, args=(direction, ends), daemon=True).start()

    def _pass(self, direction, ends):
        with contextlib.suppress(OSError):
            while data := ends[direction].recv(1 << 20):
                with self._lock:
                    self.moved[direction] += len(data)
                ends[1 - direction].sendall(data)
            ends[1 - direction].shutdown(socket.SHUT_WR)


def exchange_of(row, client, model):
    """Returns the function that ends a round, once the model has its gradients."""
    options = {"workers": WORKERS, "compression": "topk"}
    if row == "gradients":
        adam = torch.optim.AdamW(model.parameters(), lr=3e-4)
        return client.optimizer("gpt2", model, adam, **options).step
    # Plain SGD has no state, so that four workers fit one machine.
    sgd = torch.optim.SGD(model.parameters(), lr=1e-2)
    if row == "drifts":
        outer = client.local_steps("gpt2", model, torch.optim.SGD(model.parameters(), 3), **options)
        return lambda: (sgd.step(), outer.sync())

    def all_reduce():
        gradients = {name: each.grad for name, each in model.named_parameters()}
        client.all_reduce("gpt2", gradients, into=gradients, **options)
        sgd.step()

    return all_reduce


def work(address, rank, model, row, rounds, mark):
    generator = torch.Generator().manual_seed(rank)
    with gradwire.connect(address, worker=f"worker-{rank}", shared_memory=False) as client:
        exchange = exchange_of(row, client, model)
        mark.wait()
        for _ in range(rounds):
            first = torch.randint(len(TEXT) - CONTEXT, (), generator=generator)
            window = TEXT[None, first : first + CONTEXT]
            model(window, labels=window).loss.backward()
            exchange()
            model.zero_grad()
        mark.wait()


def measure(row, rounds, layers):
    torch.manual_seed(0)
    first = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers))
    models = [first, *(copy.deepcopy(first) for _ in range(WORKERS - 1))]
    with gradwire.serve(device="cpu") as server, concurrent.futures.ThreadPoolExecutor() as pool:
        relay, marks = CountingRelay(server.address), []
        mark = threading.Barrier(WORKERS, lambda: marks.append([*relay.moved]), timeout=600)
        jobs = [
            pool.submit(work, relay.address, rank, model, row, rounds, mark)
            for rank, model in enumerate(models)
        ]
        for job in jobs:
            job.result()
    for model in models:
        assert all(map(torch.equal, model.parameters(), first.parameters()))
    whole = WORKERS * rounds * sum(each.nbytes for each in first.parameters())
    up, down = (after - before for before, after in zip(*marks, strict=True))
    return f"up 1/{whole / up:.0f}, down 1/{whole / down:.0f}, both 1/{2 * whole / (up + down):.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; default all")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--layers", type=int, default=12)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    torch.set_num_threads(1)
    for name in options.rows or ROWS:
        print(f"{name}: {measure(name, options.rounds, options.layers)}", flush=True)


if __name__ == "__main__":
    main()
