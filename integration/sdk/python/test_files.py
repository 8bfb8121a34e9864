"""Every file call of the released SDK, checked against what the shell sees."""

import io

import pytest
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.filesystem import (
    ContentReplaceEntry,
    DirectoryListEntry,
    MoveEntry,
    SearchEntry,
    SetPermissionEntry,
    WriteEntry,
)


@pytest.fixture(params=["overlay", "rw"])
def session(request, create):
    return create(request.param)


def test_write(session):
    session.files.write_file("new/é &+%.txt", "text\r\n")
    entries = [
        WriteEntry(path="bytes", data=b"\x00\xff", mode=600, owner="daemon", group="daemon"),
        WriteEntry(path="/tmp/stream", data=io.BytesIO(b"streamed"), mode=644),
    ]
    session.files.write_files(entries)
    assert session.run("cat -v new/é* bytes /tmp/stream").text == "text^M\n^@M-^?streamed"
    assert session.run("stat -c '%a %U:%G' new/* bytes").text == "755 root:root\n600 daemon:daemon"


def test_read(session, workspace):
    guide = str(workspace / "docs/guide.md")
    assert session.files.read_file(guide) == "one\ntwo\nthree\n"
    assert session.files.read_file(guide, offset=2, limit=2) == "two\nthree"
    assert session.files.read_bytes(guide, range_header="bytes=4-6") == b"two"
    session.run("seq 100000 > numbers")
    expected = "".join(f"{number}\n" for number in range(1, 100001)).encode()
    assert b"".join(session.files.read_bytes_stream("numbers", chunk_size=4096)) == expected


def test_info_search_and_list(session, workspace):
    session.run("mkdir docs/deep; echo text > docs/deep/more.md; chmod 640 docs/deep/*; ln -s docs link")
    infos = session.files.get_file_info(["docs/deep/more.md", "docs", "link"])
    assert {path: info.entry_type for path, info in infos.items()} == {
        "docs/deep/more.md": "file",
        "docs": "directory",
        "link": "symlink",
    }
    more = infos["docs/deep/more.md"]
    assert (more.size, more.mode, more.owner, more.group) == (5, 640, "root", "root")
    assert int(more.modified_at.timestamp()) == int(session.run("stat -c %Y docs/deep/more.md").text)

    documents = [f"{workspace}/docs/deep/more.md", f"{workspace}/docs/guide.md"]
    for pattern in ("*.md", "**/*.md"):
        found = session.files.search(SearchEntry(path=str(workspace), pattern=pattern))
        assert [entry.path for entry in found] == documents
    listed = session.files.list_directory(DirectoryListEntry(path=f"{workspace}/docs", depth=2))
    assert [entry.path for entry in listed] == [f"{workspace}/docs/deep", *documents]


def test_directories_moves_permissions_and_deletes(session):
    session.files.create_directories([WriteEntry(path="made/deep", mode=750)])
    session.files.move_files([MoveEntry(src="docs", dest="made/manual")])
    session.files.set_permissions([SetPermissionEntry(path="made/manual/guide.md", mode=400, owner="daemon")])
    assert session.run("ls; stat -c '%a %U' made/deep made/manual/*").text == "made\n750 root\n400 daemon"
    session.files.delete_files(["made/manual/guide.md", "absent"])
    assert session.run("ls made/manual").text == ""
    session.files.delete_directories(["made"])
    assert session.run("ls").text == ""


def test_replace(session):
    def replacing(old, new):
        return [ContentReplaceEntry(path="docs/guide.md", old_content=old, new_content=new)]

    session.files.replace_contents(replacing("one", "first"))
    results = session.files.replace_contents_detailed(replacing("t", "T"))
    assert [(result.path, result.replaced_count) for result in results] == [("docs/guide.md", 3)]
    assert session.run("cat docs/guide.md").text == "firsT\nTwo\nThree"


def test_errors_keep_their_status(create):
    files = create("ro").files
    refusals = [
        (404, lambda: files.read_file("absent")),
        (404, lambda: files.get_file_info(["absent"])),
        (400, lambda: files.read_file("../outside")),
        (403, lambda: files.write_file("made", "text")),
        (403, lambda: files.delete_files(["docs/guide.md"])),
    ]
    for status, call in refusals:
        with pytest.raises(SandboxApiException) as raised:
            call()
        assert raised.value.status_code == status
