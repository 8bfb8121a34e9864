"""Runs the Ray example, and kills one worker's gateway and the other's actor while their rollouts run.

test_ray.py starts this in network and PID namespaces of its own, so every process in /proc is the test's.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import tomllib
from collections import Counter
from pathlib import Path

from gateway_process import EXECUTABLE, REPOSITORY, wait_until

EXAMPLE = REPOSITORY / "deploy/ray"


class Gate:
    """Counts the steps that sessions start, and holds the attempts until it is opened."""

    def __init__(self):
        self.started = []
        self.opened = threading.Event()
        self._server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def before(self, name, code):
        port = self._server.getsockname()[1]
        return f"{{ echo {name} >&3; read <&3; }} 3<>/dev/tcp/127.0.0.1/{port}\n{code}"

    def _accept(self):
        while True:
            threading.Thread(target=self._hold, args=(self._server.accept()[0],), daemon=True).start()

    def _hold(self, connection):
        with connection, connection.makefile() as lines:
            name = lines.readline().strip()
            self.started.append(name)
            if name != "prepare":
                self.opened.wait()


def processes(*words):
    """The id and the parent's id of each live process whose command line has all of `words`."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if all(word in (entry / "cmdline").read_bytes() for word in words):
                found.append(
                    (int(entry.name), int((entry / "stat").read_text().rpartition(")")[2].split()[1]))
                )
        except OSError:
            continue
    return found


def gateway(worker):
    """The id and the parent's id of a worker's gateway. Until `exec`, its new child looks the same."""
    found = dict(processes(b"\0serve\0", b"-%d/run\0" % worker))
    (ids,) = ((pid, parent) for pid, parent in found.items() if parent not in found)
    return ids


def main(directory):
    assert os.getppid() == 1, "not in a PID namespace of its own"
    gate, task = Gate(), tomllib.loads((EXAMPLE / "example/task.toml").read_text())
    task["repository"] = str(EXAMPLE / "example" / task["repository"])
    task["prepare"] = gate.before("prepare", task["prepare"])
    task["attempts"] = [gate.before(number, code) for number, code in enumerate(task["attempts"])]
    (directory / "task.toml").write_text("".join(f"{key} = {json.dumps(task[key])}\n" for key in task))
    command = [EXAMPLE / "best_of_n.py", "task.toml", f"--isoexec={EXECUTABLE}", "--state=state"]
    driver = subprocess.Popen([sys.executable, *command], cwd=directory)

    wait_until(lambda: len(gate.started) == 6 or driver.poll() is not None, 300)
    (first_gateway, _), (_, second_actor) = gateway(0), gateway(1)
    os.kill(first_gateway, signal.SIGKILL)
    os.kill(second_actor, signal.SIGKILL)
    # The restarted actor has prepared again and forked its two rollouts.
    wait_until(lambda: len(gate.started) == 9 or driver.poll() is not None, 300)
    gate.opened.set()

    assert driver.wait() == 0
    wait_until(lambda: not processes(b"\0supervise\0") and not processes(b"\0serve\0"))
    (directory / "started.json").write_text(json.dumps(Counter(gate.started)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
