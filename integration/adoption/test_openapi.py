"""The served OpenAPI document is the checked-in one, and every reply keeps to it."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent

# Generated requests name any path and run any text, so only the stand-in's own scratch space stays writable.
SEAL = """
findmnt --list --noheadings --output TARGET | while read -r mount; do
    case $mount in
    "$TMPDIR" | /proc | /proc/* | /dev | /dev/*) ;;
    *) mount -o remount,bind,ro "$mount" ;;
    esac
done
cd "$TMPDIR"
exec "$@"
"""


def test_generated_requests_get_no_500_and_no_reply_outside_the_schema() -> None:
    sealed_pod = [HERE.parent / "hosts/pod.sh", "bash", "-ec", SEAL, "seal"]
    pytest = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider"]
    options = ["--quiet", "--tb=short", HERE / "openapi_conformance.py"]
    subprocess.run([*sealed_pod, *pytest, *options], check=True, timeout=600)
