"""Installs, upgrades and uninstalls docker/chart on a real Kubernetes API server."""

import json
import shutil
import time
import uuid

import pytest
import yaml
from integration.docs.manual import find
from support.server import ROOT, eventually
from support.venvs import check

from .test_chart import CASES, CHART, LEAST

pytestmark = pytest.mark.long
RELEASED = "601024d"
RESTRICTED = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
WORKERS = {"workers": {"enabled": True}}


class Namespace:
    """A namespace that enforces the restricted Pod Security level."""

    def __init__(self, variables, name):
        self.variables, self.name = variables, name

    def restrict(self):
        self.kubectl("label", "namespace", self.name, *RESTRICTED)
        self.kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=120s")

    def kubectl(self, *arguments, text=None):
        flags = f"--namespace={self.name}", "--warnings-as-errors"
        return check("kubectl", *flags, *arguments, input=text, env=self.variables)

    def create(self, version, kind, metadata, **fields):
        manifest = {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}
        self.kubectl("apply", "--filename=-", text=json.dumps(manifest))

    def helm(self, verb, values, release="ps", chart=CHART):
        command = "helm", verb, release, chart, f"--namespace={self.name}", "--values=-"
        return check(*command, input=json.dumps(LEAST | values), env=self.variables)

    def uninstall(self, release="ps"):
        check("helm", "uninstall", release, f"--namespace={self.name}", env=self.variables)
        self.once("services,statefulsets,jobs,pods", lambda found: not found)

    def get(self, kinds):
        items = json.loads(self.kubectl("get", kinds, "--output=json"))["items"]
        return {item["metadata"]["name"]: item for item in items}

    def once(self, kinds, condition):
        """The objects of those kinds by name, once they meet the condition."""

        def attempt():
            time.sleep(0.5)
            return [found] if condition(found := self.get(kinds)) else None

        return eventually(attempt, seconds=120)[0]

    def pods(self, count):
        return self.once("pods", lambda found: len(found) == count)


@pytest.fixture
def space(control_plane):
    space = Namespace(control_plane, f"test-{uuid.uuid4().hex[:8]}")
    space.kubectl("create", "namespace", space.name)
    space.restrict()
    return space


def container(pod):
    return pod["spec"]["containers"][0]


def uids(found):
    return {name: item["metadata"]["uid"] for name, item in found.items()}


def test_the_namespace_refuses_a_pod_that_is_not_restricted(space):
    with pytest.raises(AssertionError, match='violates PodSecurity "restricted'):
        space.kubectl("run", "plain", "--image=gradwire:test")


@pytest.mark.parametrize("case", CASES)
def test_every_pod_is_admitted_and_the_claims_outlast_the_release(space, case):
    # The longest name that the chart allows.
    values, release = CASES[case], "p" * 50
    space.create("node.k8s.io/v1", "RuntimeClass", {"name": "nvidia"}, handler="nvidia")
    rendered = space.helm("template", values, release)
    space.kubectl("apply", "--dry-run=server", "--validate=strict", "--filename=-", text=rendered)
    space.helm("install", values, release)
    shards = values.get("shards", 2)
    workers = values["workers"].get("count", 4) if "workers" in values else 0
    space.pods(shards + workers)
    space.helm("upgrade", values | {"stopSeconds": 60}, release)
    pod = space.get("statefulsets")[release]["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] == 60
    space.uninstall(release)
    assert set(space.get("pvc")) == {f"state-{release}-{index}" for index in range(shards)}


def test_the_manuals_commands_give_pods_with_the_printed_names(control_plane, tmp_path):
    install, printed, workers = (
        find("docs/kubernetes.md", words).text
        for words in ("helm install", "GRADWIRE_SERVER=", "workers:")
    )
    (tmp_path / "docker").symlink_to(ROOT / "docker")
    for name in "tls.crt", "tls.key", "ca.crt":
        (tmp_path / name).write_text("No container reads this.")
    script = "docker() { :; }\n" + install
    assert printed in check("bash", "-ec", script, cwd=tmp_path, env=control_plane)
    (space := Namespace(control_plane, "ml")).restrict()
    upgrade = "helm upgrade ps docker/chart -n ml --reuse-values --values=-"
    check(*upgrade.split(), input=workers, cwd=tmp_path, env=control_plane)
    pods = [pod["spec"] for pod in space.pods(2 + 8).values()]
    (service,) = space.get("services")
    names = [
        f"{pod['hostname']}.{pod['subdomain']}.ml.svc.cluster.local:50051"
        for pod in pods
        if pod.get("subdomain") == service
    ]
    assert printed == f"GRADWIRE_SERVER={','.join(names)}\n"
    command = yaml.safe_load(workers)["workers"]["command"]
    assert sum(pod["containers"][0].get("command") == command for pod in pods) == 8
    stored = space.get("secrets")
    mounted = [v["secret"] for pod in pods for v in pod["volumes"] if "secret" in v]
    assert len(mounted) == 2 * len(pods)
    for secret in mounted:
        assert {item["key"] for item in secret["items"]} <= set(
            stored[secret["secretName"]]["data"]
        )


def test_an_upgrade_replaces_one_shard_and_waits_until_it_is_ready(space):
    def has_flag(pod):
        return pod and "--threads=1" in container(pod)["args"]

    def report_ready(name):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        patch = json.dumps({"status": status})
        space.kubectl("patch", "pod", name, "--subresource=status", f"--patch={patch}")

    space.helm("install", {})
    for name in space.pods(2):
        report_ready(name)
    space.helm("upgrade", {"flags": {"threads": 1}})
    assert not has_flag(space.once("pods", lambda pods: has_flag(pods.get("ps-1")))["ps-0"])
    report_ready("ps-1")
    space.once("pods", lambda pods: has_flag(pods.get("ps-0")))


def test_the_job_and_the_storage_cannot_change_and_a_new_release_resumes(space):
    space.helm("install", WORKERS)
    space.pods(2 + 4)
    with pytest.raises(AssertionError, match="field is immutable"):
        space.helm("upgrade", WORKERS | {"shards": 3})
    assert space.get("statefulsets")["ps"]["spec"]["replicas"] == 3
    space.kubectl("delete", "job", "ps-worker")
    space.helm("upgrade", WORKERS | {"shards": 3})
    claims = uids(space.once("pvc", lambda found: len(found) == 3))
    with pytest.raises(AssertionError, match="updates to statefulset spec"):
        space.helm("upgrade", WORKERS | {"shards": 3, "storage": {"size": "64Gi"}})
    space.uninstall()
    space.helm("install", {"shards": 3})
    space.pods(3)
    assert uids(space.get("pvc")) == claims


def test_a_release_of_the_first_chart_upgrades_as_the_changelog_says(space, tmp_path):
    check("git", "archive", f"--output={tmp_path}/chart.tar", RELEASED, "docker/chart", cwd=ROOT)
    shutil.unpack_archive(tmp_path / "chart.tar", tmp_path, filter="data")
    security, workers = {"tokenSecret": "token"}, {"enabled": True, "tokenSecret": "token"}
    space.helm(
        "install", {"security": security, "workers": workers}, chart=tmp_path / "docker/chart"
    )
    claims = uids(space.once("pvc", lambda found: len(found) == 2))
    space.kubectl("delete", "job", "ps-worker")
    source = {"secretKeyRef": {"name": "token", "key": "token"}}
    workers["env"] = [token := {"name": "GRADWIRE_TOKEN", "valueFrom": source}]
    space.helm("upgrade", {"security": security | {"insecure": True}, "workers": workers})

    def has_new_workers(pods):
        return sum(token in container(pod).get("env", []) for pod in pods.values()) == 4

    space.once("pods", has_new_workers)
    assert uids(space.get("pvc")) == claims


@pytest.mark.parametrize(("rule", "placed"), [("required", 1), ("preferred", 2)])
def test_shards_share_a_node_only_if_that_is_allowed(space, rule, placed):
    # The taint keeps other tests' pods off this node.
    name, room = space.name, {"cpu": 64, "memory": "64Gi", "pods": 8}
    taint, labels = {"key": name, "effect": "NoSchedule"}, {"kubernetes.io/hostname": name}
    node = {"spec": {"taints": [taint]}, "status": {"capacity": room, "allocatable": room}}
    space.create("v1", "Node", {"name": name, "labels": labels}, **node)
    for index in range(2):
        volume = {
            "capacity": {"storage": "32Gi"},
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"namespace": name, "name": f"state-ps-{index}"},
            "csi": {"driver": "none", "volumeHandle": f"{name}-{index}"},
        }
        space.create("v1", "PersistentVolume", {"name": f"{name}-{index}"}, spec=volume)
    space.helm("install", {"antiAffinity": rule, "tolerations": [taint]})

    def is_decided(pod):
        return "nodeName" in pod["spec"] or "anti-affinity" in json.dumps(pod["status"])

    pods = space.once("pods", lambda found: sum(map(is_decided, found.values())) == 2)
    assert sum(pod["spec"].get("nodeName") == name for pod in pods.values()) == placed
