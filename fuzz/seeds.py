"""Writes the inputs that the fuzzers start from, into the directory that is given."""

import gzip
import hashlib
import io
import json
import platform
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

BLOCK = 512


def member(
    name: str, kind: bytes = tarfile.REGTYPE, data: bytes = b"", pax: dict[str, str] | None = None
) -> bytes:
    """One member. `data` is a file's content or a link's target."""
    info = tarfile.TarInfo(name)
    info.type = kind
    info.pax_headers = pax or {}
    if kind != tarfile.REGTYPE:
        info.linkname, data = data.decode(), b""
    info.size = len(data)
    return info.tobuf(tarfile.PAX_FORMAT if pax else tarfile.GNU_FORMAT) + data + bytes(-len(data) % BLOCK)


def tar(*members: bytes) -> bytes:
    return b"".join(members) + bytes(2 * BLOCK)


def sparse(form: str) -> bytes:
    """A tar of a file with many holes, as GNU tar writes it."""
    with tempfile.TemporaryDirectory() as scratch:
        with (Path(scratch) / "holes").open("wb") as file:
            for _ in range(6):
                file.seek(8192, io.SEEK_CUR)
                file.write(b"data")
        command = ["tar", "-cS", "-b1", "--hole-detection=raw", f"--format={form}", "-C", scratch, "holes"]
        return subprocess.check_output(command)


def digest(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def document(value: object) -> bytes:
    return json.dumps(value).encode()


def describe(content: bytes) -> dict[str, object]:
    return {"digest": digest(content), "size": len(content)}


def archives(layer: bytes) -> list[bytes]:
    """An image of one layer in OCI's layout, and as `docker save` wrote it."""
    architecture = "arm64" if platform.machine() == "aarch64" else "amd64"
    host = {"architecture": architecture, "os": "linux"}
    config = document({**host, "config": {"Env": ["A=b"]}, "rootfs": {"diff_ids": [digest(layer)]}})
    packed = gzip.compress(layer, mtime=0)
    manifest = document({"schemaVersion": 2, "config": describe(config), "layers": [describe(packed)]})
    inner = document({"manifests": [{**describe(manifest), "platform": host}]})
    entry = {**describe(inner), "annotations": {"org.opencontainers.image.ref.name": "app:1"}}
    blobs = [
        member("blobs/" + digest(blob).replace(":", "/"), data=blob)
        for blob in (config, packed, manifest, inner)
    ]
    listing = document([{"Config": "config", "RepoTags": ["app:1"], "Layers": ["a/layer.tar"]}])
    return [
        tar(member("index.json", data=document({"manifests": [entry]})), *blobs),
        tar(
            member("a/layer.tar", tarfile.SYMTYPE, b"../packed"),
            member("packed", data=packed),
            member("config", data=config),
            member("manifest.json", data=listing),
        ),
    ]


def main() -> None:
    lower = tar(
        member("./", tarfile.DIRTYPE),
        member("a/b/c", data=b"content"),
        member("a/d", tarfile.LNKTYPE, b"a/b/c"),
        member("l", tarfile.SYMTYPE, b"a/../a/b"),
        member("o", tarfile.SYMTYPE, b"/outside"),
        member("u", tarfile.SYMTYPE, b"../../../../../../outside"),
    )
    attributes = {
        "SCHILY.xattr.user.a": "b\nc",
        "SCHILY.xattr.trusted.overlay.redirect": "/a",
        "mtime": "1.5",
    }
    uppers = [
        tar(
            member("e", tarfile.LNKTYPE, b"l/c"),
            member("a/b/.wh.c"),
            member("a/.wh..wh..opq"),
            member(".wh.a"),
        ),
        tar(member("o/file", data=b"new"), member("l/p", tarfile.FIFOTYPE), member(".wh..wh..opq")),
        tar(member("a", tarfile.DIRTYPE, pax=attributes), member("a/b"), member("a/b", tarfile.DIRTYPE)),
        tar(
            member("dev/null", tarfile.CHRTYPE),
            member("n" * 120, tarfile.SYMTYPE, b"t" * 120),
            member("u/file"),
        ),
        sparse("gnu"),
        sparse("pax"),
    ]
    packed = [gzip.compress(lower, mtime=0), subprocess.check_output(["zstd", "-q"], input=lower)]
    seeds = {
        "members": [lower, *uppers],
        "layer": [lower + upper for upper in uppers],
        "import": [lower, *uppers, *packed, *archives(lower)],
    }
    for target, inputs in seeds.items():
        directory = Path(sys.argv[1]) / target
        directory.mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(inputs):
            (directory / f"seed-{number}").write_bytes(content)


if __name__ == "__main__":
    main()
