"""Renders docker/chart, and runs its containers' commands as processes. No cluster takes part."""

import contextlib
import functools
import http.client
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from support.server import ROOT, Server, run

CHART = ROOT / "docker/chart"
# The chart has no default for these.
LEAST = {"image": "gradwire:test", "security": {"insecure": True}}
FLAGS = {
    "memory-limit": 3 * 2**30,
    "table-memory": "1.5GiB",
    "threads": 1,
    "idle-timeout": 1_000_000,
    "keepalive": 7.5,
    "stream-window": "16MiB",
    "max-models": 1_000_000,
    "max-groups": 1_000_000,
    "max-tables": 1_000_000,
    "max-streams": 1_000_000,
    "max-tensors": 1_000_000_000,
    "checkpoint-seconds": 0,
    "checkpoint-rounds": 1_000_000,
    "keep-checkpoints": 2,
    "lazy-pushes": False,
    "public-metrics": True,
    "log-format": "json",
    "log-level": "info",
}
CASES = {
    "default": {},
    "secure": {
        "shards": 1,
        "flags": FLAGS,
        "security": {"tokenSecret": "tokens", "tlsSecret": "server", "clientCaSecret": "ca"},
        "workers": {
            "enabled": True,
            "tokenSecret": "worker",
            "caSecret": "ca",
            "clientCertSecret": "client",
        },
    },
    "gpu": {
        "shards": 12,
        "antiAffinity": "preferred",
        "security": {"tlsSecret": "server", "insecure": True},
        "gpu": {"enabled": True, "runtimeClassName": "nvidia"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "workers": {
            "enabled": True,
            "count": 8,
            "image": "trainer:1",
            "resources": {"limits": {"nvidia.com/gpu": 1}},
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        },
    },
}
each_case = pytest.mark.parametrize("case", CASES)


def helm(*arguments, values):
    return subprocess.run(
        ["helm", *arguments, CHART, "--namespace=ml", "--values=-"],
        input=json.dumps(LEAST | values),
        env={**os.environ, "KUBECONFIG": os.devnull},
        capture_output=True,
        text=True,
        timeout=60,
    )


def output(*arguments, values):
    result = helm(*arguments, values=values)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def by_kind(text):
    return {document["kind"]: document for document in yaml.safe_load_all(text)}


@functools.cache
def rendered(case):
    return by_kind(output("template", "ps", values=CASES[case]))


def pod(workload):
    return workload["spec"]["template"]["spec"]


def container(workload):
    (only,) = pod(workload)["containers"]
    return only


def workloads(case):
    return [item for kind, item in rendered(case).items() if kind != "Service"]


def selects(selector, workload):
    return selector.items() <= workload["spec"]["template"]["metadata"]["labels"].items()


@each_case
def test_lint(case):
    output("lint", "--strict", values=CASES[case])


def test_by_default_there_are_only_shards_on_the_cpu():
    assert set(rendered("default")) == {"Service", "StatefulSet"}
    server = container(rendered("default")["StatefulSet"])
    assert {"--device=cpu", "--insecure"} <= set(server["args"])
    assert set(server["resources"]["limits"]) == {"cpu", "memory"}


@each_case
def test_selectors_match_the_shards_and_no_worker(case):
    shards, service = rendered(case)["StatefulSet"], rendered(case)["Service"]
    ((rule, [term]),) = pod(shards)["affinity"]["podAntiAffinity"].items()
    assert rule.startswith(CASES[case].get("antiAffinity", "required"))
    for selector in (
        service["spec"]["selector"],
        shards["spec"]["selector"]["matchLabels"],
        term.get("podAffinityTerm", term)["labelSelector"]["matchLabels"],
    ):
        assert [item for item in workloads(case) if selects(selector, item)] == [shards]
    assert service["spec"]["clusterIP"] == "None"
    assert shards["spec"]["serviceName"] == service["metadata"]["name"]
    # A headless Service maps no ports.
    assert {port["targetPort"]: port["port"] for port in service["spec"]["ports"]} == {
        port["name"]: port["containerPort"] for port in container(shards)["ports"]
    }


def test_the_address_list_is_the_pods_names_in_order():
    shards, job = rendered("gpu")["StatefulSet"], rendered("gpu")["Job"]
    name, service = shards["metadata"]["name"], shards["spec"]["serviceName"]
    domain = f"{service}.{shards['metadata']['namespace']}.svc.cluster.local"
    assert shards["spec"]["replicas"] == 12
    addresses = ",".join(f"{name}-{index}.{domain}:50051" for index in range(12))
    assert {"name": "GRADWIRE_SERVER", "value": addresses} in container(job)["env"]
    release = output("install", "ps", "--dry-run=client", "--output=json", values=CASES["gpu"])
    notes = json.loads(release)["info"]["notes"]
    assert {f"GRADWIRE_SERVER={addresses}", f"*.{domain}"} <= set(notes.split())
    assert "anyone who reaches a shard can read" in notes


@each_case
def test_mounts_have_volumes_and_pods_have_no_privileges(case):
    for workload in workloads(case):
        spec, process = pod(workload), container(workload)
        claims = [claim["metadata"] for claim in workload["spec"].get("volumeClaimTemplates", [])]
        assert sorted(mount["name"] for mount in process["volumeMounts"]) == sorted(
            volume["name"] for volume in spec.get("volumes", []) + claims
        )
        assert spec["enableServiceLinks"] is False
        assert spec["securityContext"]["runAsNonRoot"]
        assert process["securityContext"]["readOnlyRootFilesystem"]
        user = "USER {runAsUser}:{fsGroup}\n".format(**spec["securityContext"])
        assert user in (ROOT / "docker/Dockerfile").read_text()


def test_a_gpu_is_asked_for_and_used():
    shards = rendered("gpu")["StatefulSet"]
    assert "--device=cuda" in container(shards)["args"]
    limits = container(shards)["resources"]["limits"]
    assert limits == {"cpu": 4, "memory": "8Gi", "nvidia.com/gpu": 1}
    assert pod(shards)["runtimeClassName"] == "nvidia"
    assert pod(shards)["tolerations"] == CASES["gpu"]["tolerations"]


def test_workers_run_at_once_from_their_own_image_without_the_servers_key():
    job = rendered("gpu")["Job"]
    assert job["spec"]["completionMode"] == "Indexed"
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == 8
    assert container(job)["image"] == "trainer:1"
    assert "command" not in container(job)
    (secret,) = (volume["secret"] for volume in pod(job)["volumes"] if "secret" in volume)
    assert (secret["secretName"], [item["key"] for item in secret["items"]]) == (
        "server",
        ["ca.crt"],
    )


def test_strings_stay_strings():
    words = ["true", "no", "null", "010", "1.10", "", "a: b # c", "{{ x }}", "'\"\\", "two\nlines"]
    labels = {f"key{index}": word for index, word in enumerate(words)}
    env = [{"name": name, "value": word} for name, word in labels.items()]
    values = {
        "image": "1.10",
        "imagePullSecrets": ["123"],
        "security": {"tokenSecret": "123", "insecure": True},
        "storage": {"className": "off"},
        "podAnnotations": labels,
        "nodeSelector": labels,
        "workers": {"enabled": True, "tokenSecret": "null", "command": words, "env": env},
    }
    found = by_kind(output("template", "yes", values=values))
    shards, worker = found["StatefulSet"], container(found["Job"])
    assert shards["metadata"]["name"] == shards["spec"]["serviceName"] == "yes"
    assert found["Service"]["metadata"]["name"] == "yes"
    assert found["Service"]["spec"]["selector"]["app.kubernetes.io/instance"] == "yes"
    assert container(shards)["image"] == worker["image"] == "1.10"
    assert pod(shards)["imagePullSecrets"] == [{"name": "123"}]
    assert pod(shards)["volumes"][0]["secret"]["secretName"] == "123"
    assert shards["spec"]["volumeClaimTemplates"][0]["spec"]["storageClassName"] == "off"
    assert shards["spec"]["template"]["metadata"]["annotations"] == labels
    assert pod(shards)["nodeSelector"] == labels
    assert worker["command"] == words
    assert worker["env"][-len(env) :] == env
    assert pod(found["Job"])["volumes"][-1]["secret"]["secretName"] == "null"
    assert all(isinstance(variable.get("value", ""), str) for variable in worker["env"])


def test_large_numbers_are_written_in_full():
    values = {
        "flags": FLAGS,
        "resources": {"limits": {"memory": 2**35}},
        "storage": {"size": 2**40},
        "startSeconds": 4_000_001,
        "stopSeconds": 1_000_000,
        "workers": {"enabled": True, "retries": 1_000_000},
    }
    text = output("template", "ps", values=values)
    assert not re.search(r"\de\+\d", text)
    shards = by_kind(text)["StatefulSet"]
    server = container(shards)
    assert {"--max-tensors=1000000000", "--keepalive=7.5"} <= set(server["args"])
    assert server["resources"]["limits"]["memory"] == 2**35
    assert pod(shards)["terminationGracePeriodSeconds"] == 1_000_000
    probe = server["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] == 4_000_002


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"security": {}}, "set security.tokenSecret and security.tlsSecret"),
        ({"security": {"insecure": "false"}}, "/security/insecure"),
        ({"security": {"insecure": True, "tlsSecret": "a", "tokenSecret": "a"}}, "set it to false"),
        ({"security": {"tlsSecret": "a"}}, "set security.tokenSecret and security.tlsSecret"),
        ({"security": {"tokenSecret": "a"}}, "set security.tokenSecret and security.tlsSecret"),
        ({"security": {"tokenSecret": "a", "clientCaSecret": "a"}}, "set security.tlsSecret too"),
        ({"security": {"tokenSecret": "a", "tlsSecrets": "a"}}, "'tlsSecrets' not allowed"),
        (
            {"security": {"tokenSecret": "a", "tlsSecret": "a"}, "workers": {"enabled": True}},
            "workers.tokenSecret",
        ),
        (
            {"security": {"tlsSecret": "a", "clientCaSecret": "a"}, "workers": {"enabled": True}},
            "set workers.clientCertSecret",
        ),
        ({"workers": {"enabled": True, "count": 3}}, "rounds of four"),
        ({"workers": {"command": ["train", 1]}}, "/workers/command/1"),
        ({"image": ""}, "build docker/Dockerfile"),
        ({"shard": 3}, "'shard' not allowed"),
        ({"shards": 0}, "/shards"),
        ({"shards": 257}, "/shards"),
        ({"flags": {"checkpoint-second": 1}}, "'checkpoint-second' not allowed"),
        ({"flags": {"insecure": True}}, "'insecure' not allowed"),
        ({"resources": {"limits": {"memory": "8GB"}}}, "/resources/limits/memory"),
        ({"resources": {"limits": {"memory": None}}}, "missing property 'memory'"),
    ],
)
def test_bad_values_are_refused(values, advice):
    result = helm("template", "ps", values=values)
    assert result.returncode != 0
    assert advice in result.stderr


@pytest.mark.parametrize("release", ["1st", "a.b", "a" * 51])
def test_a_release_name_that_would_break_the_pods_names_is_refused(release):
    assert "the release's name" in helm("template", release, values={}).stderr


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    """A folder for each Secret, with a file for each key."""
    root = tmp_path_factory.mktemp("secrets")
    for name in "ca", "server", "client", "tokens", "worker":
        (root / name).mkdir()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    commands = [f"{request} -subj /CN=ca -keyout ca.key -out ca/ca.crt"] + [
        f"{request} -subj /CN={end} -keyout {end}/tls.key -out {end}/tls.crt"
        " -CA ca/ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
        for end in ("server", "client")
    ]
    for command in commands:
        subprocess.run(command.split(), cwd=root, check=True, capture_output=True)
    for path in "tokens/tokens", "worker/token":
        (root / path).write_text("t" * 32 + "\n")
    return root


def mount(workload, root, secrets):
    """Lays a pod's volumes out under `root`, and returns a function that moves paths there."""
    volumes = {volume["name"]: volume for volume in pod(workload).get("volumes", [])}
    mounts = container(workload)["volumeMounts"]
    for point in mounts:
        (folder := root / point["mountPath"][1:]).mkdir(parents=True)
        if secret := volumes.get(point["name"], {}).get("secret"):
            for item in secret["items"]:
                shutil.copy(secrets / secret["secretName"] / item["key"], folder / item["path"])

    def move(text):
        flag, slash, path = text.partition("/")
        if not slash:
            return text
        assert any(f"/{path}/".startswith(point["mountPath"] + "/") for point in mounts), text
        return f"{flag}{root}/{path}"

    return move


def environment(workload, move, index=0):
    def value(variable):
        match variable:
            case {"value": text}:
                return move(text)
        assert "job-completion-index" in variable["valueFrom"]["fieldRef"]["fieldPath"]
        return str(index)

    return {variable["name"]: value(variable) for variable in container(workload).get("env", [])}


@contextlib.contextmanager
def shard(case, root, secrets):
    """A server with the rendered arguments and environment, which has passed its probes."""
    shards = rendered(case)["StatefulSet"]
    spec, move = container(shards), mount(shards, root, secrets)
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
    flags = [move(argument) for argument in spec["args"]]
    flags.remove(f"--listen=0.0.0.0:{ports['grpc']}")
    flags.remove(f"--http-listen=0.0.0.0:{ports['http']}")
    server = Server(*flags, "--http-listen=127.0.0.1:0", env=environment(shards, move))
    try:
        address = server.http_address
        for probe in "startupProbe", "readinessProbe", "livenessProbe":
            assert spec[probe]["httpGet"]["port"] == "http"
            with contextlib.closing(http.client.HTTPConnection(address, timeout=20)) as connection:
                connection.request("GET", spec[probe]["httpGet"]["path"])
                assert connection.getresponse().status == 200
        yield server
    finally:
        server.stop()


def test_the_default_shard_starts_with_its_state_on_the_volume(tmp_path, secrets):
    with shard("default", tmp_path, secrets):
        assert (tmp_path / "state/gradwire.json").exists()


def test_the_example_workers_train_on_secure_shards_that_have_every_flag(tmp_path, secrets):
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(FLAGS) == set(schema["properties"]["flags"]["properties"])
    job = rendered("secure")["Job"]
    move = mount(job, tmp_path / "worker", secrets)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(shard("secure", tmp_path / name, secrets)) for name in "ab"]

        def launch(command, index=0, **changes):
            env = environment(job, move, index)
            env |= {"GRADWIRE_SERVER": ",".join(each.address for each in servers), **changes}
            words = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], word) for word in command]
            return run(*words, env={**os.environ, **env})

        count = job["spec"]["parallelism"]
        with ThreadPoolExecutor(count) as pool:
            for worker in pool.map(launch, [container(job)["command"]] * count, range(count)):
                assert worker.returncode == 0, worker.stderr
        assert (
            "needs a token" in launch(["gradwire", "status"], GRADWIRE_CLIENT_TOKEN_FILE="").stderr
        )
    assert list(tmp_path.glob("b/state/models/*@1of2/*/weights.safetensors"))
