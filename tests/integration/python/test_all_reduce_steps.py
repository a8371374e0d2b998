"""An untagged all-reduce gives the result of the caller's own step, or an error."""

import contextlib
import math
import random
import threading
import time

import numpy as np
import pytest
import torch
from support.relay import DOWN, Relay
from support.server import Server, eventually
from support.stubs import background
from support.training import each

import gradwire


def reduce_step(client, group, step, **options):
    """Every worker sends the number of its step, so a mean of one step is that number."""
    return client.all_reduce(group, {"x": np.array([float(step)])}, **options)["x"].item()


def test_a_worker_that_was_too_late_gets_its_own_step_and_catches_up(pair, group):
    fast, slow = pair
    options = {"workers": 2, "min_workers": 1, "timeout": 0.05}
    assert each(lambda client: reduce_step(client, group, 1, workers=2), pair) == [1, 1]
    assert [reduce_step(fast, group, step, **options) for step in (2, 3)] == [2, 3]
    for step in 2, 3:
        late = slow.all_reduce(group, {"x": np.array([-1.0])}, **options)
        assert (late.outcome, late["x"].item()) == ("late", step)
    assert each(lambda client: reduce_step(client, group, 4, workers=2), pair) == [4, 4]


@pytest.mark.parametrize("repeats", [True, False])
def test_after_a_timeout_the_values_tell_whether_it_is_the_same_step(pair, group, repeats):
    first, second = pair
    each(lambda client: reduce_step(client, group, 1, workers=2), pair)
    with pytest.raises(gradwire.TimedOutError):
        reduce_step(first, group, 2, workers=2, timeout=0.05)
    step = 2 if repeats else 3
    waiting = background(reduce_step, first, group, step, workers=2)
    if not repeats:
        eventually(lambda: any(g.open_rounds for g in first.status().groups if g.name == group))
        with pytest.raises(gradwire.ConflictError, match="this call is step 2") as caught:
            reduce_step(second, group, 2, workers=2)
        assert caught.value.reason == "RESULT_GONE"
    assert (reduce_step(second, group, step, workers=2), waiting.result()) == (step, step)


def test_a_restarted_worker_takes_up_the_step_of_the_others(connect, group):
    first, second = connect(), connect()
    for step in 1, 2:
        each(lambda client, step=step: reduce_step(client, group, step, workers=2), (first, second))
    second.close()
    clients = first, connect(worker="b")
    for step in 3, 4:
        found = each(lambda client, step=step: reduce_step(client, group, step, workers=2), clients)
        assert found == [step, step]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.one_transport
def test_restarts_of_the_server_never_pair_different_steps(connect, seed):
    draw, server, lock = random.Random(seed), Server(), threading.Lock()
    reached, last = {}, math.inf

    def may_begin(worker, step):
        with lock:
            reached[worker] = step
            return step <= last

    def work(client):
        step = results = 0
        while may_begin(client.worker, step + 1):
            step += 1
            with contextlib.suppress(gradwire.ConflictError):
                assert reduce_step(client, "g", step, workers=3, timeout=60) == step
                results += 1
            time.sleep(0.001)
        return step - results

    futures = [background(work, connect(server.address)) for _ in range(3)]
    restarts = 4
    for _ in range(restarts):
        goal = max(reached.values(), default=0) + draw.randint(3, 9)
        eventually(lambda goal=goal: min(reached.values(), default=0) > goal)
        draw.choice([server.stop, server.kill])()
        server = Server(listen=server.address)
    with lock:
        last = max(reached.values()) + 50
    assert all(future.result() <= restarts for future in futures)
    server.stop()


def test_a_result_that_a_retry_needs_outlasts_a_wait_for_memory(start, connect):
    api = start("--memory-limit=64MiB")
    relay, values = Relay(api.address), {"x": torch.ones(2 << 20)}
    cut_off, other = connect(relay.address), connect(api.address)
    relay.stall_after(DOWN, 1 << 20)
    retried = background(cut_off.all_reduce, "g", values, workers=2)
    other.all_reduce("g", values, workers=2)
    eventually(lambda: relay.cuts)
    other.all_reduce("received", {"x": torch.ones(1 << 20)}, workers=1)
    assert api.memory().reserved_bytes >= 12 << 20
    needy = background(other.push, "large", {"w": torch.zeros(15 << 20)})
    # Once the push waits, the server frees the result that nobody needs.
    eventually(lambda: api.memory().reserved_bytes < 12 << 20)
    relay.cut()
    assert torch.equal(retried.result()["x"], values["x"])
    assert needy.result().accepted
    relay.close()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("missing", [{}, {"expert": None}])
def test_a_gradient_that_is_left_out_counts_as_zero(connect, group, missing, overlap):
    sent = [{"a": torch.ones(1), "expert": torch.ones(1), "unused": None}]
    sent += [{"a": torch.ones(1), "unused": None, **missing} for _ in range(3)]

    def work(client, gradients):
        client.all_reduce(group, gradients, into=gradients, workers=4, overlap=overlap)

    each(work, [connect() for _ in sent], sent)
    assert sent == [{"a": 1, "expert": 0.25, "unused": None}] * 4
