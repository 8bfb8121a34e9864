"""Sessions and runs through the released SDK."""

import subprocess
from pathlib import Path

import pytest
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.execd import ExecutionHandlers
from opensandbox.models.execd_sync import ExecutionHandlersSync
from opensandbox.models.isolated import (
    BindMount,
    CreateIsolatedSessionRequest,
    IsolatedOverlaySpec,
    IsolatedRunOpts,
)

from conftest import Blocking
from gateway_process import wait_until

TEST = "from calculator import add\n\ndef test_add():\n    assert add(2, 3) == 5\n"


def snapshot(root: Path):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in root.rglob("*")}


def test_a_repository_is_mended_and_tested_in_a_session_and_stays_untouched(create, workspace):
    (workspace / "calculator.py").write_text("def add(a, b):\n    return a * b\n")
    (workspace / "test_calculator.py").write_text(TEST)
    set_up = "git init -q; git config user.name test; git config user.email test@example.invalid"
    script = f"{set_up}; git add .; git commit -qm 'Add the calculator'"
    subprocess.run(["sh", "-ec", script], cwd=workspace, env={"PATH": "/usr/bin:/bin"}, check=True)
    before = snapshot(workspace)

    session = create()
    session.run("export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1; check() { python3 -m pytest -q; }")
    failing = session.run("check")
    assert failing.exit_code == 1 and "1 failed" in failing.text
    session.files.write_file("calculator.py", "def add(a, b):\n    return sum((a, b))\n", mode=644)
    passing = session.run("check && git commit -qam 'Mend add'")
    assert passing.exit_code == 0 and "1 passed" in passing.text
    assert session.run("git log --format=%s").text == "Mend add\nAdd the calculator"
    session.delete()
    assert snapshot(workspace) == before


def test_capabilities(isolation):
    capabilities = isolation.capabilities()
    assert capabilities.available and capabilities.setpriv_available
    assert capabilities.diff_supported and capabilities.commit_supported
    assert capabilities.isolator and capabilities.version


def test_get_list_and_delete(isolation, create):
    session = create(idle_timeout_seconds=600)
    state = session.get()
    assert (state.status, state.created_at) == ("active", session.info.created_at)
    assert 0 < state.idle_remaining_seconds <= 600
    assert [listed.session_id for listed in isolation.list()] == [session.session_id]

    session.delete()
    assert isolation.list() == []
    gone = (session.get, session.delete, lambda: session.run("true"))
    for call in (*gone, lambda: isolation.attach(session.session_id)):
        with pytest.raises(SandboxApiException) as raised:
            call()
        assert raised.value.status_code == 404


def test_attach_gives_the_create_fields_and_the_same_shell(isolation, create, workspace):
    fields = {
        "profile": "balanced",
        "extra_writable": [str(workspace / "docs")],
        "binds": [{"source": str(workspace), "dest": "/data", "readonly": True}],
        "share_net": True,
        "env_passthrough": {"mode": "allow", "keys": ["DEMO_TOKEN"]},
        "uid": 0,
        "gid": 4321,
        "uid_mode": "setpriv",
        "idle_timeout_seconds": 600,
    }
    session = create("ro", **fields)
    session.run("kept=yes")
    attached = isolation.attach(session.session_id)
    assert attached.info.model_dump(include=set(fields)) == fields
    assert (attached.info.workspace.path, attached.info.workspace.mode) == (
        str(workspace),
        "ro",
    )
    assert attached.run("echo $kept $DEMO_TOKEN $PLAIN $(id -g)").text == "yes secret 4321"
    assert attached.files.read_file("/data/docs/guide.md", limit=1) == "one"


def test_output_and_exit_codes(create):
    session = create()
    run = session.run(r"printf 'a\n\nb'; echo problem >&2; exit 3")
    assert (run.text, run.exit_code) == ("a\n\nb", 3)
    assert [message.text for message in run.logs.stderr] == ["problem\n"]
    run = session.run("echo $$ $PLAIN $DEMO_TOKEN")
    assert (run.text, run.exit_code, run.error) == ("2 plain", 0, None)
    assert run.id and run.complete


def test_envs_and_timeouts(create):
    session = create()
    value = 'it\'s $(quoted)\n"twice"'
    assert (
        session.run('copy=$GIVEN; echo "$GIVEN"', opts=IsolatedRunOpts(envs={"GIVEN": value})).text == value
    )
    assert session.run("sleep 1000", opts=IsolatedRunOpts(timeout_seconds=1)).exit_code == 137
    assert session.run('echo "$GIVEN$copy"').text == value


def test_handlers_see_each_event(isolation, create):
    seen = []

    def note(name):
        async def later(_event):
            seen.append(name)

        return later if isinstance(isolation, Blocking) else lambda _event: seen.append(name)

    names = ["on_init", "on_stdout", "on_stderr", "on_error", "on_execution_complete"]
    kind = ExecutionHandlers if isinstance(isolation, Blocking) else ExecutionHandlersSync
    create().run(
        "echo out; echo err >&2; false",
        handlers=kind(**{name: note(name) for name in names}),
    )
    assert sorted(seen) == sorted(names)


@pytest.mark.parametrize("mode", ["overlay", "rw", "ro"])
def test_background_runs(create, mode):
    session = create(mode)
    code = "echo $GIVEN; until [ -e /tmp/gate ]; do sleep 0.01; done; echo last >&2; exit 4"
    run = session.run_background(code, opts=IsolatedRunOpts(envs={"GIVEN": "first"}))
    wait_until(lambda: session.run_logs(run.run_id).text == "first\n")
    cursor = session.run_logs(run.run_id).cursor
    assert session.run_status(run.run_id).running

    session.run("touch /tmp/gate")
    wait_until(lambda: not session.run_status(run.run_id).running)
    status = session.run_status(run.run_id)
    assert (status.exit_code, status.error) == (4, None)
    assert status.finished_at >= status.started_at
    assert session.run_logs(run.run_id, cursor).text == "last\n"
    with pytest.raises(SandboxApiException) as raised:
        session.run_status("unknown")
    assert raised.value.status_code == 404


def test_run_once(isolation, workspace):
    binds = [BindMount(source=str(workspace / "docs"), dest="/manual", readonly=True)]
    run = isolation.run_once(
        "cp /manual/guide.md .",
        workspace=str(workspace),
        workspace_mode="rw",
        binds=binds,
    )
    assert run.exit_code == 0 and (workspace / "guide.md").exists()
    assert isolation.list() == []


def test_a_session_as_a_context_over_several_overlays(isolation, workspace):
    overlays = [
        IsolatedOverlaySpec(path=str(workspace), persist=False),
        IsolatedOverlaySpec(path=str(workspace / "docs"), mode="rw"),
    ]
    with isolation.session(CreateIsolatedSessionRequest(overlays=overlays)) as session:
        assert session.run("touch private docs/shared").exit_code == 0
        attached = isolation.attach(session.session_id).info.overlays
        assert [(each.mode, each.persist) for each in attached] == [
            ("overlay", False),
            ("rw", None),
        ]
    assert (workspace / "docs/shared").exists() and not (workspace / "private").exists()
    assert isolation.list() == []


def test_userns_works(isolation, create):
    fields = {"uid_mode": "userns", "uid": 1234, "gid": 1234}
    assert isolation.capabilities().userns_available
    assert create(**fields).run("touch made && id -u").text == "1234"


def test_a_refused_create_says_why(create):
    with pytest.raises(SandboxApiException) as raised:
        create(extra_writable=["/usr"])
    assert raised.value.status_code == 400
    assert b"extra_writable" in raised.value.response_body
