"""The calls of a team on stock stubs: shares that stand in for a bundle, and joint membership."""

import pytest
import torch
from support.bundles import chunks, raw, spec, unpack
from support.server import STALL, eventually
from support.stubs import TIMEOUT, refused, requests

from gradwire.v1 import reduce_pb2 as reduce
from gradwire.v1 import tensor_pb2 as pb
from gradwire.v1 import transport_pb2 as transport
from gradwire.v1 import weights_pb2 as weights
from gradwire.v1.transport_pb2_grpc import TransportStub

WHOLE = torch.arange(6.0).view(2, 3)


def put(api, rank, first, stop, name="w", key="k", size=2, whole=WHOLE):
    part = spec(name, stop - first, part={"shape": whole.shape, "first_element": first})
    chunk = pb.TensorChunk(tensors=[part], data=raw(whole.flatten()[first:stop]), last=True)
    header = {"team": {"key": key, "rank": rank, "size": size}}
    messages = requests(transport.PutShareRequest, header, [chunk])
    TransportStub(api.channel).PutShare(iter(messages), timeout=TIMEOUT)


def push(api, key="k", tensors=None):
    messages = requests(weights.PushRequest, {"model": "m"}, chunks(tensors or {}))
    return api.weights.Push(iter(messages), timeout=TIMEOUT, metadata=[("gradwire-shares", key)])


def hold(api, key):
    request = weights.PullRequest(model="m")
    return list(api.weights.Pull(request, timeout=TIMEOUT, metadata=[("gradwire-hold", key)]))


def get(api, key, rank, first, stop):
    team = {"key": key, "rank": rank, "size": 2}
    request = transport.GetShareRequest(team=team, first=first, stop=stop)
    return unpack([each.chunk for each in TransportStub(api.channel).GetShare(request)])


def test_shares_are_joined_once_and_a_held_version_outlasts_a_push(api):
    put(api, 1, 3, 6)
    with refused("FAILED_PRECONDITION", "SHARES_GONE"):
        push(api)
    put(api, 0, 0, 4)
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "empty bundle"):
        push(api, tensors={"w": [1.0]})
    push(api)
    assert api.pull().tensors["w"].equal(WHOLE)
    with refused("FAILED_PRECONDITION", "SHARES_GONE"):
        push(api)

    (response,) = hold(api, "h")
    assert (response.chunk.tensors[0].part.shape, response.chunk.data) == ([2, 3], b"")
    api.push({"w": -WHOLE})
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "for each"):
        get(api, "h", 0, [0, 0], [1, 1])
    assert get(api, "h", 0, [1], [3])["w"].tolist() == [1, 2]
    assert get(api, "h", 1, [4], [2**64 - 1])["w"].tolist() == [4, 5]
    with refused("FAILED_PRECONDITION", "SHARES_GONE"):
        get(api, "h", 1, [0], [1])


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"first": 4, "stop": 6}, "left a gap"),
        ({"first": 3, "stop": 5}, "left a gap"),
        ({"first": 3, "stop": 6, "name": "v"}, 'disagree on tensor "v"'),
        ({"first": 3, "stop": 6, "whole": WHOLE.view(3, 2)}, 'disagree on tensor "w"'),
    ],
)
def test_shares_that_do_not_fit_change_nothing(api, other, words):
    put(api, 0, 0, 3, key="bad")
    put(api, 1, key="bad", **other)
    with refused("INVALID_ARGUMENT", "TENSOR_MISMATCH", words):
        push(api, "bad")
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        api.pull()
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "rank 2 of 2"):
        put(api, 2, 0, 3)


def test_a_dead_team_leaves_no_memory_behind(start):
    api, large = start(f"--idle-timeout={STALL}"), torch.zeros(400_000)
    empty = api.memory().reserved_bytes
    put(api, 0, 0, len(large), whole=large)
    api.push({"w": large})
    hold(api, "h")
    api.delete()
    eventually(lambda: api.memory().reserved_bytes == empty)


def test_what_has_no_room_beside_a_teams_shares_is_refused(start):
    api, large = start(f"--idle-timeout={STALL}", "--memory-limit=3MiB"), torch.zeros(500_000)
    put(api, 0, 0, len(large), size=1, whole=large)
    with refused("RESOURCE_EXHAUSTED", "MEMORY_FULL", "--memory-limit"):
        push(api)
    put(api, 0, 0, len(large), whole=large)
    with refused("RESOURCE_EXHAUSTED", "MEMORY_FULL", "--memory-limit"):
        put(api, 1, 0, len(large), whole=large)


def test_a_team_is_a_member_only_while_all_its_ranks_are(api):
    def join(rank):
        request = reduce.JoinRequest(
            group="teams", worker="t", team={"key": "k", "rank": rank, "size": 2}
        )
        return api.reduce.Join(request, timeout=TIMEOUT)

    leader = join(0)
    assert next(leader).members == []
    for _ in range(2):
        follower = join(1)
        assert next(leader).members == ["t"]
        follower.cancel()
        assert next(leader).members == []
    leader.cancel()
