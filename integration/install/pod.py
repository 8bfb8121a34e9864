"""Runs shell text in the Pod stand-in, whose root, processes and network end with it."""

import os
import subprocess
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
DIST = REPOSITORY / "dist"

PRELUDE = f"""
set -eu
mount -o remount,bind,ro '{REPOSITORY}'
mount -t tmpfs run /run
# An upper cannot lie on the stand-in's root, which is an overlay.
mkdir -p "$TMPDIR/state" /var/lib/execd
mount --bind "$TMPDIR/state" /var/lib/execd
await_gateway() {{
    timeout 60 sh -c 'until [ -s /run/isoexec/address ]; do sleep 0.05; done'
}}
"""


def run_in_pod(script: str, **variables: object) -> str:
    """Returns the script's output, and fails the test if any of its commands fails."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(Path.home())}
    finished = subprocess.run(
        [REPOSITORY / "integration/hosts/pod.sh", "bash", "-c", PRELUDE + script],
        cwd=REPOSITORY,
        env=environment | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
