"""`gradwire.serve` and `python -m gradwire`."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.metrics import get
from support.ports import reserve_address
from support.server import eventually

import gradwire


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def script(text, **options):
    command = [sys.executable, "-c", f"import os, sys, time, gradwire, numpy\nif True:{text}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def test_keywords_are_flags_and_the_block_saves_the_state(tmp_path):
    folder = tmp_path / "a b=$(c) é"
    flags = {"state_dir": folder, "lazy_pushes": True, "insecure": False, "token_file": None}
    with gradwire.serve(memory_limit=1e9, threads=3, keepalive=30.5, **flags) as server:
        with gradwire.connect(server.address) as client:
            client.push("m", {"w": np.arange(3)})
            assert (client.status().threads, client.status().host_memory.limit_bytes) == (3, 10**9)
        assert server.http_address is None
    assert server.process.returncode == 0
    server.stop()
    with gradwire.serve(http_listen="127.0.0.1:0", **flags) as server:
        assert 'gradwire_model_version{model="m"} 1' in get(server, "/metrics")[1]


@pytest.mark.parametrize("to_file", [False, True])
@pytest.mark.parametrize(
    ("flags", "kind", "words"),
    [
        ({"memory_limt": 5}, gradwire.InvalidArgumentError, "--memory-limt"),
        ({"memory_limit": "lots"}, gradwire.InvalidArgumentError, "--memory-limit: give a size"),
        ({"threads": [2]}, gradwire.InvalidArgumentError, r"threads is \[2\]"),
        ({"listen": "0.0.0.0:0", "insecure": False}, gradwire.Error, "--insecure"),
    ],
)
def test_a_server_that_does_not_start_says_why(flags, kind, words, to_file, tmp_path):
    (log := tmp_path / "log").write_text("an earlier run\n")
    with pytest.raises(kind, match=words) as caught:
        gradwire.serve(log_file=log if to_file else None, **flags)
    assert "earlier" not in str(caught.value)


def test_the_log_reaches_stderr_and_never_blocks_the_server(capsys):
    with gradwire.serve(log_level="debug") as server, gradwire.connect(server.address) as client:
        for _ in range(500):
            with pytest.raises(gradwire.NotFoundError):
                client.delete_model("m" * 100)
    out, log = capsys.readouterr()
    assert (out, log.count("m" * 60) >= 500, "stopping" in log) == ("", True, True)
    assert len(log) > 1 << 16


def test_a_server_outlasts_the_thread_that_started_it():
    started = []
    (thread := threading.Thread(target=lambda: started.append(gradwire.serve()))).start()
    thread.join()
    with started[0] as server, pytest.raises(subprocess.TimeoutExpired):
        server.process.wait(0.3)


@pytest.mark.parametrize("end", ["pass", "os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_a_server_saves_and_ends_with_its_parent_though_a_forked_child_lives(end, tmp_path):
    text = f"""
        server = gradwire.serve(state_dir="{tmp_path}", lazy_pushes=True)
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        gradwire.connect(server.address).push("m", dict(w=numpy.ones(2)))
        print(server.process.pid, flush=True)
        {end}
    """
    with script(text, stdin=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        parent.wait()
        eventually(lambda: not is_running(pid))
    with gradwire.serve(state_dir=tmp_path) as server, gradwire.connect(server.address) as client:
        assert client.pull("m").tensors["w"].tolist() == [1, 1]


def test_neither_ctrl_c_nor_the_exit_of_a_forked_child_stops_the_server():
    text = """
        with gradwire.serve() as server:
            if os.fork() == 0:
                sys.exit()
            os.wait()
            try:
                print("ready", flush=True)
                time.sleep(60)
            except KeyboardInterrupt:
                time.sleep(0.3)
                print(server.process.poll())
    """
    with script(text, start_new_session=True) as parent:
        assert parent.stdout.readline() == "ready\n"
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.stdout.read() == "None\n"


def test_the_module_is_the_command_line(api):
    api.push({"w": [1.0]}, "shown")
    command = [sys.executable, "-m", "gradwire", "status", "--server", api.address]
    assert "shown" in subprocess.check_output(command, text=True)
    assert subprocess.run([*command, "--nonsense"], capture_output=True).returncode != 0


def test_without_the_programs_each_error_says_how_to_install_them(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(gradwire.Error, match="pip install"):
        gradwire.serve()
    with pytest.raises(gradwire.UnavailableError, match="pip install"):
        gradwire.connect(reserve_address(), connect_timeout=0.1)
    ended = subprocess.run([sys.executable, "-m", "gradwire"], capture_output=True, text=True)
    assert (ended.returncode, "pip install" in ended.stderr) == (1, True)
