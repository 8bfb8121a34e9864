"""Directories in and out, other users, and the errors of file calls."""

import errno
import io
import os
import pickle
import subprocess
import tarfile
from pathlib import Path

import pytest

import isoexec
from isoexec._tar import extract

TREE = """mkdir -p src/deep empty; echo one > src/deep/file; chmod 750 src/deep/file; ln src/deep/file twin
ln -s /etc absolute; ln -s src/deep relative; echo > .wh.twin; echo > "$(printf 'caf\\351')"; mkfifo pipe
truncate -s 2M holes; echo end >> holes; find . -exec touch -hd @1400000000 {} +"""
DESCRIBE = """find . -mindepth 1 -type l -printf '%p %l\\n' -o -printf '%p %y %m %n %Ts\\n' |
LC_ALL=C sort | cat -v; cksum holes twin"""


def sh(directory: Path, script: str) -> str:
    directory.mkdir(exist_ok=True)
    return subprocess.check_output(["sh", "-ec", script], cwd=directory, text=True, umask=0o022)


def test_a_directory_goes_in_and_comes_out_the_same(session, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "new/copy"
    sh(source, f"{TREE}; chown -hR 77:77 .")
    session.upload_directory(source, "made/here")
    assert session.run(DESCRIBE, cwd="made/here").check().stdout == sh(source, DESCRIBE)
    assert session.stat("made/here/twin").owner == "root"
    session.run("cp -p --sparse=always holes new; mv new holes", cwd="made/here").check()
    for _ in range(2):
        session.download_directory("made/here", copy)
        assert sh(copy, DESCRIBE) == sh(source, DESCRIBE)
    assert (copy / "holes").stat().st_blocks < 1024


def test_a_download_follows_no_link_and_keeps_no_special_bit(session, tmp_path):
    outside, into = tmp_path / "outside", tmp_path / "into"
    sh(outside, "echo safe > victim")
    session.run(f"ln -s {outside} door; ln -s {outside}/victim file").check()
    session.download_directory(".", into)
    session.run("rm door file; mkdir door; echo x > door/victim; echo x > file; chmod 6777 file").check()
    session.download_directory(".", into)
    assert (outside / "victim").read_text() == "safe\n"
    assert sh(into, "cat door/victim; stat -c %a file") == "x\n755\n"


@pytest.mark.parametrize(
    ("name", "kind", "target"),
    [
        ("../victim", tarfile.REGTYPE, ""),
        ("{outside}/victim", tarfile.REGTYPE, ""),
        ("door/victim", tarfile.REGTYPE, ""),
        ("twin", tarfile.LNKTYPE, "../victim"),
        ("twin", tarfile.LNKTYPE, "door/victim"),
    ],
)
def test_a_member_that_leaves_is_refused(tmp_path, name, kind, target):
    (tmp_path / "victim").write_text("safe")
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for fields in [("door", tarfile.SYMTYPE, ".."), (name.format(outside=tmp_path), kind, target)]:
            member = tarfile.TarInfo()
            member.name, member.type, member.linkname = fields
            archive.addfile(member)
    file.seek(0)
    with pytest.raises(isoexec.IsoexecError, match="leaves"):
        extract(file, tmp_path / "into")
    assert (tmp_path / "victim").read_text() == "safe"
    assert os.listdir(tmp_path / "into") == ["door"]


def test_a_refusal_is_heard_in_the_middle_of_a_large_upload(session, tmp_path):
    sh(tmp_path / "source", "truncate -s 64M large")
    with pytest.raises(isoexec.NotADirectory):
        session.upload_directory(tmp_path / "source", "kept")
    with pytest.raises(FileNotFoundError):
        session.upload_directory(tmp_path / "absent", "there")
    assert session.changes() == []


def test_every_call_takes_a_user(session, tmp_path):
    session.run("mkdir -m 700 closed; touch closed/file").check()
    sh(tmp_path / "source", "touch file")
    calls = {
        "read": ["closed/file"],
        "download": ["closed/file", io.BytesIO()],
        "write": ["closed/file", "x"],
        "upload_directory": [tmp_path / "source", "closed"],
        "download_directory": ["closed", tmp_path / "into"],
        "stat": ["closed/file"],
        "listdir": ["closed"],
        "search": ["*", "closed"],
        "replace": ["closed/file", "a", "b"],
        "mkdir": ["closed/new"],
        "chmod": ["closed/file", 0o600],
        "move": ["closed/file", "closed/new/file"],
        "remove": ["closed/new/file"],
    }
    for name, arguments in calls.items():
        with pytest.raises(PermissionError):
            getattr(session, name)(*arguments, user="daemon")
        getattr(session, name)(*arguments)
    session.upload_directory(tmp_path / "source", "/tmp/theirs", user="daemon")
    assert session.stat("/tmp/theirs/file").owner == "daemon"


def test_errors_are_also_the_built_in_ones(session):
    session.run("chmod 600 kept").check()
    for path, user, ours, built_in, number in [
        ("absent", None, isoexec.FileNotFound, FileNotFoundError, errno.ENOENT),
        (".", None, isoexec.InvalidRequest, IsADirectoryError, errno.EISDIR),
        ("kept/file", None, isoexec.InvalidRequest, NotADirectoryError, errno.ENOTDIR),
        ("kept", "daemon", isoexec.PermissionDenied, PermissionError, errno.EACCES),
    ]:
        with pytest.raises(built_in) as raised:
            session.read(path, user=user)
        for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
            assert isinstance(error, ours) and error.errno == number
            assert str(error) == f"{error.status} {error.code}: {error.message}" and path in error.message
