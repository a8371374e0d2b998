"""`gradwire bench`, run as a user runs it."""

import json
import subprocess

import pytest
from support.server import BIN, ROOT, eventually, run

LINKS = ROOT / "benchmarks/links"


def gradwire(api, *arguments):
    result = run("gradwire", *arguments, "--server", api.address)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("compression", ["none", "fp16", "bf16", "int8"])
@pytest.mark.parametrize("scenario", ["train", "failover", "pull"])
def test_the_benchmark_gets_the_right_weights_and_tidies_up(api, scenario, compression):
    flags = [f"--scenario={scenario}", f"--compression={compression}", "--workers=3", "--steps=6"]
    report = json.loads(gradwire(api, "bench", "--model=mlp", "--json", *flags))
    assert report["model_bytes"] == 270_344
    assert 0 < report["ms"] <= report["p99_ms"]
    assert ("failover_ms" in report) == (scenario == "failover")
    assert not any(part.HasField("model") for part in api.status())


@pytest.mark.parametrize(
    "flags",
    ["--shards=3 --overlap --compression=int8", "--shards=2 --overlap --scenario=failover"],
)
def test_the_benchmark_starts_its_own_servers(flags):
    result = run(
        "gradwire", "bench", "--model=resnet50", "--workers=2", "--steps=1", *flags.split()
    )
    assert result.returncode == 0, result.stderr
    assert "97.5 MiB" in result.stdout


@pytest.mark.parametrize("flags", ["queue --item-bytes 5000000", "replay --rows 1000"])
def test_the_table_benchmarks_check_their_bytes_and_tidy_up(api, flags):
    result = run("gradwire", "bench", "--server", api.address, "--scenario", *flags.split())
    assert (result.returncode, "median" in result.stdout) == (0, True), result.stderr
    eventually(lambda: api.memory().table_bytes == 0)


def test_the_benchmark_names_a_network_namespace_that_is_missing():
    assert (
        "no network namespace" in run("gradwire", "bench", "--netns-prefix=gradwire-absent-").stderr
    )


@pytest.mark.skipif(
    subprocess.run([LINKS, "1gbit", "1", "true"], capture_output=True).returncode != 0,
    reason="needs root, iproute2 and network namespaces",
)
def test_the_benchmark_runs_on_separate_hosts():
    bench = [
        BIN / "gradwire",
        "bench",
        "--model=mlp",
        "--shards=2",
        "--workers=2",
        "--netns-prefix=host",
    ]
    assert "2 shards" in subprocess.check_output([LINKS, "1gbit", "4", *bench], text=True)
