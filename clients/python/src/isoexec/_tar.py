"""Local directories as tars."""

import os
import stat
import tarfile
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, cast

from ._streams import Pipe
from .errors import IsoexecError


def pack(directory: Path, into: Pipe) -> None:
    """Local owners mean nothing in a session. Root's make the files those of whoever unpacks them."""

    def disowned(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    with tarfile.open(fileobj=cast(IO[bytes], into), mode="w|", bufsize=64 << 10) as archive:
        archive.add(directory, ".", filter=disowned)


def extract(file: IO[bytes], into: Path) -> None:
    """Unpacks what an untrusted session made, and follows no link, not even one that was there before.

    The filters of `tarfile` will not do: one refuses every virtual environment for its absolute links, and
    the other lets hard links out.
    """
    into.mkdir(parents=True, exist_ok=True)
    # A member is written only into a directory that an earlier member made or checked.
    directories = {PurePosixPath(): 0.0}
    files: set[PurePosixPath] = set()
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            if not name.parts:
                continue
            is_astray = (
                name.parent not in directories or name.name == ".." or Path(name.name).parts != (name.name,)
            )
            if is_astray or (member.islnk() and PurePosixPath(member.linkname) not in files):
                raise IsoexecError(f"the archive has a member that leaves its directory: {member.name!r}")
            _write(archive, member, into)
            if member.isdir():
                directories[name] = member.mtime
            elif member.isfile():
                files.add(name)
    for name, modified in directories.items():
        if name.parts:
            os.utime(into / name, (modified, modified))


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, into: Path) -> None:
    target = into / member.name
    with suppress(FileNotFoundError):
        if not (member.isdir() and stat.S_ISDIR(target.lstat().st_mode)):
            target.unlink()
    # No setuid or setgid bit is kept, and no one else may write.
    mode = member.mode & 0o755
    if member.isdir():
        target.mkdir(exist_ok=True)
        target.chmod(mode | 0o700)
    elif member.issym():
        target.symlink_to(member.linkname)
    elif member.islnk():
        os.link(into / member.linkname, target, follow_symlinks=False)
    elif member.isfifo():
        os.mkfifo(target, mode)
    elif member.isfile():
        target.touch(0o600, exist_ok=False)
        archive.makefile(member, os.fspath(target))
        target.chmod(mode)
    if member.isfile() or member.isfifo():
        os.utime(target, (member.mtime, member.mtime))
