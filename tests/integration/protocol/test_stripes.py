"""Bundles whose chunks travel on several calls."""

import secrets

import pytest
import torch
from support.bundles import chunks
from support.metrics import scrape
from support.server import eventually
from support.stubs import Stream, refused

from gradwire.v1 import transport_pb2_grpc
from gradwire.v1.transport_pb2 import StripeRequest
from gradwire.v1.weights_pb2 import PushRequest


@pytest.fixture
def api(start):
    return start("--http-listen=127.0.0.1:0")


@pytest.fixture
def upload(api):
    """A push whose first chunk has been sent, with an open stripe and the other two chunks."""
    first, *rest = chunks({"w": torch.arange(3.0)}, chunk_bytes=4)
    first.stripe_key = secrets.token_bytes(16)
    push = Stream(api.weights.Push).send(PushRequest(header={"model": "m"}, chunk=first))
    # A stripe waits only briefly for its key to arrive.
    eventually(lambda: scrape(api.server)["received_bytes_total"])
    stripe = Stream(transport_pb2_grpc.TransportStub(api.channel).Stripe)
    next(stripe.send(StripeRequest(key=first.stripe_key, number=2)).call)
    yield push, stripe, rest
    push.cancel()
    stripe.cancel()


def test_a_chunk_takes_its_place_from_the_call_and_its_data_from_the_stripe(api, upload):
    push, stripe, (middle, last) = upload
    push.send(PushRequest(chunk={"stripe": 2}), PushRequest(chunk=last)).close()
    stripe.send(StripeRequest(data=middle.data))
    assert push.call.result().accepted
    assert api.pull().tensors["w"].tolist() == [0, 1, 2]


def test_a_lost_stripe_fails_the_whole_upload_for_a_retry(api, upload):
    push, stripe, (_, last) = upload
    push.send(PushRequest(chunk={"stripe": 2}), PushRequest(chunk=last)).close()
    stripe.cancel()
    with refused("UNAVAILABLE", None, "stripe"):
        push.call.result()
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        api.pull()


@pytest.mark.parametrize("chunk", [{"stripe": 1}, {"stripe": 99}, {"stripe": 2, "data": b"1234"}])
def test_a_chunk_must_name_an_accepted_stripe_and_nothing_else(upload, chunk):
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "stripe"):
        upload[0].send(PushRequest(chunk=chunk)).call.result()


def test_a_stripe_with_an_unknown_key_is_declined(api):
    stripe = transport_pb2_grpc.TransportStub(api.channel).Stripe
    assert not list(stripe(iter([StripeRequest(key=b"?", number=1)]), timeout=20))
