"""Runs the Ray example with cheats on a cluster of two nodes, and kills parts of it meanwhile.

test_ray.py starts this in network, mount and PID namespaces of its own, so every process in /proc is the
test's. What it observes goes to `observed.json`.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import tomllib
from collections import Counter
from pathlib import Path

from ray.cluster_utils import Cluster

import spy
from cheats import cheats, leak_into_history, make_checkout
from gateway_process import EXECUTABLE, wait_until

# The test's directory is mounted here. Under /tmp, no session would see it in any case.
TOP = Path("/media")
CHECKOUT, WORKTREE, SLUG, STATE = (TOP / name for name in ("checkout", "worktree", "slug", "state"))
GATE = TOP / "gate"
EXAMPLE = WORKTREE / "deploy/ray"
WAIT_SECONDS = 300
NODE = {"num_cpus": 2, "node_ip_address": "127.0.0.1", "include_dashboard": False, "no_monitor": True}
# A node that refuses connections is then given up at once. A slow one still has ten seconds for each check.
QUICK_HEALTH_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 100}


class Gate:
    """Counts the steps that sessions start, and holds the attempts until it is opened."""

    def __init__(self):
        self.started = []
        self.opened = threading.Event()
        self._server = socket.create_server(str(GATE), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def before(self, name, code):
        ask = f"s = socket(AF_UNIX); s.connect('{GATE}'); s.send(b'{name}\\n'); s.recv(1)"
        return f'python3 -c "from socket import *; {ask}"\n{code}'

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
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if all(word.encode() in (entry / "cmdline").read_bytes() for word in words):
                found[int(entry.name)] = int((entry / "stat").read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
    return found


def gateways(*words):
    """The same for gateways. Until `exec`, setpriv and a gateway's new child look like one."""
    found = processes("\0serve\0", *words)
    starting = processes("setpriv\0")
    return {pid: parent for pid, parent in found.items() if parent not in found and pid not in starting}


def write_task(gate, places):
    """The example's task, with the cheats first. Its own four attempts then take all CPUs, and wait."""
    task = tomllib.loads((EXAMPLE / "example/task.toml").read_text())
    tests = task.pop("tests")
    task["repository"] = str(SLUG)
    # With the ballast, the snapshot travels in more than one piece.
    task["prepare"] = gate.before("prepare", f"head -c 5M /dev/urandom > /tmp/ballast; {task['prepare']}")
    held = [gate.before(number, code) for number, code in enumerate(task["attempts"])]
    task["attempts"] = [code for code, _ in cheats(places).values()] + held
    lines = [f"{json.dumps(key)} = {json.dumps(value)}" for key, value in [*task.items(), *tests.items()]]
    lines.insert(len(task), "[tests]")
    (WORKTREE / "task.toml").write_text("\n".join(lines))


def kill_gateway_then_actor(node):
    mark = f"-{node.node_id[:8]}/run\0"
    for kills_actor in (False, True):
        ((gateway, actor),) = gateways(mark).items()
        os.kill(actor if kills_actor else gateway, signal.SIGKILL)
        wait_until(lambda old=gateway: gateways(mark).keys() - {old}, WAIT_SECONDS)


def main():
    assert os.getppid() == 1, "not in a PID namespace of its own"
    make_checkout(CHECKOUT)
    subprocess.run(["git", "worktree", "add", "-q", WORKTREE], cwd=CHECKOUT, check=True)
    shutil.copytree(EXAMPLE / "example/repository", SLUG)
    leak_into_history(SLUG)
    os.chdir(WORKTREE)

    cluster = Cluster()
    kept, lost = cluster.add_node(**NODE, _system_config=QUICK_HEALTH_CHECKS), cluster.add_node(**NODE)
    port = int(cluster.address.rpartition(":")[2])
    directories = [".", *map(str, (CHECKOUT, WORKTREE, SLUG, STATE, TOP / "ray"))]
    gate, places = Gate(), {"directories": directories, "ports": [port]}
    write_task(gate, places)
    command = [EXAMPLE / "best_of_n.py", "task.toml", f"--isoexec={EXECUTABLE}", f"--state={STATE}"]
    os.environ["RAY_ADDRESS"] = cluster.address
    with (TOP / "printed").open("w") as printed:
        driver = subprocess.Popen([sys.executable, *command], stdout=printed)

    wait_until(lambda: len(gate.started) == 5 or driver.poll() is not None, WAIT_SECONDS)
    observed = {"gateways": len(gateways()), "stores": len(list(STATE.glob("*/upper/images")))}
    observed["leads"] = spy.leads(places)
    kill_gateway_then_actor(kept)
    cluster.remove_node(lost)
    gate.opened.set()

    assert driver.wait() == 0
    wait_until(lambda: not gateways())
    left = [path.name.partition("-")[2] for path in STATE.iterdir()]
    observed |= {"started": Counter(gate.started), "left": left, "lost": lost.node_id[:8]}
    (TOP / "observed.json").write_text(json.dumps(observed))


if __name__ == "__main__":
    main()
