"""What people type or save either works, or is refused with its cause and its mend."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support.server import BIN, Server, run

import gradwire

TOKEN = "3f7a+/c1=="
SAVED_AS = {
    "notepad": lambda text: b"\xef\xbb\xbf" + text.strip().replace("\n", "\r\n").encode(),
    "pasted": lambda text: ("\n\n" + text.replace("\n", " \n") + "\n\n").encode(),
}


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty home folder, and another to work in."""
    for name in "home", "here":
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GRADWIRE_LISTEN", "127.0.0.1:0")
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "home"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """The text of a key, and of a certificate that is its own authority."""
    folder = tmp_path_factory.mktemp("pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key -out crt"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return {name: (folder / name).read_text() for name in ("key", "crt")}


@pytest.fixture(scope="module")
def secure(pem, tmp_path_factory):
    """The address of a server with TLS and a token."""
    folder = tmp_path_factory.mktemp("secure")
    files = {"tls-cert": pem["crt"], "tls-key": pem["key"], "token-file": TOKEN}
    for flag, text in files.items():
        (folder / flag).write_text(text)
    server = Server(*(f"--{flag}={folder / flag}" for flag in files))
    yield server.address
    server.stop()


def server_refusal(*flags):
    command = [BIN / "gradwire-server", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as server:
        if started := server.stdout.readline():
            server.terminate()
        message = server.stderr.read()
    assert (started, server.returncode > 0) == ("", True), message
    return message


def cli(*arguments):
    result = run("gradwire", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def cli_refusal(*arguments):
    result = run("gradwire", *arguments)
    assert result.returncode > 0, result.stdout
    return result.stderr


def with_python(address=None):
    with gradwire.connect(address) as client:
        return client.status().release


def with_the_command_line(address=None):
    return json.loads(cli("status", "--json", *(["--server", address] if address else [])))[
        "release"
    ]


def python_refusal(address):
    with pytest.raises(gradwire.InvalidArgumentError) as caught:
        with_python(address)
    return str(caught.value)


def command_line_refusal(address):
    return cli_refusal("status", "--server", address)


each_client = pytest.mark.parametrize("release", [with_python, with_the_command_line])
each_refusal = pytest.mark.parametrize("refusal", [python_refusal, command_line_refusal])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--idle-timeout=10 secs"], "number of seconds"),
        (["--keepalive=5ms"], "number of seconds"),
        (["--keepalive=0"], "number of seconds"),
        (["--memory-limit=1,5G"], "such as 8GiB"),
        (["--stream-window=4GiB"], "--stream-window"),
        (["--max-tensors=2M"], "whole number"),
        (["--listen=:0"], "HOST:PORT"),
        (["--listen=http://127.0.0.1:0"], "HOST:PORT"),
        (["--http-listen=0"], "127.0.0.1:9090"),
        (["--log-level=verbose"], "debug"),
        # As a shell gives them when the variable with the path is not set.
        (["--token-file", ""], "--token-file"),
        (["--state-dir", ""], "--state-dir"),
    ],
    ids=lambda value: value[-1] or value[0] if isinstance(value, list) else "",
)
def test_a_server_flag_that_cannot_be_followed_says_how_to_write_it(flags, words):
    assert words in server_refusal(*flags)


def test_server_flags_in_other_spellings(start):
    api = start(
        "--device=CPU",
        "--log-format=JSON",
        "--log-level=INFO",
        "--memory-limit=8 GiB",
        "--table-memory=1.5gb",
        "--threads=010",
        "--idle-timeout=1e3",
        "--keepalive=30000ms",
        "--state-dir=state/",
        "--checkpoint-seconds=0.0",
        listen="localhost:0",
    )
    server = api.status()[0].server
    assert (server.device, server.threads) == ("cpu", 10)
    assert (server.host_memory.limit_bytes, server.host_memory.table_limit_bytes) == (2**33, 1.5e9)
    assert json.loads(api.server.log().splitlines()[0])["level"] == "info"


@pytest.mark.parametrize("ending", ["\r", " "], ids=["windows", "space"])
def test_the_servers_variables_from_a_file_with_untidy_line_ends(start, ending):
    variables = {
        "DEVICE": "cpu",
        "THREADS": "3",
        "MEMORY_LIMIT": "1GiB",
        "IDLE_TIMEOUT": "30",
        "STATE_DIR": "state",
        "LAZY_PUSHES": "True",
        "HTTP_LISTEN": "127.0.0.1:0",
        "LOG_FORMAT": "json",
        "TOKEN_FILE": "",
    }
    api = start(env={f"GRADWIRE_{name}": value + ending for name, value in variables.items()})
    server = api.status()[0].server
    assert (server.threads, server.host_memory.limit_bytes) == (3, 2**30)
    assert os.listdir() == ["state"]


def test_the_server_reads_a_tilde_that_the_shell_left_alone(start, home, pem):
    files = {"tls-cert": pem["crt"], "tls-key": pem["key"], "token-file": TOKEN}
    for flag, text in files.items():
        (home / flag).write_text(text)
    address = start("--state-dir=~/state", *(f"--{flag}=~/{flag}" for flag in files)).address
    with gradwire.connect(address, tls="~/tls-cert", token=TOKEN) as client:
        client.push("m", {"w": [1.0]})
    assert (os.listdir(home / "state/models"), os.listdir()) == (["m"], [])


@pytest.mark.parametrize("saved", SAVED_AS)
def test_pem_and_token_files_as_editors_save_them(start, pem, monkeypatch, saved):
    for name, text in {**pem, "tokens": f"other\n{TOKEN}\n"}.items():
        Path(name).write_bytes(SAVED_AS[saved](text))
    api = start("--tls-cert=crt", "--tls-key=key", "--tls-client-ca=crt", "--token-file=tokens")
    variables = {"TLS_CA": "crt", "CLIENT_CERT": "crt", "CLIENT_KEY": "key", "TOKEN": TOKEN}
    for name, value in variables.items():
        monkeypatch.setenv(f"GRADWIRE_{name}", value)
    assert with_python(api.address) == with_the_command_line(api.address) == gradwire.__version__


@pytest.mark.parametrize(
    "line", ["secret readonly", "read-only secret", "\u201csecret\u201d", "Bearer secret"]
)
def test_a_mistyped_token_line_is_named_and_not_shown(line):
    Path("tokens").write_text(f"# ours\r\n\r\n{line}\r\n")
    message = server_refusal("--token-file=tokens")
    assert ("line 3" in message, "read-only" in message, "secret" in message) == (True, True, False)


def test_the_server_names_a_pem_file_in_utf16(pem):
    Path("crt").write_text(pem["crt"], encoding="utf-16")
    Path("key").write_text(pem["key"])
    assert "save it as UTF-8" in server_refusal("--tls-cert=crt", "--tls-key=key")


@each_refusal
@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda text: text.encode("utf-16"), "save it as UTF-8"),
        (lambda text: b"ssh-ed25519 AAAA", "not a PEM file"),
    ],
    ids=["utf-16", "another format"],
)
def test_a_client_names_a_pem_file_that_it_cannot_read(
    secure, pem, monkeypatch, refusal, save, words
):
    Path("ca.crt").write_bytes(save(pem["crt"]))
    monkeypatch.setenv("GRADWIRE_TLS_CA", "ca.crt")
    message = refusal(secure)
    assert ("ca.crt" in message, words in message) == (True, True), message


@each_client
@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("SERVER", "{}\r"),
        ("SERVER", " {} , "),
        ("TOKEN", "{}\r"),
        ("TOKEN", "\ufeff{}\r\n"),
        ("TLS_CA", "{}\r"),
        ("TLS_CA", "~/ca.crt"),
        ("CLIENT_CERT", "\r"),
    ],
)
def test_a_clients_variables(secure, pem, home, monkeypatch, release, name, typed):
    (home / "ca.crt").write_text(pem["crt"])
    variables = {"SERVER": secure, "TOKEN": TOKEN, "TLS_CA": str(home / "ca.crt")}
    variables[name] = typed.format(variables.get(name))
    for each, value in variables.items():
        monkeypatch.setenv(f"GRADWIRE_{each}", value)
    assert release() == gradwire.__version__


@each_refusal
def test_a_token_with_its_label_is_refused_and_not_shown(api, monkeypatch, refusal):
    monkeypatch.setenv("GRADWIRE_TOKEN", "secret read-only")
    message = refusal(api.address)
    assert ("alone" in message, "secret" in message) == (True, False)


@each_client
def test_localhost_is_an_address(api, release):
    assert release(api.address.replace("127.0.0.1", "localhost")) == gradwire.__version__


@pytest.mark.skipif(not has_ipv6(), reason="needs IPv6 on loopback")
def test_ipv6_addresses_go_in_brackets(start):
    address = start(listen="[::1]:0").address
    assert address.startswith("[::1]:")
    assert with_python(address) == with_the_command_line(address) == gradwire.__version__


@each_refusal
@pytest.mark.parametrize(
    "typed",
    [
        "{port}",
        ":{port}",
        "grpc://{address}",
        "tcp://{address}",
        "HTTP://{address}",
        "{address}/",
        "{address} {address}",
        "{address};{address}",
        '"{address}"',
    ],
)
def test_what_is_no_address_is_refused_without_waiting_for_a_server(api, refusal, typed):
    message = refusal(typed.format(address=api.address, port=api.address.split(":")[1]))
    assert "HOST:PORT" in message


def test_the_command_lines_values_in_other_spellings(api):
    for _ in range(10):
        api.push({"w": [1.0]}, keep_versions=10)
    pull = ["pull", "m", "out.safetensors.index.json", "--server", api.address]
    assert "version 10 " in cli(*pull, "--version=010", "--max-file-size=1.5 gb")
    flags = ["--model=MLP", "--compression=FP16", "--scenario=Pull", "--workers=1", "--steps=1"]
    assert json.loads(cli("bench", "--json", "--server", api.address, *flags))["ms"] > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("pull m out.safetensors --max-file-size=5", "such as 8GiB"),
        ("pull m out.safetensors --version=latest", "number"),
        ("pull m .", ".safetensors"),
        ("bench --compression=float16", "fp16"),
        ("bench --scenario=queue --item-bytes=4GiB", "1073741824"),
    ],
)
def test_a_command_line_value_that_cannot_be_followed(api, arguments, words):
    api.push({"w": [1.0]})
    assert words in cli_refusal(*arguments.split(), "--server", api.address)
    assert os.listdir() == []


@pytest.fixture
def index():
    """The text of an index of two files, which are there."""
    names = {"a": "part 1.safetensors", "é": "part 2.safetensors"}
    for value, (tensor, name) in enumerate(names.items()):
        save_file({tensor: torch.tensor(value)}, name)
    return json.dumps({"weight_map": names}, indent=2, ensure_ascii=False) + "\n"


@pytest.mark.parametrize("saved", SAVED_AS)
def test_an_index_as_editors_save_it(api, index, saved):
    Path("model.safetensors.index.json").write_bytes(SAVED_AS[saved](index))
    cli("push", "m", "./", "--server", api.address)
    assert api.pull().tensors == {"a": 0, "é": 1}


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda text: text.encode("utf-16"), "save it as UTF-8"),
        (lambda text: text.encode("cp1252"), "line 4"),
        (lambda text: text.replace('"\n', '",\n').encode(), "line 5"),
    ],
    ids=["utf-16", "windows-1252", "a trailing comma"],
)
def test_an_index_that_cannot_be_read_says_where(api, index, save, words):
    Path("model.safetensors.index.json").write_bytes(save(index))
    message = cli_refusal("push", "m", ".", "--server", api.address)
    assert ("index.json" in message, words in message) == (True, True), message


def test_pythons_strings_in_other_spellings(api):
    with gradwire.connect(api.address, worker=3, connect_timeout="50") as client:
        client.push("m", {"w": torch.tensor([1 + 2**-12])})
        assert client.pull("m", compression="FP16").tensors["w"] == 1
        assert client.all_reduce("typed", {"x": 1.0}, workers=1.0).workers == ["3"]
        for call, words in [
            (lambda: client.pull("m", compression="float16"), "'fp16'"),
            (lambda: client.pull("m", wait="5s"), "wait must be one number"),
            (lambda: client.pull("m\n"), r'"m\\n" is not a valid model name'),
            (lambda: client.all_reduce("typed", {}, workers="4"), "workers cannot be '4'"),
            (lambda: gradwire.connect(api.address, stream_window="8MiB"), "stream_window"),
            (lambda: gradwire.connect(("127.0.0.1", 1)), "HOST:PORT"),
        ]:
            with pytest.raises(gradwire.InvalidArgumentError, match=words):
                call()


@pytest.mark.parametrize(
    "setting",
    [
        'MEMORY_LIMIT="64MiB"',
        "MEMORY_LIMIT=1,5G",
        "MAX_MODELS=1,000",
        "LOG_FORMAT=jsonl",
        "INSECURE=maybe",
    ],
)
def test_a_bad_variable_is_refused_by_name(setting):
    name, value = f"GRADWIRE_{setting}".split("=")
    result = run("gradwire-server", "--listen=127.0.0.1:0", env={**os.environ, name: value})
    assert result.returncode != 0
    assert name in result.stderr or name[9:].lower().replace("_", "-") in result.stderr
