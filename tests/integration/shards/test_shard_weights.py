import json
import random
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from support.bundles import same_bits
from support.server import run
from support.stubs import Stubs, background, refused

import gradwire
from gradwire.v1 import reduce_pb2


def awkward():
    tied = torch.randn(70, 100)
    return {
        "large": torch.randn(1_300_001),
        "tied": tied,
        "twin": tied,
        "transposed": torch.randn(90, 130).T,
        "channels_last": torch.randn(9, 7, 11, 13).to(memory_format=torch.channels_last),
        "scalar": torch.tensor(2**53 + 1),
        "empty": torch.zeros(3, 0),
        "mask": torch.rand(5000) < 0.5,
        "half": torch.randn(4099).bfloat16(),
        "naïve/名前@1of2": torch.randn(3).double(),
    }


def assert_equal(found, expected):
    assert list(found) == list(expected)
    assert all(same_bits(found[name], expected[name]) for name in expected)


def gradwire_cli(cluster, *arguments):
    done = run("gradwire", *arguments, "--server", ",".join(cluster.addresses))
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_what_is_pushed_comes_back_whole_into_new_tensors_or_any_layout(cluster):
    client, tensors = cluster.connect(), awkward()
    pushed = client.push("m", tensors, metadata={"k": "v"})
    pulled = client.pull("m")
    assert_equal(pulled.tensors, tensors)
    assert pulled.tensors["twin"] is pulled.tensors["tied"]
    assert pulled.model == pushed.model == client.list_models()[0]
    assert (pulled.model.name, pulled.metadata, pulled.model.tensor_count) == ("m", {"k": "v"}, 10)
    targets = awkward() | {"twin": torch.zeros(70, 100)}
    client.pull("m", into=targets)
    assert_equal(targets, tensors)
    assert_equal(client.pull("m", names=["twin"]).tensors, {"twin": tensors["twin"]})
    assert client.pull("m", have=pushed.version) is None
    arrays = {"transposed": np.zeros((90, 130), np.float32).T}
    client.pull("m", into=arrays, names=["transposed"])
    assert np.array_equal(arrays["transposed"], tensors["transposed"])


@pytest.mark.parametrize("compression", ["fp16", "bf16", "int8"])
def test_compression_gives_the_bits_of_one_server(cluster, compression):
    sharded, alone, tensors = cluster.connect(), cluster.connect(cluster.addresses[0]), awkward()
    sharded.push("m", tensors, compression=compression)
    alone.push("one", tensors, compression=compression)
    assert_equal(
        *(c.pull(n, compression=compression).tensors for c, n in [(sharded, "m"), (alone, "one")])
    )


@pytest.mark.parametrize("sizes", [[3_000_000, 10, 10], [256] * 900, [2000, 300_000, 70] * 40])
def test_parts_are_balanced_by_bytes(cluster, sizes):
    client = cluster.connect()
    client.push("m", {f"layers.{i}.w": torch.zeros(size) for i, size in enumerate(sizes)})
    parts = {each.model.name: each.model.size_bytes for each in client.status().models}
    assert list(parts) == ["m@0of3", "m@1of3", "m@2of3"]
    assert sum(parts.values()) == 4 * sum(sizes)
    assert max(parts.values()) < 1.03 * min(parts.values())


def test_both_clients_cut_by_the_published_rule(cluster, tmp_path):
    generator = random.Random(0)
    tensors = {
        f"t{i}é": torch.randn(generator.choice([1, 1024, 1025, 5000, 99999])) for i in range(20)
    }
    safetensors.torch.save_file(tensors, tmp_path / "m.safetensors")
    gradwire_cli(cluster, "push", "cpp", tmp_path / "m.safetensors")
    cluster.connect().push("python", tensors)
    for shard, address in enumerate(cluster.addresses):
        for model in "cpp", "python":
            for name, part in Stubs(address).pull(f"{model}@{shard}of3").tensors.items():
                run_number, blocks = (
                    (shard + sum(name.encode())) % 3,
                    -(-len(tensors[name]) // 1024),
                )
                first, stop = (1024 * (each * blocks // 3) for each in (run_number, run_number + 1))
                assert same_bits(part, tensors[name][first:stop])


@pytest.mark.one_transport
def test_the_command_line_pulls_reports_saves_and_deletes_across_shards(durable, tmp_path):
    tensors = awkward()
    durable.connect().push("m", tensors)
    assert "version 1 of m" in gradwire_cli(durable, "checkpoint", "m")
    for shard in range(3):
        durable.restart(shard)
    gradwire_cli(durable, "pull", "m", tmp_path / "m.safetensors")
    found = safetensors.torch.load_file(tmp_path / "m.safetensors")
    assert all(same_bits(found[name], tensors[name]) for name in tensors if name != "twin")
    status = json.loads(gradwire_cli(durable, "status", "--json"))
    assert [each["saved_version"] for each in status["models"]] == [1, 1, 1]
    gradwire_cli(durable, "delete", "m")
    assert not durable.connect().status().models


@pytest.mark.parametrize("order", [[0, 2, 1], [1, 0, 2], [0, 1], [0]])
def test_a_wrong_list_is_an_error_and_changes_nothing(cluster, order):
    client, tensors = cluster.connect(), {"w": torch.randn(9000)}
    client.push("m", tensors)
    addresses = [cluster.addresses[shard] for shard in order]
    wrong = cluster.connect(addresses)
    for call in (
        lambda: wrong.pull("m"),
        lambda: wrong.push("m", tensors),
        lambda: wrong.delete_model("m"),
    ):
        with pytest.raises(gradwire.ConflictError, match="same order") as caught:
            call()
        assert caught.value.reason == "WRONG_SHARD"
    assert "same order" in run("gradwire", "delete", "m", "--server", ",".join(addresses)).stderr
    assert client.pull("m").version.number == 1


def test_lists_as_people_type_them(cluster):
    first, second, third = cluster.addresses
    typed = f" {first}, {second} ,{third},\n"
    cluster.connect(typed).push("m", {"w": torch.ones(3)})
    assert "m@2of3" in run("gradwire", "status", "--server", typed).stdout
    with pytest.raises(gradwire.InvalidArgumentError, match="twice"):
        gradwire.connect([first, first])
    assert "twice" in run("gradwire", "status", "--server", f"{first},{first}").stderr
    with pytest.raises(gradwire.InvalidArgumentError, match="HOST:PORT"):
        gradwire.connect([])


def test_what_needs_one_order_of_pushes_is_refused_and_one_creator_wins(cluster):
    clients = [cluster.connect() for _ in range(4)]
    models = [{"w": torch.full([9000], float(i))} for i in range(4)]
    racing = [
        background(c.push_or_load, "m", m, expected=0) for c, m in zip(clients, models, strict=True)
    ]
    accepted = [each.result().accepted for each in racing]
    assert sum(accepted) == 1
    assert all(model["w"].eq(accepted.index(True)).all() for model in models)
    for options in {"expected": racing[0].result().version}, {"partial": True}:
        with pytest.raises(gradwire.InvalidArgumentError, match="one server"):
            clients[0].push("m", models[0], **options)


def test_a_pull_among_pushes_is_never_a_mix(cluster):
    writer, reader, done = cluster.connect(), cluster.connect(), threading.Event()
    writer.push("m", {"w": torch.ones(50_000)})

    def publish():
        number = 1
        while not done.is_set():
            number += 1
            assert (
                writer.push("m", {"w": torch.full([50_000], float(number))}).version.number
                == number
            )

    publishing, versions = background(publish), reader.watch("m")
    try:
        for _ in range(40):
            pulled = reader.pull("m")
            assert pulled.tensors["w"].eq(pulled.version.number).all()
        assert next(versions).version.number < next(versions).version.number
    finally:
        done.set()
    publishing.result()


def test_a_push_that_was_cut_short_is_an_error_until_the_next_whole_one(cluster, tmp_path):
    client = cluster.connect(retry_timeout=0.2)
    client.push("m", {"w": torch.ones(9000)})
    Stubs(cluster.addresses[1]).push({}, "m@1of3", partial=True, metadata={"gradwire.push": "x"})
    target = {"w": torch.zeros(9000)}
    with pytest.raises(gradwire.ConflictError, match="different pushes") as caught:
        client.pull("m", into=target)
    assert caught.value.reason == "SHARDS_DIFFER"
    assert not target["w"].any()
    assert client.push("m", {"w": torch.full([9000], 2.0)}).version.number == 3
    assert client.pull("m").tensors["w"].eq(2).all()


def test_a_shard_that_lost_its_part_is_named_and_nothing_is_made_in_its_place(cluster):
    client = cluster.connect(retry_timeout=0.2)
    for shard in 0, 2:
        client.push("m", {"w": torch.ones(9000)})
        Stubs(cluster.addresses[shard]).delete(f"m@{shard}of3")
        with pytest.raises(gradwire.NotFoundError, match=f"shard {shard} has no part"):
            client.push_or_load("m", {"w": torch.zeros(9000)}, expected=0)
        assert len(client.status().models) == 2


def test_a_server_checks_shard_names_parts_and_catching_up(cluster):
    api = Stubs(cluster.addresses[0])
    for name in "m@", "m@3of3", "m@0of1", "m@01of3", "m@+1of3", "m@0of999", "m@0of2@1of2", "@0of2":
        with refused("INVALID_ARGUMENT", "INVALID_NAME"):
            api.push({}, name)
    for shape, first in ([3], 2), ([2, 2], 0), ([1], 2**64 - 1):
        spec = {
            "name": "w",
            "dtype": 1,
            "shape": shape,
            "part": {"shape": [4], "first_element": first},
        }
        with refused("INVALID_ARGUMENT", "INVALID_TENSOR", "within its tensor"):
            api.push_chunks([{"tensors": [spec], "last": True}], "m@0of2")
    api.push({}, "whole")
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "whole"):
        api.reduce.CatchUp(reduce_pb2.CatchUpRequest(model="whole", number=5))
    api.push({}, "m@0of2")
    with refused("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED", "number"):
        api.reduce.CatchUp(reduce_pb2.CatchUpRequest(model="m@0of2", number=2**64 - 1))
