"""A container's profile that refuses a system call gives the symptom that the manual lists for it."""

import ctypes
import struct
import subprocess
from errno import EACCES, ENOSYS, EPERM

import pytest

from gateway_process import EXECUTABLE, REPOSITORY

LIBC = ctypes.CDLL(None)
PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL_WITH, ALLOW = 0x0005_0000, 0x7FFF_0000


def number_of(call):
    source = f"#include <sys/syscall.h>\nSYS_{call}\n"
    return int(subprocess.check_output(["gcc", "-E", "-P", "-"], input=source, text=True).split()[-1])


def doctor_without(call, errno, state, isolator):
    steps = [
        (LOAD_NUMBER, 0, 0, 0),
        (JUMP_IF_EQUAL, 0, 1, number_of(call)),
        (RETURN, 0, 0, FAIL_WITH | errno),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    places = [f"--runtime-dir={state / 'run'}", f"--isolation-upper-root={state / 'upper'}"]
    return subprocess.run(
        [EXECUTABLE, "doctor", f"--isolator={isolator}", *places],
        preexec_fn=lambda: LIBC.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program),
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


@pytest.mark.parametrize(
    ("call", "errno", "symptom"),
    [
        ("unshare", EPERM, "cannot make a mount namespace: Operation not permitted"),
        ("mount", EACCES, "cannot make mounts private: Permission denied"),
        ("pivot_root", EPERM, "bwrap: pivot_root: Operation not permitted"),
        ("openat2", ENOSYS, "missing system calls: openat2"),
        ("open_tree", EPERM, "refused system calls: open_tree"),
    ],
)
def test_a_refusal_gives_the_listed_symptom(call, errno, symptom, tmp_path):
    doctor = doctor_without(call, errno, tmp_path, "bwrap")
    assert doctor.returncode == 1
    assert symptom in doctor.stdout
    assert f"`{symptom}`" in (REPOSITORY / "docs/troubleshooting.md").read_text()


@pytest.mark.parametrize("call", ["close_range", "fsopen", "move_mount", "pidfd_open", "statx"])
def test_a_missing_call_is_named(call, tmp_path):
    assert f"missing system calls: {call};" in doctor_without(call, ENOSYS, tmp_path, "native").stdout


def test_the_native_isolator_needs_no_pivot_root(tmp_path):
    assert doctor_without("pivot_root", EPERM, tmp_path, "native").returncode == 0
