"""Tensors on a device. Each test runs on the CPU, treated as a device, and on CUDA if there is one.

Packs are made small here, so that small tensors span several.
"""

import contextlib
import copy
import math

import numpy as np
import pytest
import torch
from support.relay import DOWN, UP, Relay
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradwire
from gradwire._tensors.device import codec, packed, packing, packs, streams
from gradwire._tensors.torch_slots import TorchSlot
from gradwire._torch import writes
from gradwire._torch.digest import digests_on_device
from gradwire._torch.placing import on_devices_of
from gradwire._transport import codec as host_codec
from gradwire.v1.tensor_pb2 import ENCODING_BF16, ENCODING_FP16, ENCODING_INT8

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
COMPRESSIONS = ["none", "fp16", "bf16", "int8"]
LARGEST = torch.finfo(torch.float32).max


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request, monkeypatch):
    monkeypatch.setattr(streams, "device_type", lambda: request.param)
    monkeypatch.setattr(packs, "BUFFER_BYTES", 32 << 10)
    return request.param


@contextlib.contextmanager
def without_packs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "device_type", lambda: None)
        yield


def bytes_of(tensor):
    return TorchSlot("", tensor).read().tobytes() if tensor.numel() else b""


def assert_same_bits(ours, theirs):
    assert list(ours) == list(theirs)
    assert [name for name in ours if bytes_of(ours[name]) != bytes_of(theirs[name])] == []


def edge_blocks():
    """A block of each exponent, random bits, ties of each rounding, and special values."""
    scaled = (torch.rand(279, 1024) * 4 - 2).double() * 2.0 ** torch.arange(-151, 128)[:, None]
    noise = torch.randint(-(2**31), 2**31, (8, 1024)).int().view(torch.float32)
    ties = torch.arange(-512, 512) * torch.tensor([[0.5], [2**-11], [2**-8]])
    ties = torch.cat([ties[:1].clamp(-127, 127), ties[1:] + 1])
    specials = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, LARGEST, -LARGEST, 1e-45])
    among = torch.randn(len(specials), 1024)
    among[:, 5] = specials
    blocks = [scaled.float(), noise, ties, among, specials[:, None].expand(-1, 1024)]
    values = torch.cat([*blocks, specials.repeat(1, 128)]).view(-1)
    return values.masked_fill(values.isnan(), math.nan)


@pytest.mark.parametrize(
    ("encoding", "dtype"),
    [(each, dtype) for each in (ENCODING_FP16, ENCODING_BF16) for dtype in FLOATS[:2]]
    + [(ENCODING_INT8, dtype) for dtype in FLOATS],
)
def test_the_codec_gives_the_hosts_bits(device, encoding, dtype):
    values = edge_blocks().to(dtype)
    slot, decoded = TorchSlot("w", values), TorchSlot("w", torch.empty_like(values))
    theirs = np.zeros(len(values), np.float32) if encoding == ENCODING_INT8 else None
    ours = None if theirs is None else torch.zeros(len(values), device=device)
    for residuals in (None, None), (ours, theirs), (ours, theirs):
        wire = codec.encode(encoding, values.to(device), residuals[0])
        expected = b"".join(host_codec.encode(slot.spec, encoding, slot.read(), residuals[1]))
        assert bytes_of(wire) == expected
    assert ours is None or np.array_equal(ours.cpu(), theirs)
    rest = memoryview(expected)

    def take(size):
        nonlocal rest
        taken, rest = rest[:size], rest[size:]
        return taken

    host_codec.decode(slot.spec, encoding, take, decoded.open())
    assert bytes_of(codec.decode(encoding, wire, dtype)) == bytes_of(decoded.value)


@pytest.mark.parametrize("encoding", [ENCODING_FP16, ENCODING_BF16, ENCODING_INT8])
def test_the_codec_gives_the_servers_bits(device, client, api, encoding):
    values = edge_blocks()
    values.view(torch.int32)[:4] = torch.tensor([-1, 0x7F800001, 0x7FFFFFFF, -0x400000])
    client.push("m", {"w": values})
    theirs = b"".join(each.chunk.data for each in api.start_pull(encoding=encoding))
    assert bytes_of(codec.encode(encoding, values.to(device))) == theirs


def assortment(device, make=torch.randn):
    """Tensors of every layout and kind of type, which start and end anywhere in a pack."""

    def new(*shape, dtype=torch.float32):
        return (make(shape) * 50).to(dtype).to(device)

    return {
        "scalar": new(),
        "long": new(40_001),
        "empty": new(0, 3),
        "count": new(dtype=torch.int64),
        "channels_last": new(7, 33, 11, 13).to(memory_format=torch.channels_last),
        "strided": new(9000)[1::3],
        "one_of_many": new(5, 2)[:1, 1],
        "transposed": new(2, 30_000).t(),
        "conjugate": (new(3000) * (1 + 2j)).conj(),
        "mask": new(77, dtype=torch.bool),
        **{str(each): new(17_000, dtype=each) for each in (*FLOATS, torch.float8_e5m2)},
        **{f"small{size}": new(size) for size in (1, 1023, 1024, 1025)},
    }


@pytest.mark.parametrize(
    ("compression", "shards"), [*((each, 1) for each in COMPRESSIONS), ("int8", 2)]
)
def test_a_push_and_a_pull_give_the_hosts_bits(device, connect, addresses, compression, shards):
    client = connect(addresses(shards))
    tensors, into = assortment(device), assortment(device, torch.zeros)
    client.push("device", tensors, compression=compression)
    client.pull("device", into=into, compression=compression)
    with without_packs():
        client.push("host", {k: v.cpu() for k, v in tensors.items()}, compression=compression)
        assert_same_bits(into, client.pull("host", compression=compression).tensors)


def network(device):
    torch.manual_seed(1)
    layers = nn.Conv2d(30, 90, 3), nn.BatchNorm2d(90), nn.Linear(90, 300).bfloat16()
    return nn.Sequential(*layers).to(device, memory_format=torch.channels_last)


def train(client, name, device, wrap="optimizer", steps=range(3), **options):
    model = network(device)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with getattr(client, wrap)(name, model, sgd, workers=1, **options) as trainee:
        for _ in steps:
            for each in model.parameters():
                each.grad = torch.randn(each.shape).to(each)
                if wrap == "local_steps":
                    each.data.sub_(each.grad)
            model[1].running_mean.add_(1)
            model[1].bias.data.clamp_(-0.05, 0.05)
            assert (trainee.step() if wrap == "optimizer" else trainee.sync()).applied
    return model.state_dict()


@pytest.mark.parametrize("wrap", ["optimizer", "local_steps"])
@pytest.mark.parametrize(
    "options", [{}, {"compression": "int8"}, {"compression": "fp16", "overlap": True}], ids=str
)
def test_training_gives_the_hosts_bits(device, client, wrap, options):
    trained = train(client, "device", device, wrap, **options)
    with without_packs():
        assert_same_bits(trained, train(client, "host", "cpu", wrap, **options))


@pytest.mark.parametrize("writes_too", [False, True])
@pytest.mark.parametrize("to_host", [False, True])
def test_moving_a_model_is_not_a_write(device, client, monkeypatch, to_host, writes_too):
    def move(to_host):
        monkeypatch.setattr(writes, "_is_on_host", lambda _: to_host)
        for each in model.parameters():
            each.data = each.data.to("cpu" if to_host else device, copy=True)

    model = nn.Linear(200, 100)
    move(not to_host)
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    with client.optimizer("m", model, sgd, workers=1, compression="int8") as optimizer:
        model(model.weight.new_ones(200)).square().sum().backward()
        optimizer.step()
        expected = client.pull("m").tensors
        assert not expected["weight"].equal(model.weight.cpu()), "the reply was not rounded"
        move(to_host)
        if writes_too:
            expected["bias"] = model.bias.data.fill_(3).cpu()
    assert_same_bits(client.pull("m").tensors, expected)


def test_extra_state_goes_to_its_counterparts_devices():
    there, here = torch.empty(1, device="meta"), torch.ones(1)
    like = {"a": there, "b": [here, there], "c": None}
    moved = on_devices_of({"a": here, "b": [here] * 3, "c": here, "d": (here, "text")}, like)
    found = [moved["a"], *moved["b"], moved["c"], moved["d"][0]]
    assert [each.device.type for each in found] == ["meta", "cpu", "meta", "meta", "cpu", "cpu"]


class Scaled(nn.Linear):
    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("step_on", ["server", "workers"])
@pytest.mark.parametrize("nested", [False, True])
def test_extra_state_stays_on_its_device(device, client, nested, step_on):
    def scaled(value):
        model, scale = Scaled(2, 2, device=device), torch.full([2], value, device=device)
        model.extra = {"scale": scale} if nested else scale
        return model

    pulled, trained, expected = scaled(1.0), scaled(2.0), scaled(3.0)
    client.push("m", expected)
    client.pull("m", into=pulled)
    sgd = torch.optim.SGD(trained.parameters(), 0.1)
    with client.optimizer("m", trained, sgd, workers=1, step_on=step_on) as optimizer:
        trained(trained.bias).sum().backward()
        optimizer.step()
    torch.testing.assert_close([pulled.extra, trained.extra], [expected.extra] * 2)


class Totalling(torch.optim.SGD):
    """Keeps tensors where `load_state_dict` does not move them."""

    def step(self):
        group = self.param_groups[0]
        for place in group, self.state["shared"]:
            place["total"] = place.get("total", 0) + group["params"][0].grad


def test_state_beside_the_parameters_returns_to_its_device(device, connect):
    for _ in range(2):
        local = Totalling((model := nn.Linear(2, 2, device=device)).parameters())
        with connect().optimizer("m", model, local, workers=1) as optimizer:
            model.weight.grad = torch.ones_like(model.weight)
            optimizer.step()
    totals = [local.param_groups[0]["total"], local.state["shared"]["total"]]
    torch.testing.assert_close(totals, [2 * model.weight.grad] * 2)


def test_the_default_device_does_not_draw_results_to_it(client):
    model, queue = nn.Linear(2, 2), client.queue("q", 1)
    queue.put({"tokens": torch.ones(3)})
    with client.optimizer("m", model, torch.optim.Adam(model.parameters()), workers=1) as adam:
        model(model.bias).sum().backward()
        adam.step()
        with queue.drain() as items, torch.device("meta"):
            batch, state = gradwire.collate(items), adam.state_dict()["state"][0]
    assert batch.tensors["tokens"].is_cpu
    assert batch.masks["tokens"].is_cpu
    assert state["exp_avg"].is_cpu


def test_retries_change_nothing(device, connect, api, monkeypatch):
    monkeypatch.setenv("GRADWIRE_SHARED_MEMORY", "0")
    relay = Relay(api.address)

    def cutting():
        for direction in UP, DOWN, UP:
            relay.cut_after(direction, 30_000)
            yield

    retried = train(connect(relay.address), "cut", device, steps=cutting(), compression="int8")
    assert relay.cuts == 3
    assert_same_bits(retried, train(connect(), "whole", device, compression="int8"))
    relay.close()


def test_an_all_reduce_in_place_feeds_back_as_on_the_host(device, client, group):
    def reduce(name, device):
        torch.manual_seed(2)
        for left_out in "long", "strided", "scalar":
            tensors = assortment(device)
            del tensors[left_out], tensors["torch.float8_e5m2"]
            options = {"workers": 1, "compression": "int8", "error_feedback": True}
            client.all_reduce(name, tensors, into=tensors, **options)
        return tensors

    reduced = reduce(group, device)
    with without_packs():
        assert_same_bits(reduced, reduce(f"{group}-host", "cpu"))


def test_the_ddp_hook(device, client, group):
    distributed, alone = torch.distributed, nn.Linear(200, 100, device=device)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
        client.register_ddp_hook(group, ddp)
        for model in alone, ddp:
            model(torch.ones(200, device=device)).square().sum().backward()
        assert torch.equal(ddp.module.weight.grad, alone.weight.grad)
    finally:
        distributed.destroy_process_group()


def test_an_optimizers_state_reaches_the_server(device, client):
    alone = nn.Linear(200, 100, device=device)
    alone(torch.randn(200, device=device)).sum().backward()
    (adam := torch.optim.Adam(alone.parameters())).step()
    state = copy.deepcopy(adam.state_dict()["state"][0])
    with client.optimizer("m", alone, adam, workers=1) as optimizer:
        assert bytes_of(optimizer.state_dict()["state"][0]["exp_avg"]) == bytes_of(state["exp_avg"])


def test_tables_take_tensors_on_a_device(device, client):
    queue, replay, tensors = client.queue("q", 1), client.replay("r", 1), assortment(device)
    queue.put(tensors)
    replay.put({"row": tensors["long"][None]})
    with queue.drain() as (item,):
        assert_same_bits(item.tensors, tensors)
    assert bytes_of(replay.sample(1).tensors["row"]) == bytes_of(tensors["long"])


def test_a_pull_converts_types_and_tells_autograd(device, client):
    model = network("cpu").float()
    client.push("m", model)
    narrow = network(device).half()
    loss = narrow[2].weight.square().sum()
    client.pull("m", into=narrow)
    assert_same_bits(narrow.state_dict(), copy.deepcopy(model).half().state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_value_beyond_float32_names_its_tensor(device, client):
    tensors = {name: torch.ones(1500, dtype=torch.float64, device=device) for name in "abc"}
    tensors["a"][0], tensors["b"][0] = math.inf, 1e300
    with pytest.raises(gradwire.InvalidArgumentError, match="'b' holds a value beyond"):
        client.push("m", tensors, compression="fp16")


def test_pieces_that_the_transport_keeps_stay_intact_and_few_are_pinned(device):
    values = torch.randn(400_000, device=device)
    (source,) = packed([TorchSlot("w", values)])
    pieces = list(source.encoded(0))
    assert b"".join(pieces) == bytes_of(values)
    assert sum(torch.from_numpy(piece.obj).is_pinned() for piece in pieces) <= 16 < len(pieces)


class Kernels(TorchDispatchMode):
    """Counts the operations that are not views."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.count += not operation.is_view
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("encoding", [0, ENCODING_INT8])
def test_the_number_of_kernels_does_not_depend_on_the_number_of_tensors(device, encoding):
    def kernels(count):
        slots = [TorchSlot(str(i), torch.randn(500, device=device)) for i in range(count)]
        specs = tuple(slot.spec for slot in slots)
        with Kernels() as counted:
            targets = packing(lambda *_: slots)(None, specs)
            for source, target in zip(packed(slots, encoding), targets, strict=True):
                pieces = source.encoded(encoding)
                for buffer in target.buffers(encoding):
                    buffer[:] = next(pieces)
            digests_on_device([slot.value for slot in slots])
        return counted.count

    kernels(1)
    assert kernels(2) == kernels(12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128])
def test_the_checksum_sees_every_kind_of_change(device, dtype, monkeypatch):
    monkeypatch.setattr("gradwire._torch.digest._ROWS_AT_ONCE", 7)
    values = torch.randn(30_001, dtype=dtype, device=device)[1:]
    swapped, one = values.clone(), values.clone()
    swapped[[3, 7]], one[-1] = values[[7, 3]], 9
    changed = [values, -values, values.flip(0), values.roll(4096), values * 2, swapped, one]
    changed += [values[:5].real > 0, nn.functional.pad(values, (0, 1))]
    digests = digests_on_device(changed)
    assert len(set(digests)) == len(changed)
    assert digests == [digests_on_device([each.clone()])[0] for each in changed]


@needs_cuda
@pytest.mark.parametrize("shards", [1, 2])
def test_calls_follow_the_work_on_the_callers_stream(connect, addresses, group, shards):
    client = connect(addresses(shards))
    value = torch.zeros(1 << 22, device="cuda")

    def fill_later(number):
        torch.cuda._sleep(3 * 10**8)
        return {"w": value.fill_(number)}

    with torch.cuda.stream(torch.cuda.Stream()):
        client.push("m", fill_later(7))
        assert client.all_reduce(group, fill_later(9), workers=1)["w"].unique().tolist() == [9]
        client.pull("m", into=fill_later(11))
    torch.cuda.synchronize()
    assert value.unique().tolist() == [7]


@needs_cuda
@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_device_memory_is_bounded(client, compression):
    tensors = {"w": torch.randn(8192, 8192, device="cuda").t()}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    client.push("m", tensors, compression=compression)
    client.pull("m", into=tensors, compression=compression)
    digests_on_device([tensors["w"]])
    assert torch.cuda.max_memory_allocated() - before < 128 << 20
