"""Signals and lost servers in the middle of a call."""

import math
import random
import signal
import threading

import pytest
import torch
from support.relay import DOWN, UP, Relay
from support.server import eventually
from torch import nn, optim

import gradwire
from gradwire._transport import interrupts

SEVERAL_CHUNKS = 2 << 20


@pytest.fixture(autouse=True)
def _handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    for number, handler in before.items():
        signal.signal(number, handler)


def counting(client, **options):
    """Each step adds 1 to every weight."""
    model = nn.ParameterList([torch.zeros(SEVERAL_CHUNKS)])
    model[0].grad = -torch.ones(SEVERAL_CHUNKS)
    return model, client.optimizer("m", model, optim.SGD(model.parameters(), 1), **options)


def values_in(model):
    # PyTorch can deadlock when two threads record operations on one parameter.
    return sorted({model[0].data.min().item(), model[0].data.max().item()})


def once_written(model, number):
    """A progress function that raises a signal once the first weight has changed."""

    def report(_done, _total):
        if model[0].data[0] != 0 and not report.raised:
            report.raised = True
            signal.pthread_kill(threading.main_thread().ident, number)

    report.raised = False
    return report


@pytest.mark.parametrize("call", ["step", "optimizer's pull", "client's pull"])
@pytest.mark.parametrize("shards", [1, 2])
def test_ctrl_c_waits_for_the_weights_to_be_whole(addresses, connect, call, shards):
    client = connect(addresses(shards))
    model, optimizer = counting(client)
    if call != "step":
        client.push("m", {"0": torch.ones(SEVERAL_CHUNKS)})
    calls = {
        "step": optimizer.step,
        "optimizer's pull": optimizer.pull,
        "client's pull": lambda **options: client.pull("m", model, **options),
    }
    with pytest.raises(KeyboardInterrupt):
        calls[call](progress=once_written(model, signal.SIGINT))
    assert values_in(model) == [1]
    assert call == "client's pull" or optimizer.step().applied


def test_a_handler_that_saves_sees_whole_weights_and_their_step(client):
    model, optimizer = counting(client)
    saved = []
    signal.signal(
        signal.SIGTERM,
        lambda *_: saved.append((values_in(model), optimizer.steps, bool(optimizer.state_dict()))),
    )
    assert optimizer.step(progress=once_written(model, signal.SIGTERM)).applied
    assert saved == [([1], 1, True)]


def test_ctrl_c_at_any_moment_leaves_a_client_that_works(client):
    model, optimizer = counting(client)
    moments = random.Random(0)
    for _ in range(40):
        press = threading.Timer(moments.uniform(0, 0.03), signal.raise_signal, [signal.SIGINT])
        try:
            press.start()
            while True:
                optimizer.step()
        except KeyboardInterrupt:
            press.join()
        assert values_in(model) == [optimizer.steps]
    # The server may still be applying the last interrupted step. This one waits for it.
    optimizer.step()
    optimizer.pull()
    assert optimizer.step().applied


def test_ctrl_c_just_before_grpcio_lets_go_of_a_lock(connect, monkeypatch):
    monkeypatch.setenv("GRADWIRE_TRANSPORT", "grpcio")
    _, optimizer = counting(connect())
    release = threading.Condition.__exit__

    def interrupt(condition, *details):
        if threading.current_thread() is threading.main_thread():
            monkeypatch.undo()
            signal.raise_signal(signal.SIGINT)
        return release(condition, *details)

    optimizer.step()
    monkeypatch.setattr(threading.Condition, "__exit__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    optimizer.pull()
    optimizer.close()


def test_a_second_ctrl_c_ends_a_reply_that_has_stalled(api, connect, caplog, monkeypatch):
    monkeypatch.setattr(interrupts, "PATIENCE", math.inf)
    relay = Relay(api.address)
    model, optimizer = counting(connect(relay.address))
    relay.stall_after(DOWN, 5 << 20)
    handled, handle = threading.Event(), interrupts.UninterruptedWrite.handle
    monkeypatch.setattr(
        interrupts.UninterruptedWrite, "handle", lambda *given: (handle(*given), handled.set())
    )

    def press():
        eventually(lambda: relay.cuts and model[0].data[0] == 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        # Two signals that are pending together count as one.
        eventually(handled.is_set)
        monkeypatch.setattr(interrupts, "PATIENCE", 0)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    (presser := threading.Thread(target=press)).start()
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    presser.join()
    assert (values_in(model), "mix of version 1 and version 2" in caplog.text) == ([0, 1], True)
    relay.cut()
    assert (optimizer.step().outcome, values_in(model)) == ("stale", [1])
    assert (optimizer.step().outcome, values_in(model)) == ("applied", [2])
    relay.close()


def test_a_call_outlasts_a_late_answer_to_a_ping(start, connect):
    server = start().server
    client = connect(server.address, keepalive=1.5, retry_timeout=0)
    client.push("m", {"w": torch.ones(1)})
    server.process.send_signal(signal.SIGSTOP)
    threading.Timer(3.5, server.process.send_signal, [signal.SIGCONT]).start()
    assert client.pull("m").tensors["w"].item() == 1


@pytest.mark.parametrize("overlap", [False, True])
def test_ctrl_c_ends_an_upload_that_has_stalled(start, connect, overlap):
    # Neither a ping nor the window may end the wait for the socket.
    relay = Relay(start("--stream-window=1GiB", "--keepalive=1000").address)
    client = connect(relay.address, keepalive=1000)
    relay.stall_after(UP, 1 << 20)

    def press():
        eventually(lambda: relay.cuts)
        threading.Event().wait(0.3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    (presser := threading.Thread(target=press)).start()
    (watchdog := threading.Timer(60, relay.cut)).start()
    with pytest.raises(KeyboardInterrupt):
        client.all_reduce("g", {"w": torch.ones(16 << 20)}, workers=1, overlap=overlap)
    assert not watchdog.finished.is_set()
    watchdog.cancel()
    presser.join()
    relay.close()


@pytest.mark.parametrize("call", ["step", "pull"])
def test_a_server_lost_for_good_in_a_reply_names_both_versions(start, connect, call):
    server = start().server
    relay = Relay(server.address)
    client = connect(relay.address, retry_timeout=0.2)
    model, optimizer = counting(client)
    if call == "pull":
        client.push("m", {"0": torch.ones(SEVERAL_CHUNKS)})
    relay.stall_after(DOWN, 5 << 20)

    def lose(_done, _total):
        if model[0].data[0] == 1 and not server.killed:
            server.kill()
            relay.cut()

    with pytest.raises(gradwire.UnavailableError, match="mix of version 1 and version 2: pull"):
        getattr(optimizer, call)(progress=lose)
    assert values_in(model) == [0, 1]
    relay.close()
