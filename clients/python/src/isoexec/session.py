"""A session: runs, artifacts and checkpoints."""

import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import IO, Any, Generic, Literal, TypeVar, Unpack, cast
from urllib.parse import quote

from ._files import FileCalls
from ._flavours import Awaited, Blocking, operation
from ._http import TIMEOUT, UNTIMED, Http
from ._input import feed, input_fields, is_open
from ._run import Run
from ._streams import Pieces
from .errors import IsoexecError, SessionNotFound
from .models import (
    Change,
    Checkpoint,
    Commit,
    Log,
    Network,
    Output,
    RunOptions,
    RunResult,
    RunStatus,
    SessionInfo,
    Snapshot,
    Source,
    StrPath,
)

S = TypeVar("S", bound="_Session[Any]")


class _Session(FileCalls, Generic[S]):
    def __init__(
        self, http: Http, session_id: str, warnings: Sequence[str] = (), held_for: int | None = None
    ) -> None:
        """`held_for` is the idle timeout of a session that this object is to keep alive."""
        super().__init__(http, f"session/{quote(session_id, safe='')}")
        self.id = session_id
        self.warnings = list(warnings)
        self._held_for = held_for
        if held_for:
            http.keeper.hold(self, self._route, held_for)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    async def _release(self, purge: bool = False) -> None:
        self._http.keeper.release(self)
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

    @operation
    async def keep_alive(self) -> None:
        """Starts the idle time anew. The object that `create(keepalive=True)` returns does so by itself."""
        await self._call("POST", "keepalive")

    # Runs

    @operation
    async def run(
        self,
        code: str | None = None,
        *,
        stdin: Source | None = None,
        on_output: Callable[[Output], object] | None = None,
        capture: bool = True,
        whole_lines: bool = False,
        run_id: str | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Runs shell code, or `argv`, at most once. It resumes after a dropped connection or a restart.

        `on_output` gets the output as it is written, or in `whole_lines`; `capture=False` keeps it out of the
        result. Ctrl-C, cancellation or an exception from `on_output` kills the run. A known `run_id` attaches
        to its run. `stdin` may have any size, and is sent while the output is read.
        """
        request = {**_run_fields(code, options), **input_fields(stdin), "run_id": run_id or str(uuid.uuid4())}
        request["output"] = "text" if whole_lines else "raw"
        pieces = Pieces(self._http.io, stdin) if stdin is not None and "stdin_open" in request else None
        if stdin is not None and "tty" in options:
            # A terminal's input would stay open after what the request has brought.
            request.setdefault("stdin_open", False)
        # No one knows how much of its input such a run has had.
        if pieces and run_id and await is_open(self._http, f"{self._route}/runs/{run_id}"):
            raise ValueError("run_id names a run that is still being fed; interrupt it and start another")
        return await Run(self._http, self._route, request, on_output, capture, pieces).finish()

    @operation
    async def start(
        self,
        code: str | None = None,
        *,
        stdin: Source | None = None,
        stdin_open: bool | None = None,
        **options: Unpack[RunOptions],
    ) -> str:
        """Starts a background run and returns its id. A large `stdin` is fed to the run before that."""
        fields = input_fields(stdin)
        stdin_open = "tty" in options if stdin_open is None else stdin_open
        request = {**_run_fields(code, options), "background": True, "stdin_open": stdin_open, **fields}
        run_id = str((await self._call("POST", "run", request)).json()["run_id"])
        if stdin is not None and "stdin_open" in fields:
            try:
                with closing(Pieces(self._http.io, stdin)) as pieces:
                    await feed(self._http, f"{self._route}/runs/{run_id}", pieces, close=not stdin_open)
            except BaseException:
                # No one else knows the run's id.
                with suppress(IsoexecError):
                    await self._call("POST", f"runs/{run_id}/interrupt")
                raise
        return run_id

    @operation
    async def status(self, run_id: str) -> RunStatus:
        """The state of a run."""
        return RunStatus._parse(await self._get(f"runs/{run_id}"))

    @operation
    async def logs(self, run_id: str, cursor: int = 0, *, wait: float | None = None) -> Log:
        """What a background run has written from byte `cursor` on. If nothing, waits up to `wait` seconds."""
        query = {"cursor": cursor, "wait": wait}
        reply = await self._call(
            "GET", f"runs/{run_id}/logs", query=query, timeout=UNTIMED if wait else TIMEOUT
        )
        skipped = int(reply.headers.get("EXECD-ISOLATED-LOG-SKIPPED", 0))
        return Log(reply.content, int(reply.headers["EXECD-ISOLATED-TAIL-CURSOR"]), skipped)

    @operation
    async def send(self, run_id: str, data: bytes | str, *, close: bool = False) -> None:
        """Writes to the input of a run that was started with `stdin_open`, or types at its terminal."""
        await self._call("POST", f"runs/{run_id}/stdin", content=data, query={"close": str(close).lower()})

    @operation
    async def screen(self, run_id: str) -> str:
        """What a run's terminal shows, a line for each row."""
        return (await self._call("GET", f"runs/{run_id}/screen")).content.decode()

    @operation
    async def resize(self, run_id: str, rows: int, cols: int) -> None:
        """Resizes a run's terminal."""
        await self._call("POST", f"runs/{run_id}/resize", {"rows": rows, "cols": cols})

    @operation
    async def interrupt(self, run_id: str, signal: int | str = "SIGKILL") -> None:
        """Signals all that a run started."""
        await self._call("POST", f"runs/{run_id}/interrupt", {"signal": signal})

    # Artifacts. `workspace` picks one of several overlays, `paths` takes only those and what lies beneath
    # them, and `exclude` holds globs for what to leave out. `since` is a checkpoint's id, or "fork" for the
    # session as created.

    @operation
    async def changes(
        self,
        *,
        since: str | None = None,
        paths: Sequence[StrPath] | None = None,
        exclude: Sequence[str] = (),
        workspace: StrPath | None = None,
    ) -> list[Change]:
        """What the session has changed and not yet committed, or what differs from `since`."""
        reply = await self._get("changes", **_selection(since, paths, exclude, workspace))
        return [Change._parse(change) for change in reply["changes"]]

    @operation
    async def diff(
        self,
        *,
        since: str | None = None,
        format: Literal["tar", "patch"] = "tar",
        paths: Sequence[StrPath] | None = None,
        exclude: Sequence[str] = (),
        workspace: StrPath | None = None,
    ) -> bytes:
        """The changes as a tar.gz in the OCI layer convention, or as a patch."""
        query = _selection(since, paths, exclude, workspace, format)
        return (await self._call("GET", "diff", query=query)).content

    @operation
    async def download_diff(
        self,
        into: IO[bytes],
        *,
        since: str | None = None,
        format: Literal["tar", "patch"] = "tar",
        paths: Sequence[StrPath] | None = None,
        exclude: Sequence[str] = (),
        workspace: StrPath | None = None,
    ) -> None:
        """Copies the diff out without holding it in memory."""
        await self._call("GET", "diff", query=_selection(since, paths, exclude, workspace, format), into=into)

    @operation
    async def patch(
        self,
        since: str | None = None,
        *,
        path: StrPath | Sequence[StrPath] | None = None,
        exclude: Sequence[str] = (),
        workspace: StrPath | None = None,
    ) -> bytes:
        """The changes for `git apply`, named from the directory `path`, without what git ignores.

        If that is not a repository's top, apply them there with `git --work-tree=. apply`.
        """
        query = _selection(since, path, exclude, workspace, "patch")
        return (await self._call("GET", "diff", query=query)).content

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
    async def fork(
        self,
        count: int = 1,
        *,
        checkpoint_id: str | None = None,
        network: Network | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> list[S]:
        """Makes `count` sessions or none, from a checkpoint or from now. Each outlives this one."""
        body = {"count": count, "checkpoint_id": checkpoint_id, "network": network, "labels": labels}
        reply = await self._call("POST", "fork", body)
        forks = reply.json()["sessions"]
        return [
            cast(S, type(self)(self._http, fork["session_id"], fork["warnings"], self._held_for))
            for fork in forks
        ]

    @operation
    async def allow(self, entries: str | Sequence[str]) -> None:
        """Replaces all that a private session may reach, for the connections that it makes from now on."""
        await self._call("PUT", "network", {"allow": _listed(entries)})

    @operation
    async def snapshot(self, name: str, *, checkpoint_id: str | None = None) -> Snapshot:
        """Saves a checkpoint, or the session as it is now, as an image that `create(image=name)` resumes."""
        reply = await self._call(
            "POST", "snapshot", {"name": name, "checkpoint_id": checkpoint_id}, timeout=UNTIMED
        )
        return Snapshot._parse(reply.json())


class Session(_Session["Session"], Blocking):
    """A session of a `Client`. Leaving its `with` block deletes it."""


class AsyncSession(_Session["AsyncSession"], Awaited):
    """A session of an `AsyncClient`. Leaving its `async with` block deletes it."""


def _listed(items: StrPath | Sequence[StrPath]) -> list[StrPath]:
    """A lone string is a sequence too, but is meant as one item: the `*` of `"*.pyc"` would match all."""
    return [items] if isinstance(items, str | os.PathLike) else list(items)


def _selection(
    since: str | None,
    paths: StrPath | Sequence[StrPath] | None,
    exclude: Sequence[str],
    workspace: StrPath | None,
    format: str = "tar",
) -> dict[str, object]:
    """The query of `changes` and `diff`."""
    selected = None if paths is None else _listed(paths)
    if selected == []:
        raise ValueError("paths is empty, which a query cannot tell from None, for everything")
    if since == "":
        raise ValueError("since is empty, which a query cannot tell from None")
    return {
        "since": since,
        "format": None if format == "tar" else format,
        "path": selected,
        "exclude": _listed(exclude) or None,
        "workspace": workspace,
    }


def _run_fields(code: str | None, options: RunOptions) -> dict[str, object]:
    fields: dict[str, object] = {**options} if code is None else {"code": code, **options}
    if (code is None) == (fields.get("argv") is None):
        raise TypeError("a run takes either code or argv")
    if "timeout" in fields:
        if "timeout_seconds" in fields:
            raise TypeError("timeout is short for timeout_seconds; give one")
        fields["timeout_seconds"] = fields.pop("timeout")
    return fields
