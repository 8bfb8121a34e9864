"""Each way to install gives an executable that does the main job."""

import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from pod import DIST, REPOSITORY, run_in_pod

MAIN_JOB = Path(__file__).resolve().with_name("main_job.sh")
DONE = "main job done"
INSTALL_DEB = "dpkg --path-include='/usr/share/*' --install dist/*.deb\n"


def test_the_deb_does_the_main_job_and_can_be_removed() -> None:
    script = """
        test "$(command -v isoexec)" = /usr/bin/isoexec
        sh "$MAIN_JOB"
        dpkg --verify isoexec
        dpkg --purge isoexec
        test ! -e /usr/bin/isoexec
    """
    output = run_in_pod(INSTALL_DEB + script, MAIN_JOB=MAIN_JOB, PATH="/usr/bin:/usr/sbin:/bin:/sbin")
    assert DONE in output


def test_the_deb_has_a_manual_and_completions() -> None:
    script = """
        zcat /usr/share/man/man1/isoexec.1.gz
        source /usr/share/bash-completion/completions/isoexec
        complete -p isoexec
    """
    output = run_in_pod(INSTALL_DEB + script)
    assert ".TH isoexec 1" in output
    assert "-F _isoexec" in output


def test_systemd_finds_no_fault_in_the_unit() -> None:
    script = """
        if ! command -v systemd-analyze; then echo 'no systemd'; exit; fi
        echo 'findings:'
        systemd-analyze verify --man=no /lib/systemd/system/isoexec.service 2>&1
    """
    output = run_in_pod(INSTALL_DEB + script)
    if "no systemd" in output:
        pytest.skip("systemd-analyze is not installed")
    assert "isoexec" not in output.split("findings:")[1]


def test_the_bare_executable_does_the_main_job_in_a_busybox_root() -> None:
    script = """
        root=$TMPDIR/root
        mkdir -p "$root"/{bin,dev,proc,run,tmp}
        mount --bind "$root" "$root"
        cp "$(command -v busybox)" "$root/bin/busybox"
        chroot "$root" /bin/busybox --install -s /bin
        cp "$EXECUTABLE" "$root/bin/isoexec"
        cp "$MAIN_JOB" "$root/main_job.sh"
        test -z "$(find "$root" -name bash -o -name bwrap -o -name '*.so*')"
        mount --rbind /dev "$root/dev"
        mount --rbind /proc "$root/proc"
        cd "$root"
        exec unshare --mount bin/sh -ec '
            pivot_root . .
            PATH=/bin
            umount -l .
            cd /
            exec sh /main_job.sh'
    """
    (executable,) = DIST.glob("isoexec-*-linux")
    assert DONE in run_in_pod(script, EXECUTABLE=executable, MAIN_JOB=MAIN_JOB)


def test_cargo_install_from_git_does_the_main_job() -> None:
    # The unit tests have built most of the dependencies there.
    build = REPOSITORY / "target"
    # Cargo would take our crates, as built from an earlier commit, for fresh.
    for fingerprint in build.glob("debug/.fingerprint/isoexec*"):
        shutil.rmtree(fingerprint)
    with tempfile.TemporaryDirectory(dir=build) as root:
        source = ["--locked", "--git", REPOSITORY.as_uri(), "isoexec"]
        places = ["--root", root, "--target-dir", build]
        subprocess.run(["cargo", "install", "--debug", *source, *places], check=True)
        script = 'PATH=$ROOT/bin:/usr/bin:/bin sh "$MAIN_JOB"'
        assert DONE in run_in_pod(script, ROOT=root, MAIN_JOB=MAIN_JOB)


def test_the_checksums_cover_every_file() -> None:
    listed = subprocess.check_output(["sha256sum", "--check", "SHA256SUMS"], cwd=DIST, text=True)
    names = {line.removesuffix(": OK") for line in listed.splitlines()}
    assert names == {path.name for path in DIST.iterdir()} - {"SHA256SUMS"}


def test_the_notices_cover_what_is_linked_in() -> None:
    notices = (DIST / "THIRD-PARTY-NOTICES").read_text()
    for component in ["bubblewrap", "musl", "GNU C Library", "tokio", "bincode"]:
        assert f"\n== {component} " in notices
    assert "BWRAP_SOURCE_DIR" in notices
    assert "GNU LESSER GENERAL PUBLIC LICENSE" in notices
    with tarfile.open(DIST / "bubblewrap-source.tar.gz") as source:
        assert "bubblewrap/bubblewrap.c" in source.getnames()
