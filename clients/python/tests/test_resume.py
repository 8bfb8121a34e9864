"""A run happens once and its output arrives once, whatever becomes of the connection."""

import socket
import socketserver
import threading
import uuid
from contextlib import suppress

import pytest

import isoexec
from gateway_process import wait_until

GATED = "echo ran >> count; echo before; until [ -e go ]; do sleep 0.01; done; echo after; exit 7"


class CuttingProxy(socketserver.ThreadingTCPServer):
    """Relays to the gateway, and drops the nth connection after `cuts[n]` bytes of its reply."""

    daemon_threads = True

    def __init__(self, gateway):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.gateway_address = ("127.0.0.1", int(gateway.address.rpartition(":")[2]))
        self.cuts = []

    def finish_request(self, client, _):
        allowance = self.cuts.pop(0) if self.cuts else 1 << 40
        try:
            server = socket.create_connection(self.gateway_address)
        except ConnectionRefusedError:
            client.recv(65536)
            return client.sendall(
                b"HTTP/1.1 502 Bad Gateway\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
            )
        with server, suppress(OSError):
            threading.Thread(target=self.relay, args=(client, server, 1 << 40), daemon=True).start()
            self.relay(server, client, allowance)

    @staticmethod
    def relay(source, sink, allowance):
        with suppress(OSError):
            while allowance >= 0 and (data := source.recv(65536)):
                sink.sendall(data[:allowance])
                allowance -= len(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(gateway):
    with CuttingProxy(gateway) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def session(client, workspace):
    """Writes in place, so that a test can count runs and open gates without the gateway."""
    return client.create(workspace, mode="rw")


def test_a_run_resumes_wherever_the_connection_drops(connect, proxy, session, workspace):
    # Before the reply, inside its headers, and then all through the events.
    proxy.cuts = [0, 0, 20, *range(150, 900, 53)]
    seen = []
    code = "echo ran >> count; for n in $(seq 100); do echo $n; sleep 0.005; done; exit 7"
    result = connect(proxy.url).attach(session.id).run(code, on_output=seen.append)
    expected = "".join(f"{n}\n" for n in range(1, 101))
    assert len(proxy.cuts) < 10
    assert (result.stdout, result.exit_code, result.truncated) == (expected, 7, False)
    assert "".join(output.text for output in seen) == expected
    assert (workspace / "count").read_text() == "ran\n"


@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_a_run_resumes_after_the_gateway_restarts(gateway, session, workspace, how):
    restart = threading.Timer(0.2, gateway.start)

    def stop_gateway(output):
        if output.text == "before\n":
            getattr(gateway.process, how)()
            gateway.process.wait()
            (workspace / "go").touch()
            restart.start()

    result = session.run(GATED, on_output=stop_gateway)
    restart.join()
    assert (result.stdout, result.exit_code) == ("before\nafter\n", 7)
    assert (workspace / "count").read_text() == "ran\n"


@pytest.mark.parametrize("way", ["gateway", "proxy"])
def test_after_giving_up_the_run_can_be_attached_to(request, connect, gateway, session, workspace, way):
    impatient = connect(request.getfixturevalue(way).url, resume_seconds=0.1).attach(session.id)
    with pytest.raises(isoexec.ConnectionLost) as lost:
        impatient.run(GATED, on_output=lambda _: gateway.kill())
    gateway.start()
    (workspace / "go").touch()
    assert session.run(GATED, run_id=lost.value.run_id).stdout == "before\nafter\n"
    assert (workspace / "count").read_text() == "ran\n"
    with pytest.raises(isoexec.Conflict):
        session.run("other code", run_id=lost.value.run_id)


def test_a_run_whose_callback_fails_during_a_restart_is_still_killed(gateway, session):
    restart, run_id = threading.Timer(0.2, gateway.start), str(uuid.uuid4())

    def fail(_):
        gateway.kill()
        restart.start()
        raise LookupError

    with pytest.raises(LookupError):
        session.run("echo up; sleep 60", on_output=fail, run_id=run_id)
    restart.join()
    assert session.status(run_id).reason == "interrupted"


def test_output_lost_while_away_is_flagged(gateway, session, workspace):
    def stay_away(output):
        if output.text == "before\n":
            gateway.kill()
            (workspace / "go").touch()
            wait_until((workspace / "done").exists)
            gateway.start()

    code = (
        "echo before; until [ -e go ]; do sleep 0.01; done; yes $(printf %0999d 0) | head -c 40M; touch done"
    )
    result = session.run(code, on_output=stay_away)
    assert (result.ok, result.truncated) == (True, True)


def test_other_calls_wait_for_a_restart(gateway, session):
    gateway.kill()
    restart = threading.Timer(0.2, gateway.start)
    restart.start()
    session.write("file", "content")
    restart.join()
    assert session.read("file") == b"content"


def test_a_call_that_may_have_taken_effect_is_not_repeated(connect, proxy, client, workspace):
    direct = client.create(workspace)
    relayed = connect(proxy.url).attach(direct.id)
    # The connection carries one whole reply, and drops in the middle of the next.
    proxy.cuts = [300]
    relayed.checkpoint()
    with pytest.raises(isoexec.ConnectionLost):
        relayed.checkpoint()
    assert len(direct.checkpoints()) == 2


def test_a_gateway_that_never_answered_fails_at_once(connect, gateway):
    gateway.kill()
    with pytest.raises(isoexec.ConnectionLost, match=gateway.address):
        connect(resume_seconds=1e9).attach(str(uuid.uuid4())).info()
