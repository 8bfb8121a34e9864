"""Writes THIRD-PARTY-NOTICES and bubblewrap's source into the directory given."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Package = dict[str, Any]

COMMON_LICENCES = Path("/usr/share/common-licenses")
LICENCE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
CARRIER = "cageforge-bwrap"

BUBBLEWRAP = """\
Copyright (C) 2016 Alexander Larsson and others. LGPL-2.0-or-later.

isoexec carries bubblewrap as a separate static program and runs it in a process of its own. The source it
was built from is in bubblewrap-source.tar.gz, distributed with this file; the project is at
https://github.com/containers/bubblewrap. bwrap/build.rs in isoexec's source compiles it. To build isoexec
with another or a modified bubblewrap:

    make build BWRAP_SOURCE_DIR=/absolute/path/to/bubblewrap
"""
GLIBC = """\
Copyright (C) Free Software Foundation, Inc. and others. LGPL-2.1-or-later.

Linked statically into isoexec, unmodified. Its source is the build system's package `glibc` at this version
(`apt-get source glibc`), and the project is at https://www.gnu.org/software/libc/. To link with another or
a modified one, install it and run `make build` in isoexec's source.
"""
RUST = """\
Copyright (c) The Rust Project Contributors. MIT OR Apache-2.0, used under Apache-2.0: see LICENSE.
"""


def output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def debian_notice(package: str) -> tuple[str, str]:
    version = output("dpkg-query", "--show", "--showformat=${Version}", package)
    return version, Path("/usr/share/doc", package, "copyright").read_text()


def linked_crates(packages: list[Package]) -> list[Package]:
    # `cargo metadata` alone would also count what only the tests use.
    options = ["--edges=normal,no-proc-macro", "--prefix=none"]
    tree = output("cargo", "tree", "--locked", "--package=isoexec", *options)
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    return [
        crate for crate in packages if crate["source"] and (crate["name"], f"v{crate['version']}") in linked
    ]


def crate_sections(crates: list[Package]) -> Iterator[tuple[str, str]]:
    first_with_text: dict[str, str] = {}
    for crate in crates:
        title = f"{crate['name']} {crate['version']}"
        parts = [f"Licence: {crate['license']}"]
        if crate["authors"]:
            parts.append(f"Authors: {', '.join(crate['authors'])}")
        for path in sorted(Path(crate["manifest_path"]).parent.iterdir()):
            if path.is_file() and LICENCE_FILE.match(path.name):
                text, place = path.read_text(errors="replace"), f"{path.name} of {title}"
                first = first_with_text.setdefault(" ".join(text.split()), place)
                parts.append(f"\n-- {path.name}\n{text}" if first == place else f"-- {path.name}: as {first}")
        yield title, "\n".join(parts)


def bubblewrap_source(packages: list[Package]) -> Path:
    if substitute := os.environ.get("BWRAP_SOURCE_DIR"):
        return Path(substitute).resolve()
    manifest = next(crate["manifest_path"] for crate in packages if crate["name"] == CARRIER)
    return Path(manifest).parent / "vendor/bubblewrap"


def archive(source: Path, destination: Path) -> None:
    rename = "--transform=s|^[^/]*|bubblewrap|S"
    same_every_time = ["--sort=name", "--mtime=@0", "--owner=0", "--group=0"]
    members = [f"--directory={source.parent}", "--exclude-vcs", source.name]
    output("tar", "-czf", str(destination), rename, *same_every_time, *members)


def main(dist: Path) -> None:
    host = output("rustc", "--print=host-tuple")
    metadata = output("cargo", "metadata", "--locked", "--format-version=1", f"--filter-platform={host}")
    packages = json.loads(metadata)["packages"]
    archive(bubblewrap_source(packages), dist / "bubblewrap-source.tar.gz")

    glibc_version, glibc_copyright = debian_notice("libc6-dev")
    sections = [
        ("bubblewrap (embedded)", BUBBLEWRAP),
        (f"GNU C Library {glibc_version}", f"{GLIBC}\n{glibc_copyright}"),
        ("The licence of bubblewrap and the GNU C Library", (COMMON_LICENCES / "LGPL-2.1").read_text()),
    ]
    if shutil.which("musl-gcc"):
        musl_version, musl_copyright = debian_notice("musl-dev")
        sections.append((f"musl {musl_version} (linked into bubblewrap)", musl_copyright))
    sections.append(("The Rust standard library", RUST))
    sections += crate_sections(linked_crates(packages))
    body = "".join(f"\n== {title} ==\n\n{text.strip()}\n" for title, text in sections)
    (dist / "THIRD-PARTY-NOTICES").write_text(f"The isoexec executable contains the following.\n{body}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
