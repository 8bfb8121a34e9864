"""Commands and files of one sample of Inspect, with the results and errors of its Docker sandbox."""

import asyncio
import errno
import io
import os
import posixpath
import re
from collections.abc import Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from pathlib import PurePosixPath
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)
from inspect_ai.util import concurrency as limit_concurrency
from inspect_ai.util._subprocess import max_subprocesses_context_var

from ..errors import InvalidRequest, SessionDead, SessionNotFound
from ..models import Output, RunOptions, RunResult
from ..session import AsyncSession

# The gateway's own timeout kills at once. This one sends SIGTERM first, so that git and its like unlock.
_TIMEOUT = "/usr/bin/timeout"
_TIMEOUT_EXIT_CODES = (124, 137, 143)
_GRACE_SECONDS = 5


class SessionSandbox(SandboxEnvironment):
    """A gateway that is out of reach stays a `ConnectionLost`, so that the sample fails and is not scored."""

    def __init__(self, session: AsyncSession) -> None:
        super().__init__()
        self.session = session
        self._runs: set[asyncio.Task[RunResult]] = set()

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _refuse_nul(*cmd, cwd or "", *(env or {}).values())
        options: RunOptions = {"argv": cmd, "envs": env or {}}
        if cwd:
            options["cwd"] = _literal(cwd)
        if user:
            options["user"] = user
        if timeout is not None:
            options["argv"] = [_TIMEOUT, "-k", str(_GRACE_SECONDS), str(timeout), *cmd]
            options["timeout"] = timeout + 2 * _GRACE_SECONDS

        tails = _Tails(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE)
        try:
            async with _subprocess_slot() if concurrency else nullcontext():
                with _session_errors():
                    run = await self._outlasting_cancellation(
                        self.session.run(stdin=input, on_output=tails.add, capture=False, **options)
                    )
        except SandboxUserUnsupportedError as error:
            return ExecResult(success=False, returncode=1, stdout="", stderr=f"{error}\n")
        result = ExecResult(run.ok, run.exit_code, tails.text("stdout"), tails.text("stderr"))
        _raise_if_cut_short(run, result, timeout)
        _raise_if_not_started(cmd[0], result)
        return result

    def _outlasting_cancellation(self, run: Coroutine[Any, Any, RunResult]) -> asyncio.Future[RunResult]:
        """As with Docker, a sample that meets its time limit is scored with its servers still up."""
        task = asyncio.create_task(run)
        self._runs.add(task)
        task.add_done_callback(self._runs.discard)
        return asyncio.shield(task)

    async def _end_runs(self) -> None:
        for task in self._runs:
            task.cancel()
        await asyncio.gather(*self._runs, return_exceptions=True)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _file_errors(file):
            await self.session.write(_literal(file), contents, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...
    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        contents = _LimitedFile()
        with _file_errors(file):
            await self.session.download(_literal(file), contents, user=user)
        return contents.getvalue().decode() if text else contents.getvalue()


class _Tails:
    """The last `limit` bytes of each stream."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._streams = {"stdout": bytearray(), "stderr": bytearray()}

    def add(self, output: Output) -> None:
        tail = self._streams[output.stream]
        tail += output.text.encode()
        del tail[: -self._limit]

    def text(self, stream: str) -> str:
        return self._streams[stream].decode(errors="replace")


class _LimitedFile(io.BytesIO):
    """Stops a download as soon as it is too large."""

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return super().write(data)


def _literal(path: str) -> str:
    """The gateway would take a leading `~` for the home."""
    return posixpath.join(".", PurePosixPath(path))


def _refuse_nul(*texts: str) -> None:
    """Inspect knows CPython's wording, and makes it an error of the tool call and not of the sample."""
    if any("\0" in text for text in texts):
        raise ValueError("embedded null byte")


def _subprocess_slot() -> AbstractAsyncContextManager[object]:
    """Commands count against `max_subprocesses`, so that an overloaded machine does not time them out."""
    return limit_concurrency("subprocesses", max_subprocesses_context_var.get(), resizable=True)


def _raise_if_cut_short(run: RunResult, result: ExecResult[str], timeout: int | None) -> None:
    if run.reason in ("session_ended", "upper_limit"):
        raise SandboxUnavailableError(f"The sandbox is not running ({run.reason}).")
    # A command may give these codes itself, but then it has ended before its time was up.
    if timeout and run.exit_code in _TIMEOUT_EXIT_CODES and run.usage["wall_ms"] >= timeout * 1000:
        printed = result.stdout + result.stderr
        raise SandboxTimeoutError(f"Command timed out after {timeout} s", printed or None, reason="command")


def _raise_if_not_started(program: str, result: ExecResult[str]) -> None:
    """A shell gives the same exit codes for a line of its script, so the message decides."""
    if result.returncode not in (126, 127) or result.stdout:
        return
    if result.stderr.startswith(f'isoexec: cannot run "{_TIMEOUT}"') and program != _TIMEOUT:
        raise SandboxUnavailableError(f"The image cannot run commands with a timeout: {result.stderr}")
    by_gateway = 'isoexec: cannot run ".*"'
    by_timeout = rf"({_TIMEOUT}|timeout): [a-z' ]+ \W{re.escape(program)}\W"
    if re.fullmatch(f"({by_gateway}|{by_timeout}): Permission denied.*\n", result.stderr):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), program)


@contextmanager
def _session_errors() -> Iterator[None]:
    try:
        yield
    except (SessionNotFound, SessionDead) as error:
        raise SandboxUnavailableError(f"The sandbox is not running: {error.message}") from error
    except InvalidRequest as error:
        if error.message.startswith("user:"):
            raise SandboxUserUnsupportedError(error.message) from error
        raise


@contextmanager
def _file_errors(file: str) -> Iterator[None]:
    """Gives each error its `filename`, from which Inspect words what the model is told."""
    _refuse_nul(file)
    try:
        with _session_errors():
            yield
    except OSError as error:
        raise OSError(error.errno, os.strerror(error.errno or errno.EIO), file) from error
    except InvalidRequest as error:
        raise OSError(errno.EINVAL, error.message, file) from error
