"""One body of logic for the blocking and the asyncio client.

Every operation is written once, as a coroutine over `Io`. `BlockingIo` blocks where `AsyncIo` suspends, so a
coroutine over it finishes in its first step and needs neither an event loop nor a thread.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import update_wrapper
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast, overload

import anyio
import httpx

P = ParamSpec("P")
R = TypeVar("R")


class BlockingIo:
    def __init__(self, **options: Any) -> None:
        self.http = httpx.Client(**options)

    async def send(self, request: httpx.Request) -> httpx.Response:
        return self.http.send(request, stream=True)

    async def chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        for chunk in response.iter_bytes():
            yield chunk

    async def read(self, response: httpx.Response) -> bytes:
        return response.read()

    async def close(self, what: httpx.Response | None = None) -> None:
        (what or self.http).close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def wait(self, future: Future[R]) -> R:
        return future.result()

    async def work(self, blocking: Callable[[], R]) -> R:
        return blocking()

    def shield(self) -> AbstractContextManager[object]:
        return nullcontext()

    def body(self, pieces: AsyncIterator[bytes]) -> Iterator[bytes]:
        async def take() -> bytes | None:
            return await anext(pieces, None)

        while (piece := _finish(take())) is not None:
            yield piece

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> Callable[[], object]:
        """Runs `coroutine` beside the caller. The result cancels a task; a thread must end itself."""
        threading.Thread(target=_finish, args=(coroutine,), daemon=True).start()
        return lambda: None


class AsyncIo:
    def __init__(self, **options: Any) -> None:
        self.http = httpx.AsyncClient(**options)

    async def send(self, request: httpx.Request) -> httpx.Response:
        return await self.http.send(request, stream=True)

    def chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        return response.aiter_bytes()

    async def read(self, response: httpx.Response) -> bytes:
        return await response.aread()

    async def close(self, what: httpx.Response | None = None) -> None:
        await (what or self.http).aclose()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def wait(self, future: Future[R]) -> R:
        return await asyncio.wrap_future(future)

    async def work(self, blocking: Callable[[], R]) -> R:
        return await asyncio.to_thread(blocking)

    def shield(self) -> AbstractContextManager[object]:
        """Lets a task clear up inside a cancelled scope of anyio's, which cancels every `await` anew."""
        return anyio.CancelScope(shield=True)

    def body(self, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        return pieces

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> Callable[[], object]:
        return asyncio.create_task(coroutine).cancel


Io = BlockingIo | AsyncIo


def _finish(coroutine: Coroutine[Any, Any, R]) -> R:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return cast(R, finished.value)
    coroutine.close()
    raise TypeError("a callback of the blocking client cannot await; use AsyncClient")


class BlockingCalls:
    """Makes a class's operations plain methods."""


class AwaitedCalls:
    """Leaves a class's operations as coroutines."""


class _Resource:
    async def _release(self) -> None:
        raise NotImplementedError


class Blocking(_Resource, BlockingCalls):
    """Also makes the class a context manager."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _finish(self._release())


class Awaited(_Resource, AwaitedCalls):
    """Also makes the class an async context manager."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self._release()


class operation(Generic[P, R]):
    """Marks a coroutine method that blocks on a `BlockingCalls` object. Type checkers see both forms."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> None:
        self._method = method

    @overload
    def __get__(self, instance: BlockingCalls, owner: object) -> Callable[P, R]: ...
    @overload
    def __get__(self, instance: AwaitedCalls, owner: object) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, instance: object, owner: object) -> object:
        bound = self._method.__get__(instance, cast(type, owner))
        if isinstance(instance, BlockingCalls):
            return update_wrapper(lambda *args, **kwargs: _finish(bound(*args, **kwargs)), bound)
        return bound
