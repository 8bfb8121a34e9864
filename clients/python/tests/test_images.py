"""The image store, and sessions on images. Every name is in the store or on a registry of the test's own."""

import io
import json
import re
import subprocess

import pytest

import isoexec
from gateway_process import REPOSITORY, wait_until

ROOT = """mkdir -p bin etc home/app; chown 1000:1000 home/app; cp "$(command -v busybox)" bin/
for applet in sh cat id pwd; do ln -s busybox bin/$applet; done
printf '%s\\n' root:x:0:0::/root:/bin/sh app:x:1000:1000::/home/app:/bin/sh > etc/passwd
tar -cf ../root.tar ."""
# Nothing listens there, so even a mistaken pull would stay on this machine.
NAME = "127.0.0.1:1/box:1"


@pytest.fixture(scope="module")
def root_tar(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image") / "root"
    directory.mkdir()
    subprocess.run(["sh", "-ec", ROOT], cwd=directory, check=True, umask=0o022)
    return directory.with_name("root.tar")


@pytest.fixture
def registry(tmp_path):
    """The address of a `docker-registry` on loopback."""
    config, log = tmp_path / "config.yml", tmp_path / "registry.log"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": "127.0.0.1:0"}}))
    command = [REPOSITORY / "target/unpacked/usr/bin/docker-registry", "serve", config]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env={}) as process:
        try:
            listening = re.compile(r"listening on (127\.0\.0\.1:\d+)")
            wait_until(lambda: listening.search(log.read_text()))
            yield listening.search(log.read_text())[1]
        finally:
            process.kill()


def test_images_are_imported_exported_tagged_and_removed(client, root_tar, tmp_path):
    images = client.images
    added = images.import_(root_tar, NAME)
    image = images.get(NAME)
    assert (image.name, image.digest, len(image.layers), image.sessions) == (NAME, added.digest, 1, 0)
    assert image.size_bytes > 0 and image.added_at.tzinfo

    file, path = io.BytesIO(), tmp_path / "exported.tar"
    images.export(NAME, file)
    images.export(NAME, path)
    assert path.read_bytes() == file.getvalue()
    assert images.tag(NAME, f"{NAME}b").digest == added.digest
    assert [image.name for image in images.list()] == [NAME, f"{NAME}b"]
    assert images.remove(f"{NAME}b").names == [f"{NAME}b"]
    assert images.remove(NAME).freed_bytes > 0

    for call in (lambda: images.get(NAME), lambda: images.export(NAME, path)):
        with pytest.raises(isoexec.ImageNotFound):
            call()
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == file.getvalue()
    file.seek(0)
    assert images.import_(file).name == NAME
    assert images.get(NAME).layers == image.layers
    with pytest.raises(isoexec.InvalidRequest):
        images.import_(io.BytesIO(b"no archive"), NAME)


def test_push_and_pull_report_their_progress(client, root_tar, registry):
    images, name = client.images, f"{registry}/box:1"
    images.import_(root_tar, name)
    pushing, pulling = [], []
    pushed = images.push(name, on_progress=pushing.append)
    images.remove(name)
    assert images.pull(name, on_progress=pulling.append) == pushed
    for reports in (pushing, pulling):
        assert reports and all(report.done_bytes <= report.total_bytes for report in reports)
    assert images.prune().names == [name]

    assert client.create(image=name).run("cat /etc/passwd").check().stdout.startswith("root:")
    with pytest.raises(isoexec.ImageNotFound) as raised:
        images.pull(f"{registry}/absent")
    assert raised.value.status == 404


def test_a_session_on_an_image_needs_no_workspace(client, root_tar, workspace):
    client.images.import_(root_tar, NAME)
    session = client.create(image=NAME, pull="never", user="app", cwd="/home/app", envs={"WORD": "hello"})
    assert session.run("id -un; pwd; echo $WORD").stdout == "app\n/home/app\nhello\n"
    session.write("/opt/file", "text", user="root")
    assert session.run(argv=["cat", "/opt/file"]).stdout == "text"
    assert client.create(workspace, image=NAME).read(workspace / "kept") == b"original\n"
    with pytest.raises(isoexec.ImageNotFound):
        client.create(image=f"{NAME}b", pull="never")
    with pytest.raises(ValueError, match="workspace"):
        client.create(image=NAME, mode="rw")


def test_a_snapshot_is_resumed_with_its_files_and_its_shell(client, root_tar):
    client.images.import_(root_tar, NAME)
    with client.create(image=NAME) as session:
        session.run("echo first > /file; state=first").check()
        first = session.checkpoint()
        session.run("echo second > /file; state=second").check()
        now, then = session.snapshot(f"{NAME}now"), session.snapshot(f"{NAME}then", checkpoint_id=first)
    assert (now.name, now.digest, now.warnings) == (f"{NAME}now", client.images.get(now.name).digest, [])
    for snapshot, expected in ((now, "second"), (then, "first")):
        with client.create(image=snapshot.name) as resumed:
            assert resumed.run("cat /file; echo $state").stdout.split() == [expected] * 2
    for name in (now.name, then.name, NAME):
        client.images.remove(name)
