"""Streams of server-sent events."""

import json
from collections.abc import Iterator
from typing import Any

import httpx

# The gateway pings every 3 s, so this much silence is a dead connection.
STREAM_TIMEOUT = httpx.Timeout(30, connect=10)


class EventParser:
    """Server-sent events from one connection. An event that the connection cut short never comes out.

    httpx's own line reader will not do: it also splits at characters such as U+2028, which JSON leaves bare.
    """

    def __init__(self) -> None:
        self._pending = bytearray()
        self._fields: dict[bytes, bytes] = {}

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes | None, dict[str, Any]]]:
        self._pending += chunk
        if b"\n" not in chunk:
            return
        *lines, self._pending = self._pending.split(b"\n")
        for line in lines:
            name, colon, value = bytes(line).partition(b":")
            if colon:
                self._fields[name] = value.strip()
            elif b"data" in self._fields:
                fields, self._fields = self._fields, {}
                yield fields.get(b"id"), json.loads(fields[b"data"])
