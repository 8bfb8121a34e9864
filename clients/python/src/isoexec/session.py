"""A session: runs, files, artifacts and checkpoints."""

import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any, Generic, Literal, TypeVar, Unpack, cast
from urllib.parse import quote

import httpx

from ._flavours import Awaited, Blocking, operation
from ._http import Http, of_unknown_length, to_json
from ._run import Run
from .errors import SessionNotFound
from .models import (
    Change,
    Checkpoint,
    Commit,
    FileInfo,
    Log,
    Output,
    RunOptions,
    RunResult,
    RunStatus,
    SessionInfo,
    StrPath,
)

S = TypeVar("S", bound="_Session[Any]")


class _Session(Generic[S]):
    def __init__(self, http: Http, session_id: str, warnings: Sequence[str] = ()) -> None:
        self.id = session_id
        self.warnings = list(warnings)
        self._http = http
        self._route = f"session/{quote(session_id, safe='')}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    async def _call(self, method: str, route: str, body: object = None, **options: Any) -> httpx.Response:
        return await self._http.call(method, f"{self._route}/{route}", body, **options)

    async def _get(self, route: str, **query: object) -> Any:
        return (await self._call("GET", route, query=query)).json()

    async def _release(self, purge: bool = False) -> None:
        with suppress(SessionNotFound):
            await self._http.call("DELETE", self._route, query={"purge": "true" if purge else None})

    @operation
    async def info(self) -> SessionInfo:
        """Whether the session lives, and if not, why."""
        return SessionInfo._parse((await self._http.call("GET", self._route)).json())

    @operation
    async def delete(self, *, purge: bool = False) -> None:
        """Ends the session, if it still exists. `purge` also drops changes that were to be retained."""
        await self._release(purge)

    # Runs

    @operation
    async def run(
        self,
        code: str,
        *,
        on_output: Callable[[Output], object] | None = None,
        capture: bool = True,
        run_id: str | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Runs shell code at most once, resuming after a dropped connection or a restart of the gateway.

        `on_output` gets the output as it comes; `capture=False` keeps it out of the result. Ctrl-C,
        cancellation or an exception from `on_output` kills the run. A known `run_id` attaches to its run.
        """
        request = {"code": code, "run_id": run_id or str(uuid.uuid4()), **options}
        return await Run(self._http, self._route, request, on_output, capture).finish()

    @operation
    async def start(self, code: str, *, stdin_open: bool = False, **options: Unpack[RunOptions]) -> str:
        """Starts a background run and returns its id."""
        request = {"code": code, "background": True, "stdin_open": stdin_open, **options}
        return str((await self._call("POST", "run", request)).json()["run_id"])

    @operation
    async def status(self, run_id: str) -> RunStatus:
        """The state of a run."""
        return RunStatus._parse(await self._get(f"runs/{run_id}"))

    @operation
    async def logs(self, run_id: str, cursor: int = 0) -> Log:
        """What a background run has written from byte `cursor` on."""
        reply = await self._call("GET", f"runs/{run_id}/logs", query={"cursor": cursor})
        skipped = int(reply.headers.get("EXECD-ISOLATED-LOG-SKIPPED", 0))
        return Log(reply.content, int(reply.headers["EXECD-ISOLATED-TAIL-CURSOR"]), skipped)

    @operation
    async def send(self, run_id: str, data: bytes | str, *, close: bool = False) -> None:
        """Writes to the input of a background run that was started with `stdin_open`."""
        await self._call("POST", f"runs/{run_id}/stdin", content=data, query={"close": str(close).lower()})

    @operation
    async def interrupt(self, run_id: str, signal: int | str = "SIGKILL") -> None:
        """Signals all that a run started."""
        await self._call("POST", f"runs/{run_id}/interrupt", {"signal": signal})

    # Files. A relative path starts at the workspace.

    @operation
    async def read(self, path: StrPath) -> bytes:
        """The content of a file."""
        return (await self._call("GET", "files/download", query={"path": path})).content

    @operation
    async def download(self, path: StrPath, into: IO[bytes]) -> None:
        """Copies a file out without holding it in memory."""
        await self._call("GET", "files/download", query={"path": path}, into=into)

    @operation
    async def write(self, path: StrPath, data: bytes | str | IO[bytes], *, mode: int | None = None) -> None:
        """Writes a file whole and makes its parents. A file object is streamed from its start."""
        metadata = to_json({"path": path, "mode": _wire_mode(mode)})
        content = data.encode() if isinstance(data, str) else data
        parts = [("metadata", ("metadata", metadata)), ("file", ("file", of_unknown_length(content)))]
        await self._call("POST", "files/upload", files=parts)

    @operation
    async def stat(self, path: StrPath) -> FileInfo:
        """Describes a path. A last link is not followed."""
        (found,) = (await self._get("files/info", path=path)).values()
        return FileInfo._parse(found)

    @operation
    async def listdir(self, path: StrPath = ".", *, depth: int = 1) -> list[FileInfo]:
        """The entries of a directory, depth first in name order."""
        return [FileInfo._parse(f) for f in await self._get("directories/list", path=path, depth=depth)]

    @operation
    async def search(self, pattern: str, path: StrPath = ".") -> list[FileInfo]:
        """The files below `path` that match a glob. One without `/` matches base names."""
        return [FileInfo._parse(f) for f in await self._get("files/search", path=path, pattern=pattern)]

    @operation
    async def replace(self, path: StrPath, old: str, new: str) -> int:
        """Replaces every occurrence of a text, and returns how many there were."""
        reply = await self._call("POST", "files/replace", {os.fspath(path): {"old": old, "new": new}})
        (counts,) = reply.json().values()
        return int(counts["replacedCount"])

    @operation
    async def mkdir(self, path: StrPath, *, mode: int | None = None) -> None:
        """Like `mkdir -p`."""
        await self._call("POST", "directories", {os.fspath(path): {"mode": _wire_mode(mode)}})

    @operation
    async def move(self, source: StrPath, destination: StrPath) -> None:
        """Renames within one mount, replacing `destination`."""
        await self._call("POST", "files/mv", [{"src": source, "dest": destination}])

    @operation
    async def chmod(self, path: StrPath, mode: int) -> None:
        """Sets permission bits, such as `0o755`."""
        await self._call("POST", "files/permissions", {os.fspath(path): {"mode": _wire_mode(mode)}})

    @operation
    async def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        """Like `rm -f`, or `rm -rf`."""
        await self._call("DELETE", "directories" if recursive else "files", query={"path": path})

    # Artifacts. `workspace` picks one of several overlays, `paths` takes only those and what lies beneath
    # them, and `exclude` holds globs for what to leave out.

    @operation
    async def changes(
        self,
        *,
        paths: Sequence[StrPath] | None = None,
        exclude: Sequence[str] = (),
        workspace: StrPath | None = None,
    ) -> list[Change]:
        """What the session has changed and not yet committed."""
        reply = await self._get("changes", **_selection(paths, exclude, workspace))
        return [Change._parse(change) for change in reply["changes"]]

    @operation
    async def diff(
        self,
        *,
        paths: Sequence[StrPath] | None = None,
        exclude: Sequence[str] = (),
        workspace: StrPath | None = None,
    ) -> bytes:
        """The changes as a tar.gz in the OCI layer convention."""
        return (await self._call("GET", "diff", query=_selection(paths, exclude, workspace))).content

    @operation
    async def download_diff(
        self,
        into: IO[bytes],
        *,
        paths: Sequence[StrPath] | None = None,
        exclude: Sequence[str] = (),
        workspace: StrPath | None = None,
    ) -> None:
        """Copies the diff out without holding it in memory."""
        await self._call("GET", "diff", query=_selection(paths, exclude, workspace), into=into)

    @operation
    async def apply(self, diff: bytes, *, workspace: StrPath | None = None) -> None:
        """Takes another session's diff, or any tar or tar.gz, into this one."""
        await self._call("POST", "apply", content=diff, query={"workspace": workspace})

    @operation
    async def commit(
        self,
        strategy: Literal["overwrite", "skip-existing", "fail-on-conflict"] = "fail-on-conflict",
        *,
        paths: Sequence[StrPath] | None = None,
        exclude: Sequence[str] = (),
        keep_special_bits: bool = False,
        reset_upper_after: bool = False,
        workspace: StrPath | None = None,
    ) -> Commit:
        """Writes the changes to the real workspace, and drops the session's checkpoints."""
        body = {
            "strategy": strategy,
            "paths": None if paths is None else _listed(paths),
            "exclude": _listed(exclude),
            "keep_special_bits": keep_special_bits,
            "reset_upper_after": reset_upper_after,
        }
        return Commit._parse(
            (await self._call("POST", "commit", body, query={"workspace": workspace})).json()
        )

    # Checkpoints

    @operation
    async def checkpoint(self) -> str:
        """Saves the session's files and shell state, and returns the checkpoint's id."""
        return str((await self._call("POST", "checkpoints")).json()["checkpoint_id"])

    @operation
    async def checkpoints(self) -> list[Checkpoint]:
        """The session's checkpoints, oldest first."""
        return [Checkpoint._parse(c) for c in (await self._get("checkpoints"))["checkpoints"]]

    @operation
    async def delete_checkpoint(self, checkpoint_id: str) -> None:
        """Forgets a checkpoint. Forks made from it are not affected."""
        await self._call("DELETE", f"checkpoints/{checkpoint_id}")

    @operation
    async def rollback(self, checkpoint_id: str | None = None) -> None:
        """Returns to a checkpoint, or to the session as created. Kills its processes."""
        await self._call("POST", "rollback", {"checkpoint_id": checkpoint_id})

    @operation
    async def fork(self, count: int = 1, *, checkpoint_id: str | None = None) -> list[S]:
        """Makes `count` sessions or none, from a checkpoint or from now. Each outlives this one."""
        reply = await self._call("POST", "fork", {"count": count, "checkpoint_id": checkpoint_id})
        forks = reply.json()["sessions"]
        return [cast(S, type(self)(self._http, fork["session_id"], fork["warnings"])) for fork in forks]


class Session(_Session["Session"], Blocking):
    """A session of a `Client`. Leaving its `with` block deletes it."""


class AsyncSession(_Session["AsyncSession"], Awaited):
    """A session of an `AsyncClient`. Leaving its `async with` block deletes it."""


def _listed(items: Sequence[StrPath]) -> list[StrPath]:
    """A lone string is a sequence too, but is meant as one item: the `*` of `"*.pyc"` would match all."""
    return [items] if isinstance(items, str | os.PathLike) else list(items)


def _selection(
    paths: Sequence[StrPath] | None, exclude: Sequence[str], workspace: StrPath | None
) -> dict[str, object]:
    """The query of `changes` and `diff`."""
    selected = None if paths is None else _listed(paths)
    if selected == []:
        raise ValueError("paths is empty, which a query cannot tell from None, for everything")
    return {"path": selected, "exclude": _listed(exclude) or None, "workspace": workspace}


def _wire_mode(mode: int | None) -> int | None:
    """The API writes `0o644` as the decimal number 644."""
    if mode == 0:
        raise ValueError("the API takes mode 0 for no mode; run chmod in the session instead")
    return None if mode is None else int(f"{mode:o}")
