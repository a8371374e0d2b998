"""A Kubernetes control plane on loopback. It has no kubelet, so pods exist but never run."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import time

import pytest
from support.server import eventually
from support.venvs import check

PROGRAMS = "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"
CONTROLLERS = [
    "garbage-collector",
    "job",
    "persistentvolume-binder",
    "serviceaccount",
    "statefulset",
]


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


def kubeconfig(address, certificate, token):
    cluster = {"server": f"https://{address}", "certificate-authority": str(certificate)}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """The variables under which helm and kubectl reach this control plane, and no other."""
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"not on PATH: {', '.join(missing)}")
    folder = tmp_path_factory.mktemp("cluster")
    store, peers, api = free_addresses(3)
    issue = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    issue += " -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt"
    check(*issue.split(), cwd=folder)
    token = secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "config").write_text(json.dumps(kubeconfig(api, folder / "tls.crt", token)))
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("HELM_", "KUBE", "ETCD"))}
    variables |= {"HOME": str(folder), "KUBECONFIG": str(folder / "config")}

    def is_ready():
        assert [each.args[0] for each in started if each.poll() is not None] == [], folder
        time.sleep(1)
        command = ["kubectl", "get", "--raw=/readyz"]
        return subprocess.run(command, env=variables, capture_output=True).returncode == 0

    def start(command):
        words = command.split()
        with (folder / f"{words[0]}.log").open("w") as log:
            started.append(subprocess.Popen(words, cwd=folder, env=variables, stderr=log))

    started = []
    try:
        start(
            f"etcd --listen-client-urls=http://{store} --advertise-client-urls=http://{store}"
            f" --listen-peer-urls=http://{peers} --initial-advertise-peer-urls=http://{peers}"
            f" --initial-cluster=default=http://{peers}"
        )
        start(
            f"kube-apiserver --etcd-servers=http://{store} --secure-port={api.split(':')[1]}"
            " --bind-address=127.0.0.1 --advertise-address=127.0.0.1"
            " --endpoint-reconciler-type=none --tls-cert-file=tls.crt"
            " --tls-private-key-file=tls.key --token-auth-file=tokens --authorization-mode=RBAC"
            " --service-account-issuer=test --service-account-key-file=tls.crt"
            " --service-account-signing-key-file=tls.key"
            # With no kubelet, a node would stay tainted as not ready.
            " --disable-admission-plugins=TaintNodesByCondition"
        )
        eventually(is_ready, seconds=300)
        alone = "--kubeconfig=config --secure-port=0 --leader-elect=false"
        controllers = ",".join(f"{name}-controller" for name in CONTROLLERS)
        start(f"kube-controller-manager {alone} --controllers={controllers}")
        start(f"kube-scheduler {alone}")
        yield variables
    finally:
        for process in reversed(started):
            process.kill()
            process.wait()
