"""Request bodies of any size, of which only a little is in memory at once."""

import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Self

from ._flavours import Io
from .models import Source

_PIECE_BYTES = 1 << 20


class Pipe:
    """Runs a blocking producer on a thread of its own, and hands over all that it has written so far.

    So a slow producer holds up no event loop, and many small writes travel as one piece.
    """

    def __init__(self, produce: Callable[[Self], None]) -> None:
        self._changed = threading.Condition()
        self._buffer = bytearray()
        self._taker: Future[bytes] | None = None
        self._has_ended = False
        self._error: BaseException | None = None
        threading.Thread(target=self._run, args=(produce,), daemon=True).start()

    def _run(self, produce: Callable[[Self], None]) -> None:
        try:
            produce(self)
        except BaseException as error:
            self.close(error)
        else:
            self.close()

    def write(self, data: bytes) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _PIECE_BYTES):
            with self._changed:
                self._changed.wait_for(lambda: self._has_ended or len(self._buffer) < _PIECE_BYTES)
                if self._has_ended:
                    raise BrokenPipeError("the request is over")
                self._buffer += view[start : start + _PIECE_BYTES]
                self._hand_over()
        return len(view)

    def take(self) -> Future[bytes]:
        """The next piece, which is empty at the end, or the producer's error."""
        taker = Future[bytes]()
        taker.set_running_or_notify_cancel()
        with self._changed:
            self._taker = taker
            self._hand_over()
        return taker

    def close(self, error: BaseException | None = None) -> None:
        with self._changed:
            if not self._has_ended:
                self._has_ended, self._error = True, error
            self._hand_over()

    def _hand_over(self) -> None:
        if self._taker and (self._buffer or self._has_ended):
            taker, self._taker = self._taker, None
            if self._error:
                taker.set_exception(self._error)
            else:
                taker.set_result(bytes(self._buffer))
            self._buffer.clear()
        self._changed.notify_all()


Producer = Callable[[Pipe], None]


class Pieces:
    """A source as pieces of bytes, none of them empty. It is not touched before the first is asked for."""

    def __init__(self, io: Io, source: Source | Producer) -> None:
        self._io, self._source = io, source
        self._pipe: Pipe | None = None
        self._is_closed = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        source = self._source
        if isinstance(source, AsyncIterable):
            async for item in source:
                if item:
                    yield encoded(item)
            return
        pipe = self._pipe = Pipe(source if callable(source) else partial(_copy, source))
        if self._is_closed:
            self.close()
        while piece := await self._io.wait(pipe.take()):
            yield piece

    def close(self) -> None:
        """Stops the reading of the source. Whoever waits for a piece gets an error, and not a false end."""
        self._is_closed = True
        if self._pipe:
            self._pipe.close(BrokenPipeError("the request is over"))


def encoded(data: bytes | str) -> bytes:
    return data.encode(errors="surrogateescape") if isinstance(data, str) else data


def _copy(source: str | bytes | Iterable[bytes] | Iterable[str], into: Pipe) -> None:
    if isinstance(source, str | bytes | bytearray):
        into.write(encoded(source))
    # `read1` gives what a pipe has now, where `read` would wait for a whole piece.
    elif read := getattr(source, "read1", None) or getattr(source, "read", None):
        while piece := read(_PIECE_BYTES):
            into.write(encoded(piece))
    else:
        for item in source:
            into.write(encoded(item))
