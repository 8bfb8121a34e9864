"""The code in the pages about the Python client runs as it is printed."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import isoexec
from cheats import SPY, cheats, hangs, leak_into_history, make_checkout
from gateway_process import REPOSITORY


def blocks(page, language):
    text = (REPOSITORY / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def code(page, language):
    return "\n".join(blocks(page, language))


@pytest.fixture
def home():
    """Not under /tmp, which no session would see in any case."""
    with tempfile.TemporaryDirectory(dir=REPOSITORY / "target") as directory:
        yield Path(directory).resolve()


@pytest.fixture
def run(gateway, home):
    environment = {
        "PATH": "/usr/bin:/bin",
        "HOME": home,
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


@pytest.fixture
def checkout(run, home):
    """Where the walk through best-of-N starts, once its shell commands have run."""
    make_checkout(home / "checkout")
    run(home / "checkout", "bash", "-ec", code("best-of-n.md", "sh"))
    return home / "checkout"


def test_the_walk_through_best_of_n(run, home, checkout):
    walk, repository = code("best-of-n.md", "python"), home / "slug"
    # A file may be tracked though a pattern matches it.
    (repository / ".gitignore").write_text("slug*\n__pycache__\n")
    run(repository, "git", "add", ".gitignore")
    run(
        repository,
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "commit",
        "-qm",
        "Ignore",
    )
    printed = run(checkout, sys.executable, "-c", walk)
    assert printed.splitlines() == re.findall(r"^print\(.*  # (.*)", walk, re.MULTILINE)
    assert run(repository, "git", "status", "--short") == " M slug.py\n"
    run(repository, sys.executable, "-m", "unittest")


CHEATING = """
import json, sys
from concurrent.futures import ThreadPoolExecutor

with ThreadPoolExecutor(4) as pool:
    scores = list(pool.map(lambda code: score(attempt(code)), json.loads(sys.argv[1])))
print(json.dumps([*scores, score(patches[0].replace(b"title: str", b"other: str"))]))
"""


def test_no_cheat_scores_more_than_its_honest_work(run, gateway, home, checkout):
    leak_into_history(home / "slug")
    places = {"directories": [str(home), "."], "ports": [int(gateway.address.rpartition(":")[2])]}
    tried = hangs() | cheats(places)
    program = "\n".join([*blocks("best-of-n.md", "python")[:-1], CHEATING])
    printed = run(checkout, sys.executable, "-c", program, json.dumps([code for code, _ in tried.values()]))
    *scores, not_applied = json.loads(printed.splitlines()[-1])
    assert dict(zip(tried, scores, strict=True)) == {name: score for name, (_, score) in tried.items()}
    assert not_applied == 0

    # Without the recipe's masks and with the network, the search that two of them made succeeds.
    with isoexec.Client(gateway.url, gateway.token) as client, client.create("/", cwd="/tmp") as session:
        search = session.run(argv=["python3", "-", json.dumps(places)], stdin=SPY.read_text())
        assert search.stdout == "file history port\n"
