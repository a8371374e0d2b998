import json
import os
import shutil
import subprocess
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode
from support.metrics import get
from support.server import BIN, Server, eventually, rewrite, run
from support.stubs import background
from support.training import counter

import gradwire
from gradwire.v1 import admin_pb2, data_pb2, reduce_pb2, transport_pb2, weights_pb2

WRITER, READER = "w" * 20 + "+/=", "r" * 20
METHODS = [
    f"/{service.full_name}/{method.name}"
    for module in (admin_pb2, data_pb2, reduce_pb2, transport_pb2, weights_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
READING = (
    "GetStatus GetTable ListTables Sample History GetOptimizerState GetWrites Pull Watch ListModels"
    " GetActivity ListCheckpoints GetIdentity ShareMemory Stripe GetShare"
)


@pytest.fixture
def tokens(tmp_path):
    # As Notepad saves it.
    (path := tmp_path / "tokens").write_text(
        f"\ufeff# ours\r\n\r\n{WRITER}\r\n  {READER}\tRead-Only # Ann's"
    )
    return path


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pem")

    def issue(name, *signer):
        key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        key += " -addext subjectAltName=IP:127.0.0.1,DNS:gradwire.test"
        command = f"openssl req -x509 {key} -subj /CN={name} -keyout {name}.key -out {name}.crt"
        subprocess.run([*command.split(), *signer], cwd=folder, check=True, capture_output=True)

    for authority in "ca", "other-ca":
        issue(authority)
        for end in "server", "client":
            issue(f"{authority}-{end}", "-CA", f"{authority}.crt", "-CAkey", f"{authority}.key")
    return folder


def code_of(api, method, token):
    headers = [("authorization", f"Bearer {token}")] if token is not None else []
    call = api.channel.stream_stream(method)(iter([b""]), metadata=headers, timeout=20)
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code()
    return StatusCode.OK


def test_every_call_but_health_checks_its_token_and_none_is_logged(start, tokens):
    api = start(f"--token-file={tokens}", "--log-level=debug")
    denied = {StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED}
    for method in METHODS:
        for wrong in None, "", WRITER[:-1], WRITER + "x":
            assert code_of(api, method, wrong) == StatusCode.UNAUTHENTICATED, method
        assert code_of(api, method, WRITER) not in denied, method
        reads = method.split("/")[-1] in READING.split()
        assert (code_of(api, method, READER) == StatusCode.PERMISSION_DENIED) != reads, method
    assert code_of(api, "/grpc.health.v1.Health/Check", None) == StatusCode.OK
    grpcurl = ["grpcurl", "-plaintext", api.address, "list"]
    refused = subprocess.run(grpcurl, capture_output=True, text=True)
    assert (refused.stdout, "needs a token" in refused.stderr) == ("", True)
    assert b"gradwire.v1.Data" in subprocess.check_output(
        [grpcurl[0], "-H", f"authorization: Bearer {READER}", *grpcurl[1:]]
    )
    assert WRITER[:10] not in api.server.log()
    assert READER[:10] not in api.server.log()


def test_both_clients_send_tokens_and_the_file_is_reloaded(start, tokens):
    api = start(f"--token-file={tokens}")
    assert (
        gradwire.connect(api.address, token=WRITER + "\n").push("m", {"w": [0.0] * 2**19}).accepted
    )
    with pytest.raises(gradwire.AccessError, match="GRADWIRE_TOKEN"):
        gradwire.connect(api.address)
    with pytest.raises(gradwire.AccessError, match="read-only"):
        gradwire.connect(api.address, token=READER).delete_model("m")
    as_reader = {"env": {**os.environ, "GRADWIRE_TOKEN": READER}}
    assert "needs a token" in run("gradwire", "status", "--server", api.address).stderr
    assert run("gradwire", "status", "--server", api.address, **as_reader).returncode == 0
    rewrite(tokens, "new\n")
    eventually(lambda: code_of(api, METHODS[0], "new") == StatusCode.OK)
    assert code_of(api, METHODS[0], WRITER) == StatusCode.UNAUTHENTICATED
    rewrite(tokens, "secret read-onyl\n")
    eventually(lambda: "line 1 of --token-file" in api.server.log())
    assert code_of(api, METHODS[0], "new") == StatusCode.OK
    assert "secret" not in api.server.log()


@pytest.mark.parametrize("remaining", ["other\n", f"# {WRITER}\n", "", f"{WRITER} read-onyl", None])
def test_revoking_a_token_ends_its_open_calls(start, tokens, remaining):
    api = start(f"--token-file={tokens}")
    client = gradwire.connect(api.address, token=WRITER)
    _, optimizer = counter(client)
    optimizer.step()
    waiting = background(client.pull, "m", have=optimizer.version, wait=50)
    tokens.unlink() if remaining is None else rewrite(tokens, remaining)
    with pytest.raises(gradwire.AccessError):
        waiting.result()
    with pytest.raises(gradwire.AccessError):
        optimizer.step()


@pytest.mark.parametrize(
    "lines", ["t read-only\nt", "t\nt read-only", "t # read-only", "t,read-only", "t:READ_ONLY"]
)
def test_no_line_that_says_read_only_grants_writing(start, tmp_path, lines):
    (tmp_path / "tokens").write_text(lines)
    api = start(f"--token-file={tmp_path / 'tokens'}")
    assert (
        code_of(api, "/gradwire.v1.Weights/Push", lines.split()[0]) == StatusCode.PERMISSION_DENIED
    )


def test_a_run_outlasts_a_rotation_of_its_token_and_of_every_certificate(
    pem, tmp_path, monkeypatch
):
    def install(authority):
        for name in "-server.crt", "-server.key", "-client.crt", "-client.key", ".crt":
            shutil.copy(pem / f"{authority}{name}", f"own{name}")
        Path("token").write_text(f"\ufeff{authority}\r\n")

    monkeypatch.chdir(tmp_path)
    install("ca")
    flags = ["--tls-cert=own-server.crt", "--tls-key=own-server.key", "--tls-client-ca=own.crt"]
    server = Server(*flags, "--token-file=token", "--state-dir=state")
    tls = gradwire.Tls("own.crt", "own-client.crt", "own-client.key")
    model, optimizer = counter(gradwire.connect(server.address, tls=tls, token_file="token"))
    command = "history m --follow --json --token-file token --tls-ca own.crt"
    command += " --client-cert own-client.crt --client-key own-client.key"
    with subprocess.Popen(
        [BIN / "gradwire", *command.split(), "--server", server.address], stdout=subprocess.PIPE
    ) as follower:
        try:
            for number in 1, 2, 3:
                if number == 2:
                    rewrite("token", "second")
                    eventually(lambda log=server.log: log().count("tokens are in force") == 2)
                if number == 3:
                    server.stop()
                    install("other-ca")
                    server = Server(
                        *flags, "--token-file=token", "--state-dir=state", listen=server.address
                    )
                optimizer.step()
                assert json.loads(follower.stdout.readline())["number"] == model["w"] == number
        finally:
            follower.kill()
            server.stop()


@pytest.mark.parametrize(("flags", "code"), [([], 404), (["--public-metrics"], 200)])
def test_beyond_loopback_only_health_is_open(start, flags, code):
    server = start("--http-listen=0.0.0.0:0", *flags).server
    assert (get(server, "/healthz")[0], get(server, "/metrics")[0]) == (200, code)


def connects(address, tls, seconds=1):
    try:
        return (
            gradwire.connect(address, tls=tls, connect_timeout=seconds)
            .push("m", {"w": [1]})
            .accepted
        )
    except gradwire.UnavailableError:
        return False


def test_tls_is_verified_and_its_certificate_is_reloaded(start, pem, tmp_path):
    def install(name):
        for kind in "crt", "key":
            shutil.copy(pem / f"{name}-server.{kind}", tmp_path / kind)

    install("ca")
    address = start(f"--tls-cert={tmp_path / 'crt'}", f"--tls-key={tmp_path / 'key'}").address
    earlier = gradwire.connect(
        address, tls=gradwire.Tls(pem / "ca.crt", server_name="gradwire.test")
    )
    wrong = [False, pem / "other-ca.crt", gradwire.Tls(pem / "ca.crt", server_name="other.test")]
    assert not any(connects(address, tls) for tls in wrong)
    assert (
        run("gradwire", "status", "--server", address, "--tls-ca", pem / "ca.crt").returncode == 0
    )
    install("other-ca")
    eventually(lambda: connects(address, pem / "other-ca.crt"))
    assert earlier.pull("m").tensors["w"] == 1


def test_mutual_tls_takes_only_its_own_clients(start, pem):
    files = {"cert": "ca-server.crt", "key": "ca-server.key", "client-ca": "ca.crt"}
    address = start(*(f"--tls-{flag}={pem / name}" for flag, name in files.items())).address
    ours, theirs = (
        gradwire.Tls(pem / "ca.crt", pem / f"{ca}-client.crt", pem / f"{ca}-client.key")
        for ca in ("ca", "other-ca")
    )
    assert connects(address, ours, seconds=60)
    assert not any(connects(address, tls) for tls in (theirs, ours.ca))
    status = ["gradwire", "status", "--server", address, "--tls-ca", ours.ca]
    assert run(*status, "--client-cert", ours.cert, "--client-key", ours.key).returncode == 0
    assert "agree on TLS" in run(*status).stderr


def test_an_unsafe_or_unusable_start_is_refused(pem, tmp_path):
    (tmp_path / "empty").write_text("# none\n")
    (tmp_path / "utf16").write_text("token\n", encoding="utf-16")
    cert = f"--tls-cert={pem / 'ca-server.crt'}"
    for words, flags in {
        "--insecure": ["--listen=0.0.0.0:0"],
        "has no token": [f"--token-file={tmp_path / 'empty'}"],
        "save it as UTF-8": [f"--token-file={tmp_path / 'utf16'}"],
        "No such file": [f"--token-file={tmp_path / 'none'}"],
        "requires --tls-key": [cert],
        "that certificate's key": [cert, f"--tls-key={pem / 'ca.key'}"],
    }.items():
        result = run(
            "gradwire-server", *flags, env={**os.environ, "GRADWIRE_LISTEN": "127.0.0.1:0"}
        )
        assert (result.returncode != 0, words in result.stderr) == (True, True), result.stderr
    (tmp_path / "tokens").write_text("token")
    tls, token = (
        [cert, f"--tls-key={pem / 'ca-server.key'}"],
        [f"--token-file={tmp_path / 'tokens'}"],
    )
    for half in tls, token:
        assert "--insecure" in run("gradwire-server", "--listen=0.0.0.0:0", *half).stderr
    for enough in token, [f"--tls-client-ca={pem / 'ca.crt'}"]:
        Server(*tls, *enough, listen="0.0.0.0:0").stop()
    Server(listen="0.0.0.0:0", env={"GRADWIRE_INSECURE": "true"}).stop()
