"""Finding sessions and their gateway again, and leaving none behind."""

import gc
import socket

import pytest

import isoexec
from gateway_process import wait_until


def ids(sessions):
    return [session.session_id for session in sessions]


def test_sessions_are_found_and_deleted_by_label(client, workspace):
    other = client.create(workspace, labels={"job": "b"})
    parent = client.create(workspace, labels={"job": "a&b=c"}, persist={"enabled": True})
    (fork,) = parent.fork(labels={"role": "rollout"})
    assert (fork.info().labels, fork.info().parent_id) == ({"job": "a&b=c", "role": "rollout"}, parent.id)
    assert ids(client.sessions({"role": None})) == [fork.id]
    with pytest.raises(isoexec.InvalidRequest, match="label"):
        client.delete_sessions({})

    assert client.delete_sessions({"job": "a&b=c"}) == [parent.id, fork.id]
    assert ids(client.sessions()) == [other.id]
    assert [session.status for session in client.sessions(retained=True)] == ["active"] + 2 * ["retained"]


def test_a_session_lives_while_it_is_held_and_no_longer(gateway, workspace):
    def await_a_timeout():
        clock = client.create(workspace, idle_timeout_seconds=3, labels={"clock": ""})
        wait_until(lambda: clock.id not in ids(client.sessions()))

    with isoexec.Client(gateway.url, gateway.token) as client:
        parent = client.create(workspace, keepalive=True, idle_timeout_seconds=2)
        held, dropped = parent.fork(2)
        dropped.start("sleep 1000")
        del dropped
        gc.collect()
        await_a_timeout()
        assert ids(client.sessions()) == [parent.id, held.id]
    with isoexec.Client(gateway.url, gateway.token) as client:
        wait_until(lambda: not client.sessions())


def test_a_gateway_is_followed_to_a_new_port(connect, gateway, workspace):
    session = connect(None, runtime_dir=gateway.runtime_dir).create(workspace)
    session.run("KEPT=yes")
    gateway.kill()
    with socket.create_server(("127.0.0.1", int(gateway.address.rpartition(":")[2]))):
        gateway.address = "127.0.0.1:0"
        gateway.start()
        assert session.run("echo $KEPT").stdout == "yes\n"


def test_a_url_in_the_environment_serves_where_no_other_is_given(connect, gateway, monkeypatch, tmp_path):
    monkeypatch.setenv("ISOEXEC_URL", gateway.url)
    assert connect(None).capabilities()["available"]
    with pytest.raises(isoexec.ConnectionLost, match="isoexec serve"):
        connect(None, runtime_dir=tmp_path)
