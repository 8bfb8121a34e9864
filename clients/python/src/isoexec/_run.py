"""Following a run to its end, over as many connections as that takes."""

import base64
import codecs
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal

import httpx

from ._events import STREAM_TIMEOUT, EventParser
from ._http import Backoff, Http
from ._input import feed
from ._streams import Pieces
from .errors import ApiError, ConnectionLost, IsoexecError, SessionNotFound, Unavailable
from .models import Output, RunResult

_INTERRUPT_TIMEOUT = 5
# For a request that was on its way when its run was given up.
_ARRIVAL_TIMEOUT = 0.25
_Stream = Literal["stdout", "stderr"]


class Run:
    """A durable run. Its id is chosen before the first request, so a repeated request can only attach."""

    def __init__(
        self,
        http: Http,
        session_route: str,
        request: Mapping[str, Any],
        on_output: Callable[[Output], object] | None,
        capture: bool,
        stdin: Pieces | None,
    ) -> None:
        self._http, self._request, self._on_output, self._capture = http, request, on_output, capture
        self._start_route = f"{session_route}/run"
        self._route = f"{session_route}/runs/{request['run_id']}"
        self._backoff = http.backoff()
        self._accepted = False
        self._last_event_id = b""
        self._output: dict[_Stream, list[str]] = {"stdout": [], "stderr": []}
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in self._output}
        self._truncated = False
        self._callback_error: Exception | None = None
        self._stdin = stdin
        self._cancel_feeding: Callable[[], object] | None = None
        self._is_followed = True

    async def finish(self) -> RunResult:
        try:
            result = await self._follow_until_over()
        except ConnectionLost as error:
            error.run_id = self._request["run_id"]
            raise
        except (ApiError, GeneratorExit):
            raise
        except BaseException:  # Ctrl-C or a cancelled task.
            with self._http.io.shield():
                await self._interrupt(_INTERRUPT_TIMEOUT if self._accepted else _ARRIVAL_TIMEOUT)
            raise
        finally:
            self._stop_feeding()
        if self._callback_error:
            raise self._callback_error
        return result

    async def _feed(self, stdin: Pieces) -> None:
        try:
            await feed(self._http, self._route, stdin)
        except Exception as error:
            # The program must not take what it has had for all of its input.
            if self._is_followed:
                self._callback_error = self._callback_error or error
                await self._interrupt()

    def _stop_feeding(self) -> None:
        self._is_followed = False
        if self._stdin and self._cancel_feeding:
            self._cancel_feeding()
            self._stdin.close()

    async def _follow_until_over(self) -> RunResult:
        while True:
            try:
                return await self._follow()
            except ConnectionLost as error:
                await self._backoff.pause_or_raise(error)
            except Unavailable as error:
                # A proxy's 502 or 504 does not say whether the run exists.
                may_exist = self._accepted or error.status != 503
                await self._backoff.pause_or_raise(ConnectionLost(str(error)) if may_exist else error)

    async def _follow(self) -> RunResult:
        # Once the run is known to exist, ask only for its events: if the session has forgotten the id by now,
        # that is a 404, where posting again would be a second run.
        resume = ("GET", f"{self._route}/events", None)
        method, route, body = resume if self._accepted else ("POST", self._start_route, self._request)
        headers = {b"Last-Event-ID": self._last_event_id} if self._last_event_id else {}
        parser, result = EventParser(), None
        async with self._http.open(method, route, body, headers=headers, timeout=STREAM_TIMEOUT) as response:
            self._accepted = True
            if self._stdin and not self._cancel_feeding:
                self._cancel_feeding = self._http.io.spawn(self._feed(self._stdin))
            if self._callback_error:  # The gateway may have been away when it was first told.
                await self._interrupt()
            # Reading to the end of the body lets the connection be used again.
            with suppress(httpx.TransportError):
                async for chunk in self._http.io.chunks(response):
                    for event_id, event in parser.feed(chunk):
                        self._backoff.reset()
                        self._last_event_id = event_id or self._last_event_id
                        result = result or await self._handle(event)
        if result is None:
            raise ConnectionLost(f"{method} {route}: the stream ended before the run")
        return result

    async def _handle(self, event: dict[str, Any]) -> RunResult | None:
        match event["type"]:
            case "stdout" | "stderr" as stream if "data" in event:
                await self._take(stream, self._decoders[stream].decode(base64.b64decode(event["data"])))
            case "stdout" | "stderr" as stream:
                await self._take(stream, event["text"])
            case "gap":
                self._truncated = True
            case "execution_complete":
                # Half a character is the run's own fault, unless the limit on output has cut it.
                for stream, decoder in self._decoders.items():
                    await self._take(
                        stream, "" if event.get("truncated") else decoder.decode(b"", final=True)
                    )
                output = {str(stream): "".join(texts) for stream, texts in self._output.items()}
                truncated = self._truncated or event.get("truncated", False)
                return RunResult._parse({**event, **output, "truncated": truncated})
        return None

    async def _take(self, stream: _Stream, text: str) -> None:
        if text:
            if self._capture:
                self._output[stream].append(text)
            await self._notify(Output(stream, text))

    async def _notify(self, output: Output) -> None:
        try:
            if self._on_output and inspect.isawaitable(pending := self._on_output(output)):
                await pending
        except Exception as error:
            # Held until the run is over, so that it is never taken for a failure of this connection.
            self._on_output, self._callback_error = None, error
            await self._interrupt()

    async def _interrupt(self, retry_seconds: float = 0) -> None:
        """A durable run outlives its connection, so one that nobody waits for has to be told to stop."""
        backoff = Backoff(self._http.io, retry_seconds)
        with suppress(IsoexecError):
            while True:
                try:
                    async with self._http.open(
                        "POST", f"{self._route}/interrupt", timeout=_INTERRUPT_TIMEOUT
                    ):
                        return
                except (ConnectionLost, Unavailable, SessionNotFound) as error:
                    if self._accepted and isinstance(error, SessionNotFound):
                        return
                    await backoff.pause_or_raise(error)
