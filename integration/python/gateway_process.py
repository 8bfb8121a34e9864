"""A gateway of a test's own, for every Python test in the repository."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import httpx
import pytest

REPOSITORY = Path(__file__).parents[2]
EXECUTABLE = Path(os.environ.get("ISOEXEC_BIN", REPOSITORY / "target/isoexec"))
TOKEN = "test-token"
HEADERS = {"X-EXECD-ACCESS-TOKEN": TOKEN}


def wait_until(condition: Callable[[], object], seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


class Gateway:
    """`isoexec serve` on a free loopback port, which it keeps across restarts."""

    def __init__(self, state: Path, *flags: str, environment: dict[str, str] | None = None) -> None:
        self.runtime_dir = state / "run"
        self.address = "127.0.0.1:0"
        self.token = TOKEN
        self._environment = {"PATH": "/usr/bin:/bin", **(environment or {})}
        self._flags = [
            f"--access-token={TOKEN}",
            f"--runtime-dir={self.runtime_dir}",
            f"--isolation-upper-root={state / 'upper'}",
            f"--peers-dir={self.runtime_dir / 'peers'}",
            f"--isolator={os.environ.get('ISOEXEC_TEST_ISOLATOR', 'bwrap')}",
            "--log-level=warn",
            *flags,
        ]

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    def start(self) -> None:
        written = self.runtime_dir / "address"
        written.unlink(missing_ok=True)
        command = [EXECUTABLE, "serve", f"--listen={self.address}", *self._flags]
        self.process = subprocess.Popen(command, env=self._environment)
        wait_until(lambda: written.exists() or self.process.poll() is not None)
        self.address = written.read_text().strip()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def delete_sessions(self) -> None:
        with httpx.Client(base_url=f"{self.url}/v1/isolated", headers=HEADERS, trust_env=False) as client:
            for left in client.get("/sessions").json()["sessions"]:
                client.delete(f"/session/{left['session_id']}?purge=true", timeout=30).raise_for_status()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        # Sessions outlive the gateway, so none may be left behind.
        try:
            if self.process.poll() is not None:
                self.start()
            self.delete_sessions()
        finally:
            self.process.terminate()
            self.process.wait()


@pytest.fixture
def gateway(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Gateway]:
    with Gateway(tmp_path_factory.mktemp("gateway"), "--spares=0") as started:
        yield started
