import itertools

import grpc
import pytest
import torch
from support.bundles import Alias, chunks
from support.server import eventually
from support.stubs import Stream, Stubs, background, refused, requests, seconds, together

from gradwire.v1 import weights_pb2 as pb


def values(pulled):
    return {name: tensor.item() for name, tensor in pulled.tensors.items()}


def test_a_missing_model_says_what_to_call_first(api):
    watch = api.weights.Watch(pb.WatchRequest(model="m"))
    for call in (api.pull, api.delete, api.configure, api.history, lambda: next(watch)):
        with refused("NOT_FOUND", "MODEL_NOT_FOUND", '"m"', "Weights.Push"):
            call()


def test_one_of_two_pushes_that_expect_the_same_version_wins(api):
    for _ in range(5):
        version = api.push({"w": [0.0]}).model.version
    replies = together(*[lambda v=v: api.push({"w": [v]}, expected=version) for v in (1.0, 2.0)])
    assert sorted(reply.accepted for reply in replies) == [False, True]
    assert [reply.model.version.number for reply in replies] == [6, 6]
    assert values(api.pull()) == {"w": 1 if replies[0].accepted else 2}


def test_a_compare_and_swap_that_is_overtaken_during_its_upload_loses(start):
    api = start()
    version = api.push({"w": [0.0]}).model.version
    header = pb.PushHeader(model="m", expected=version)
    first, rest = requests(pb.PushRequest, header, chunks({"w": torch.ones(2**19 + 1)}))
    slow = Stream(api.weights.Push).send(first)
    eventually(lambda: api.memory().reserved_bytes > 2**21)
    api.push({"w": [2.0]})
    assert not slow.send(rest).call.result().accepted
    assert values(api.pull()) == {"w": 2}
    slow.close()


def test_expecting_version_zero_only_creates(api):
    assert api.push({"w": [1.0]}, expected={}).accepted
    assert not api.push({"w": [2.0]}, expected={}).accepted
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        api.push({"w": [1.0]}, "other", expected={"number": 3})


def test_the_same_number_on_a_restarted_server_is_another_version(start):
    old, new = start(), start()
    for _ in range(7):
        held = old.push({"w": [1.0]}).model.version
        new.push({"w": [2.0]})
    assert values(new.pull(have=held)) == {"w": 2}
    assert not new.push({"w": [3.0]}, expected=held).accepted


def test_a_repeated_push_publishes_once(api):
    first = api.push({"w": [1.0]}, request_id="r")
    api.push({"w": [2.0]})
    assert api.push({"w": [1.0]}, request_id="r") == first
    assert values(api.pull()) == {"w": 2}


def test_a_pull_sends_nothing_to_a_caller_who_is_up_to_date(api):
    version = api.push({"w": [1.0]}, metadata={"note": "é"}).model.version
    for wait in (0, 0.1):
        pulled = api.pull(have=version, wait=seconds(wait))
        assert (pulled.tensors, dict(pulled.model.metadata)) == (None, {"note": "é"})


def test_a_waiting_pull_gets_the_first_version_and_then_the_next(api):
    have = None
    for value in (1.0, 2.0):
        waiting = background(api.pull, have=have, wait=seconds(30))
        api.await_calls(1)
        have = api.push({"w": [value]}).model.version
        assert values(waiting.result()) == {"w": value}


def test_pull_by_name(api):
    api.push({"a": [1.0], "fc.bias": [2.0], "c": [3.0]})
    assert values(api.pull(names=["c", "a", "c"])) == {"a": 1, "c": 3}
    with refused("NOT_FOUND", "TENSOR_NOT_FOUND", '"fc.bais"', '"fc.bias"'):
        api.pull(names=["fc.bais"])


def test_kept_versions(api):
    api.push({"w": [1.0]}, keep_versions=3)
    api.push({"w": [2.0]})
    api.configure()
    for _ in range(2):
        api.step({"w": [-1.0]})
    assert api.pull().model.kept_versions == [2, 3, 4]
    assert [values(api.pull(version={"number": n}))["w"] for n in (2, 3, 4)] == [2, 3, 4]
    for version in ({"number": 1}, {"number": 5}, {"number": 3, "epoch": "other"}):
        with refused("NOT_FOUND", "VERSION_NOT_KEPT", "2 to 4"):
            api.pull(version=version)


def test_partial_pushes_fuse_stages(api):
    api.push({"a": [1.0], "twin": Alias("a")}, partial=True, metadata={"one": "1"})
    api.push({"b": [2.0]}, partial=True, metadata={"two": "2"})
    api.push({"a": [3.0]}, partial=True)
    pulled = api.pull()
    assert values(pulled) == {"a": 3, "twin": 3, "b": 2}
    assert dict(pulled.model.metadata) == {"one": "1", "two": "2"}
    api.push({"b": [4.0]})
    assert (values(api.pull()), dict(api.pull().model.metadata)) == ({"b": 4}, {})


def test_watch_announces_versions_until_the_model_is_deleted(api):
    api.train({"w": [1.0]})
    watch = api.weights.Watch(pb.WatchRequest(model="m"), timeout=30)
    assert next(watch).model.version.number == 1
    api.push({"w": [2.0]})
    assert next(watch).model.version.number == 2
    api.step({"w": [1.0]})
    assert next(watch).model.steps == 1
    api.delete()
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        next(watch)


@pytest.mark.parametrize(("page_size", "metadata"), [(7, {}), (0, {"large": "x" * 60_000})])
def test_the_list_comes_in_pages(api, page_size, metadata):
    names = [f"model-{i:03}" for i in range(80)]
    for name in reversed(names):
        api.push({}, name, metadata=metadata)
    pages = [api.weights.ListModels(pb.ListModelsRequest(page_size=page_size))]
    while token := pages[-1].next_page_token:
        pages.append(
            api.weights.ListModels(pb.ListModelsRequest(page_size=page_size, page_token=token))
        )
    assert len(pages) > 1
    assert [model.name for page in pages for model in page.models] == names


def test_deleting_ends_the_round_and_frees_the_name_and_the_memory(start):
    api = start()
    api.train({"w": torch.ones(2**20)}, round={"size": 2})
    old = api.pull().model
    waiting = api.start_step({"w": torch.ones(2**20)}, "a")
    api.delete()
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        waiting.result()
    eventually(lambda: api.memory().reserved_bytes == 0)
    new = api.push({"w": [1.0]}).model
    assert new.version.number == 1
    assert new.version.epoch != old.version.epoch
    assert new.id != old.id


def crawler(api):
    return Stubs(api.address, [("grpc.http2.bdp_probe", 0)])


def test_a_crawling_reader_gets_one_whole_version_and_holds_up_no_writer(api):
    size = 3 * 2**19
    api.push({"w": torch.full([size], 1.0)})
    reader, versions, checked = crawler(api), itertools.count(2), []
    while api.version() < 100:
        data = b""
        for response in reader.start_pull():
            number = response.model.version.number or number  # noqa: F821
            data += response.chunk.data
            for version in itertools.islice(versions, 11):
                api.push({"w": torch.full([size], float(version))})
        assert torch.frombuffer(bytearray(data), dtype=torch.float32).unique().tolist() == [number]
        checked.append(number)
    assert checked == [1, 34, 67]


def test_a_stalled_reader_is_cut_off_when_a_writer_needs_its_memory(start):
    api = start("--memory-limit=100MiB")
    model = {"w": torch.ones(10 * 2**20)}
    api.push(model)
    stalled = crawler(api).start_pull()
    next(stalled)
    for _ in range(3):
        assert api.push(model).accepted
    with pytest.raises(grpc.RpcError) as caught:
        list(stalled)
    assert caught.value.code().name in ("ABORTED", "CANCELLED")
