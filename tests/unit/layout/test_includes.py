"""Includes run one way: app -> rpc -> rules -> common, and the client never sees the server."""

import re

import pytest
from support.server import ROOT

COMMON = ["gradwire/", "common/base/", "common/codec/", "common/tensor/"]
GRPC = ["grpc/", "grpcpp/", "google/protobuf/", "gradwire/v1/", "common/wire/"]
TORCH = ["ATen/", "c10/", "torch/"]
RULES = ["server/runtime/", "server/weights/", "server/reduce/", "server/data/"]
ALLOWED = {
    "common/api": ["gradwire/"],
    "common/base": COMMON[:1],
    "common/codec": COMMON[:1],
    "common/flags": COMMON,
    "common/tensor": COMMON,
    "common/safetensors": COMMON,
    "common/wire": COMMON + GRPC,
    "server/runtime": COMMON,
    "server/weights": COMMON + RULES[:1],
    "server/reduce": COMMON + RULES[:2],
    "server/data": COMMON + RULES[:1],
    "server/aggregator": ["gradwire/", "common/codec/", "server/reduce/", *TORCH],
    "server/storage": [*COMMON, *RULES, "common/safetensors/"],
    "server/rpc": COMMON + GRPC + RULES,
    "server/app": [
        *COMMON,
        *RULES,
        "common/flags/",
        "server/rpc/",
        "server/aggregator/",
        "server/storage/",
    ],
    "client/cpp": COMMON + GRPC,
    "client/native": [*COMMON, *GRPC, "client/cpp/"],
    "client/process": COMMON,
    "client/torch": COMMON + TORCH,
    "client/bench": [*COMMON, "client/process/"],
    "client/dashboard": COMMON,
    "client/cli": [
        *COMMON,
        "common/flags/",
        "common/safetensors/",
        "client/bench/",
        "client/dashboard/",
    ],
    "examples": [*COMMON, *TORCH, "common/flags/", "client/process/"],
}
LAYERS = sorted(
    {*COMMON, *GRPC, *TORCH, *(f"{folder}/" for folder in ALLOWED)}, key=len, reverse=True
)


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cc")]


def test_every_source_file_is_in_a_layer():
    everything = {
        path for top in ("common", "server", "client", "examples") for path in sources(top)
    }
    assert everything == {path for folder in ALLOWED for path in sources(folder)}


@pytest.mark.parametrize("folder", ALLOWED)
def test_includes(folder):
    for path in sources(folder):
        for header in re.findall(r'#include ["<](.+)[">]', path.read_text()):
            layer = next((layer for layer in LAYERS if header.startswith(layer)), None)
            assert layer in (None, f"{folder}/", *ALLOWED[folder]), f"{path} includes {header}"


def test_the_folders_of_reduce_include_one_way():
    below = {"upload": [], "round": ["upload"]}
    below |= {"allreduce": ["upload", "round"], "training": ["upload", "round", "allreduce"]}
    for folder, allowed in below.items():
        for path in sources(f"server/reduce/{folder}"):
            used = re.findall(r'#include "server/reduce/(\w+/|reducers)', path.read_text())
            assert {name.rstrip("/") for name in used} <= {folder, *allowed}, path
