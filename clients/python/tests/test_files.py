"""Files, artifacts and checkpoints."""

import gzip
import io
import os
import random
import tarfile

import pytest

import isoexec


def test_files_round_trip(session, workspace):
    data, copy = random.Random(1).randbytes(3 << 20), io.BytesIO()
    session.write("deep/data", io.BytesIO(data), mode=0o600)
    session.download(workspace / "deep/data", copy)
    assert copy.getvalue() == data
    info = session.stat("deep/data")
    assert (info.type, info.size, info.mode) == ("file", len(data), 0o600)
    assert info.modified_at.tzinfo
    assert not (workspace / "deep").exists()


def test_any_file_object_is_written(session, tmp_path):
    content = b"content" * 100
    (tmp_path / "packed").write_bytes(gzip.compress(content))
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    with (
        (tmp_path / "unflushed").open("w+b") as unflushed,
        gzip.open(tmp_path / "packed") as packed,
        open(reader, "rb", buffering=0) as pipe,
    ):
        unflushed.write(content)
        for name, file in {"unflushed": unflushed, "packed": packed, "pipe": pipe}.items():
            session.write(name, file)
            assert session.read(name) == content


def test_mode_0_is_refused_and_not_ignored(session):
    with pytest.raises(ValueError, match="mode 0"):
        session.chmod("kept", 0)


@pytest.mark.parametrize("name", ["a b+c&d=%41?#", "naïve", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_awkward_names(session, workspace, name):
    session.write(name, "content")
    assert session.read(name) == b"content"
    assert [change.path for change in session.changes()] == [name]
    session.commit()
    assert (workspace / name).read_text() == "content"


def test_editing_a_tree(session, workspace):
    session.mkdir("a/b", mode=0o750)
    session.move("kept", "a/b/moved.txt")
    session.chmod("a/b/moved.txt", 0o755)
    assert session.replace("a/b/moved.txt", "i", "1") == 2
    assert session.run("stat -c %a a/b a/b/*; cat a/b/*").stdout == "750\n755\nor1g1nal\n"
    assert [found.path for found in session.search("*.txt")] == [str(workspace / "a/b/moved.txt")]
    assert [entry.type for entry in session.listdir(depth=3)] == ["directory", "directory", "file"]
    session.remove("a/b/moved.txt")
    assert session.listdir("a/b") == []
    session.remove("a", recursive=True)
    assert session.listdir() == []


def test_a_diff_carries_changes_to_another_session(client, session, workspace):
    session.run("rm kept; echo new > added").check()
    assert {(c.path, c.change) for c in session.changes()} == {("kept", "deleted"), ("added", "added")}
    saved = io.BytesIO()
    session.download_diff(saved)
    with tarfile.open(fileobj=io.BytesIO(saved.getvalue())) as archive:
        assert sorted(archive.getnames()) == [".wh.kept", "added"]
    other = client.create(workspace)
    other.apply(session.diff())
    assert other.run("ls; cat added").stdout == "added\nnew\n"


def test_commit_names_its_conflicts(session, workspace):
    session.run("echo mine | tee kept added").check()
    (workspace / "kept").write_text("theirs\n")
    with pytest.raises(isoexec.Conflict) as conflict:
        session.commit()
    assert conflict.value.paths == ["kept"]
    assert session.commit("skip-existing") == isoexec.Commit(1, ["kept"])
    session.commit("overwrite", paths=["kept"])
    assert (workspace / "kept").read_text() == "mine\n"


def test_paths_and_globs_select_changes(session, workspace):
    session.run("mkdir src; touch src/a.py src/a.pyc 'b &c' other").check()
    chosen = {"paths": [workspace / "src", "b &c"], "exclude": "*.pyc"}
    assert sorted(change.path for change in session.changes(**chosen)) == ["b &c", "src", "src/a.py"]
    with tarfile.open(fileobj=io.BytesIO(session.diff(**chosen))) as archive:
        assert sorted(archive.getnames()) == ["b &c", "src", "src/a.py"]
    with pytest.raises(ValueError, match="paths"):
        session.changes(paths=[])
    session.commit(exclude=["*.pyc", "other"])
    assert sorted(path.name for path in workspace.rglob("*")) == ["a.py", "b &c", "kept", "src"]


def test_special_bits_are_shown_and_cleared_unless_kept(session, workspace):
    session.run("rm kept; touch a b; chown 7:8 a; chmod 4755 a b").check()
    access = {change.path: (change.mode, change.uid, change.gid) for change in session.changes()}
    assert (access["a"], access["kept"]) == ((0o4755, 7, 8), (None, None, None))
    assert session.commit(paths=["a"]).cleared == ["a"]
    assert session.commit(paths=["b"], keep_special_bits=True).cleared == []
    assert [(workspace / name).stat().st_mode & 0o7777 for name in "ab"] == [0o755, 0o4755]


def test_a_result_has_the_warnings_of_its_run(session):
    assert session.run("true").warnings == []
    assert isoexec.RunResult._parse({"exit_code": 0, "warnings": ["lost"]}).warnings == ["lost"]


def test_retained_changes_outlive_the_session_until_purged(client, workspace, tmp_path):
    second = tmp_path / "second"
    with client.create(workspace, overlays=[{"path": second, "persist": {"enabled": True}}]) as session:
        session.write(second / "late", "x")
    assert [change.path for change in session.changes(workspace=second)] == ["late"]
    session.delete(purge=True)
    with pytest.raises(isoexec.SessionNotFound):
        session.changes(workspace=second)


def test_checkpoint_rollback_and_fork(session):
    show = 'cat kept; echo "$step"'
    session.run("echo one > kept; step=1")
    first = session.checkpoint()
    session.run("echo two > kept; step=2")
    forks = session.fork(2, checkpoint_id=first) + session.fork()
    session.rollback(first)
    assert session.run(show).stdout == "one\n1\n"
    assert [checkpoint.checkpoint_id for checkpoint in session.checkpoints()] == [first]
    session.delete_checkpoint(first)
    session.rollback()
    assert (session.run(show).stdout, session.checkpoints()) == ("original\n\n", [])
    session.delete()
    assert [fork.run(show).stdout for fork in forks] == ["one\n1\n", "one\n1\n", "two\n2\n"]
