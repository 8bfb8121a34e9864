"""Changes since a saved state, and patches."""

import io
import subprocess
import uuid

import pytest

import isoexec


def test_since_leaves_out_what_was_prepared(session):
    session.run("touch prepared").check()
    first, second = session.fork(2)
    first.run("rm prepared").check()
    checkpoint = first.checkpoint()
    first.run("touch later").check()
    assert [change.path for change in first.changes(since="fork")] == ["later", "prepared"]
    assert [change.path for change in first.changes(since=checkpoint)] == ["later"]
    second.apply(first.diff(since="fork"))
    assert second.run("ls").stdout == "kept\nlater\n"
    with pytest.raises(isoexec.IsoexecError, match="checkpoint"):
        first.changes(since=str(uuid.uuid4()))
    with pytest.raises(ValueError, match="since"):
        first.changes(since="")


def test_git_applies_a_patch(session, workspace, tmp_path):
    session.run("mkdir src; echo new | tee src/a src/b.log other").check()
    patch = session.patch("fork", path=workspace / "src", exclude="*.log")
    saved = io.BytesIO()
    session.download_diff(saved, format="patch", paths=["src"], exclude=["*.log"])
    assert patch == saved.getvalue() == session.diff(format="patch", paths=["src"], exclude=["*.log"])
    target = tmp_path / "target"
    subprocess.run(["git", "init", "--quiet", target], check=True)
    subprocess.run(["git", "apply"], input=patch, cwd=target, check=True)
    assert {path.name: path.read_text() for path in target.glob("[!.]*")} == {"a": "new\n"}
