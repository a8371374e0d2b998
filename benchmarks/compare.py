"""Measures the figures in docs/benchmarks.md: ./dev run python benchmarks/compare.py [ROW...]

The two sides of a ratio run in turn, so that both see the same machine. A row's name starts with
the way that Gradwire's bytes take: `one-host` is shared memory, `tcp` is TCP over loopback, and
`links` is TCP over an emulated network.
"""

import argparse
import contextlib
import functools
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gradwire

MIB = 2**20
BENCH = ["gradwire", "bench", "--json"]
MLP = "--model mlp --steps 1000"
HERE = Path(__file__).parent
PEERS = HERE / "peers.py"
PYTHON_WORKERS = [sys.executable, HERE / "python_workers.py"]


def report(command, flags):
    output = subprocess.check_output([*command, *flags.split()], text=True)
    return json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("{")))


def bench(flags):
    return report(BENCH, flags)


def python(flags):
    return report(PYTHON_WORKERS, flags)


def against(ours, theirs, scale=1.0):
    return ours["ms"] / theirs["ms"] * scale, f"{ours['ms']:.4g} ms against {theirs['ms']:.4g} ms"


def added(result, since="idle", unit=None):
    size = result["server_peak_bytes"] - result[f"server_{since}_bytes"]
    late = result["server_peak_bytes"] - result["server_peak_at_half_bytes"]
    details = f"{size / MIB:.0f} MiB, {late / MIB:.0f} MiB of it in the second half"
    return size / (unit or result["model_bytes"]), details


def per_byte(large, small):
    return against(large, small, small["model_bytes"] / large["model_bytes"])


def failover(result):
    return result["failover_ms"] / 1e3, f"a round takes {result['ms']:.4g} ms"


def with_faults(flags, interpreter=sys.executable):
    """The rate of useful steps amid faults, over the same side's without. Higher is better."""
    result = report([interpreter, HERE / "faults.py"], flags)
    details = [
        f"{result[f'{what}_per_s']:.3g} against {result[f'calm_{what}_per_s']:.3g} {what} a second"
        for what in ("steps", "examples")
    ]
    details.append(f"longest pause {result['longest_pause_s']:.1f} s")
    return result["steps_per_s"] / result["calm_steps_per_s"], "; ".join(details)


def extra(result):
    private, mapped = result["worker_extra_bytes"], result["worker_mapped_bytes"]
    details = (
        f"{private / MIB:.0f} MiB of its own, and {mapped / MIB:.0f} MiB of the server's mapped"
    )
    return private / result["model_bytes"], details


def server_microseconds_a_tensor():
    tensors = len(json.loads(subprocess.check_output(["gradwire", "bench-shapes", "experts"])))
    milliseconds = bench("--model experts --workers 1")["server_cpu_ms"]
    return 1e3 * milliseconds / tensors, f"{milliseconds:.4g} ms a step for {tensors} tensors"


def beside_safetensors():
    command = [sys.executable, HERE / "python_weights.py"]
    return against(report(command, "gradwire"), report(command, "safetensors"))


def beside_reverb(reverb_python, row_bytes):
    """Gradwire's rate over Reverb's, for the worse of putting and sampling. Higher is better."""
    script, flags = HERE / "python_replay.py", f"--row-bytes {row_bytes}"
    ours = report([sys.executable, script, "gradwire"], flags)
    theirs = report([reverb_python, script, "reverb"], flags)
    details = "; ".join(f"{what} {ours[what]:.0f} against {theirs[what]:.0f}" for what in ours)
    return min(ours[what] / theirs[what] for what in ("put", "sample")), f"rows a second: {details}"


def queue():
    ours, flags = bench("--scenario queue --steps 500"), f"--steps 500 --bytes {4 * MIB} --workers"
    ratio, details = against(ours, report([sys.executable, PEERS], f"relay {flags} 2"))
    alone = against({"ms": ours["alone_ms"]}, report([sys.executable, PEERS], f"wire {flags} 1"))
    return ratio, f"{details}; one item alone {alone[0]:.2f}, {alone[1]}"


def cost(flags, ours="", **server_flags):
    """A server with `server_flags`, in a scratch folder, against a plain one."""
    with tempfile.TemporaryDirectory() as folder:
        make_key = "req -x509 -newkey rsa:2048 -nodes -subj /CN=bench -keyout key -out cert"
        names = "-addext subjectAltName=IP:127.0.0.1"
        subprocess.run(f"openssl {make_key} {names}".split(), cwd=folder, capture_output=True)
        trust = ["env", f"GRADWIRE_TLS_CA={folder}/cert"] if "tls_cert" in server_flags else []
        with contextlib.chdir(folder), gradwire.serve(**server_flags) as server:
            costly = report([*trust, *BENCH], f"--server {server.address} {flags} {ours}")
    plain = bench(flags)
    if "put_rows_per_s" in plain:
        plain["ms"], costly["ms"] = (256e3 / each["put_rows_per_s"] for each in (plain, costly))
    ratio, details = against(costly, plain)
    if "model" in plain:
        details += f"; p99 {costly['p99_ms']:.0f} against {plain['p99_ms']:.0f} ms"
    return ratio, details


def overhead(result):
    return result["overhead_bytes_per_row"], f"at {result['rows']} rows"


def on_links(options, flags, theirs, ours=(*BENCH, "--netns-prefix=host"), hosts=8, through=()):
    """Both sides on a network whose every port has the same rate."""
    network = [options.links, options.rate, str(hosts), *through]
    workers = "--workers 1" if hosts == 2 else ""
    first = report([*network, *ours], f"{flags} {workers} --steps 5")
    return against(
        first, report([*network, sys.executable, options.peers], f"{theirs} {workers} --steps 5")
    )


def whole_step(options):
    """Both sides compute for as long as Gradwire's exchange takes alone."""
    network = [options.links, options.rate, "8"]
    exchange = report([*network, *PYTHON_WORKERS], "--shards 4 --overlap --steps 5")
    script, flags = [*network, sys.executable, HERE / "whole_step.py"], "--steps 5 --compute"
    seconds = exchange["ms"] / 1e3
    ours, theirs = (report(script, f"{side} {flags} {seconds}") for side in ("gradwire", "ddp"))
    ratio, details = against(ours, theirs)
    return ratio, f"{details}, with {exchange['ms']:.4g} ms of compute"


def peer(options, flags):
    return report([sys.executable, options.peers], flags)


def common_rows(options):
    """The rows that are measured both through shared memory and over TCP."""
    gloo = functools.partial(peer, options, "gloo")
    table = {
        "cpp-vs-gloo": lambda: against(bench(""), gloo()),
        "python-vs-gloo": lambda: against(python(""), gloo()),
        "step-on-workers-vs-gloo": lambda: against(python("--step-on workers"), gloo()),
        "faults": lambda: with_faults("gradwire"),
        "faults-step-on-workers": lambda: with_faults("gradwire --step-on workers"),
        "faults-overlap": lambda: with_faults("gradwire --overlap"),
        "server-us-a-tensor": server_microseconds_a_tensor,
        "server-memory-in-models": lambda: added(bench("--steps 200")),
        "python-memory-in-models": lambda: extra(python("--memory")),
        "python-fp16-memory-in-models": lambda: extra(python("--memory --compression fp16")),
    }
    for size in (400, 28000) if options.reverb else ():
        table[f"rate-over-reverb-{size}"] = functools.partial(beside_reverb, options.reverb, size)
    return table | (gpu_rows(options) if options.device else {})


def gpu_rows(options):
    """The workers of both sides hold their tensors on a GPU, which the server uses too."""
    device = f"--device {options.device}"

    def versus(flags, theirs="gloo"):
        return lambda: against(python(f"{device} {flags}"), peer(options, f"{theirs} {device}"))

    return {
        "gpu-vs-gloo": versus(""),
        "gpu-cpu-server-vs-gloo": versus("--server-device cpu"),
        "gpu-fp16-vs-gloo": versus("--compression fp16", "gloo-fp16"),
        "gpu-step-on-workers-vs-gloo": versus("--step-on workers"),
    }


def one_host_rows(options):
    def best_torch_rpc():
        results = (peer(options, f"{name} {MLP}") for name in ("torch-rpc", "torch-rpc-shm"))
        return min(results, key=lambda result: result["ms"])

    return common_rows(options) | {
        "floor-vs-gloo": lambda: against(peer(options, "shared-memory"), peer(options, "gloo")),
        "python-mlp-vs-torch-rpc": lambda: against(python(MLP), best_torch_rpc()),
        "1GB-vs-safetensors": beside_safetensors,
    }


def tcp_rows(options):
    def versus(ours, flags, theirs, scale=1.0):
        return lambda: against(ours(flags), peer(options, theirs), scale)

    def grpcio(flags):
        return report(["env", "GRADWIRE_TRANSPORT=grpcio", *PYTHON_WORKERS], flags)

    def on_connections(count):
        return report(["env", f"GRADWIRE_CONNECTIONS={count}", *BENCH], "--workers 1")

    fp16, one = "--compression fp16", "--workers 1 --steps 30"
    replay = "--scenario replay --steps 3000 --rows"
    many = "--model mlp --steps 40 --workers"
    table = common_rows(options) | {"faults-ddp": lambda: with_faults("ddp")}
    if options.torchft:
        table["faults-torchft"] = lambda: with_faults("torchft", options.torchft)
    return table | {
        "cpp-vs-wire": versus(bench, "", "wire"),
        "cpp-overlap-vs-wire": versus(bench, "--overlap", "wire"),
        "cpp-fp16-vs-gloo": versus(bench, fp16, "gloo"),
        "cpp-mlp-vs-torch-rpc": versus(bench, MLP, f"torch-rpc {MLP}"),
        "python-vs-cpp": lambda: against(python(""), bench("")),
        "python-fp16-vs-cpp": lambda: against(python(fp16), bench(fp16)),
        "python-fp16-vs-gloo": versus(python, fp16, "gloo"),
        "python-vs-torch-rpc": versus(python, "", "torch-rpc"),
        "python-fp16-vs-torch-rpc": versus(python, fp16, "torch-rpc"),
        "python-mlp-vs-torch-rpc": versus(python, MLP, f"torch-rpc {MLP}"),
        "grpcio-vs-gloo": versus(grpcio, "", "gloo"),
        "stripes-vs-one-connection": lambda: against(on_connections(4), on_connections(1)),
        "gpt2-per-byte": lambda: per_byte(bench("--model gpt2 --steps 5"), bench("")),
        "failover-seconds": lambda: failover(bench("--scenario failover")),
        "256-vs-16-workers": lambda: against(bench(f"{many} 256"), bench(f"{many} 16"), 1 / 16),
        "32-workers-in-1GiB": lambda: added(
            bench("--workers 32 --steps 3 --memory-limit 1GiB"), unit=2**30
        ),
        "16-readers-in-models": lambda: added(bench("--scenario pull --workers 16"), "loaded"),
        "pull-vs-half-wire": versus(bench, f"--scenario pull {one}", f"wire {one}", 2),
        "queue-vs-relay": queue,
        "10M-vs-1M-rows": lambda: against(bench(f"{replay} 10000000"), bench(f"{replay} 1000000")),
        "checkpoints": lambda: cost("--steps 65", state_dir="s", checkpoint_seconds=10),
        "tls": lambda: cost("", tls_cert="cert", tls_key="key"),
        "durable-queue": lambda: cost("--scenario queue --steps 100", "--durable", state_dir="s"),
        "durable-replay": lambda: cost(f"{replay} 100000", "--durable", state_dir="s"),
        "bytes-a-row": lambda: overhead(bench(f"{replay} 10000000")),
    }


def link_rows(options):
    """These need root."""
    shards = "--shards 4 --overlap"
    far = {"hosts": 2, "through": [sys.executable, HERE / "long_link.py"]}
    return {
        "overlap": lambda: on_links(options, "--overlap", "wire"),
        "shards": lambda: on_links(options, shards, "gloo"),
        "shards-fp16": lambda: on_links(options, f"{shards} --compression fp16", "gloo-fp16"),
        "shards-int8": lambda: on_links(options, f"{shards} --compression int8", "gloo"),
        "shards-python": lambda: on_links(options, shards, "gloo", PYTHON_WORKERS),
        "whole-step": lambda: whole_step(options),
        "long": lambda: on_links(options, "", "wire", **far),
        "long-python": lambda: on_links(options, "", "wire", PYTHON_WORKERS, **far),
    }


def rows(options):
    """How to measure each row."""
    ways = {"one-host": one_host_rows, "tcp": tcp_rows, "links": link_rows}
    return {f"{way}-{name}": row for way, of in ways.items() for name, row in of(options).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default, all")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--peers", default=PEERS, help="another peers script")
    parser.add_argument("--reverb", metavar="PYTHON", help="one that has dm-reverb[tensorflow]")
    parser.add_argument("--torchft", metavar="PYTHON", help="one that has torchft")
    parser.add_argument("--device", help="of the workers in the gpu rows, such as cuda")
    parser.add_argument("--links", default=HERE / "links", help="another network script")
    parser.add_argument("--rate", default="1gbit", help="of each port, in the rows on links")
    options = parser.parse_args()
    table = rows(options)
    if unknown := set(options.rows) - set(table):
        parser.error(f"no such row: {shlex.join(unknown)}; choose from {', '.join(table)}")
    for name in options.rows or table:
        os.environ["GRADWIRE_SHARED_MEMORY"] = "1" if name.startswith("one-host") else "0"
        runs = sorted(table[name]() for _ in range(options.runs))
        value, details = statistics.median_low(runs)
        spread = f"{runs[0][0]:.2f} to {runs[-1][0]:.2f}"
        print(f"{name}: {value:.2f} ({spread}); {details}", flush=True)


if __name__ == "__main__":
    main()
