"""What the tests of Inspect, deepagents and mini-swe-agent share: the manual's code, and a place to run it.

PYTEST_DONT_REWRITE, since those tests import it before they name it as a plugin.
"""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gateway_process import REPOSITORY

HOW_TO_START = "isoexec serve"
LIST_PROCESSES = "for p in /proc/[0-9]*; do xargs -0 <$p/cmdline; done 2>/dev/null"


def blocks(page, language):
    """The page's code, without the block that installs the package."""
    found = re.findall(f"```{language}\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)
    return [block for block in found if not block.startswith("pip install")]


def shell(command, **variables):
    """Runs a command of the manual with this environment's programs."""
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", **variables}
    return subprocess.run(command, shell=True, env=environment, text=True, capture_output=True, timeout=120)


def await_file(path):
    """Shell code that waits for a file to exist."""
    return f"until test -e {path}; do sleep 0.01; done"


def processes(session):
    """The command lines of all that runs in a session."""
    return session.run(LIST_PROCESSES, fresh=True).stdout.splitlines()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def home(gateway, tmp_path, monkeypatch):
    """Frameworks write under the home and the current directory."""
    for name in [name for name in os.environ if name.startswith("XDG_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    gateway.delete_sessions()


@pytest.fixture(scope="session")
def python_image(client, debian_with_python):
    """Stands in for the image that the manual names."""
    return client.images.tag(debian_with_python, "python:3.12").name


@pytest.fixture(params=["never started", "stopped"])
def no_gateway(request, tmp_path, monkeypatch):
    """A runtime directory with no address, or with that of a port that refuses connections."""
    monkeypatch.setenv("ISOEXEC_RUNTIME_DIR", str(tmp_path))
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        if request.param == "stopped":
            (tmp_path / "address").write_text(f"127.0.0.1:{unlistening.getsockname()[1]}")
        yield
