"""A sandbox backend for deepagents."""

import asyncio
import uuid
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import Self, Unpack

from deepagents.backends import protocol
from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ..client import Client
from ..errors import FileNotFound, InvalidRequest, IsADirectory, PermissionDenied, SessionNotFound
from ..models import SessionOptions
from ..session import Session
from ._sessions import overridden_options

# A session refuses more fresh runs than this, so further commands wait for a thread.
_CONCURRENT_COMMANDS = 64
_TIMED_OUT = 124

# What is wrong with one path of a batch. Any other error concerns the whole sandbox, and is raised.
_PATH_ERRORS = {
    FileNotFound: protocol.FILE_NOT_FOUND,
    PermissionDenied: protocol.PERMISSION_DENIED,
    IsADirectory: protocol.IS_DIRECTORY,
    InvalidRequest: protocol.INVALID_PATH,
}


class IsoexecSandbox(BaseSandbox):
    """A session as the `backend` of an agent. Its image needs `python3`, which the file tools run."""

    def __init__(
        self,
        source: str | Session,
        /,
        *,
        timeout: int = 30 * 60,
        max_output_bytes: int = 10 << 20,
        **options: Unpack[SessionOptions],
    ) -> None:
        """Creates a session on the image `source`, or borrows the session `source`, which it never deletes.

        `timeout` is for commands that name none, and 0 is no limit. `options` are those of `Client.create`.
        """
        self._timeout, self._max_output_bytes = timeout, max_output_bytes
        with ExitStack() as owned:
            self._threads = ThreadPoolExecutor(_CONCURRENT_COMMANDS, thread_name_prefix="isoexec")
            owned.callback(self._threads.shutdown, wait=False)
            if isinstance(source, str):
                client = owned.enter_context(Client())
                fields = overridden_options("deepagents", {}, {**options, "image": source})
                source = owned.enter_context(client.create(**fields))
            elif options:
                raise TypeError(f"the session exists already, so it cannot be given {', '.join(options)}")
            self.session = source
            self._owned = owned.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Deletes the session, unless it was borrowed."""
        self._owned.close()

    @property
    def id(self) -> str:
        return self.session.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return self._execute(command, timeout, str(uuid.uuid4()))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Unlike the inherited method, it kills a cancelled command and spares the loop's few threads."""
        run_id = str(uuid.uuid4())
        running = self._threads.submit(self._execute, command, timeout, run_id)
        try:
            return await asyncio.wrap_future(running)
        except asyncio.CancelledError:
            if not running.cancel():
                await asyncio.to_thread(self._kill, run_id, running)
            raise

    def _execute(self, command: str, timeout: int | None, run_id: str) -> ExecuteResponse:
        seconds = self._timeout if timeout is None else timeout
        try:
            run = self.session.run(
                command,
                fresh=True,
                merge_stderr=True,
                timeout=seconds,
                max_output_bytes=self._max_output_bytes,
                run_id=run_id,
            )
        except InvalidRequest as error:
            # The model wrote the command, so it is the one to hear that it is empty or holds a NUL.
            return ExecuteResponse(f"Error: {error.message}", exit_code=1)
        if run.reason in ("session_ended", "upper_limit"):
            run.check()
        if run.reason == "timeout":
            notice = f"Error: the command timed out after {seconds} s and was killed."
            return ExecuteResponse(f"{run.stdout}\n{notice}".lstrip("\n"), _TIMED_OUT, run.truncated)
        return ExecuteResponse(run.stdout, run.exit_code, run.truncated)

    def _kill(self, run_id: str, running: Future[ExecuteResponse]) -> None:
        """The run's own request may still be on its way, so one interrupt is not always enough."""
        while not running.done():
            with suppress(SessionNotFound):
                self.session.interrupt(run_id)
            wait([running], timeout=0.1)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, error=protocol.INVALID_PATH)
        try:
            self.session.write(path, content)
        except tuple(_PATH_ERRORS) as error:
            return FileUploadResponse(path, error=_error_code(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error=protocol.INVALID_PATH)
        try:
            return FileDownloadResponse(path, self.session.read(path))
        except tuple(_PATH_ERRORS) as error:
            return FileDownloadResponse(path, error=_error_code(error))


def _error_code(error: Exception) -> str:
    return next(code for kind, code in _PATH_ERRORS.items() if isinstance(error, kind))
