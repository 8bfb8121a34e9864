#!/usr/bin/env python3
"""Runs a command on this kernel without what gVisor lacks, and without overlayfs. Usage: gvisor.py COMMAND...

It is a seccomp filter and no more, so it shows only that nothing depends on those features.
"""

import ctypes
import fcntl
import os
import platform
import select
import signal
import socket
import struct
import sys
from contextlib import suppress
from errno import EINVAL, ENODEV, ENOSYS

NAMES = (
    "mount",
    "setrlimit",
    "prlimit64",
    "setfsuid",
    "copy_file_range",
    "seccomp",
    "clone3",
    "mount_setattr",
)
NUMBERS = {
    "x86_64": (165, 160, 302, 122, 326, 317, 435, 442),
    "aarch64": (40, 164, 261, 151, 285, 277, 435, 442),
}
CALL = dict(zip(NAMES, NUMBERS[platform.machine()], strict=True))
# Only `set_tid` of clone3 is missing, but a filter cannot see that.
MISSING = ("mount_setattr", "copy_file_range", "setfsuid", "clone3")
RLIMIT_LOCKS = 10
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL_WITH, NOTIFY, ALLOW = 0x0005_0000, 0x7FC0_0000, 0x7FFF_0000
SET_MODE_FILTER, NEW_LISTENER, CONTINUE = 1, 8, 1
RECEIVE, SEND = 0xC050_2100, 0xC018_2101
PR_SET_PDEATHSIG = 1
LIBC = ctypes.CDLL(None, use_errno=True)

Step = tuple[int, int, int, int]


def rule(call: str, action: int, argument: int | None = None) -> list[Step]:
    """With `argument`, the rule holds only if that one is RLIMIT_LOCKS."""
    check = [] if argument is None else [(LOAD, 0, 0, 16 + 8 * argument), (JUMP_IF_EQUAL, 0, 1, RLIMIT_LOCKS)]
    return [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, len(check) + 1, CALL[call]), *check, (RETURN, 0, 0, action)]


def install_filter() -> int:
    steps = [step for call in MISSING for step in rule(call, FAIL_WITH | ENOSYS)]
    steps += rule("setrlimit", FAIL_WITH | EINVAL, 0) + rule("mount", NOTIFY)
    # Reading the limit works, and then the third argument is null.
    reads_only = [(LOAD, 0, 0, 32), (JUMP_IF_EQUAL, 0, 1, 0), (RETURN, 0, 0, ALLOW)]
    steps += [*reads_only, *rule("prlimit64", FAIL_WITH | EINVAL, 1), (RETURN, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    listener: int = LIBC.syscall(CALL["seccomp"], SET_MODE_FILTER, NEW_LISTENER, program)
    if listener < 0:
        raise OSError(ctypes.get_errno(), "cannot install the filter")
    return listener


def is_overlay(pid: int, address: int) -> bool:
    # An undumpable process cannot be read, but only supervisors mount overlays.
    with suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return address != 0 and os.pread(memory.fileno(), 8, address) == b"overlay\0"
    return False


def answer_mount(listener: int) -> None:
    request = bytearray(80)
    fcntl.ioctl(listener, RECEIVE, request)
    number, pid, _, _, _, _, _, _, kind = struct.unpack_from("QIIiIQQQQ", request)
    error, flags = (-ENODEV, 0) if is_overlay(pid, kind) else (0, CONTINUE)
    fcntl.ioctl(listener, SEND, struct.pack("QqiI", number, 0, error, flags))


def main() -> int:
    ours, theirs = socket.socketpair()
    child = os.fork()
    if child == 0:
        LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        socket.send_fds(theirs, [b"."], [install_filter()])
        os.execvp(sys.argv[1], sys.argv[1:])
    theirs.close()
    _, [listener], _, _ = socket.recv_fds(ours, 1, 1)
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
    ended = os.pidfd_open(child)
    while ended not in select.select([listener, ended], [], [])[0]:
        # The caller may have been killed meanwhile.
        with suppress(FileNotFoundError):
            answer_mount(listener)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    sys.exit(main())
