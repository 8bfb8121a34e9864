"""Best-of-N on Ray: one node prepares the task, all get its snapshot, and the best patch comes home."""

import argparse
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
import ray.cloudpickle

import isoexec
from node import Node
from owned_gateway import connect
from rollout import Graded, attempt, grade
from task import Rules, Task

RETRIES = 3
# The client resumes runs by itself, but does not repeat a create or a fork whose reply was lost.
LOST = [isoexec.ConnectionLost, isoexec.Unavailable]
CLOSE_SECONDS = 60
NODE_LABEL = "ray.io/node-id"

Nodes = dict[str, Any]
"""The handles of the `Node` actors, by the ids of their nodes."""


def live_nodes() -> dict[str, dict[str, Any]]:
    """What Ray says of each, by its id."""
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]


def roll_out(runtime_dirs: dict[str, Path], rules: Rules, code: str) -> tuple[str, Graded | None]:
    """A Ray task, which shares its node's gateway with the others there."""
    here = ray.get_runtime_context().get_node_id()
    with connect(runtime_dirs[here]) as client:
        patch = attempt(client, rules, code)
        return here, None if patch is None else grade(client, rules, patch)


@contextmanager
def started_nodes(executable: str, state: Path) -> Iterator[Nodes]:
    """Starts a gateway on each node that has CPUs, and removes them all afterwards."""
    job, nodes = uuid.uuid4().hex[:8], Nodes()
    for node_id, node in live_nodes().items():
        if not node["Resources"].get("CPU"):
            continue
        actor = ray.remote(Node).options(
            num_cpus=0, label_selector={NODE_LABEL: node_id}, max_restarts=RETRIES, max_task_retries=RETRIES
        )
        nodes[node_id] = actor.remote(executable, state / f"{job}-{node_id[:8]}")
    if not nodes:
        sys.exit("no node of the cluster has a CPU")
    try:
        yield nodes
    finally:
        closing = [nodes[node_id].close.remote() for node_id in nodes.keys() & live_nodes().keys()]
        ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)


def prepare(nodes: Nodes, task: Task, hide: set[Path]) -> None:
    """Prepares the task on one node, and gives the others its snapshot."""
    first, *others = nodes.values()
    ray.get(first.prepare.options(retry_exceptions=LOST).remote(task.repository, task.prepare, hide))
    if others:
        ray.get(first.export.options(retry_exceptions=LOST).remote())
        ray.get([other.import_from.options(retry_exceptions=LOST).remote(first) for other in others])


def roll_out_all(nodes: Nodes, task: Task, workers: int) -> Iterator[tuple[int, str, Graded | None]]:
    """Each attempt's number, node and result as it ends, with at most `workers` under way."""
    runtime_dirs = {node_id: ray.get(actor.runtime_dir.remote()) for node_id, actor in nodes.items()}
    remote = ray.remote(roll_out).options(
        label_selector={NODE_LABEL: f"in({','.join(nodes)})"},
        scheduling_strategy="SPREAD",
        max_retries=RETRIES,
        retry_exceptions=LOST,
    )
    waiting = list(enumerate(task.attempts))[::-1]
    running: dict[Any, int] = {}
    while waiting or running:
        while waiting and len(running) < workers:
            number, code = waiting.pop()
            running[remote.remote(runtime_dirs, task.rules, code)] = number
        (ended,), _ = ray.wait(list(running))
        node_id, graded = ray.get(ended)
        yield running.pop(ended), node_id, graded


def search(nodes: Nodes, task: Task, workers: int, output: Path) -> None:
    """Prints each score, and writes the patch of the first attempt that has the highest."""
    best: tuple[int, int, bytes] | None = None
    for number, node_id, graded in roll_out_all(nodes, task, workers):
        if graded is None:
            print(f"attempt {number} on node {node_id[:8]}: no patch that applies")
            continue
        score = task.score(graded.outputs)
        print(f"attempt {number} on node {node_id[:8]}: {score}")
        if best is None or (score, -number) > (best[0], -best[1]):
            best = score, number, graded.patch
    if best is None:
        sys.exit("no attempt gave a patch that applies")
    score, number, patch = best
    output.write_bytes(patch)
    print(f"attempt {number} passed {score} of {len(task.answers)} tests: {output}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path, help="a TOML file such as example/task.toml")
    parser.add_argument("--workers", type=int, help="attempts at once; by default, one for each CPU")
    parser.add_argument("--output", type=Path, default=Path("best.patch"))
    parser.add_argument("--hide", type=Path, action="append", default=[], help="another copy of the answers")
    parser.add_argument("--isoexec", default="isoexec", help="the executable, on each node")
    parser.add_argument("--state", type=Path, default=Path("/var/lib/execd/ray"), help="not on an overlay")
    arguments = parser.parse_args()
    if arguments.workers is not None and arguments.workers < 1:
        parser.error("--workers must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    task = Task.load(arguments.task)
    # The nodes need the isoexec package, but no copy of this directory.
    for module in ("node", "owned_gateway", "rollout", "task"):
        ray.cloudpickle.register_pickle_by_value(sys.modules[module])  # type: ignore[no-untyped-call]
    ray.init()
    # Ray's own directories hold its sockets and spilled objects, and the output may hold an earlier winner.
    of_ray = {Path(node["RayletSocketName"]).parents[1] for node in live_nodes().values()}
    hide = task.private | of_ray | {path.resolve() for path in (arguments.output, *arguments.hide)}
    with started_nodes(arguments.isoexec, arguments.state.absolute()) as nodes:
        prepare(nodes, task, hide)
        search(nodes, task, arguments.workers or int(ray.cluster_resources()["CPU"]), arguments.output)


if __name__ == "__main__":
    main()
