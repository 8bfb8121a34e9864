"""The manual's first commands work as written, in order, on a machine that has only the checkout."""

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
sudo() { "$@"; }
curl() { command curl --fail-with-body "$@"; }
PATH=$PWD/target:$PATH
# No registry is within reach.
isoexec image import target/debian/root.tar debian:12 >/dev/null
"""


def as_shell(language: str, code: str) -> str:
    if language == "sh":
        return code
    return f"PYTHONPATH=clients/python/src {shlex.join([sys.executable, '-c', code])}\n"


def blocks(page: str) -> list[str]:
    return [as_shell(*block) for block in BLOCK.findall((REPOSITORY / page).read_text())]


def test_the_readme_and_the_first_example_of_each_reference_work() -> None:
    script = [
        "exec 2>&1",
        *blocks("README.md"),
        "test ! -e note",
        blocks("docs/api.md")[0],
        'cd "$(mktemp -d)"',
        blocks("docs/cli.md")[0],
        'test "$(ls)" = a.txt',
    ]
    output = run_in_pod(TERMINAL + "\n".join(script))
    assert "Debian GNU/Linux 12" in output
    assert "1 added, 1 deleted" in output
    assert "".join(f"{6 * factor}\n" for factor in range(8)) in output
    assert '{"path":"note","change":"added"' in output
    assert "+++ b/b.txt" in output
