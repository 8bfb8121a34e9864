"""Whole evals of Inspect on the sandbox `isoexec`."""

import asyncio
import shlex
from pathlib import Path

import inspect_ai
import inspect_script
import pytest
from inspect_ai import Task
from inspect_ai._cli.main import inspect as command_line
from inspect_ai._util.error import PrerequisiteError
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import solver
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec, sandbox
from recipes import HOW_TO_START, blocks, shell

from isoexec.adapters import _entrypoint
from isoexec.adapters.inspect import IsoexecConfig, IsoexecSandboxEnvironment

pytest_plugins = ["recipes"]
pytestmark = pytest.mark.usefixtures("home", "debian")

HAS_NETWORK = "grep -q 192.0.0.2 /proc/net/fib_trie && echo online || echo offline"


@pytest.fixture(autouse=True)
def no_staggering(monkeypatch):
    """Inspect delays each sample by up to a second at random."""
    monkeypatch.setattr("inspect_ai._eval.task.sandbox.random", lambda: 0)


@solver
def running(code):
    async def solve(state, generate):
        await sandbox().exec(["sh", "-c", code])
        return state

    return solve


@scorer(metrics=[mean()])
def output_of(code):
    async def score(state, target):
        result = await sandbox().exec(["sh", "-c", code])
        return Score(value=result.returncode, answer=result.stdout + result.stderr)

    return score


def evaluate(spec, check=":", *, solve=":", samples=None, **options):
    dataset = samples or [Sample("Go.")]
    task = Task(dataset, solver=running(solve), scorer=output_of(check), sandbox=spec, name="probe")
    (log,) = inspect_ai.eval(task, model="mockllm/model", display="none", **options)
    return log


def answers(log):
    assert log.status == "success", log.error.message
    return [sample.scores["output_of"].answer for sample in log.samples]


def configured(**fields):
    return SandboxEnvironmentSpec("isoexec", IsoexecConfig(**fields))


def write_dockerfile(instructions, path="Dockerfile"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"FROM debian:12\n{instructions}\n")


def test_the_task_of_the_manual_is_solved_with_both_tools(python_image, client, home):
    (home / "task.py").write_text(blocks("inspect.md", "python")[0])
    # The command runs in this process, which knows the model and has paid for Inspect's slow imports.
    _, *arguments = shlex.split(blocks("inspect.md", "sh")[0].replace("$MODEL", inspect_script.MODEL))
    command_line([*arguments, "--display=none"], standalone_mode=False)

    log = read_eval_log(next(home.glob("logs/*.eval")))
    assert log.status == "success", log.error.message
    (sample,) = log.samples
    assert [message.error for message in sample.messages if message.role == "tool" and message.error] == []
    assert "3 lines by wc -l <list" in sample.output.completion
    assert client.sessions() == []


def test_the_configuration_of_the_manual_applies_and_is_logged(python_image):
    exec(blocks("inspect.md", "python")[1], scope := {})
    log = evaluate(scope["sandbox"], f"whoami; {HAS_NETWORK}")
    assert answers(log) == ["nobody\nonline\n"]
    assert read_eval_log(log.location).eval.sandbox == scope["sandbox"]


def test_the_default_is_inspects_image_with_no_network(client, debian):
    client.images.tag(debian, "python:3.12-bookworm")
    assert answers(evaluate("isoexec", f"whoami; pwd; {HAS_NETWORK}")) == ["root\n/\noffline\n"]


def test_samples_have_their_own_files_and_setup_on_the_dockerfile_beside_the_task(client):
    write_dockerfile("ENV WORD=built\nWORKDIR /task")
    samples = [Sample("Go.", files={"in/name": name}, setup="echo $WORD $(<in/name) >>out") for name in "xy"]
    log = evaluate("isoexec", "cat /task/out", samples=samples, epochs=2)
    assert sorted(answers(log)) == ["built x\n", "built x\n", "built y\n", "built y\n"]
    assert client.sessions() == []


def test_each_sample_may_have_its_own_image():
    write_dockerfile("ARG WORD=default\nENV WORD=$WORD\nCOPY note /", "env/task.Dockerfile")
    Path("env/note").write_text("copied")
    specs = [
        ("docker", "env/task.Dockerfile"),
        configured(dockerfile="env/task.Dockerfile", build_args={"WORD": "given"}),
        ("isoexec", "debian:12"),
    ]
    log = evaluate(
        "isoexec", "echo $WORD $(cat /note 2>&-)", samples=[Sample("Go.", sandbox=s) for s in specs]
    )
    assert answers(log) == ["default copied\n", "given copied\n", "\n"]


def test_a_task_for_docker_takes_the_sandbox_of_the_eval():
    write_dockerfile('ENV WORD=kept\nENTRYPOINT [""]', "env/Dockerfile")
    assert answers(evaluate(("docker", "env/Dockerfile"), "echo $WORD", sandbox="isoexec")) == ["kept\n"]


@pytest.mark.parametrize(
    "instructions",
    [
        """ENTRYPOINT ["sh", "-c", "sleep 0.3; echo up >/state; exec $0 $@"]\nCMD ["false"]""",
        "ENTRYPOINT sleep 0.8; echo up >/state; sleep 987\nHEALTHCHECK CMD test -s /state",
    ],
    ids=["hands over", "serves"],
)
def test_a_sample_waits_for_the_entrypoint(instructions, monkeypatch):
    monkeypatch.setattr(_entrypoint, "_HANDOVER_SECONDS", 0.1 if "HEALTHCHECK" in instructions else 600)
    write_dockerfile(instructions)
    assert answers(evaluate("isoexec", "cat /state")) == ["up\n"]


@pytest.mark.parametrize(
    ("instructions", "message"),
    [
        ("ENTRYPOINT echo no database; exit 4", "exit code 4: no database"),
        ("HEALTHCHECK --interval=10ms CMD echo no database; false", "does not pass: no database"),
        ("RUN echo no $((1 + 1)) databases; false", "no 2 databases"),
    ],
)
def test_an_image_that_does_not_come_up_fails_the_eval(instructions, message, client):
    write_dockerfile(instructions)
    assert message in failure("isoexec")
    assert client.sessions() == []


def failure(spec):
    try:
        return evaluate(spec).error.message
    except PrerequisiteError as error:
        return str(error)


def test_a_wrong_option_is_named_and_the_next_eval_builds_anew():
    spec = configured(dockerfile="Dockerfile", session={"user": "app"})
    write_dockerfile("")
    assert '"app" is not in' in failure(spec)
    write_dockerfile("RUN useradd app")
    assert answers(evaluate(spec, "whoami")) == ["app\n"]


@pytest.mark.anyio
async def test_a_build_that_has_left_the_store_is_repeated(client):
    write_dockerfile("RUN touch /evicted")
    before = {image.name for image in client.images.list()}
    await IsoexecSandboxEnvironment.task_init("probe", "Dockerfile")
    (built,) = {image.name for image in client.images.list()} - before
    client.images.remove(built)
    environments = await IsoexecSandboxEnvironment.sample_init("probe", "Dockerfile", {})
    try:
        assert await environments["default"].read_file("/evicted") == ""
    finally:
        await IsoexecSandboxEnvironment.task_cleanup("probe", "Dockerfile", True)


def test_a_missing_image_fails_only_its_samples():
    specs = [configured(image=image, session={"pull": "never"}) for image in ["absent:1", "debian:12"]]
    log = evaluate(None, samples=[Sample("Go.", sandbox=spec) for spec in specs], fail_on_error=False)
    missing, present = log.samples
    assert ("absent:1" in missing.error.message, present.error) == (True, None)


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("isoexec", "compose.yaml"),
        (("isoexec", "services.yml"), "services.yml"),
        (SandboxEnvironmentSpec("isoexec", ComposeConfig(services={})), "ComposeConfig"),
    ],
)
def test_compose_is_refused_by_name(spec, name):
    write_dockerfile("")
    Path("compose.yaml").write_text("services: {}")
    message = failure(spec)
    assert ("cannot use" in message, name in message) == (True, True)


@pytest.mark.parametrize(
    "fields", [{}, {"image": "a", "dockerfile": "b"}, {"image": "a", "build_args": {"A": "1"}}, {"imag": "a"}]
)
def test_a_configuration_needs_one_source(fields):
    with pytest.raises(ValueError, match="IsoexecConfig"):
        IsoexecConfig(**fields)


def test_a_sample_that_runs_out_of_time_is_scored_and_removed(client):
    log = evaluate(("isoexec", "debian:12"), "cat /work", solve="echo half >/work; sleep 987", time_limit=2)
    assert (answers(log), log.samples[0].limit.type) == (["half\n"], "time")
    assert client.sessions() == []


def test_commands_count_against_max_subprocesses():
    @solver
    def contending():
        async def solve(state, generate):
            command = ["sh", "-c", "mkdir /lock && sleep 0.05 && rmdir /lock"]
            results = await asyncio.gather(*(sandbox().exec(command) for _ in range(3)))
            state.metadata["codes"] = [result.returncode for result in results]
            return state

        return solve

    log = evaluate(("isoexec", "debian:12"), solver=contending(), max_subprocesses=1)
    assert log.samples[0].metadata["codes"] == [0, 0, 0]


def test_a_failed_setup_leaves_no_session(client):
    log = evaluate(("isoexec", "debian:12"), samples=[Sample("Go.", setup="echo broken >&2; exit 1")])
    assert ("broken" in log.error.message, client.sessions()) == (True, [])


@pytest.mark.anyio
async def test_cleanup_by_id_takes_only_a_session_of_inspects(client, debian):
    ours, spared = (client.create(image=debian, labels={"framework": "inspect"}) for _ in range(2))
    foreign = client.create(image=debian)
    await IsoexecSandboxEnvironment.cli_cleanup(ours.id)
    with pytest.raises(PrerequisiteError, match=foreign.id):
        await IsoexecSandboxEnvironment.cli_cleanup(foreign.id)
    assert {session.session_id for session in client.sessions()} == {spared.id, foreign.id}


def test_sessions_that_were_kept_go_with_the_cleanup_command(client, debian, capsys):
    write_dockerfile("")
    spec = configured(dockerfile="Dockerfile", session={"idle_timeout_seconds": 0, "labels": {"team": "a"}})
    assert answers(evaluate(spec, solve="echo kept >/note", sandbox_cleanup=False)) == [""]
    (kept,) = client.sessions()
    assert kept.labels == {"framework": "inspect", "task": "probe", "sample": "1", "epoch": "1", "team": "a"}
    assert kept.session_id in capsys.readouterr().out
    assert client.attach(kept.session_id).read("/note") == b"kept\n"

    foreign = client.create(image=debian)
    # A new process can know the sandbox only by its entry point.
    ran = shell(blocks("inspect.md", "sh")[1])
    assert ran.returncode == 0, ran.stderr
    assert [session.session_id for session in client.sessions()] == [foreign.id]


def test_without_a_gateway_the_error_says_how_to_start_one(no_gateway):
    assert HOW_TO_START in failure(("isoexec", "debian:12"))
