"""Programs of version 0.1.0, taken from git, against the current server, clients and headers."""

import faulthandler
import json
import os
import re
import shutil
import sys

import pytest
from integration.docs.manual import FENCE
from support.server import BUILD, ROOT, run
from support.venvs import check

pytestmark = pytest.mark.long
RELEASE = "601024d"
each_client = pytest.mark.parametrize("client", ["released", "current"])

EXAMPLES = {
    "a3c --updates=50": "update 50:",
    "data_parallel --steps=100": "held-out accuracy",
    "diloco --rounds=1": "held-out loss",
    "pipeline --steps=10": "accuracy",
    "policy_gradient --updates=10": "reward",
    "replay_dqn --updates=250": "reward",
    "self_play --generations=2": "move:",
}
SUITES = {
    "manual": ["tests/docs/test_blocks.py"],
    "python": ["tests/python", "--ignore=tests/python/test_processes.py"],
    "shards": ["tests/shards"],
    "output": ["tests/integration/test_programs.py", "tests/integration/test_watching.py"],
}
# These need the release's own build or tools, or look at its private names, wording or addresses.
NOT_COMPARABLE = [
    "benchmark",
    "test_the_demo",
    "test_the_cpp_page",
    "test_the_chart_renders",
    "test_the_packages_stubs",
    "test_bad_arguments_name_the_mend",
    "test_a_round_that_waits_long",
    "test_compression_refuses_to_make_a_value_infinite",
    "test_every_type_and_odd_shape",
]
# The release's tests that fail on purpose with each client, and where CHANGELOG.md says so.
CHANGED = {"released": {"test_optimizer_state_is_averaged": "`average_optimizer_state`"}}
CHANGED["current"] = {
    "test_what_the_server_cannot_step_is_refused": "is no longer refused",
    "test_local_changes_are_followed_or_warned_of": "no longer overwritten",
    "test_a_sparse_gradient_and_a_taken_name": "Sparse gradients",
    "test_state_that_does_not_fit_changes_nothing": "no longer raises `ConflictError`",
    "test_ties_travel_once": "behaves like `load_state_dict`",
    "complex128": "Complex parameters",
    "test_nothing_of_a_round_that_timed_out": "a call with other values is the next step",
    "test_after_a_shard_crashes_readers_are_refused": "`PARTIAL`, not `STALE`",
}
# Prints each public name of the package, and of its classes, with its keywords.
NAMES = """
import gradwire, inspect, json
found = {name: getattr(gradwire, name) for name in gradwire.__all__}
for name, value in list(found.items()):
    if inspect.isclass(value):
        members = [*dir(value), *getattr(value, "__annotations__", ())]
        found |= {f"{name}.{m}": getattr(value, m, None) for m in members if m[0] != "_"}
names = list(found)
for name, value in found.items():
    for p in inspect.signature(value).parameters.values() if inspect.isfunction(value) else ():
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            names.append(f"{name}({p.name}=)")
print(json.dumps(names))
"""


@pytest.fixture
def release(tmp_path):
    # A suite may take longer than pytest allows a test that hangs.
    faulthandler.cancel_dump_traceback_later()
    check("git", "archive", f"--output={tmp_path}/release.tar", RELEASE, cwd=ROOT)
    shutil.unpack_archive(tmp_path / "release.tar", tmp_path / "release", filter="data")
    return tmp_path / "release"


def python(release, client, *arguments):
    package = release / "client/python"
    if client == "current" and not package.is_symlink():
        shutil.rmtree(package)
        package.symlink_to(ROOT / "client/python")
    variables = {"PYTHONPATH": str(package), "GRADWIRE_TEST_BUILD": str(BUILD)}
    variables = os.environ | variables | {"OMP_NUM_THREADS": "1"}
    # Each example then starts its own server.
    variables.pop("GRADWIRE_SERVER", None)
    return check(sys.executable, *arguments, cwd=release, env=variables, timeout=1800)


@each_client
@pytest.mark.parametrize("command", EXAMPLES)
def test_its_python_example_runs_to_the_end(release, client, command):
    name, flag = command.split()
    assert EXAMPLES[command] in python(release, client, f"client/examples/python/{name}.py", flag)


@each_client
@pytest.mark.parametrize("suite", SUITES)
def test_its_own_tests_pass(release, client, suite):
    left_out = " or ".join([*NOT_COMPARABLE, *CHANGED[client]])
    flags = "-q", "--tb=short", f"--basetemp={release}/tmp", "-k", f"not ({left_out})"
    assert " passed" in python(release, client, "-m", "pytest", *flags, *SUITES[suite])


def test_the_changelog_has_each_change():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    changes = [*CHANGED["released"].values(), *CHANGED["current"].values()]
    assert [words for words in changes if words not in changelog] == []


def test_its_python_names_and_keywords_remain(release):
    old, new = (json.loads(python(release, each, "-c", NAMES)) for each in ("released", "current"))
    assert "Client.pull(into=)" in old
    assert set(old) - set(new) == set()


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]+", text))


def test_its_flags_and_commands_remain(release):
    documented = flags_in((release / "docs/server.md").read_text().partition("## Flags")[2])
    assert documented - flags_in(run("gradwire-server", "--help").stdout) == set()
    source = (release / "client/cli/main.cc").read_text()
    commands = re.findall(r'(?:Add|add_subcommand)\(\s*"(\w+)"', source)
    assert {"status", "bench"} <= set(commands)
    helps = [run("gradwire", command, "--help").stdout for command in commands]
    assert [c for c, text in zip(commands, helps, strict=True) if f"gradwire {c}" not in text] == []
    assert flags_in(source) - flags_in("".join(helps) + run("gradwire", "--help").stdout) == set()


def test_its_cpp_programs_compile_with_the_current_headers(release):
    page = (release / "docs/cpp.md").read_text()
    blocks = "".join(text for language, text in FENCE.findall(page) if language == "cpp")
    program = re.search('PROGRAM = """(.*?)"""', (release / SUITES["manual"][0]).read_text(), re.S)
    (release / "manual.cc").write_text(program[1].replace("EXAMPLES", blocks))
    sources = ["manual.cc", "client/examples/workers/worker.cc", "tests/package/with_spans.cc"]
    sources += ["tests/package/with_torch.cc", *release.glob("client/examples/digits/*.cc")]
    # As one source, so that LibTorch's headers are read once.
    parts = (f'#define main main{i}\n#include "{s}"\n#undef main\n' for i, s in enumerate(sources))
    (release / "all.cc").write_text("".join(parts))
    # The demo also includes private headers, which come from the release.
    ours = [ROOT / "common/api", ROOT / "client/cpp", ROOT / "client/torch", release]
    theirs = [f"{sys.prefix}/include", f"{sys.prefix}/include/torch/csrc/api/include"]
    flags = [*(f"-I{folder}" for folder in ours), *(f"-isystem{folder}" for folder in theirs)]
    check("g++", "-std=c++20", "-fsyntax-only", '-DDIGITS_CSV=""', *flags, "all.cc", cwd=release)
