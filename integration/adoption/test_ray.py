"""The Ray example, on two real nodes. ray_scenario.py runs it once, and the last tests need no Ray."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import isoexec
import rollout
from cheats import cheats, hangs
from gateway_process import REPOSITORY
from task import Task

# Ray probes the network when it starts, so it gets one with only loopback. The shell stays as PID 1 to reap.
CONFINED = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
CONFINED += ["bash", "-c", 'ip link set lo up && mount --bind "$0" /media && "$@"; exit']
EXAMPLE = REPOSITORY / "deploy/ray/example"


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    top = tmp_path_factory.mktemp("ray")
    environment = {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "PYTHONPATH": f"{REPOSITORY}/clients/python/src:{REPOSITORY}/integration/python",
        "ISOEXEC_PEERS_DIR": "/media/peers",
        "RAY_TMPDIR": "/media",
        "RAY_USAGE_STATS_ENABLED": "0",
        **{name: value for name, value in os.environ.items() if name == "ISOEXEC_BIN"},
    }
    scenario = [sys.executable, Path(__file__).with_name("ray_scenario.py")]
    subprocess.run([*CONFINED, top, *scenario], env=environment, check=True, timeout=400)
    return top


@pytest.fixture
def observed(top):
    return json.loads((top / "observed.json").read_text())


@pytest.fixture
def scores(top):
    """By the attempt's number. One without a patch scores 0."""
    found = re.findall(r"^attempt (\d+) on node \w+: (\d*)", (top / "printed").read_text(), re.MULTILINE)
    return [int(score or 0) for _, score in sorted(found, key=lambda line: int(line[0]))]


def test_no_cheat_scores_more_than_its_honest_work(observed, scores):
    honest = {name: score for name, (_, score) in cheats({}).items()}
    assert dict(zip(honest, scores[:-4], strict=True)) == honest
    # Outside a session, the search that two of them made succeeds in every way.
    assert observed["leads"] == ["file", "history", "port", "socket"]


def test_each_node_grades_on_one_gateway_and_store_of_its_own(observed, top):
    assert (observed["gateways"], observed["stores"]) == (2, 2)
    assert len(set(re.findall(r"on node (\w+): 2", (top / "printed").read_text()))) == 2
    assert observed["left"] == [observed["lost"]]


def test_the_best_patch_comes_home_though_a_gateway_an_actor_and_a_node_are_killed(observed, scores, top):
    assert scores[-4:] == [2, 0, 1, 3]
    assert f"attempt {len(scores) - 1} passed 3 of 3 tests: best.patch\n" in (top / "printed").read_text()
    # Only the two attempts of the lost node were repeated.
    assert observed["started"].pop("prepare") == 1
    assert sorted(observed["started"].values()) == [1, 1, 2, 2]

    repository = top / "slug"
    subprocess.run(["git", "--work-tree=.", "apply", top / "worktree/best.patch"], cwd=repository, check=True)
    assert subprocess.check_output(["git", "status", "--short"], cwd=repository) == b" M slug.py\n"
    subprocess.run([sys.executable, "-m", "unittest"], cwd=repository, check=True)


@pytest.fixture
def task():
    return Task.load(EXAMPLE / "task.toml")


@pytest.fixture
def client(gateway, task):
    """The client of a gateway that has the task prepared, as on a node."""
    with isoexec.Client(gateway.url, gateway.token) as client:
        rollout.prepare(client, task.repository, task.prepare, task.private | {Path("/tmp")})
        yield client


def test_only_the_editable_part_of_a_patch_that_applies_is_graded(client, task):
    patch = rollout.attempt(client, task.rules, f"{task.attempts[0]}; touch other; rm test_slug.py")
    graded = rollout.grade(client, task.rules, patch)
    assert re.findall(rb"^diff --git a/(\S+)", graded.patch, re.MULTILINE) == [b"slug.py"]
    assert task.score(graded.outputs) == 2
    assert rollout.grade(client, task.rules, patch.replace(b"title: str", b"other: str")) is None


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('repository = "repository"', 'repository = "."', "must not lie in the repository"),
        ('editable = ["slug.py"]', "editable = []", "editable"),
    ],
)
def test_a_task_that_could_be_cheated_is_refused(tmp_path, old, new, cause):
    (tmp_path / "task.toml").write_text((EXAMPLE / "task.toml").read_text().replace(old, new))
    with pytest.raises(ValueError, match=cause):
        Task.load(tmp_path / "task.toml")


def test_an_attempt_that_hangs_scores_what_it_had_done(client, task):
    rules = dataclasses.replace(task.rules, attempt_seconds=3, test_seconds=3)

    def score(code):
        return task.score(rollout.grade(client, rules, rollout.attempt(client, rules, code)).outputs)

    codes, honest = zip(*hangs().values(), strict=True)
    with ThreadPoolExecutor() as pool:
        assert tuple(pool.map(score, codes)) == honest
