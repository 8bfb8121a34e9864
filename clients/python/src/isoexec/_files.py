"""A session's files."""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import IO, Any

import httpx

from . import _tar
from ._flavours import operation
from ._http import Http, of_unknown_length, to_json
from .models import FileInfo, StrPath


class FileCalls:
    """A relative path starts where the shell did. With `user`, a call acts as that user of the session."""

    def __init__(self, http: Http, route: str) -> None:
        self._http, self._route = http, route

    async def _call(self, method: str, route: str, body: object = None, **options: Any) -> httpx.Response:
        return await self._http.call(method, f"{self._route}/{route}", body, **options)

    async def _get(self, route: str, **query: object) -> Any:
        return (await self._call("GET", route, query=query)).json()

    async def _post(self, route: str, body: object, user: str | None) -> httpx.Response:
        return await self._call("POST", route, body, query={"user": user})

    @operation
    async def read(self, path: StrPath, *, user: str | None = None) -> bytes:
        """The content of a file."""
        return (await self._call("GET", "files/download", query={"path": path, "user": user})).content

    @operation
    async def download(self, path: StrPath, into: IO[bytes], *, user: str | None = None) -> None:
        """Copies a file out without holding it in memory."""
        await self._call("GET", "files/download", query={"path": path, "user": user}, into=into)

    @operation
    async def write(
        self,
        path: StrPath,
        data: bytes | str | IO[bytes],
        *,
        mode: int | None = None,
        user: str | None = None,
    ) -> None:
        """Writes a file whole and makes its parents. A file object is streamed from its start."""
        metadata = to_json({"path": path, "mode": _wire_mode(mode)})
        content = data.encode() if isinstance(data, str) else data
        parts = [("metadata", ("metadata", metadata)), ("file", ("file", of_unknown_length(content)))]
        await self._call("POST", "files/upload", files=parts, query={"user": user})

    @operation
    async def upload_directory(self, source: StrPath, path: StrPath, *, user: str | None = None) -> None:
        """Merges what the local directory `source` holds into `path`, which is made if it is missing."""
        # Raises for what is missing or is no directory.
        os.scandir(source).close()
        pack = partial(_tar.pack, Path(source).resolve())
        await self._http.upload(f"{self._route}/files/archive", pack, query={"path": path, "user": user})

    @operation
    async def download_directory(self, path: StrPath, into: StrPath, *, user: str | None = None) -> None:
        """Merges what `path` holds into the local directory `into`. Nothing is written outside that."""
        # The archive arrives whole first, so that a download that fails changes nothing.
        with tempfile.TemporaryFile() as archive:
            await self._call("GET", "files/archive", query={"path": path, "user": user}, into=archive)
            archive.seek(0)
            await self._http.io.work(partial(_tar.extract, archive, Path(into)))

    @operation
    async def stat(self, path: StrPath, *, user: str | None = None) -> FileInfo:
        """Describes a path. A last link is not followed."""
        (found,) = (await self._get("files/info", path=path, user=user)).values()
        return FileInfo._parse(found)

    @operation
    async def listdir(
        self, path: StrPath = ".", *, depth: int = 1, user: str | None = None
    ) -> list[FileInfo]:
        """The entries of a directory, depth first in name order."""
        entries = await self._get("directories/list", path=path, depth=depth, user=user)
        return [FileInfo._parse(entry) for entry in entries]

    @operation
    async def search(self, pattern: str, path: StrPath = ".", *, user: str | None = None) -> list[FileInfo]:
        """The files below `path` that match a glob. One without `/` matches base names."""
        entries = await self._get("files/search", path=path, pattern=pattern, user=user)
        return [FileInfo._parse(entry) for entry in entries]

    @operation
    async def replace(self, path: StrPath, old: str, new: str, *, user: str | None = None) -> int:
        """Replaces every occurrence of a text, and returns how many there were."""
        reply = await self._post("files/replace", {os.fspath(path): {"old": old, "new": new}}, user)
        (counts,) = reply.json().values()
        return int(counts["replacedCount"])

    @operation
    async def mkdir(self, path: StrPath, *, mode: int | None = None, user: str | None = None) -> None:
        """Like `mkdir -p`."""
        await self._post("directories", {os.fspath(path): {"mode": _wire_mode(mode)}}, user)

    @operation
    async def move(self, source: StrPath, destination: StrPath, *, user: str | None = None) -> None:
        """Renames within one mount, replacing `destination`."""
        await self._post("files/mv", [{"src": source, "dest": destination}], user)

    @operation
    async def chmod(self, path: StrPath, mode: int, *, user: str | None = None) -> None:
        """Sets permission bits, such as `0o755`."""
        await self._post("files/permissions", {os.fspath(path): {"mode": _wire_mode(mode)}}, user)

    @operation
    async def remove(self, path: StrPath, *, recursive: bool = False, user: str | None = None) -> None:
        """Like `rm -f`, or `rm -rf`."""
        await self._call(
            "DELETE", "directories" if recursive else "files", query={"path": path, "user": user}
        )


def _wire_mode(mode: int | None) -> int | None:
    """The API writes `0o644` as the decimal number 644."""
    if mode == 0:
        raise ValueError("the API takes mode 0 for no mode; run chmod in the session instead")
    return None if mode is None else int(f"{mode:o}")
