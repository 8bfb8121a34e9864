"""The deepagents backend, under LangChain's own suite and in a real agent."""

import asyncio
from importlib.metadata import version

import pytest
from deepagents import create_deep_agent
from deepagents.backends.protocol import ExecuteResponse
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests
from recipes import HOW_TO_START, await_file, blocks, processes

import isoexec
from isoexec.adapters.deepagents import IsoexecSandbox

pytest_plugins = ["recipes"]
pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("home")]

# These checks of langchain-tests 1.1.9 contradict deepagents 0.7, and fail for any `BaseSandbox` of it.
# So the suite runs under 0.6 too, where all must pass.
IS_AS_THE_SUITE_EXPECTS = version("deepagents").startswith("0.6.")
OUTDATED = {
    "test_write_existing_file_fails": "write_file tells the model that it replaces a file",
    "test_glob_with_directories": "glob finds only files",
    **dict.fromkeys(
        [
            "test_glob",
            "test_glob_basic_pattern",
            "test_glob_hidden_files_explicitly",
            "test_glob_with_character_class",
            "test_glob_with_question_mark",
        ],
        "glob gives absolute paths, on which the rules that deny paths rely",
    ),
}


class TestStandardSuite(SandboxIntegrationTests):
    @pytest.fixture
    def sandbox(self, debian_with_python, request):
        if not IS_AS_THE_SUITE_EXPECTS and (reason := OUTDATED.get(request.node.originalname)):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
        # The suite runs `python`, and expects a file of mode 0 to be unreadable.
        with IsoexecSandbox(debian_with_python, user="nobody") as backend:
            backend.session.run("ln -s python3 /usr/bin/python", user="root").check()
            yield backend

    @pytest.fixture
    def sandbox_backend(self, sandbox):
        return sandbox


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


def model_calling(*calls):
    turns = [
        AIMessage("", tool_calls=[{"name": name, "args": args, "id": f"call{n}"}])
        for n, (name, args) in enumerate(calls)
    ]
    return ScriptedModel(messages=iter([*turns, AIMessage("Done.")]))


@pytest.fixture
def backend(debian_with_python):
    with IsoexecSandbox(debian_with_python) as created:
        yield created


def test_the_manual_runs(python_image, client, capsys):
    model = model_calling(
        ("write_file", {"file_path": "/app/hello.py", "content": "print('hello')"}),
        ("execute", {"command": "python3 /app/hello.py | sed 's/^/ # printed /' >>/app/hello.py"}),
    )
    exec("\n".join(blocks("deepagents.md", "python")), {"model": model})
    assert capsys.readouterr().out == "print('hello') # printed hello\n\n" + "Start here.\n\n" * 2
    assert client.sessions() == []


@pytest.mark.parametrize("awaited", [False, True])
async def test_an_agent_uses_every_tool(backend, awaited):
    calls_and_answers = [
        ("write_file", {"file_path": "/app/a.py", "content": "old"}, "/app/a.py"),
        ("write_file", {"file_path": "/app/a.py", "content": "print(6 * 6)\n"}, "/app/a.py"),
        ("edit_file", {"file_path": "/app/a.py", "old_string": "* 6", "new_string": "* 7"}, "/app/a.py"),
        ("read_file", {"file_path": "/app/a.py"}, "print(6 * 7)"),
        ("ls", {"path": "/app"}, "/app/a.py"),
        ("glob", {"pattern": "*.py", "path": "/app"}, "/app/a.py"),
        ("grep", {"pattern": "print", "path": "/app"}, "/app/a.py"),
        ("execute", {"command": "python3 /app/a.py"}, "42"),
        ("delete", {"file_path": "/app/a.py"}, "/app/a.py"),
    ]
    agent = create_deep_agent(model_calling(*(call[:2] for call in calls_and_answers)), backend=backend)
    request = {"messages": [("user", "Go.")]}
    messages = (await agent.ainvoke(request) if awaited else agent.invoke(request))["messages"]
    answers = [message for message in messages if message.type == "tool"]
    for answer, (*_, expected) in zip(answers, calls_and_answers, strict=True):
        assert (answer.status, expected in answer.text) == ("success", True), answer
    assert backend.session.listdir("/app") == []


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("*.txt", ["a1.txt", "a2.txt"]), (".*", [".hidden"]), ("a[1].txt", ["a1.txt"]), ("a?.py", ["a3.py"])],
)
def test_glob_gives_absolute_paths(backend, pattern, names):
    backend.execute("mkdir /app && cd /app && touch a1.txt a2.txt a3.py .hidden")
    assert sorted(match["path"] for match in backend.glob(pattern, "/app").matches) == [
        f"/app/{name}" for name in names
    ]


def test_a_command_has_one_stream_and_leaves_no_shell_state(backend):
    first = backend.execute("cd /etc; export A=1; echo out; echo err >&2; echo out; exit 3")
    assert first == ExecuteResponse("out\nerr\nout\n", 3)
    assert backend.execute("cat; echo $PWD[$A]").output == "/[]\n"


def test_a_malformed_command_is_a_result(backend):
    result = backend.execute("echo \0")
    assert (result.exit_code, "NUL" in result.output) == (1, True)


def test_a_timeout_kills_and_keeps_the_output(backend):
    result = backend.execute("echo begun; sleep 987", timeout=1)
    assert (result.exit_code, result.output.split()[0], "timed out" in result.output) == (124, "begun", True)
    assert "sleep 987" not in processes(backend.session)


async def test_cancelling_kills(backend):
    command = asyncio.create_task(backend.aexecute("touch /begun; exec sleep 987"))
    await backend.aexecute(await_file("/begun"))
    command.cancel()
    with pytest.raises(asyncio.CancelledError):
        await command
    assert "sleep 987" not in processes(backend.session)


async def test_commands_overlap_and_those_past_the_limit_wait(backend):
    backend.execute("mkfifo /gate")
    overlapping = [backend.aexecute(code) for code in ["echo open >/gate", "cat /gate"]]
    results = await asyncio.gather(*overlapping, *(backend.aexecute(f"echo {n}") for n in range(80)))
    assert [result.output for result in results] == ["", "open\n", *(f"{n}\n" for n in range(80))]


def test_a_batch_of_files_goes_on_after_a_bad_path(backend):
    paths = ["/etc", "/etc/passwd/below", "/proc/version", "/fine"]
    errors = ["is_directory", "invalid_path", "invalid_path", None]
    assert [response.error for response in backend.upload_files([(path, b"x") for path in paths])] == errors
    assert [response.error for response in backend.download_files(paths)] == errors


def test_options_reach_the_session(debian, client):
    options = {"cwd": "/task", "envs": {"A": "1"}, "labels": {"run": "7"}, "idle_timeout_seconds": 50}
    with IsoexecSandbox(debian, max_output_bytes=8, **options) as backend:
        assert backend.execute("echo $PWD $A; echo more") == ExecuteResponse("/task 1\n", 0, truncated=True)
        (listed,) = client.sessions({"framework": "deepagents", "run": "7"})
        assert (listed.session_id, listed.idle_remaining_seconds <= 50) == (backend.id, True)


def test_a_borrowed_session_is_left_as_it_is(backend):
    IsoexecSandbox(backend.session).close()
    assert backend.execute("true").exit_code == 0
    with pytest.raises(TypeError, match="user"):
        IsoexecSandbox(backend.session, user="nobody")


def test_a_lost_session_raises(backend):
    backend.session.delete()
    with pytest.raises(isoexec.SessionNotFound):
        backend.execute("true")
    with pytest.raises(isoexec.SessionNotFound):
        backend.download_files(["/etc/passwd"])


def test_without_a_gateway_the_error_says_how_to_start_one(no_gateway):
    with pytest.raises(isoexec.ConnectionLost, match=HOW_TO_START):
        IsoexecSandbox("debian:12")
