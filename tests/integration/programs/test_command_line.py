"""`gradwire status` and `gradwire history`, and the errors of every command."""

import csv
import io
import json
import os
import re
import socket
import subprocess

from support.server import BIN, run

ZERO = {"w": [0.0]}


def gradwire(api, *arguments):
    result = run("gradwire", *arguments, "--server", api.address)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_status_shows_whom_the_round_waits_for(api):
    api.train(ZERO, round={"size": 2})
    _members = [api.join("a"), api.join("slow")]
    api.start_step(ZERO, "a")
    assert re.search(
        r"^m +1 +- +0 +1 +4 B +a, slow +1 of 2 in .* waits for slow$", gradwire(api, "status"), re.M
    )
    status = json.loads(gradwire(api, "status", "--json"))
    (model,) = status["models"]
    assert (model["model"]["version"]["number"], model["open_round"]["awaited"]) == (1, ["slow"])
    assert 0 < status["host_memory"]["reserved_bytes"] < status["host_memory"]["limit_bytes"]


def test_history_in_every_format_keeps_a_metrics_name_as_text(api):
    name = '=cmd(),"x"\n\x1b[31m'
    api.train(ZERO)
    api.step({"w": [3.0]}, metrics={"loss": 0.25})
    api.step({"w": [4.0]}, metrics={name: 2})
    rounds = json.loads(gradwire(api, "history", "m", "--json"))
    assert [(r["gradient_norm"], r["metrics"]) for r in rounds] == [
        (3, {"loss": 0.25}),
        (4, {name: 2}),
    ]
    rows = list(csv.DictReader(io.StringIO(gradwire(api, "history", "m", "--csv"))))
    assert [(r["metrics.loss"], r[f"metrics.{name}"]) for r in rows] == [("0.25", ""), ("", "2")]
    table = gradwire(api, "history", "m", "--after-round=1")
    assert len(table.splitlines()) == 2
    assert "\x1b" not in table


def test_history_can_be_followed(api):
    api.train(ZERO)
    api.step(ZERO)
    command = [BIN / "gradwire", "history", "m", "--follow", "--json"]
    env = {**os.environ, "GRADWIRE_SERVER": api.address}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as follower:
        for number in (1, 2, 3):
            assert json.loads(follower.stdout.readline())["number"] == number
            api.step(ZERO)
        api.delete()
        assert follower.wait(timeout=60) == 1


def test_a_wrong_or_missing_command_is_explained():
    assert "stauts" in run("gradwire", "stauts").stderr
    assert "status" in run("gradwire").stderr


def test_errors_say_what_to_do(api):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{unused.getsockname()[1]}"
        for arguments, words in [
            (["status", "--server", nobody], "start gradwire-server"),
            (["status", "--server", f"http://{api.address}"], "HOST:PORT"),
            (["history", "absent", "--server", api.address], "no model"),
            (["bench", "--model=bert"], "resnet50"),
            (["bench", "--model=resnet50", "--memory-limit=1MiB"], "--memory-limit"),
        ]:
            result = run("gradwire", *arguments)
            assert result.returncode > 0
            assert words in result.stderr
