"""A local directory as the context of a build, without what `.dockerignore` leaves out."""

import io
import os
import posixpath
import re
import tarfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, cast

from ._streams import Pipe

# Where the tar has the Dockerfile. The ignore file beside it covers both, so that no COPY takes them.
DOCKERFILE = ".isoexec-build/Dockerfile"
_IGNORE_FILE = ".dockerignore"
_TOKEN = re.compile(r"\*\*/?|\\.|\[\^?(?:\\.|[^]\\])+]|.", re.DOTALL)
# Within a class, what is escaped, and what means more to Python than to Docker.
_IN_CLASS = re.compile(r"\\.|[\[&~|]", re.DOTALL)


def _expression(pattern: str) -> str:
    """The regular expression that Docker makes of a pattern."""
    parts = []
    for found in _TOKEN.finditer(pattern):
        token = found[0]
        if token.startswith("**"):
            is_suffix = token == "**" and found.start() == 0 and not set(pattern[2:]) & set("*?[\\")
            parts.append(".*" if is_suffix or found.end() == len(pattern) else "(?:.*/)?")
        elif token in ("*", "?"):
            parts.append("[^/]*" if token == "*" else "[^/]")
        elif token[0] == "[" and len(token) > 1:
            parts.append(f"[{re.sub(_IN_CLASS, lambda it: re.escape(it[0][-1]), token[1:-1])}]")
        else:
            parts.append(re.escape(token[-1]))
    return "".join(parts)


class Ignore:
    """The last pattern that matches a path, or a directory above it, decides."""

    def __init__(self, text: str) -> None:
        self._rules: list[tuple[re.Pattern[str], bool]] = []
        self._exceptions: list[str] = []
        for line in text.removeprefix("\ufeff").split("\n"):
            is_exception = line.strip().startswith("!")
            pattern = posixpath.normpath("/" + line.strip()[is_exception:].strip()).lstrip("/")
            if pattern and not line.startswith("#"):
                self._rules.append((re.compile(f"{_expression(pattern)}(?:/|\\Z)", re.DOTALL), is_exception))
                if is_exception:
                    self._exceptions.append(re.split(r"[*?[\\]", pattern)[0])

    def covers(self, path: str) -> bool:
        return not next(
            (is_exception for rule, is_exception in reversed(self._rules) if rule.match(path)), True
        )

    def may_spare_beneath(self, directory: str) -> bool:
        """Goes by the start of each exception, up to its first wildcard."""
        inside = f"{directory}/"
        return any(start.startswith(inside) or inside.startswith(start) for start in self._exceptions)


def _member_for(path: Path, member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Leaves devices out, and adds the extended attributes, such as a program's capabilities."""
    if member.ischr() or member.isblk():
        return None
    records = dict(member.pax_headers)
    # Python reads them only on Linux, and not every file system has them.
    with suppress(AttributeError, OSError):
        for name in os.listxattr(path, follow_symlinks=False):
            key = "SCHILY.xattr." + name.replace("%", "%25").replace("=", "%3D")
            records[key] = os.fsdecode(os.getxattr(path, name, follow_symlinks=False))
    member.pax_headers = records
    return member


class Context:
    """Reads the Dockerfile at once, so that a missing one is an error before any request."""

    def __init__(self, directory: Path, dockerfile: Path | None) -> None:
        if not directory.is_dir():
            raise NotADirectoryError(f"the context {str(directory)!r} is not a directory")
        usual = [directory / "Dockerfile", directory / "dockerfile"]
        path = directory / dockerfile if dockerfile else next(filter(Path.exists, usual), usual[0])
        rules = next(filter(Path.is_file, [Path(f"{path}{_IGNORE_FILE}"), directory / _IGNORE_FILE]), None)
        self._directory = directory.resolve()
        self._dockerfile = path.read_bytes()
        self._ignored = (rules.read_bytes() if rules else b"") + b"\n/.isoexec-build\n"

    def pack(self, into: Pipe) -> None:
        """Follows no link."""
        ignore = Ignore(self._ignored.decode(errors="replace"))

        def add(archive: tarfile.TarFile, directory: Path) -> None:
            # The archive must not see an ignored file, or its other names would become links to it.
            for path in sorted(directory.iterdir()):
                name = path.relative_to(self._directory).as_posix()
                is_dir = not path.is_symlink() and path.is_dir()
                if not ignore.covers(name) or (is_dir and ignore.may_spare_beneath(name)):
                    archive.add(path, name, recursive=False, filter=partial(_member_for, path))
                    if is_dir:
                        add(archive, path)

        with tarfile.open(fileobj=cast(IO[bytes], into), mode="w|", bufsize=64 << 10) as archive:
            for ending, content in [("", self._dockerfile), (_IGNORE_FILE, self._ignored)]:
                member = tarfile.TarInfo(DOCKERFILE + ending)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
            archive.add(self._directory, ".", recursive=False)
            add(archive, self._directory)
