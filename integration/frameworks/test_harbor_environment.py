"""What an agent or a verifier can notice of the environment, one call at a time."""

import asyncio
import os
import socket
import stat

import pytest

import isoexec
from gateway_process import wait_until

pytest.importorskip("harbor")

from harbor.environments.base import ExecResult, SandboxBuildFailedError
from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.error_policy import ErrorPolicy, policy_for
from harbor.models.trial.paths import TrialPaths

from isoexec.adapters.harbor import Environment, RuntimeRequestError, UnsupportedTaskError


@pytest.fixture
def wait():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def make(debian, wait, tmp_path):
    """Makes environments of one task, and stops them in the end."""
    directory = tmp_path / "environment"
    directory.mkdir()
    made = []

    def make_one(instructions=None, task=None, **options):
        if instructions is not None:
            (directory / "Dockerfile").write_text(f"FROM {debian}\n{instructions}")
        config = EnvironmentConfig(
            **{"docker_image": debian if instructions is None else None} | (task or {})
        )
        paths = TrialPaths(tmp_path / "nightly" / tmp_path.name)
        made.append(Environment(directory, "task", f"task__{len(made)}", paths, config, **options))
        return made[-1]

    yield make_one
    for environment in made:
        wait(environment.stop(delete=True))


@pytest.fixture
def start(make, wait):
    def start_one(*args, force_build=False, **options):
        environment = make(*args, **options)
        wait(environment.start(force_build))
        return environment

    return start_one


@pytest.fixture
def environment(start):
    return start()


@pytest.fixture
def sh(environment, wait):
    def output_of(command):
        result = wait(environment.exec(command))
        assert result.return_code == 0, result.stdout
        return (result.stdout or "").strip()

    return output_of


@pytest.fixture
def sessions(client, tmp_path):
    return lambda: client.sessions({"framework": "harbor", "job": "nightly", "trial": tmp_path.name})


@pytest.mark.parametrize(
    ("command", "options", "stdout", "code"),
    [
        ("echo 1; echo 2 >&2; printf 3; exit 7", {}, "1\n2\n3", 7),
        ("cat", {}, None, 0),
        (r"printf '\xff\r\n'", {}, "\ufffd\r\n", 0),
        ("echo $0; shopt -q login_shell", {}, "bash\n", 1),
        ("kill $$", {}, None, 143),
        ("echo $PWD $A", {"cwd": "/usr", "env": {"A": "'$b"}}, "/usr '$b\n", 0),
        ("echo $UID $HOME", {"user": 65534}, "65534 /nonexistent\n", 0),
        ("stat -c %a /logs/*", {"timeout_sec": 0}, "777\n777\n777\n", 0),
    ],
)
def test_a_command_s_result(environment, wait, command, options, stdout, code):
    assert wait(environment.exec(command, **options)) == ExecResult(stdout=stdout, return_code=code)


@pytest.mark.parametrize("option", ["user", "cwd"])
def test_a_command_that_cannot_start_is_a_result(environment, wait, option):
    result = wait(environment.exec("true", **{option: "missing"}))
    assert result.return_code == 126
    assert "missing" in result.stdout


def test_uid_0_overrides_the_default_user(environment, wait):
    with environment.with_default_user("nobody"):
        names = [wait(environment.exec("whoami", user=user)).stdout for user in (None, 0)]
    assert names == ["nobody\n", "root\n"]


def test_output_is_whole_beyond_what_a_session_keeps(sh):
    assert len(sh("head -c 40M /dev/zero | tr '\\0' x")) == 40 << 20


def test_output_is_streamed_by_line(environment, wait):
    heard = []

    async def hear(*output):
        heard.append(output)

    async def run():
        with environment.scoped_output_callback(hear):
            await environment.exec(r"printf 'a\r'; sleep 0.01; printf 'b\nc\nd' >&2")

    wait(run())
    assert heard == [("a\rb\n", "stdout"), ("c\n", "stdout"), ("d", "stdout")]


def test_a_timeout_raises_as_docker_s_does_and_kills_nothing(environment, wait, sh):
    sh("mkfifo /go /done")
    with pytest.raises(RuntimeError, match=r"^Command timed out after 0.1 seconds$"):
        wait(environment.exec("read </go; seq 100000; echo alive >/done", timeout_sec=0.1))
    assert sh("timeout 20 sh -c 'echo >/go; cat /done'") == "alive"


def test_cancellation_kills_nothing(environment, wait, sh):
    async def cancel_once_started():
        command = asyncio.create_task(environment.exec("echo >/started; echo alive >/done"))
        await environment.exec("read </started")
        command.cancel()
        await asyncio.wait([command])
        return command.cancelled()

    sh("mkfifo /started /done")
    assert wait(cancel_once_started())
    assert sh("timeout 20 cat /done") == "alive"


def test_a_stop_fails_the_command_that_runs(environment, wait):
    async def stop_under_a_command():
        command = asyncio.create_task(environment.exec("sleep infinity"))
        await environment.exec("true")
        await environment.stop(delete=True)
        await command

    with pytest.raises(RuntimeError):
        wait(stop_under_a_command())


@pytest.mark.parametrize(
    ("target", "arrives_at"),
    [
        ("/old", "/old"),
        ("/new/deep/name", "/new/deep/name"),
        ("/new/", "/new/tool"),
        ("/tmp", "/tmp/tool"),
        ("/bin", "/usr/bin/tool"),
        ("/bin/name", "/usr/bin/name"),
        ("relative", "/relative"),
    ],
)
def test_an_uploaded_file_is_root_s_with_its_mode_and_time(start, wait, tmp_path, target, arrives_at):
    environment = start("RUN install -o nobody /dev/null /old\nUSER nobody\nWORKDIR /usr")
    tool = tmp_path / "tool"
    tool.write_text("text")
    tool.chmod(0o754)
    os.utime(tool, (5, 5))
    wait(environment.upload_file(tool, target))
    found = wait(environment.exec(f"stat -c '%U:%G %a %Y %s' {arrives_at}; stat -c %a /tmp"))
    assert found.stdout == "root:root 754 5 4\n1777\n"


def test_a_directory_goes_up_and_down(environment, wait, sh, tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    (source / "empty").mkdir(parents=True)
    (source / "tool").touch()
    (source / "tool").chmod(0o750)
    (source / "link").symlink_to("tool")
    os.chown(source / "tool", 1234, 1234)
    sh("touch /logs/agent/earlier")
    wait(environment.upload_dir(source, "/logs/agent"))
    assert sh("cd /logs/agent; stat -c '%U %a' . tool") == "root 777\nroot 750"
    wait(environment.download_dir("/logs/agent", target))
    assert sorted(os.listdir(target)) == ["earlier", "empty", "link", "tool"]
    assert (target / "link").is_symlink()
    assert stat.S_IMODE((target / "link").stat().st_mode) == 0o750


def test_a_download_brings_nothing_that_leads_out(environment, wait, sh, tmp_path):
    target = tmp_path / "target"
    target.mkdir()
    (target / "mine").symlink_to(tmp_path)
    (target / "replaced").symlink_to(tmp_path)
    sh("mkdir -p /out/sub; cd /out; mkfifo fifo; ln -s /etc/passwd absolute; ln -s /etc replaced")
    sh("cd /out; ln -s .. up; ln -s .. sub/top; ln -s top/.. sub/through; ln -s ../.. sub/above")
    wait(environment.download_dir("/out", target))
    assert (sorted(os.listdir(target)), os.listdir(target / "sub")) == (["mine", "sub"], ["top"])


def test_a_downloaded_file_replaces_a_link(environment, wait, sh, tmp_path):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.write_text("mine")
    target.symlink_to(outside)
    sh("printf theirs >/file; chown nobody /file; chmod 4700 /file; touch -d @5 /file")
    wait(environment.download_file("/file", target))
    assert (outside.read_text(), target.read_text()) == ("mine", "theirs")
    assert (stat.S_IMODE(target.stat().st_mode), target.stat().st_mtime) == (0o700, 5)


@pytest.mark.parametrize("source", ["/missing", "/link", "/fifo", "/etc"])
def test_only_a_regular_file_is_downloaded(environment, wait, sh, tmp_path, source):
    sh("ln -s /etc/shadow /link; mkfifo /fifo")
    with pytest.raises(RuntimeError, match=source):
        wait(environment.download_file(source, tmp_path / "target"))
    assert not (tmp_path / "target").exists()


def test_concurrent_trials_share_a_build_and_nothing_else(make, wait, sessions):
    async def trial(environment):
        await environment.start(force_build=False)
        result = await environment.exec("mkdir /mine && cat /built")
        await environment.stop(delete=True)
        return result.return_code, result.stdout

    async def job():
        environments = [make("RUN cat /proc/sys/kernel/random/uuid >/built") for _ in range(12)]
        return await asyncio.gather(*map(trial, environments))

    ((code, _),) = set(wait(job()))
    assert (code, sessions()) == (0, [])


@pytest.mark.parametrize("force_build", [False, True])
def test_force_build_prefers_the_dockerfile(start, wait, debian, force_build):
    environment = start("RUN touch /built", {"docker_image": debian}, force_build=force_build)
    assert wait(environment.is_file("/built")) == force_build


@pytest.mark.parametrize("delete", [False, True])
def test_a_stop_ends_the_session_and_leaves_an_evictable_image(start, wait, client, sessions, delete):
    environment = start(f"LABEL harbor.delete={delete}")
    assert len(sessions()) == 1
    wait(environment.stop(delete))
    assert sessions() == []
    labels = {"harbor.delete": str(delete)}
    assert [image.origin for image in client.images.list() if image.config.get("Labels") == labels] == [
        "built"
    ]


@pytest.mark.parametrize(
    ("instructions", "task", "error", "message"),
    [
        ("RUN echo broken; false", {}, SandboxBuildFailedError, "broken"),
        ("ENTRYPOINT echo gave up; exit 3", {}, RuntimeError, "ENTRYPOINT .* 3: gave up"),
        ('HEALTHCHECK --interval=10ms CMD ["false"]', {}, RuntimeError, "HEALTHCHECK"),
        ("HEALTHCHECK --interval=10ms --timeout=10ms CMD sleep infinity", {}, RuntimeError, "HEALTHCHECK"),
        ("", {"workdir": "/missing"}, RuntimeError, "/missing"),
    ],
)
def test_a_start_that_fails_says_why(make, wait, sessions, instructions, task, error, message):
    environment = make(instructions, task, entrypoint_seconds=60)
    with pytest.raises(error, match=message):
        wait(environment.start(force_build=False))
    wait(environment.stop(delete=True))
    assert sessions() == []


def test_a_build_that_runs_out_of_time_is_ended(make, wait, client):
    environment = make("RUN sleep infinity")
    others = len(client.sessions())
    with pytest.raises(TimeoutError):
        wait(asyncio.wait_for(environment.start(force_build=False), 0.3))
    wait(environment.stop(delete=True))
    wait_until(lambda: len(client.sessions()) <= others)


def test_an_entrypoint_and_a_healthcheck_can_be_cleared(start, wait):
    assert wait(start('ENTRYPOINT [""]\nHEALTHCHECK NONE').exec("true")).return_code == 0


def test_mounts_are_refused(start):
    with pytest.raises(UnsupportedTaskError, match="mounts"):
        start(mounts=[{"type": "bind", "source": "/data", "target": "/data"}])


@pytest.mark.parametrize(
    ("policy", "limits"), [("auto", {"cpus": 0.5, "memory_bytes": 64 << 20}), ("ignore", {"cpus": 0.5})]
)
def test_limits_are_asked_of_a_host_that_has_them(start, monkeypatch, policy, limits):
    async def capabilities(_):
        return {"limits_supported": True}

    async def create(_, **fields):
        raise LookupError(fields["limits"])

    monkeypatch.setattr(isoexec.AsyncClient, "capabilities", capabilities)
    monkeypatch.setattr(isoexec.AsyncClient, "create", create)
    with pytest.raises(LookupError) as asked:
        start(task={"cpus": 0.5, "memory_mb": 64}, memory_enforcement_policy=policy)
    assert asked.value.args == (limits,)


def test_a_memory_limit_binds(start, wait, client):
    if not client.capabilities()["limits_supported"]:
        pytest.skip("the gateway has no cgroup")
    environment = start(task={"memory_mb": 32}, memory_enforcement_policy="limit")
    assert wait(environment.exec("dd if=/dev/zero of=/dev/null bs=96M count=1")).return_code == 137


def test_a_limit_that_is_demanded_and_cannot_be_had_fails(start, client):
    if client.capabilities()["limits_supported"]:
        pytest.skip("the gateway enforces limits")
    with pytest.raises(UnsupportedTaskError, match=r"--memory limit.*cgroup"):
        start(task={"memory_mb": 32}, memory_enforcement_policy="limit")


def test_options_name_the_gateway_and_the_idle_timeout(start, gateway, sessions, monkeypatch, tmp_path):
    monkeypatch.setenv("ISOEXEC_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("EXECD_ACCESS_TOKEN", "wrong")
    start(url=gateway.url, token=gateway.token, idle_timeout_seconds=90)
    (session,) = sessions()
    assert 0 < session.idle_remaining_seconds <= 90


def test_preflight_names_what_is_wrong(gateway):
    with pytest.raises(ValueError, match="Unknown option 'keep_containers'"):
        Environment.preflight({"keep_containers": True})
    with pytest.raises(SystemExit, match="401"):
        Environment.preflight({"token": "wrong"})
    with socket.create_server(("127.0.0.1", 0)) as closed:
        port = closed.getsockname()[1]
    with pytest.raises(SystemExit, match="isoexec serve"):
        Environment.preflight({"url": f"http://127.0.0.1:{port}"})


def test_a_lost_session_is_an_error_that_harbor_does_not_grade(environment, wait, client, sessions):
    client.attach(sessions()[0].session_id).delete()
    with pytest.raises(RuntimeRequestError) as lost:
        wait(environment.exec("true"))
    assert policy_for(lost.typename) == ErrorPolicy(
        should_retry=True, should_grade=False, has_valid_reward=False
    )


def test_after_a_lost_request_nothing_can_be_graded(environment, wait, monkeypatch):
    async def lose(*_, **__):
        raise isoexec.ConnectionLost("unplugged")

    with monkeypatch.context() as patch, pytest.raises(RuntimeRequestError):
        patch.setattr(isoexec.AsyncSession, "run", lose)
        wait(environment.exec("true"))
    with pytest.raises(RuntimeRequestError, match="unplugged"):
        wait(environment.exec("true"))
