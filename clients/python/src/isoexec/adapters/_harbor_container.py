"""A session that behaves as a container does under `docker compose up`, `exec` and `cp`."""

import asyncio
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Unpack

from ..errors import ConnectionLost, FileNotFound, NotADirectory
from ..models import Image, Output, RunOptions, RunResult
from ..session import AsyncSession
from ._entrypoint import wait_until_healthy

OnLine = Callable[[str], Awaitable[None]]

# An image need not have a user called root.
_ROOT = "0:0"
# Harbor puts this in the place of the image's CMD.
_IDLE_COMMAND = ("sh", "-c", "sleep infinity")
_LINE = re.compile(r".*\n|.+")


class Container:
    def __init__(self, session: AsyncSession) -> None:
        self.session = session
        self._runs: set[asyncio.Task[RunResult]] = set()

    async def boot(self, image: Image, entrypoint_seconds: float) -> None:
        """Starts the image's ENTRYPOINT and waits for its HEALTHCHECK, as `up --wait` does."""
        # `ENTRYPOINT [""]` clears that of a base image.
        if any(entrypoint := image.config.get("Entrypoint") or ()):
            # Tasks count on their services coming up in the time that Docker takes to reach a first command.
            with suppress(TimeoutError):
                code, output = await self.run(argv=[*entrypoint, *_IDLE_COMMAND], wait=entrypoint_seconds)
                raise RuntimeError(f"the image's ENTRYPOINT {entrypoint} ended with {code}: {output[-2000:]}")
        await wait_until_healthy(self.session, image)

    async def remove(self) -> None:
        try:
            await self.session.delete()
        finally:
            for run in self._runs:
                run.cancel()
            await asyncio.gather(*self._runs, return_exceptions=True)

    async def run(
        self,
        *,
        wait: float | None = None,
        on_line: OnLine | None = None,
        **options: Unpack[RunOptions],
    ) -> tuple[int, str]:
        """The exit code and the output of both streams, or `TimeoutError` after `wait` seconds.

        A command that is no longer waited for goes on, as it does when `docker exec` is killed. Harbor grades
        an agent that ran out of time, and the servers that it started must still be there.
        """
        pieces: list[str] = []
        is_awaited = True

        async def take(output: Output) -> None:
            if is_awaited:
                pieces.append(output.text)
                if on_line:
                    for line in _LINE.findall(output.text):
                        await on_line(line)

        options["merge_stderr"] = True
        run = asyncio.create_task(
            self.session.run(on_output=take, whole_lines=bool(on_line), capture=False, **options)
        )
        self._runs.add(run)
        run.add_done_callback(self._forget)
        try:
            await asyncio.wait([run], timeout=wait)
        finally:
            is_awaited = False
        if not run.done():
            raise TimeoutError
        if run.cancelled():
            raise RuntimeError("the environment was stopped while a command ran")
        result = run.result()
        if result.reason in ("session_ended", "upper_limit"):
            raise RuntimeError(f"session {self.session.id} cannot run commands any more: {result.reason}")
        if result.truncated:
            raise ConnectionLost("some of a command's output was dropped while the gateway was out of reach")
        return result.exit_code, "".join(pieces)

    def _forget(self, run: asyncio.Task[RunResult]) -> None:
        self._runs.discard(run)
        # asyncio would log the failure of a run that no one waits for.
        if not run.cancelled():
            run.exception()

    async def upload_file(self, source: Path, target: str) -> None:
        """Sends a directory of one file, since `write` would lose its time and keep an older owner."""
        is_directory = target.endswith("/") or await self._is_directory(target)
        parent, name = (target, source.name) if is_directory else posixpath.split(target)
        with tempfile.TemporaryDirectory() as private:
            staged = Path(private, "parent")
            staged.mkdir()
            staged.chmod(0o755)
            await asyncio.to_thread(shutil.copy2, source, staged / name)
            await self.upload_directory(staged, parent)

    async def _is_directory(self, path: str) -> bool:
        with suppress(FileNotFound, NotADirectory):
            return (await self.session.stat(f"{_absolute(path)}/.", user=_ROOT)).type == "directory"
        return False

    async def upload_directory(self, source: Path, target: str) -> None:
        await self.session.upload_directory(source, _absolute(target), user=_ROOT)

    async def download_file(self, source: str, target: Path) -> None:
        source = _absolute(source)
        found = await self.session.stat(source, user=_ROOT)
        # Following a link as root would hand an agent the files that it may not read.
        if found.type != "file":
            raise RuntimeError(f"{source} is not a regular file; its type is {found.type!r}")
        if target.is_dir() and not target.is_symlink():
            target /= posixpath.basename(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        # A rename replaces a link at the target, where opening the target would follow it.
        with tempfile.TemporaryDirectory(dir=target.parent) as drafts:
            draft = Path(drafts, "draft")
            with draft.open("wb") as file:
                await self.session.download(source, file, user=_ROOT)
            draft.chmod(found.mode & 0o755)
            os.utime(draft, (found.modified_at.timestamp(),) * 2)
            draft.replace(target)

    async def download_directory(self, source: str, target: Path) -> list[Path]:
        """Returns the traps that it left out. Harbor opens files in `target`, also to write them."""
        earlier = await asyncio.to_thread(_traps, target)
        try:
            await self.session.download_directory(_absolute(source), target, user=_ROOT)
        finally:
            brought = [path for path, _ in await asyncio.to_thread(_traps, target) - earlier]
            for path in brought:
                path.unlink(missing_ok=True)
        return brought


def _absolute(path: str) -> str:
    """`docker cp` starts a relative path at the root, and not in the working directory."""
    return posixpath.join("/", path)


def _traps(top: Path) -> set[tuple[Path, Path | None]]:
    """FIFOs, which block a reader for ever, and links that may lead out of `top`, with their targets."""
    traps = set()
    for parent, directories, files in os.walk(top):
        depth = len(Path(parent).relative_to(top).parts)
        for path in (Path(parent, name) for name in (*directories, *files)):
            link = path.readlink() if path.is_symlink() else None
            if _may_leave(link, depth) if link else path.is_fifo():
                traps.add((path, link))
    return traps


def _may_leave(link: Path, depth: int) -> bool:
    """A `..` is safe only at the start, since any name before it may be a link itself."""
    climbs = link.parts.count("..")
    return link.is_absolute() or climbs > depth or ".." in link.parts[climbs:]
