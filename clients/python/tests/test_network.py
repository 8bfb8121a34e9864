"""Private networks, with a server on the gateway's loopback as the only host."""

import shutil
import socket

import pytest

import isoexec


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_a_session_is_cut_off_and_its_fork_let_out(client, workspace, port):
    entry = f"host.isoexec.internal:{port}"
    connect = f"(: <>/dev/tcp/192.0.0.1/{port})"
    with client.create(workspace, network={"allow": [entry]}) as session:
        assert session.run(connect).ok
        session.allow([])
        assert "refused" in session.run(connect).stderr
        with session.fork()[0] as closed, session.fork(network={"allow": [entry]})[0] as opened:
            assert [closed.run(connect).ok, opened.run(connect).ok] == [False, True]
        session.allow(entry)
        assert session.run(connect).ok


def test_a_build_takes_a_network(client, tmp_path, port):
    shutil.copy("/bin/busybox", tmp_path)
    step = f'RUN ["/busybox", "nc", "192.0.0.1", "{port}", "-e", "/busybox", "true"]'
    (tmp_path / "Dockerfile").write_text(f"FROM scratch\nCOPY busybox /\n{step}\n")
    with pytest.raises(isoexec.BuildFailed):
        client.images.build(tmp_path, network={"allow": []})
    assert client.images.build(tmp_path, network={"allow": [f"host.isoexec.internal:{port}"]}).digest
