"""Times nitrobox on the directory ROOT, and prints milliseconds as JSON. Arguments: ROOT SCRATCH PIPELINE."""

import fcntl
import json
import socket
import struct
import sys
import time
from collections.abc import Callable

import nitrobox.sandbox
from nitrobox import Sandbox, SandboxConfig

REST_SECONDS = 0.015
SET_FLAGS, UP = 0x8914, 1
root, scratch, pipeline = sys.argv[1:]

fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
# Even for a directory, it would wait for BuildKit to tell an image's defaults.
nitrobox.sandbox._apply_image_defaults = lambda _config: None


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def run(sandbox: Sandbox, code: str) -> Sandbox:
    output, exit_code = sandbox.run(code)
    if exit_code != 0:
        sys.exit(f"{code}: {output}")
    return sandbox


def first_run() -> Sandbox:
    config = SandboxConfig(image=root, working_dir="/project", env_base_dir=scratch, rootfs_cache_dir=scratch)
    return run(Sandbox(config), "true")


def create() -> float:
    time.sleep(REST_SECONDS)
    made: list[Sandbox] = []
    took = timed(lambda: made.append(first_run()))
    made[0].delete()
    return took


def episode(sandbox: Sandbox) -> float:
    time.sleep(REST_SECONDS)
    return timed(sandbox.reset) + timed(lambda: run(sandbox, "test ! -e /step && echo >/step"))


times = {
    "create plus first run": [create() for _ in range(50)],
    "sustained create-run-delete": [timed(lambda: first_run().delete()) for _ in range(50)],
}
with first_run() as kept:
    times["an episode"] = [episode(kept) for _ in range(50)]
    times["a short pipeline"] = [timed(lambda: run(kept, pipeline)) for _ in range(300)]
print(json.dumps(times))
