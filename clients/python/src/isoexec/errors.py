"""What a call can raise. A command that fails is a result, not an error, until `RunResult.check`."""

import errno
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import httpx

if TYPE_CHECKING:
    from .models import RunResult


class IsoexecError(Exception):
    """The base of every error here. All of them survive pickling, so they can cross processes."""


class ConnectionLost(IsoexecError):
    """The gateway is out of reach. The request may or may not have taken effect."""

    run_id: str | None = None
    """Set by `run`. Passing it to the same call attaches to that run."""


class RunFailed(IsoexecError):
    """From `RunResult.check`: the exit code is not 0."""

    def __init__(self, result: "RunResult") -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result = self.result
        return f"exit code {result.exit_code} ({result.reason}): {(result.stderr or result.stdout)[-2000:]}"


class ApiError(IsoexecError):
    """The gateway refused. `paths` lists the conflicts of a commit."""

    def __init__(self, status: int, code: str, message: str, paths: Sequence[str] = ()) -> None:
        super().__init__()
        self.args = (status, code, message, paths)
        self.status, self.code, self.message, self.paths = status, code, message, list(paths)

    def __str__(self) -> str:
        return f"{self.status} {self.code}: {self.message}"


class _FileError(ApiError, OSError):
    """Also the built-in error that a local file would give, so that one handler serves both."""

    _errno: int

    def __init__(self, status: int, code: str, message: str, paths: Sequence[str] = ()) -> None:
        super().__init__(status, code, message, paths)
        self.errno, self.strerror = self._errno, message


class InvalidRequest(ApiError):
    """400: a bad field, path or archive."""


class BuildFailed(InvalidRequest):
    """An instruction is wrong, or its command failed. `output` is the end of what that printed."""

    line: int
    exit_code: int | None
    output: str

    def __str__(self) -> str:
        return f"{self.message}\n{self.output[-2000:]}".rstrip()


class IsADirectory(InvalidRequest, _FileError, IsADirectoryError):
    """The path names a directory, where a file is needed."""

    _errno = errno.EISDIR


class NotADirectory(InvalidRequest, _FileError, NotADirectoryError):
    """The path, or a part of it, names something else where a directory is needed."""

    _errno = errno.ENOTDIR


class Unauthorized(ApiError):
    """401: the token is missing or wrong."""


class PermissionDenied(_FileError, PermissionError):
    """403: a read-only mount, or the session's own rights."""

    _errno = errno.EACCES


class NotFound(ApiError):
    """404."""


class SessionNotFound(NotFound):
    """No such session, or no such run in it."""


class FileNotFound(NotFound, _FileError, FileNotFoundError):
    """No such path in the session."""

    _errno = errno.ENOENT


class ImageNotFound(NotFound):
    """No such image, in the store or in its registry."""


class CheckpointNotFound(NotFound):
    """No such checkpoint, or a commit dropped it."""


class Conflict(ApiError):
    """409: the state of the session or its workspace rules the request out."""


class Stale(Conflict):
    """Another session's commit changed what this diff or commit needs."""


class SessionDead(Conflict):
    """The session has died; `Session.info` says why."""


class LimitExceeded(ApiError):
    """413 or 429: a limit on size or count."""


class Unavailable(ApiError):
    """502, 503 or 504: the host or a proxy cannot serve the request now."""


class RegistryError(ApiError):
    """502: a registry cannot be reached, refuses, or sends what it should not."""


class NotSupported(ApiError):
    """503: this host lacks the feature, so trying again will not help."""


_BY_CODE: dict[str, type[ApiError]] = {
    "SESSION_NOT_FOUND": SessionNotFound,
    "FILE_NOT_FOUND": FileNotFound,
    "CHECKPOINT_NOT_FOUND": CheckpointNotFound,
    "IMAGE_NOT_FOUND": ImageNotFound,
    "IS_A_DIRECTORY": IsADirectory,
    "NOT_A_DIRECTORY": NotADirectory,
    "REGISTRY_ERROR": RegistryError,
    "STALE": Stale,
    "SESSION_DEAD": SessionDead,
    "NOT_SUPPORTED": NotSupported,
}
_BY_STATUS: dict[int, type[ApiError]] = {
    400: InvalidRequest,
    401: Unauthorized,
    403: PermissionDenied,
    404: NotFound,
    409: Conflict,
    413: LimitExceeded,
    429: LimitExceeded,
    502: Unavailable,
    503: Unavailable,
    504: Unavailable,
}
# A stream that has begun with 200 fails with an event, which has only a code.
_STATUS_OF_EVENT = {
    "INVALID_REQUEST_BODY": 400,
    "PERMISSION_DENIED": 403,
    "IMAGE_NOT_FOUND": 404,
    "CONFLICT": 409,
    "TOO_LARGE": 413,
    "TOO_MANY": 429,
    "REGISTRY_ERROR": 502,
    "SERVICE_UNAVAILABLE": 503,
    "NOT_SUPPORTED": 503,
}


def _from_response(response: httpx.Response) -> ApiError:
    try:
        body = dict(response.json())
    except (TypeError, ValueError):  # A proxy's own page.
        body = {}
    code = str(body.get("code", response.reason_phrase))
    message = body.get("message") or body.get("error") or response.text
    return _error(response.status_code, code, message, body.get("paths", ()))


def _from_event(event: Mapping[str, Any]) -> ApiError:
    if event["code"] == "BUILD_FAILED":
        failed = BuildFailed(400, event["code"], event["message"])
        failed.line, failed.exit_code, failed.output = event["line"], event["exit_code"], event["output"]
        return failed
    return _error(_STATUS_OF_EVENT.get(event["code"], 500), event["code"], event["message"])


def _error(status: int, code: str, message: str, paths: Sequence[str] = ()) -> ApiError:
    kind = _BY_CODE.get(code) or _BY_STATUS.get(status, ApiError)
    return kind(status, code, message, paths)
