"""One sandbox of Inspect: under Inspect's own checks, and where those leave its Docker sandbox's ways out."""

import anyio
import pytest
from inspect_ai.util import (
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    override_sandbox_output_limit,
)
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.self_check import *  # noqa: F403
from recipes import LIST_PROCESSES, await_file

from isoexec.adapters.inspect import IsoexecConfig, IsoexecSandboxEnvironment

pytest_plugins = ["recipes"]
pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("home")]

# The checks of permissions need a user other than root. Those of timeouts would pass idly without a `ps`.
DOCKERFILE = f"""
FROM debian:12
RUN useradd --create-home agent
COPY --chmod=755 <<'END' /usr/bin/ps
#!/bin/sh
{LIST_PROCESSES}
END
USER agent
WORKDIR /home/agent
"""


@pytest.fixture(scope="module")
def config(client, debian, tmp_path_factory):
    context = tmp_path_factory.mktemp("context")
    (context / "Dockerfile").write_text(DOCKERFILE)
    return IsoexecConfig(image=client.images.build(context, "unprivileged:1").name)


@pytest.fixture
async def sandbox_env(config):
    environments = await IsoexecSandboxEnvironment.sample_init("checks", config, {})
    yield environments["default"]
    await IsoexecSandboxEnvironment.sample_cleanup("checks", config, environments, False)


# Each of these sleeps for seven seconds, so one test runs them side by side.
SLEEPERS = ["test_exec_timeout_kills_process", "test_exec_timeout_kills_child_processes"]
for name in SLEEPERS:
    del globals()[name]


async def test_the_checks_that_a_timeout_kills(sandbox_env):
    async with anyio.create_task_group() as tasks:
        for name in SLEEPERS:
            tasks.start_soon(getattr(self_check, name), sandbox_env)
    assert "sleep 30" not in (await sandbox_env.exec(["ps"])).stdout


async def sh(sandbox, code, **options):
    return await sandbox.exec(["sh", "-c", code], **options)


async def test_a_timeout_sends_sigterm_and_gives_the_output(sandbox_env):
    with pytest.raises(SandboxTimeoutError) as raised:
        await sh(sandbox_env, "trap 'echo tidied >&2; exit 0' TERM; echo begun; sleep 987 & wait", timeout=1)
    assert (raised.value.reason, raised.value.truncated_output) == ("command", "begun\ntidied\n")
    listed = (await sandbox_env.exec(["ps"])).stdout
    assert ("/usr/bin/ps" in listed, "sleep 987" in listed) == (True, False)


async def test_a_cancelled_command_goes_on(sandbox_env):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(sh, sandbox_env, f"touch begun; {await_file('go')}; touch done; sleep 987")
        await sh(sandbox_env, await_file("begun"), concurrency=False)
        tasks.cancel_scope.cancel()
    assert (await sh(sandbox_env, f"touch go; {await_file('done')}", timeout=30)).success


async def test_each_stream_keeps_its_end(sandbox_env):
    with override_sandbox_output_limit(9):
        result = await sh(sandbox_env, "seq 100000; seq 200000 >&2; exit 3")
    assert (result.returncode, result.stdout, result.stderr) == (3, "9\n100000\n", "9\n200000\n")


async def test_output_may_exceed_what_the_gateway_keeps(sandbox_env):
    result = await sh(sandbox_env, "echo first >&2; yes 123456789 | head -c 40000000; echo last")
    assert (len(result.stdout), result.stdout[-7:], result.stderr) == (10 << 20, "9\nlast\n", "first\n")


@pytest.mark.parametrize("timeout", [None, 30])
async def test_only_the_program_itself_raises_for_its_permissions(sandbox_env, timeout):
    with pytest.raises(PermissionError, match="/etc/passwd"):
        await sandbox_env.exec(["/etc/passwd"], timeout=timeout)
    for code in ["/etc/passwd", "timeout 5 /etc/passwd"]:
        assert (await sh(sandbox_env, code, timeout=timeout)).returncode == 126
    assert (await sandbox_env.exec(["missing"], timeout=timeout)).returncode == 127
    assert not (await sandbox_env.exec(["true"], cwd="missing", timeout=timeout)).success


async def test_an_image_without_timeout_is_unavailable(sandbox_env):
    await sandbox_env.exec(["rm", "/usr/bin/timeout"], user="root")
    with pytest.raises(SandboxUnavailableError, match="/usr/bin/timeout"):
        await sandbox_env.exec(["true"], timeout=30)


async def test_a_nul_is_the_error_that_inspect_shows_the_model(sandbox_env):
    for call in [sandbox_env.exec(["echo", "\0"]), sandbox_env.read_file("\0")]:
        with pytest.raises(ValueError, match="embedded null byte"):
            await call


@pytest.mark.parametrize("user", ["", "stranger", "root:strangers"])
async def test_files_refuse_an_unknown_user(sandbox_env, user):
    with pytest.raises(SandboxUserUnsupportedError):
        await sandbox_env.read_file("/etc/passwd", user=user)
    with pytest.raises(SandboxUserUnsupportedError):
        await sandbox_env.write_file("/tmp/file", "", user=user)


async def test_a_tilde_is_a_name_and_line_endings_are_kept(sandbox_env):
    await sandbox_env.write_file("~/file", "a\r\nb\r")
    assert await sandbox_env.read_file("/home/agent/~/file") == "a\r\nb\r"
    assert (await sandbox_env.exec(["cat", "file"], cwd="~")).stdout == "a\r\nb\r"


async def test_relative_paths_follow_a_directory_that_was_made_anew(sandbox_env):
    await sh(sandbox_env, "mv /home/agent /home/old && mkdir -m 777 /home/agent", user="root")
    await sandbox_env.write_file("file", "new")
    assert (await sandbox_env.exec(["cat", "file", "/home/agent/file"])).stdout == "newnew"


async def test_what_cannot_be_read_as_text_raises(sandbox_env):
    await sh(sandbox_env, r"mkfifo pipe; printf '\377' >binary")
    with pytest.raises(OSError, match="not a regular file"):
        await sandbox_env.read_file("pipe")
    with pytest.raises(UnicodeDecodeError):
        await sandbox_env.read_file("binary")


async def test_a_session_that_ends_is_unavailable(sandbox_env):
    async def end_session():
        await sh(sandbox_env, await_file("begun"), concurrency=False)
        await sandbox_env.session.delete()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(end_session)
        for call in [
            sh(sandbox_env, "touch begun; sleep 987"),
            sh(sandbox_env, ":"),
            sandbox_env.read_file("x"),
        ]:
            with pytest.raises(SandboxUnavailableError):
                await call
