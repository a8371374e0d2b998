"""`gradwire dashboard` without a browser: who may ask it, and what its polls answer."""

import contextlib
import http.client
import json
import math
import re
import signal
import subprocess
import time
from urllib.parse import urlsplit

import pytest
import torch
from support.ports import reserve_address
from support.server import BIN, ROOT, eventually, run

import gradwire

W = {"w": [1.0]}


def states(board):
    return [server["state"] for server in board.poll()["servers"]]


def test_only_the_printed_address_on_loopback_is_served(api, dashboard):
    board, other = dashboard(api), dashboard(api)
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[0-9a-f]{32}/", board.url)
    page = board.request(board.root)
    assert page.body == (ROOT / "client/dashboard/page/index.html").read_bytes()
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert board.request(board.root[:-1]).headers["Location"] == board.root
    for path in "/", "/poll", "/main.js", other.root, f"{board.root[:-2]}/", f"{board.root[:-1]}0":
        refusal = board.request(path)
        assert (refusal.status, board.root[1:-1].encode() in refusal.body) == (403, False), path
    assert board.request(f"{board.root}../CMakeLists.txt").status == 404
    assert {board.request(board.root, verb).status for verb in ("POST", "PUT", "DELETE")} == {405}
    with open("/proc/net/tcp") as sockets:
        listening = [line.split()[1] for line in sockets if line.split()[3] == "0A"]
    assert [each[:8] for each in listening if each.endswith(f":{board.port:04X}")] == ["0100007F"]


def test_a_foreign_host_is_refused_and_a_tunnels_port_is_not(api, dashboard):
    board = dashboard(api)
    for path in board.root, f"{board.root}poll":
        for host in "localhost:9", "LOCALHOST", "127.0.0.1:8080", "[::1]:8080", "[::1]":
            assert board.request(path, Host=host).status == 200, host
        foreign = f"a.invalid:{board.port}", "localhost.a.invalid", "127.0.0.1.a.invalid:1", ""
        for host in *foreign, "localhost:1@a.invalid", "127.0.0.12", "80":
            assert board.request(path, Host=host).status == 403, host


def test_mistakes_end_the_command_with_their_cause(api, dashboard):
    taken = dashboard(api).port
    for flags, words in {
        (f"--server={api.address}", f"--port={taken}"): f"port {taken} (Address already in use)",
        (f"--server={api.address}", "--port=65536"): "--port",
        (f"--server={api.address},{api.address}", "--port=0"): "listed twice",
        ("--server=nowhere", "--port=0"): "is not HOST:PORT",
        ("--server=,", "--port=0"): "0 addresses",
    }.items():
        result = run("gradwire", "dashboard", *flags)
        assert (result.returncode != 0, result.stdout) == (True, ""), flags
        assert words in result.stderr


def test_a_read_only_token_is_enough_and_is_read_again(start, dashboard, tmp_path):
    tokens, own = tmp_path / "tokens", tmp_path / "own"
    tokens.write_text(f"{'w' * 20}\n{'r' * 20} read-only\n")
    own.write_text("r" * 20)
    api = start(f"--token-file={tokens}")
    with gradwire.connect(api.address, token="w" * 20) as client:
        client.push("m", {"w": torch.ones(1)})
    refused = run("gradwire", "dashboard", "--port=0", f"--server={api.address}")
    assert (refused.returncode, "token" in refused.stderr) == (1, True)

    board = dashboard(api, flags=[f"--token-file={own}"])
    assert board.detail()["problem"] == ""
    tokens.write_text("n" * 20)
    eventually(lambda: states(board) == ["refusing"])
    assert board.poll()["subjects"] == []
    own.write_text("n" * 20)
    eventually(lambda: states(board) == ["ok"])


def test_it_waits_for_a_server_that_has_not_started(start, dashboard):
    address = reserve_address()
    board = dashboard(address, flags=["--connect-timeout=0.1"])
    assert ("no server answered" in board.log(), states(board)) == (True, ["away"])
    start(listen=address)
    eventually(lambda: states(board) == ["ok"])


def test_a_poll_has_only_what_is_new(api, dashboard):
    api.train(W)
    for loss in 1, math.nan, -math.inf:
        api.step(W, metrics={"loss": loss})
    board = dashboard(api)
    first = board.detail()
    assert first["rounds"]["metrics"] == [
        {"name": "loss", "rounds": [1, 2, 3], "values": [1, "NaN", "-Infinity"]}
    ]
    same = board.detail(after=first)
    assert (same["rounds"]["numbers"], same["events"], same["next"]) == ([], [], first["next"])
    api.step({"w": [math.nan]}, "b")
    new = board.detail(after=same)
    assert (new["rounds"]["numbers"], new["rounds"]["skipped"]) == ([4], [4])
    assert [event[:3] for event in new["events"]] == [["b", "not_finite", 4]]

    for nonsense in {"round": "-1"}, {"round": "9" * 30}, {"round": 5, "events": "," * 999}:
        again = board.detail(after={"next": new["next"] | nonsense})
        assert again["rounds"]["numbers"] == [1, 2, 3, 4]
    assert board.poll(subject="model/other")["detail"] is None


def test_shards_norms_are_joined_even_after_one_has_crashed(start, dashboard, tmp_path):
    shards = [start(f"--state-dir={tmp_path / name}") for name in "ab"]
    board = dashboard(*shards)
    model = torch.nn.Linear(4096, 1)
    with gradwire.connect([each.address for each in shards], worker="a") as client:
        optimizer = client.optimizer("m", model, torch.optim.SGD(model.parameters(), 0), workers=1)

        def step():
            model(torch.randn(4096)).backward()
            return optimizer.step(metrics={"time": time.time()})

        norms = [step().round.gradient_norm for _ in range(3)]
        before = board.detail()
        assert before["rounds"]["norms"] == pytest.approx(norms, rel=1e-12)
        assert [event[1:3] for event in before["events"]] == [
            ["joined", 0],
            *(["applied", number] for number in (1, 2, 3)),
        ]

        shards[1].server.kill()
        eventually(lambda: states(board) == ["ok", "away"])
        assert (board.detail()["shardsHere"], board.detail()["rounds"]["norms"]) == (1, [None] * 3)
        start(f"--state-dir={tmp_path / 'b'}", listen=shards[1].address)
        with pytest.warns(UserWarning, match="fallen back"):
            step()
        norms = [step().round.gradient_norm for _ in range(2)]
        eventually(lambda: states(board) == ["ok", "ok"])
        assert board.detail(after=before)["rounds"]["norms"][-2:] == pytest.approx(norms, rel=1e-12)


def test_a_frozen_shard_does_not_hide_the_others(start, dashboard):
    frozen, other = start(), start()
    other.push(W, "m@1of2")
    board = dashboard(frozen, other)
    frozen.server.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: states(board) == ["silent", "ok"])
        assert [each["key"] for each in board.poll()["subjects"]] == ["model/m"]
    finally:
        frozen.server.process.send_signal(signal.SIGCONT)
    eventually(lambda: states(board) == ["ok", "ok"])


def test_the_demo_serves_its_run_until_it_is_stopped():
    command = [BIN / "gradwire-demo", "--dashboard", "--epochs=1", "--workers=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            url = urlsplit(demo.stdout.readline().split()[-1])
            assert any("Ctrl-C" in line for line in demo.stdout)
            with contextlib.closing(http.client.HTTPConnection(url.netloc, timeout=60)) as link:
                link.request("GET", f"{url.path}poll?subject=model/digits")
                rounds = json.load(link.getresponse())["detail"]["rounds"]
            assert rounds["numbers"] == rounds["metrics"][0]["rounds"] == list(range(1, 13))
        finally:
            demo.terminate()
