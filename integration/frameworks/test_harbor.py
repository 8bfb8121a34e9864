"""The tasks in `harbor_tasks`, and the manual's recipe, through the real `harbor run`."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from recipes import blocks

from gateway_process import REPOSITORY

pytest.importorskip("harbor")

HERE = Path(__file__).parent
TASKS = HERE / "harbor_tasks"
NAMES = sorted(task.name for task in TASKS.iterdir())
RUN = "harbor run -e isoexec.adapters.harbor:Environment"

# For each task that must be refused: what its error names, its settings, and its further files.
REFUSED = {
    "compose": ("Docker Compose", "", ["environment/docker-compose.yaml"]),
    "gpu": ("GPUs", "gpus = 1", []),
    "windows": ("Windows", 'os = "windows"', ["tests/test.bat"]),
}

MIRROR = """
FROM debian:12
ARG HOST
RUN echo "deb [trusted=yes] http://$HOST/ ./" >/etc/apt/sources.list \\
    && echo force-unsafe-io >/etc/dpkg/dpkg.cfg.d/speed
"""


@pytest.fixture(scope="module")
def hosts():
    """Two addresses of a server of apt packages, in a network namespace whose end takes its link along."""
    subnet = random.randrange(256)
    near, far, link = f"198.18.{subnet}", f"198.19.{subnet}", f"harbor{os.getpid()}"
    serve = ["unshare", "--net", sys.executable, "-u", "-m", "http.server", "--bind=0.0.0.0", "80"]
    packages = REPOSITORY / "target/debian/packages"
    with subprocess.Popen(serve, cwd=packages, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            pair = f"ip link add {link} type veth peer name {link} netns {server.pid}"
            if not server.stdout.readline() or subprocess.run(pair, shell=True).returncode:
                pytest.skip("cannot make a network namespace with a link to it")
            for last, enter in (1, []), (2, ["nsenter", "--net", f"--target={server.pid}"]):
                steps = [f"address add {net}.{last}/30 dev {link}" for net in (near, far)]
                batch = "\n".join([*steps, f"link set {link} up"])
                subprocess.run([*enter, "ip", "-batch", "-"], input=batch, text=True, check=True)
            yield {"NEAR_HOST": f"{near}.2", "FAR_HOST": f"{far}.2"}
        finally:
            server.kill()


@pytest.fixture(scope="module")
def run_job(client, debian, hosts, tmp_path_factory):
    """Runs a job, and gives the directory of each task's trial."""
    context = tmp_path_factory.mktemp("mirror")
    (context / "Dockerfile").write_text(MIRROR)
    client.images.build(context, "debian-with-mirror:12", args={"HOST": hosts["FAR_HOST"]})

    def run(agent, tasks):
        directory = tmp_path_factory.mktemp("job")
        finished = shell(f"{RUN} -a {agent} -p {tasks} -n 8 --yes --quiet", directory, **hosts)
        assert finished.returncode == 0, finished.stdout
        return trials_in(directory)

    return run


@pytest.fixture(scope="module")
def oracle(run_job):
    return run_job("oracle", TASKS)


@pytest.fixture(scope="module")
def nop(run_job, tmp_path_factory):
    """The tasks that must be refused are in this job too, and must not end it."""
    tasks = shutil.copytree(TASKS, tmp_path_factory.mktemp("nop") / "tasks")
    for name, (_, settings, files) in REFUSED.items():
        task = shutil.copytree(TASKS / "stages", tasks / name)
        (task / "task.toml").write_text(f"[environment]\n{settings}")
        for file in files:
            (task / file).touch()
    slow = shutil.copytree(TASKS / "stages", tasks / "slow-verifier")
    (slow / "task.toml").write_text("[verifier]\ntimeout_sec = 10\n")
    (slow / "tests/test.sh").write_text("echo started; echo 1 >/logs/verifier/reward.txt; sleep 1000")
    return run_job("nop", tasks)


def shell(script, directory, **variables):
    environment = os.environ | variables
    environment["HOME"] = str(directory)
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    environment["PYTHONPATH"] = f"{REPOSITORY / 'clients/python/src'}:{HERE}"
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(["bash", "-ec", script], cwd=directory, env=environment, timeout=300, **output)


def trials_in(directory):
    return {
        found.parent.name.split("__")[0]: found.parent for found in directory.glob("jobs/*/*/result.json")
    }


def result_of(trial):
    return json.loads((trial / "result.json").read_text())


def assert_reward(trial, reward, may_time_out=False):
    result = result_of(trial)
    logs = "\n".join(f"{log}:\n{log.read_text()}" for log in trial.rglob("*.txt"))
    assert result["verifier_result"] == {"rewards": {"reward": reward}}, logs
    errors = [part["exception_info"] for part in (result, *(result["step_results"] or []))]
    assert may_time_out or not any(errors), errors


@pytest.mark.parametrize("task", NAMES)
def test_the_oracle_scores_1(oracle, task):
    assert_reward(oracle[task], 1, may_time_out=task == "out-of-time")


@pytest.mark.parametrize("task", NAMES)
def test_doing_nothing_scores_0(nop, task):
    assert_reward(nop[task], 0)


@pytest.mark.parametrize("task", REFUSED)
def test_a_task_is_refused_by_name(nop, task):
    result = result_of(nop[task])
    assert result["verifier_result"] is None
    assert result["exception_info"]["exception_type"] == "UnsupportedTaskError"
    assert REFUSED[task][0] in result["exception_info"]["exception_message"]


def test_a_verifier_that_timed_out_leaves_its_output_and_no_reward(nop):
    trial = nop["slow-verifier"]
    assert result_of(trial)["exception_info"]["exception_type"] == "VerifierTimeoutError"
    assert {file.name: file.read_text() for file in (trial / "verifier").iterdir()} == {
        "test-stdout.txt": "started\n"
    }


def test_artifacts_arrive_without_links_to_the_host(oracle):
    top = oracle["artifacts"] / "artifacts"
    files = {str(path.relative_to(top)) for path in top.rglob("*") if not path.is_dir()}
    assert files == {"manifest.json", "build/kept.txt", "logs/artifacts/report", "tmp/collected"}


def test_limits_that_the_host_cannot_enforce_are_a_warning(client, oracle):
    is_warned = "cannot enforce the limits" in (oracle["apt-while-grading"] / "trial.log").read_text()
    assert is_warned != client.capabilities()["limits_supported"]


def test_jobs_leave_no_session(client, oracle, nop):
    assert client.sessions({"framework": "harbor"}) == []


def test_an_agent_drives_tmux(run_job):
    (trial,) = run_job("harbor_typist:Typist", TASKS / "terminal").values()
    assert_reward(trial, 1)
    assert "/dev/pts/" in (trial / "agent/screen.txt").read_text()


def test_the_manual_s_recipe(debian, tmp_path):
    finished = shell("".join(blocks("harbor.md", "sh")), tmp_path)
    assert finished.returncode == 0, finished.stdout
    assert_reward(trials_in(tmp_path)["hello"], 1)


def test_with_no_gateway_the_job_does_not_start(tmp_path):
    finished = shell(
        f"{RUN} -p {TASKS / 'stages'}", tmp_path, ISOEXEC_RUNTIME_DIR=str(tmp_path), ISOEXEC_URL=""
    )
    assert finished.returncode == 1
    assert "isoexec serve" in finished.stdout
    assert "Traceback" not in finished.stdout
    assert trials_in(tmp_path) == {}
