"""The gateway's image store."""

import inspect
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import closing
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

from ._context import DOCKERFILE, Context
from ._events import STREAM_TIMEOUT, EventParser
from ._flavours import AwaitedCalls, BlockingCalls, operation
from ._http import UNTIMED, Http
from ._streams import Pieces
from .errors import ConnectionLost, _from_event
from .models import BuildStep, Image, NamedImage, Network, Progress, RegistryAuth, Removed, StrPath

OnProgress = Callable[[Progress], object]
# A callback, if one was given, and what makes its argument from an event.
_Listener = tuple[Callable[[Any], object] | None, Callable[[Mapping[str, Any]], object]]


class _Images:
    """Names follow Docker's rules, so `python:3.12` is Docker Hub's."""

    def __init__(self, http: Http) -> None:
        self._http = http

    @operation
    async def list(self) -> list[Image]:
        """Every name in the store, with its image."""
        return [Image._parse(image) for image in (await self._http.call("GET", "images")).json()["images"]]

    @operation
    async def get(self, name: str) -> Image:
        """Describes a stored image, or raises `ImageNotFound`."""
        (image,) = (await self._http.call("GET", "images", query={"name": name})).json()["images"]
        return Image._parse(image)

    @operation
    async def pull(
        self, name: str, *, auth: RegistryAuth | None = None, on_progress: OnProgress | None = None
    ) -> NamedImage:
        """Fetches an image from its registry. Without `auth`, the gateway uses Docker's `config.json`."""
        return await self._transfer("images/pull", name, auth, on_progress)

    @operation
    async def push(
        self, name: str, *, auth: RegistryAuth | None = None, on_progress: OnProgress | None = None
    ) -> NamedImage:
        """Sends a stored image to the registry that its name names."""
        return await self._transfer("images/push", name, auth, on_progress)

    async def _transfer(
        self, route: str, name: str, auth: RegistryAuth | None, on_progress: OnProgress | None
    ) -> NamedImage:
        listeners = {"progress": (on_progress, Progress._parse)}
        return await self._follow(route, listeners, body={"name": name, "auth": auth}, timeout=STREAM_TIMEOUT)

    async def _follow(self, route: str, listeners: Mapping[str, _Listener], **request: Any) -> NamedImage:
        parser = EventParser()
        async with self._http.open("POST", route, **request) as response:
            async for chunk in self._http.io.chunks(response):
                for _, event in parser.feed(chunk):
                    if event["type"] == "complete":
                        return NamedImage._parse(event)
                    if event["type"] == "error":
                        raise _from_event(event)
                    callback, parse = listeners.get(event["type"], (None, dict))
                    if callback and inspect.isawaitable(pending := callback(parse(event))):
                        await pending
        raise ConnectionLost(f"POST {route}: the stream ended before its result")

    @operation
    async def build(
        self,
        directory: StrPath,
        name: str | None = None,
        *,
        dockerfile: StrPath | None = None,
        target: str | None = None,
        args: Mapping[str, str] | None = None,
        no_cache: bool = False,
        network: Network | None = None,
        on_output: Callable[[str], object] | None = None,
        on_step: Callable[[BuildStep], object] | None = None,
        on_progress: OnProgress | None = None,
    ) -> NamedImage:
        """Builds an image from a local directory, or raises `BuildFailed`.

        `dockerfile` is absolute, or relative to `directory`. The default name is `built@` and the digest.
        """
        context = Context(Path(directory), None if dockerfile is None else Path(dockerfile))
        pairs = [f"{key}={value}" for key, value in (args or {}).items()]
        query = {"name": name, "dockerfile": DOCKERFILE, "target": target, "arg": pairs, "no_cache": no_cache}
        if network:
            # An empty value stands for an empty list, which a query cannot otherwise hold.
            allow = (list(network["allow"]) or [""]) if "allow" in network else []
            query |= {"network": network.get("mode"), "allow": allow}
        listeners: dict[str, _Listener] = {
            "output": (on_output, itemgetter("text")),
            "step": (on_step, BuildStep._parse),
            "progress": (on_progress, Progress._parse),
        }
        with closing(Pieces(self._http.io, context.pack)) as pieces:
            content = self._http.io.body(aiter(pieces))
            return await self._follow(
                "images/build", listeners, query=query, content=content, timeout=UNTIMED
            )

    @operation
    async def import_(self, source: StrPath | IO[bytes], name: str | None = None) -> NamedImage:
        """Adds an OCI archive, a `docker save` archive or a plain root tar, from a local path or a file.

        Without `name`, the image gets the one that the archive has.
        """
        if isinstance(source, str | os.PathLike):
            with open(source, "rb") as file:
                return await self._import(file, name)
        return await self._import(source, name)

    async def _import(self, file: IO[bytes], name: str | None) -> NamedImage:
        return NamedImage._parse(
            (await self._http.upload("images/import", file, query={"name": name})).json()
        )

    @operation
    async def export(self, name: str, into: StrPath | IO[bytes]) -> None:
        """Writes an image as an OCI archive. A local path gets it whole or not at all."""
        if not isinstance(into, str | os.PathLike):
            return await self._export(name, into)
        target = Path(into)
        if target.exists() and not target.is_file():  # A device or a FIFO must not be replaced.
            with target.open("wb") as file:
                return await self._export(name, file)
        target = target.resolve()
        draft = target.with_name(f".isoexec-{uuid.uuid4().hex}")
        try:
            with draft.open("xb") as file:
                await self._export(name, file)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    async def _export(self, name: str, into: IO[bytes]) -> None:
        await self._http.call("GET", "images/export", query={"name": name}, into=into, timeout=UNTIMED)

    @operation
    async def tag(self, source: str, name: str) -> NamedImage:
        """Gives the image `source` one more name, which any other image loses."""
        reply = await self._http.call("POST", "images/tag", {"source": source, "name": name})
        return NamedImage._parse(reply.json())

    @operation
    async def remove(self, name: str) -> Removed:
        """Removes a name, and the image if that was its last."""
        return Removed._parse((await self._http.call("DELETE", "images", query={"name": name})).json())

    @operation
    async def prune(self) -> Removed:
        """Removes the pulled and unnamed images that no session uses, and the build cache."""
        return Removed._parse((await self._http.call("POST", "images/prune")).json())


class Images(_Images, BlockingCalls):
    """The images of a `Client`."""


class AsyncImages(_Images, AwaitedCalls):
    """The images of an `AsyncClient`."""
