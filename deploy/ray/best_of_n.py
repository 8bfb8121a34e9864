"""Best-of-N on Ray: each actor prepares the task once, forks its rollouts, and sends its best diff home."""

import argparse
import asyncio
import io
import shutil
import tarfile
import tomllib
import uuid
from dataclasses import dataclass
from pathlib import Path

import ray
import ray.cloudpickle

import isoexec
import owned_gateway

RUN_SECONDS = 600
# Sessions outlive a gateway. This ends those of an actor that Ray restarted on another node.
IDLE_SECONDS = 3600
RESTARTS = 3


@dataclass(frozen=True)
class Task:
    repository: bytes
    """A tar archive, so that the nodes need no shared file system."""
    prepare: str
    tests: list[str]
    attempts: list[str]

    @staticmethod
    def load(path: Path) -> "Task":
        fields, packed = tomllib.loads(path.read_text()), io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.add(path.parent / fields.pop("repository"), arcname=".")
        return Task(packed.getvalue(), **fields)


@dataclass(frozen=True)
class Rollout:
    attempt: int
    score: int
    diff: bytes

    def rank(self) -> tuple[int, int]:
        return self.score, -self.attempt


class Worker:
    """An actor. A killed gateway costs it nothing; if it is killed itself, it starts its share again."""

    def __init__(self, task: Task, executable: str, state: Path) -> None:
        self._task, self._state = task, state
        self._gateway = owned_gateway.OwnedGateway(executable, state)
        self._client: isoexec.AsyncClient | None = None
        self._prepared: isoexec.AsyncSession | None = None

    async def best_of(self, attempts: list[int]) -> Rollout:
        self._prepared = self._prepared or await self._prepare()
        forks = await self._prepared.fork(len(attempts))
        return max(await asyncio.gather(*map(self._roll_out, forks, attempts)), key=Rollout.rank)

    async def close(self) -> None:
        client = await self._clean_client()
        await client.close()
        await self._gateway.stop()
        shutil.rmtree(self._state)

    async def _clean_client(self) -> isoexec.AsyncClient:
        """The gateway's client, with no session left, be it this actor's or a killed predecessor's."""
        client = self._client = self._client or await self._gateway.start()
        for left in await client.sessions():
            await client.attach(left.session_id).delete()
        return client

    async def _prepare(self) -> isoexec.AsyncSession:
        client, workspace = await self._clean_client(), self._state / "repository"
        with tarfile.open(fileobj=io.BytesIO(self._task.repository)) as archive:
            archive.extractall(workspace)  # The driver's own archive.
        session = await client.create(workspace, idle_timeout_seconds=IDLE_SECONDS)
        (await session.run(self._task.prepare, timeout_seconds=RUN_SECONDS)).check()
        return session

    async def _roll_out(self, session: isoexec.AsyncSession, attempt: int) -> Rollout:
        async with session:
            # An agent's loop of model calls and runs goes here.
            await session.run(self._task.attempts[attempt], timeout_seconds=RUN_SECONDS, capture=False)
            try:
                # Before the tests, which leave caches behind.
                diff = await session.diff()
            except (isoexec.Conflict, isoexec.LimitExceeded):
                return Rollout(attempt, -1, b"")
            results = [await session.run(test, timeout_seconds=RUN_SECONDS) for test in self._task.tests]
            return Rollout(attempt, sum(result.ok for result in results), diff)


def search(task: Task, workers: int, executable: str, state: Path) -> Rollout:
    numbers = range(len(task.attempts))
    shares = [list(numbers[first::workers]) for first in numbers[:workers]]
    actor = ray.remote(Worker).options(max_restarts=RESTARTS, max_task_retries=RESTARTS)
    job = uuid.uuid4().hex[:8]
    actors = [actor.remote(task, executable, state / f"{job}-{index}") for index in range(len(shares))]
    # The client resumes runs by itself, but does not repeat a create or a fork whose reply was lost.
    lost = [isoexec.ConnectionLost, isoexec.Unavailable]
    try:
        calls = [
            worker.best_of.options(retry_exceptions=lost).remote(share)  # type: ignore[attr-defined]
            for worker, share in zip(actors, shares, strict=True)
        ]
        rollouts: list[Rollout] = ray.get(calls)
        return max(rollouts, key=Rollout.rank)
    finally:
        closing = [worker.close.remote() for worker in actors]  # type: ignore[attr-defined]
        ray.wait(closing, num_returns=len(closing), timeout=60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path, help="a TOML file such as example/task.toml")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("best.tar.gz"))
    parser.add_argument("--isoexec", default="isoexec", help="the executable, on each node")
    parser.add_argument("--state", type=Path, default=Path("/var/lib/execd/ray"), help="not on an overlay")
    arguments = parser.parse_args()
    if arguments.workers < 1:
        parser.error("--workers must be at least 1")
    task = Task.load(arguments.task)
    # The nodes need the isoexec package, but no copy of this directory.
    ray.cloudpickle.register_pickle_by_value(owned_gateway)  # type: ignore[no-untyped-call]
    ray.init()
    best = search(task, arguments.workers, arguments.isoexec, arguments.state.absolute())
    arguments.output.write_bytes(best.diff)
    print(f"attempt {best.attempt} passed {best.score} of {len(task.tests)} tests: {arguments.output}")


if __name__ == "__main__":
    main()
