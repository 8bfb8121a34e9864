"""Requests to the gateway, and when it is safe to repeat one."""

import json
import os
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace
from typing import IO, Any
from urllib.parse import urlencode

import httpx

from ._address import HOW_TO_START, Address
from ._flavours import Io
from ._keepalive import Keeper
from ._streams import Pieces, Producer
from .errors import ConnectionLost, _from_response
from .models import Source

# A commit, checkpoint, rollback or fork may wait ten minutes for a busy session.
TIMEOUT = httpx.Timeout(660, connect=10)
# For a call that takes as long as an image, an archive or a program does. The gateway bounds each wait in it.
UNTIMED = httpx.Timeout(None, connect=10)


class Backoff:
    """Growing pauses, for `seconds` after the first failure since the last success."""

    def __init__(self, io: Io, seconds: float) -> None:
        self._io, self._seconds = io, seconds
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._pause = 0.01

    async def pause_or_raise(self, error: Exception) -> None:
        self._deadline = self._deadline or time.monotonic() + self._seconds
        if time.monotonic() >= self._deadline:
            raise error
        await self._io.sleep(self._pause)
        self._pause = min(self._pause * 2, 1)


class Http:
    def __init__(self, io: Io, address: Address, keeper: Keeper, resume_seconds: float) -> None:
        self.io, self.keeper = io, keeper
        self._address = address
        self._resume_seconds = resume_seconds
        self._has_answered = False

    def backoff(self) -> Backoff:
        return Backoff(self.io, self._resume_seconds)

    @asynccontextmanager
    async def open(
        self,
        method: str,
        route: str,
        body: object = None,
        query: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> AsyncIterator[httpx.Response]:
        """One attempt. Gives a successful response whose body is still unread."""
        if body is not None:
            options["content"] = to_json(body)
        # Encoded here because httpx refuses the lone surrogates that stand for bytes of a name.
        given = {name: value for name, value in (query or {}).items() if value is not None}
        given = {name: _query_value(value) for name, value in given.items()}
        url, token = self._address.of(route)
        url = f"{url}?{urlencode(given, doseq=True, errors='surrogateescape')}" if given else url
        request = self.io.http.build_request(method, url, **options)
        for name, value in token.items():
            request.headers.setdefault(name, value)
        try:
            response = await self.io.send(request)
            self._has_answered = True
            try:
                if not response.is_success:
                    await self.io.read(response)
                    raise _from_response(response)
                yield response
            finally:
                await self.io.close(response)
        except httpx.TransportError as error:
            is_absent = isinstance(error, httpx.ConnectError) and not self._has_answered
            advice = f"; no isoexec gateway answers there; {HOW_TO_START}" if is_absent else ""
            raise ConnectionLost(f"{method} {request.url}: {error!r}{advice}") from error

    async def call(
        self, method: str, route: str, body: object = None, *, into: IO[bytes] | None = None, **options: Any
    ) -> httpx.Response:
        """Reads the whole reply, or copies it `into` a file. Repeats only what cannot take effect twice."""
        backoff, repeatable = self.backoff(), method == "GET"
        while True:
            try:
                async with self.open(method, route, body, **options) as response:
                    if into is None:
                        await self.io.read(response)
                    else:
                        async for chunk in self.io.chunks(response):
                            repeatable = False
                            into.write(chunk)
                    return response
            except ConnectionLost as error:
                unsent = isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout)
                # A gateway that has never answered is more likely a wrong address than a restart.
                if not (self._has_answered and (unsent or repeatable)):
                    raise
                await backoff.pause_or_raise(error)

    async def upload(self, route: str, source: Source | Producer, **options: Any) -> httpx.Response:
        """Posts a body of any size. If `source` raises, the request is cut off, and so changes nothing."""
        with closing(Pieces(self.io, source)) as pieces:
            content = self.io.body(aiter(pieces))
            return await self.call("POST", route, content=content, timeout=UNTIMED, **options)


def _query_value(value: object) -> object:
    """`urlencode` would take `str()` of a `PathLike`, which need not be its path."""
    if isinstance(value, list):
        return [_query_value(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def to_json(value: object) -> bytes:
    return json.dumps(value, default=lambda v: dict(v) if isinstance(v, Mapping) else os.fspath(v)).encode()


def of_unknown_length(content: bytes | IO[bytes]) -> object:
    """httpx would ask the descriptor for the length, which is wrong for a buffered or compressed file."""
    if isinstance(content, bytes):
        return content
    return SimpleNamespace(read=content.read, seek=lambda offset: content.seekable() and content.seek(offset))
