"""Keeping sessions from their idle timeout for as long as this process has a use for them."""

import math
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import httpx

from ._address import Address

# So many requests in a row may be lost before the session is.
_SPARE_REQUESTS = 3
_TIMEOUT = 5
# Sessions that do not answer must not hold up the others.
_WIDTH = 16


@dataclass
class _Hold:
    route: str
    interval: float
    due: float


class Keeper:
    """Has a thread while it has sessions: a task would starve when the event loop is blocked."""

    def __init__(self, address: Address, connect: Callable[[], httpx.Client]) -> None:
        self._address, self._connect = address, connect
        self._changed = threading.Condition()
        self._holds: weakref.WeakKeyDictionary[object, _Hold] = weakref.WeakKeyDictionary()
        self._thread: threading.Thread | None = None
        self._wakes_at = math.inf

    def hold(self, holder: object, route: str, idle_timeout: float) -> None:
        """Keeps the session at `route` until `holder` is released, or collected as garbage."""
        interval = idle_timeout / (_SPARE_REQUESTS + 1)
        with self._changed:
            self._holds[holder] = hold = _Hold(route, interval, time.monotonic() + interval)
            # A thread is also dead in the child of a fork.
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="isoexec-keepalive", daemon=True)
                self._thread.start()
            elif hold.due < self._wakes_at:
                self._changed.notify()

    def release(self, holder: object) -> None:
        with self._changed:
            self._holds.pop(holder, None)

    def release_all(self) -> None:
        with self._changed:
            self._holds.clear()
            self._changed.notify()

    def _run(self) -> None:
        while routes := self._await_due():
            # The pool refuses work once the interpreter is exiting.
            with suppress(RuntimeError), self._connect() as http, ThreadPoolExecutor(_WIDTH) as pool:
                for route in routes:
                    pool.submit(self._send, http, route)

    def _send(self, http: httpx.Client, route: str) -> None:
        """Its failure is passed over. The session's next call tells its user of any that lasts."""
        url, headers = self._address.of(f"{route}/keepalive")
        http.post(url, headers=headers, timeout=_TIMEOUT)

    def _await_due(self) -> list[str]:
        """The routes that are due, or nearly so. Empty once no session is held."""
        with self._changed:
            while holds := list(self._holds.values()):
                now, self._wakes_at = time.monotonic(), min(hold.due for hold in holds)
                if self._wakes_at > now:
                    self._changed.wait(self._wakes_at - now)
                    continue
                due = [hold for hold in holds if hold.due <= now + hold.interval / 2]
                for hold in due:
                    hold.due = now + hold.interval
                return [hold.route for hold in due]
            self._thread = None
            return []
