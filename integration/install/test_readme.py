"""The README's commands work as written, in order, on a machine that has only the checkout."""

import re
import shlex
import sys

from pod import REPOSITORY, run_in_pod

BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# The executable is built already, and the tests must not start themselves.
TERMINAL = """
set -o pipefail
make() {
    case $1 in
    run) command make --old-file=build run & await_gateway ;;
    *) command make --dry-run "$@" >/dev/null ;;
    esac
}
curl() { command curl --fail-with-body "$@"; }
"""


def as_shell(language: str, code: str) -> str:
    if language == "sh":
        return code
    return f"PYTHONPATH=clients/python/src {shlex.join([sys.executable, '-c', code])}\n"


def test_the_commands_in_the_readme_work() -> None:
    blocks = BLOCK.findall((REPOSITORY / "README.md").read_text())
    script = "".join(as_shell(*block) for block in blocks)
    aftermath = """
        test ! -e note
        tar -xzOf /tmp/changes.tar.gz note | grep -x hello
    """
    output = run_in_pod(TERMINAL + script + aftermath)
    assert '"exit_code":0' in output
    assert '{"path":"README.md","change":"deleted"' in output
