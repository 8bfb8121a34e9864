import asyncio
import pickle
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import isoexec
from gateway_process import wait_until


def test_leaving_the_block_deletes_the_session_even_on_error(client, workspace):
    with pytest.raises(KeyError), client.create(workspace) as session:
        assert [info.session_id for info in client.sessions()] == [session.id]
        assert client.attach(session.id).info().status == "active"
        assert isinstance(session.info().env_removed, list)
        raise KeyError
    with pytest.raises(isoexec.SessionNotFound):
        session.info()
    session.delete()


def test_the_local_gateway_is_found_in_its_runtime_directory(connect, gateway, tmp_path):
    assert connect(None, runtime_dir=gateway.runtime_dir).capabilities()["available"]
    with pytest.raises(isoexec.ConnectionLost, match="isoexec serve"):
        connect(None, runtime_dir=tmp_path)


def test_a_run_gives_its_output_and_exit_code_and_keeps_state(session):
    session.run("mkdir sub; cd sub; name=kept").check()
    result = session.run('echo "$name $X ${PWD##*/}"; cat >&2; exit 3', envs={"X": "once"}, stdin="in")
    assert (result.stdout, result.stderr, result.exit_code) == ("kept once sub\n", "in", 3)
    with pytest.raises(isoexec.RunFailed, match=r"exit code 3 \(exited\): in") as failure:
        result.check()
    assert pickle.loads(pickle.dumps(failure.value)).result == result
    assert session.run("sleep 600", timeout_seconds=1).reason == "timeout"


def test_output_is_exact(session):
    text = "a\u2028b\x85c\r\n\ndata: x\n" + "é" * 3_000_000 + "\nunfinished"
    session.write("text", text)
    assert session.run("cat text").stdout == text


def test_output_streams_while_the_run_goes_on(client, workspace):
    seen = []

    def release(output):
        seen.append(output)
        (workspace / "go").touch()

    code = "echo first; until [ -e go ]; do sleep 0.01; done; echo second >&2"
    result = client.create(workspace, mode="rw").run(
        code, on_output=release, capture=False, timeout_seconds=30
    )
    assert seen == [isoexec.Output("stdout", "first\n"), isoexec.Output("stderr", "second\n")]
    assert (result.ok, result.stdout) == (True, "")


@pytest.mark.parametrize("error", [ValueError, isoexec.ConnectionLost])
def test_an_exception_from_the_callback_kills_the_run(session, error):
    def fail(_):
        raise error("mine")

    run_id = str(uuid.uuid4())
    with pytest.raises(error, match="mine"):
        session.run("echo started; sleep 600", on_output=fail, run_id=run_id)
    assert session.status(run_id).reason == "interrupted"


def test_ctrl_c_kills_the_run(gateway, workspace):
    with isoexec.Client(gateway.url, gateway.token) as client, client.create(workspace) as session:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            session.run("echo started; sleep 600", on_output=lambda _: signal.raise_signal(signal.SIGINT))
        signal.signal(signal.SIGINT, previous)
        assert session.run("echo next").stdout == "next\n"


def test_cancelling_the_task_kills_the_run(gateway, workspace):
    async def main():
        async with isoexec.AsyncClient(gateway.url, gateway.token) as client:
            session, outputs = await client.create(workspace), asyncio.Queue()
            task = asyncio.create_task(session.run("echo started; sleep 600", on_output=outputs.put))
            await outputs.get()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert (await session.run("echo next")).stdout == "next\n"

    asyncio.run(asyncio.wait_for(main(), 30))


def test_the_blocking_client_serves_threads_and_works_inside_an_event_loop(gateway, workspace):
    async def echo(number):
        with client.create(workspace) as session:
            return int(session.run(f"echo {number}").stdout)

    with isoexec.Client(gateway.url, gateway.token) as client, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda number: asyncio.run(echo(number)), range(8))) == list(range(8))


def test_background_runs(session):
    run_id = session.start("cat; exit 4", stdin_open=True)
    session.send(run_id, "hello", close=True)
    wait_until(lambda: session.status(run_id).state == "finished")
    assert session.status(run_id).exit_code == 4
    assert session.logs(run_id, 1) == isoexec.Log(b"ello", 5, 0)
    sleeper = session.start("sleep 600")
    session.interrupt(sleeper)
    wait_until(lambda: session.status(sleeper).reason == "interrupted")


def test_refusals_are_typed(connect, client, session, workspace):
    refusals = [
        (isoexec.Unauthorized, "X-EXECD-ACCESS-TOKEN", lambda: connect(token="wrong").sessions()),
        (isoexec.InvalidRequest, "share_nett", lambda: client.create(workspace, share_nett=False)),
        (isoexec.InvalidRequest, "code", lambda: session.run("")),
        (isoexec.SessionNotFound, "404", lambda: client.attach(str(uuid.uuid4())).run("true")),
        (isoexec.FileNotFound, "absent", lambda: session.read("absent")),
        (isoexec.CheckpointNotFound, "404", lambda: session.rollback(str(uuid.uuid4()))),
        (isoexec.PermissionDenied, "403", lambda: client.create(workspace, mode="ro").write("new", "")),
        (isoexec.Conflict, str(workspace), lambda: client.create(workspace, mode="rw").checkpoint()),
        (isoexec.LimitExceeded, "8 MiB", lambda: session.run("#" * (9 << 20))),
    ]
    for kind, words, call in refusals:
        with pytest.raises(kind, match=words) as refusal:
            call()
        assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)
