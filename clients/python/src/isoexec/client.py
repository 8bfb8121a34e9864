"""The connection to one gateway."""

import ssl
from collections.abc import Mapping
from typing import Any, Generic, Literal, Unpack

import httpx

from ._address import Address
from ._flavours import AsyncIo, Awaited, Blocking, BlockingIo, Io, operation
from ._http import TIMEOUT, UNTIMED, Http
from ._keepalive import Keeper
from .images import AsyncImages, Images
from .models import Selectors, SessionInfo, SessionOptions, StrPath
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
        """Without `url` or `ISOEXEC_URL`, finds this machine's gateway and token in its runtime directory.

        `token` defaults to `EXECD_ACCESS_TOKEN`. `resume_seconds` is how long the gateway may be out of reach
        before a call gives up. `headers` and `verify` are for a proxy in front of it.
        """
        address = Address(url, token, runtime_dir)
        options: dict[str, Any] = {
            "headers": headers,
            "timeout": TIMEOUT,
            # Each run holds a connection, so a cap would queue interrupts behind the runs they are to end.
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=64),
            "verify": verify,
            # The token is not for whichever proxy the environment names.
            "trust_env": False,
        }
        keeper = Keeper(address, lambda: httpx.Client(**options))
        self._http = Http(self._io(**options), address, keeper, resume_seconds)

    async def _release(self) -> None:
        self._http.keeper.release_all()
        await self._http.io.close()

    @operation
    async def close(self) -> None:
        """Closes the connections. Sessions live on, those with `keepalive` until their idle timeout."""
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
        held_for = options.get("idle_timeout_seconds") if options.get("keepalive") else None
        return self._session(self._http, created["session_id"], created["warnings"], held_for)

    @operation
    async def sessions(self, labels: Selectors | None = None, *, retained: bool = False) -> list[SessionInfo]:
        """The sessions, live or dead, that have all of `labels`. `retained` adds ended ones."""
        query = {"label": _selectors(labels or {}), "retained": "true" if retained else None}
        reply = await self._http.call("GET", "sessions", query=query)
        return [SessionInfo._parse(session) for session in reply.json()["sessions"]]

    @operation
    async def delete_sessions(self, labels: Selectors, *, purge: bool = False) -> list[str]:
        """Ends every session that has all of `labels`, and returns their ids."""
        query = {"label": _selectors(labels), "purge": "true" if purge else None}
        return list((await self._http.call("DELETE", "sessions", query=query)).json()["deleted"])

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


def _selectors(labels: Selectors) -> list[str] | None:
    return [key if value is None else f"{key}={value}" for key, value in labels.items()] or None
