"""Building images from local directories."""

import json
import os
import pickle
import shutil
import subprocess
import uuid

import pytest

import isoexec
from gateway_process import REPOSITORY
from isoexec._context import Ignore

DOCKERFILE = """FROM scratch AS one
COPY busybox /bin/sh
ARG WORD
COPY . /c
RUN echo $WORD
FROM one
RUN echo oh; exit 3
"""


@pytest.fixture
def context(tmp_path):
    shutil.copy(shutil.which("busybox"), tmp_path)
    (tmp_path / "Dockerfile").write_text(DOCKERFILE)
    return tmp_path


def test_a_directory_is_built_without_what_it_ignores(client, context):
    (context / "d/keep").mkdir(parents=True)
    for name in ["a", "d/x", "d/keep/y", "huge"]:
        (context / name).touch()
    os.truncate(context / "huge", 1 << 40)
    os.link(context / "a", context / "hard")
    (context / "out").symlink_to("/etc")
    (context / ".dockerignore").write_bytes(b"\xef\xbb\xbfa\r\nd\r\n!d/keep\r\nhuge\r\n*ocker*")
    name, word, printed, steps = f"built:{uuid.uuid4()}", f"a=b&{uuid.uuid4()}", [], []
    options = {"target": "one", "args": {"WORD": word}, "on_step": steps.append}

    built = client.images.build(context, name, on_output=printed.append, **options)
    assert (built.name, "".join(printed)) == (name, f"{word}\n")
    assert steps[-1] == isoexec.BuildStep(line=5, text="RUN echo $WORD", status="running")
    assert client.images.build(context, name, **options) == built and steps[-1].status == "cached"
    with client.create(image=name) as session:
        listed = session.run("cd /c; echo .[!.]* * d/* d/*/*; test -L out").check().stdout
    assert listed == ".[!.]* busybox d hard out d/keep d/keep/y\n"
    assert client.images.build(context, name, no_cache=True, **options) != built
    client.images.remove(name)


def test_extended_attributes_of_the_context_are_kept(client, context, tmp_path_factory):
    attributes = {"user.a=%3D": b"\xff\0\n", "user.é": "é".encode()}
    for key, value in attributes.items():
        os.setxattr(context / "busybox", key, value)
    name = client.images.build(context, f"built:{uuid.uuid4()}", target="one").name
    unpacked = tmp_path_factory.mktemp("unpacked")
    client.images.export(name, unpacked / "image.tar")
    script = "tar -xf image.tar; for blob in blobs/*/*; do tar --xattrs -xf $blob c 2>/dev/null; done; :"
    subprocess.run(script, shell=True, cwd=unpacked, check=True)
    copy = unpacked / "c/busybox"
    assert {key: os.getxattr(copy, key) for key in os.listxattr(copy)} == attributes
    client.images.remove(name)


def test_a_failed_build_has_its_line_and_its_output(client, context):
    (context / "Dockerfile").rename(context / "other")
    with pytest.raises(isoexec.BuildFailed, match="line 7") as raised:
        client.images.build(context, dockerfile="other")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.code, error.line, error.exit_code, error.output) == ("BUILD_FAILED", 7, 3, "oh\n")
    with pytest.raises(FileNotFoundError):
        client.images.build(context)


def test_ignore_rules_match_as_the_gateways_do():
    for text, covered, kept in json.loads((REPOSITORY / "images/src/build/ignore_cases.json").read_text()):
        for saved in [text, "\ufeff" + text.replace("\n", "\r\n")]:
            assert [path for path in covered + kept if Ignore(saved).covers(path)] == covered, text
