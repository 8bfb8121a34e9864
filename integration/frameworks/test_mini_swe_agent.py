"""The mini-swe-agent environment: alone, under its agent, and under its SWE-bench runner."""

import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import yaml
from recipes import HOW_TO_START, await_file, blocks, processes, shell

import isoexec
from gateway_process import wait_until

# Importing the framework makes its directory of settings, and reads a user's keys from there.
with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, MSWEA_GLOBAL_CONFIG_DIR=empty):
    from minisweagent.environments import get_environment
    from minisweagent.exceptions import Submitted
    from minisweagent.models.test_models import DeterministicModel, make_output

    from isoexec.adapters import mini_swe_agent
    from isoexec.adapters.mini_swe_agent import IsoexecEnvironment

pytest_plugins = ["recipes"]
pytestmark = pytest.mark.usefixtures("home")

PAGE = "mini-swe-agent.md"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def turns(*commands):
    return [make_output("", [{"command": command}], cost=0) for command in commands]


def execute(environment, command, **options):
    return environment.execute({"command": command}, **options)


@pytest.fixture
def environment(debian):
    created = IsoexecEnvironment(image=debian)
    yield created
    created.cleanup()


def build(client, directory, name, instructions):
    (directory / "Dockerfile").write_text(f"FROM debian:12\n{instructions}\n")
    return client.images.build(directory, name).name


def test_the_batch_runner_gives_each_instance_its_image(client, debian, home):
    images = {"a__one-1": "swebench/sweb.eval.x86_64.a_1776_one-1", "b__two-2": "named:2"}
    for instance, name in images.items():
        # The stock configuration reads this file, in which real images activate their conda environment.
        build(client, home, name, f"RUN echo export WHO={instance} >/root/.bashrc")
    rows = [
        {"instance_id": "a__one-1", "problem_statement": "Fix it.", "image_name": None},
        {"instance_id": "b__two-2", "problem_statement": "Fix it.", "image_name": "named:2"},
    ]
    # The runner's name for the data set leads to a local directory of that name first.
    dataset = home / "princeton-nlp/SWE-Bench_Verified"
    dataset.mkdir(parents=True)
    (dataset / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    script = turns("echo $WHO $PWD $PAGER $READY >patch.txt", f"{SUBMIT} && cat patch.txt")
    extra = {
        "model": {"model_class": "deterministic", "outputs": script},
        "environment": {"session": {"pull": "never", "envs": {"READY": "yes"}}},
    }
    (home / "extra.yaml").write_text(json.dumps(extra))

    (command,) = blocks(PAGE, "sh")
    ran = shell(f"{command.strip()} -c swebench.yaml -c extra.yaml", MODEL="scripted")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    predictions = json.loads((home / "results/preds.json").read_text())
    assert {instance: found["model_patch"] for instance, found in predictions.items()} == {
        instance: f"{instance} /testbed cat yes\n" for instance in images
    }
    recorded = json.loads((home / "results/b__two-2/b__two-2.traj.json").read_text())["info"]["config"]
    assert recorded["environment"]["session"]["labels"] == {"instance": "b__two-2"}
    assert client.sessions() == []


def test_the_python_of_the_manual_runs(python_image, client, capsys):
    model = DeterministicModel(outputs=turns("echo 'print(1)' >hello.py", f"{SUBMIT}; python3 /app/hello.py"))
    (code,) = blocks(PAGE, "python")
    exec(code, scope := {"model": model})
    assert capsys.readouterr().out.splitlines()[-1] == "Submitted"
    assert scope["agent"].messages[-1]["content"] == "1\n"
    assert client.sessions() == []


def test_the_configuration_of_the_manual_loads_and_ends_with_its_environment(python_image, client):
    (text,) = blocks(PAGE, "yaml")
    environment = get_environment(yaml.safe_load(text)["environment"])
    assert "192.0.0.2" not in execute(environment, "cat /proc/net/fib_trie")["output"]
    assert len(client.sessions({"framework": "mini-swe-agent"})) == 1
    del environment
    assert client.sessions() == []


def test_a_command_has_a_new_login_shell_and_one_stream(environment):
    first = execute(environment, r"cd /etc; export A=1; printf 'a\r\nb\r\377'; echo err >&2; exit 3")
    assert first == {"output": "a\nb\n\ufffderr\n", "returncode": 3, "exception_info": ""}
    assert execute(environment, "cat; shopt -q login_shell && echo $PWD[$A]")["output"] == "/[]\n"
    assert execute(environment, "pwd", cwd="/usr")["output"] == "/usr\n"
    assert execute(environment, "")["returncode"] == 0


def test_a_session_has_a_network_by_default(environment):
    assert "192.0.0.2" in execute(environment, "cat /proc/net/fib_trie")["output"]


def test_variables_are_forwarded_only_by_name(debian, monkeypatch):
    for name in "ABC":
        monkeypatch.setenv(name, "host")
    environment = IsoexecEnvironment(image=debian, forward_env=["A", "B", "UNSET"], env={"B": "config"})
    assert execute(environment, "echo $A $B ${C-none} ${UNSET-none}")["output"] == "host config none none\n"


def test_only_a_command_that_succeeds_submits(environment):
    assert execute(environment, f"{SUBMIT}; false")["returncode"] == 1
    with pytest.raises(Submitted) as raised:
        execute(environment, f"{SUBMIT}; seq 500000")
    assert raised.value.messages[0]["content"] == "".join(f"{n + 1}\n" for n in range(500000))


def test_a_command_that_times_out_goes_on(environment):
    result = execute(environment, f"{SUBMIT}; {await_file('/go')}; touch /done", timeout=1)
    assert (result["returncode"], result["extra"]["exception_type"]) == (-1, "TimeoutExpired")
    assert result["output"].startswith("COMPLETE")
    assert "timed out after 1 seconds" in result["exception_info"]
    assert execute(environment, f"touch /go; {await_file('/done')}")["returncode"] == 0


def test_commands_that_hang_do_not_fill_the_session(environment):
    results = [execute(environment, "exec sleep 987", timeout=0.001) for _ in range(70)]
    assert {result["returncode"] for result in results} == {-1}
    wait_until(lambda: processes(environment.session).count("sleep 987") == 60)


def test_a_malformed_command_is_an_observation(environment):
    result = execute(environment, "echo \0")
    assert (result["returncode"], "NUL" in result["exception_info"]) == (-1, True)


def test_the_entrypoint_runs_with_the_images_user(client, debian, home):
    entrypoint = """ENTRYPOINT ["sh", "-c", "whoami >/tmp/a; mv /tmp/a /tmp/up; exec $0 $@"]"""
    image = build(client, home, "service:1", f'USER nobody\n{entrypoint}\nCMD ["false"]')
    environment = IsoexecEnvironment(image=image)
    assert execute(environment, f"{await_file('/tmp/up')}; cat /tmp/up; whoami")["output"] == "nobody\n" * 2


def test_losing_the_session_during_a_command_raises(environment):
    with ThreadPoolExecutor() as threads:
        command = threads.submit(execute, environment, "touch /begun; sleep 987")
        environment.session.run(await_file("/begun"))
        environment.session.delete()
    assert isinstance(command.exception(), isoexec.IsoexecError)


def test_a_command_outlasts_a_restart_of_the_gateway(environment, gateway):
    with ThreadPoolExecutor() as threads:
        command = threads.submit(execute, environment, f"echo a; touch /begun; {await_file('/go')}; echo b")
        environment.session.run(await_file("/begun"))
        gateway.kill()
        gateway.start()
        environment.session.run("touch /go")
    assert command.result() == {"output": "a\nb\n", "returncode": 0, "exception_info": ""}


def test_flags_of_docker_are_refused(debian):
    with pytest.raises(ValueError, match="--network=none"):
        IsoexecEnvironment(image=debian, run_args=["--rm", "--network=none"])


def test_without_a_gateway_the_error_says_how_to_start_one(no_gateway):
    with pytest.raises(isoexec.ConnectionLost, match=HOW_TO_START):
        IsoexecEnvironment(image="debian:12")
    with pytest.raises(SystemExit, match=HOW_TO_START):
        mini_swe_agent.main()
