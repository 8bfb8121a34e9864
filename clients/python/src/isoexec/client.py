"""The connection to one gateway."""

import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Literal, Unpack

import httpx

from ._flavours import AsyncIo, Awaited, Blocking, BlockingIo, Io, operation
from ._http import TIMEOUT, UNTIMED, Http
from .errors import ConnectionLost
from .images import AsyncImages, Images
from .models import SessionInfo, SessionOptions, StrPath
from .session import AsyncSession, S, Session


class _Client(Generic[S]):
    _io: type[Io]
    _session: type[S]

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        runtime_dir: StrPath | None = None,
        resume_seconds: float = 60,
        headers: Mapping[str, str] | None = None,
        verify: ssl.SSLContext | bool = True,
    ) -> None:
        """Without `url`, finds the gateway of this machine, and its token, in its runtime directory.

        `token` defaults to `EXECD_ACCESS_TOKEN`. `resume_seconds` is how long the gateway may be out of reach
        before a call gives up. `headers` and `verify` are for a proxy in front of it.
        """
        token = token or os.environ.get("EXECD_ACCESS_TOKEN")
        if url is None:
            directory = Path(runtime_dir or os.environ.get("ISOEXEC_RUNTIME_DIR", "/run/isoexec"))
            try:
                url = f"http://{(directory / 'address').read_text().strip()}"
                with suppress(FileNotFoundError):
                    token = token or (directory / "token").read_text().strip()
            except OSError as error:
                raise ConnectionLost(f"{error}; start `isoexec serve`, or pass url and token") from error
        io = self._io(
            base_url=f"{url.rstrip('/')}/v1/isolated/",
            headers={**({"X-EXECD-ACCESS-TOKEN": token} if token else {}), **(headers or {})},
            timeout=TIMEOUT,
            # Each run holds a connection, so a cap would queue interrupts behind the runs they are to end.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=64),
            verify=verify,
            # The token is not for whichever proxy the environment names.
            trust_env=False,
        )
        self._http = Http(io, resume_seconds)

    async def _release(self) -> None:
        await self._http.io.close()

    @operation
    async def close(self) -> None:
        """Closes the connections. Sessions live on."""
        await self._release()

    @operation
    async def capabilities(self) -> dict[str, Any]:
        """What the gateway's host can do."""
        return dict((await self._http.call("GET", "capabilities")).json())

    @operation
    async def create(
        self,
        workspace: StrPath | None = None,
        *,
        mode: Literal["overlay", "rw", "ro"] = "overlay",
        persist: bool | Mapping[str, Any] | None = None,
        own: bool | None = None,
        **options: Unpack[SessionOptions],
    ) -> S:
        """Creates a session on an `image`, over `workspace`, or both.

        `workspace` is an absolute path on the gateway's machine; `/` makes that machine's root copy-on-write.
        """
        first = {"path": workspace, "mode": mode, "persist": persist, "own": own}
        if workspace is None and (mode, persist, own) != ("overlay", None, None):
            raise ValueError("mode, persist and own describe the workspace, and none is given")
        body = {"workspace": None if workspace is None else first, **options}
        timeout = UNTIMED if options.get("image") else TIMEOUT
        created = (await self._http.call("POST", "session", body, timeout=timeout)).json()
        return self._session(self._http, created["session_id"], created["warnings"])

    @operation
    async def sessions(self) -> list[SessionInfo]:
        """Every session of the gateway, live or dead."""
        return [SessionInfo._parse(s) for s in (await self._http.call("GET", "sessions")).json()["sessions"]]

    def attach(self, session_id: str) -> S:
        """A handle on a session that exists already, or on its retained changes. Sends nothing."""
        return self._session(self._http, session_id)


class Client(_Client[Session], Blocking):
    """The blocking client. Threads may share one."""

    _io = BlockingIo
    _session = Session

    @property
    def images(self) -> Images:
        """The gateway's image store."""
        return Images(self._http)


class AsyncClient(_Client[AsyncSession], Awaited):
    """The asyncio client. Tasks of one event loop may share one."""

    _io = AsyncIo
    _session = AsyncSession

    @property
    def images(self) -> AsyncImages:
        """The gateway's image store."""
        return AsyncImages(self._http)
