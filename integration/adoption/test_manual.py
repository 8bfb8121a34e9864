"""The code in the pages about the Python client runs as it is printed."""

import re
import subprocess
import sys

import pytest

from gateway_process import REPOSITORY


def code(page, language):
    text = (REPOSITORY / "docs" / page).read_text()
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


@pytest.fixture
def run(gateway, tmp_path):
    environment = {
        "PATH": "/usr/bin:/bin",
        "HOME": tmp_path,
        "PYTHONPATH": REPOSITORY / "clients/python/src",
        "ISOEXEC_RUNTIME_DIR": gateway.runtime_dir,
        "ISOEXEC_PEERS_DIR": gateway.runtime_dir / "peers",
        "EXECD_ACCESS_TOKEN": gateway.token,
    }
    return lambda cwd, *command: subprocess.check_output(command, cwd=cwd, env=environment, text=True)


def test_the_client_page(run, tmp_path):
    printed = run(tmp_path, sys.executable, "-c", code("python.md", "python"))
    assert printed.splitlines() == ["done", str(["hello\n"] * 4)]
    assert [path.name for path in tmp_path.iterdir()] == ["greeting"]


def test_the_walk_through_best_of_n(run, tmp_path):
    run(REPOSITORY, "bash", "-ec", code("checkpoints.md", "sh"))
    walk, repository = code("checkpoints.md", "python"), tmp_path / "slug"
    printed = run(repository, sys.executable, "-c", walk)
    assert printed.splitlines() == re.findall(r"^print\(.*  # (.*)", walk, re.MULTILINE)
    assert run(repository, "git", "status", "--short") == " M slug.py\n"
    run(repository, sys.executable, "-m", "unittest")
