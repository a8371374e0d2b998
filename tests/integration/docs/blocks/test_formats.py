"""The manual's listings of bytes and files, and its diagrams."""

import json
import re

import pytest
import torch
from integration.docs.blocks.running import runs
from integration.docs.manual import DIAGRAMS
from support.bundles import spec
from support.server import ROOT

from gradwire.v1.tensor_pb2 import Encoding, TensorChunk


@runs("docs/protocol.md", "a scale of 2/127")
def test_the_protocols_example_bytes(api, blocks):
    api.push({"w": [1.0, -2.0]})
    for line in blocks[0].splitlines():
        name, digits = re.match(r"(\w+)((?: +[0-9a-f]{2}\b)+)", line).groups()
        encoding = 0 if name == "none" else Encoding.Value(f"ENCODING_{name}")
        assert next(api.start_pull(encoding=encoding)).chunk.data == bytes.fromhex(digits)
        chunk = TensorChunk(
            tensors=[spec("w", 2, encoding=encoding)], data=bytes.fromhex(digits), last=True
        )
        api.push_chunks([chunk], "back")
        assert api.pull("back").tensors["w"].tolist() == pytest.approx([1, -2], abs=0.01)


@runs("docs/protocol.md", "differences ")
def test_the_protocols_example_delta(api, blocks):
    delta = bytes.fromhex("".join(re.findall(r" [0-9a-f]{2}\b", re.sub("order.*", "", blocks[0]))))
    base = api.push({"w": (w := torch.zeros(100, dtype=torch.int16))}).model.version
    w[3:5], w[50] = 1, -2
    api.push({"w": w})
    assert next(api.start_pull(base=base)).chunk.data == delta


@runs("docs/protocol.md", "exponent ")
def test_the_protocols_example_of_top_k(api, blocks):
    data = bytes.fromhex("".join(re.findall(r" [0-9a-f]{2}\b", re.sub("order.*", "", blocks[0]))))
    api.train({"w": (expected := torch.zeros(100))})
    expected[3:5], expected[50] = 0.25, -0.5
    sparse = {"form": "SPARSE_FORM_TOPK", "dtype": "DATA_TYPE_FLOAT32", "shape": [100]}
    packed = spec("w", len(data), dtype="DATA_TYPE_UINT8", sparse=sparse)
    chunk = TensorChunk(tensors=[packed], data=data, last=True)
    assert torch.equal(api.step(None, pieces=[chunk]).tensors["w"], -expected)


@runs("docs/state-format.md", "gradwire.json")
def test_the_listing_of_the_state_folder(blocks):
    stored = ROOT / "tests/state/format-2"
    files = {path.name for path in stored.rglob("*.*") if "tables" not in path.parts}
    assert set(re.findall(r"[\w-]+\.(?:json|safetensors)", blocks[0])) == files
    assert json.dumps(json.loads((stored / "gradwire.json").read_text())) in blocks[0]


@pytest.mark.parametrize("block", DIAGRAMS, ids=lambda block: block.page)
def test_a_diagram_names_parts_that_exist(block):
    folders = re.findall(r"\b(?:client|server)(?:/\w+)+", block.text)
    names = re.findall(r"\b(?:[A-Z][a-z]+){2,}\b|(?<=\[)[A-Z]\w+(?=:)", block.text)
    source = "".join(path.read_text() for path in (ROOT / "server").rglob("*.h"))
    assert names
    assert [name for name in names if name not in source] == []
    assert [folder for folder in folders if not (ROOT / folder).is_dir()] == []
