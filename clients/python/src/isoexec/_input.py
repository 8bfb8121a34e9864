"""A run's standard input: in its request if it is small, and otherwise fed to it while it runs."""

import base64

from ._http import UNTIMED, Http
from ._streams import Pieces, encoded
from .errors import Conflict, SessionNotFound
from .models import Source

_MAX_INLINE_BYTES = 1 << 20


def input_fields(stdin: Source | None) -> dict[str, object]:
    """The fields of a run's request. With `stdin_open`, the input is still to be fed."""
    if stdin is None:
        return {}
    if not isinstance(stdin, str | bytes) or len(stdin) > _MAX_INLINE_BYTES:
        return {"stdin_open": True}
    data = encoded(stdin)
    try:
        return {"stdin": data.decode()}
    except UnicodeDecodeError:
        return {"stdin_base64": base64.b64encode(data).decode()}


async def feed(http: Http, run_route: str, pieces: Pieces, *, close: bool = True) -> None:
    """Each piece is a request of its own, since the gateway would not wait long for a silent body."""
    route = f"{run_route}/stdin"
    try:
        async for piece in pieces:
            await http.call("POST", route, content=piece, timeout=UNTIMED)
        if close:
            await http.call("POST", route, query={"close": "true"}, timeout=UNTIMED)
    except (Conflict, SessionNotFound):
        # A program may close its input unread. One that only stalled would go on with a part of it.
        if await is_open(http, run_route):
            raise


async def is_open(http: Http, run_route: str) -> bool:
    """Whether the run exists and still takes input."""
    try:
        await http.call("POST", f"{run_route}/stdin", content=b"")
    except (Conflict, SessionNotFound):
        return False
    return True
