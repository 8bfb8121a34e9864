"""What a call can raise. A command that fails is a result, not an error, until `RunResult.check`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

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
        super().__init__(status, code, message, paths)
        self.status, self.code, self.message, self.paths = status, code, message, list(paths)

    def __str__(self) -> str:
        return f"{self.status} {self.code}: {self.message}"


class InvalidRequest(ApiError):
    """400: a bad field, path or archive."""


class Unauthorized(ApiError):
    """401: the token is missing or wrong."""


class PermissionDenied(ApiError):
    """403: a read-only mount, or the session's own rights."""


class NotFound(ApiError):
    """404."""


class SessionNotFound(NotFound):
    """No such session, or no such run in it."""


class FileNotFound(NotFound):
    """No such path in the session."""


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


class NotSupported(ApiError):
    """503: this host lacks the feature, so trying again will not help."""


_BY_CODE: dict[str, type[ApiError]] = {
    "SESSION_NOT_FOUND": SessionNotFound,
    "FILE_NOT_FOUND": FileNotFound,
    "CHECKPOINT_NOT_FOUND": CheckpointNotFound,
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


def _from_response(response: httpx.Response) -> ApiError:
    try:
        body = dict(response.json())
    except (TypeError, ValueError):  # A proxy's own page.
        body = {}
    code = str(body.get("code", response.reason_phrase))
    message = body.get("message") or body.get("error") or response.text
    kind = _BY_CODE.get(code) or _BY_STATUS.get(response.status_code, ApiError)
    return kind(response.status_code, code, message, body.get("paths", ()))
