"""A gateway that belongs to this process: restarted when it dies, and ended when this process does."""

import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import isoexec

START_SECONDS = 60
POLL_SECONDS = 0.1
RESTART_PAUSE_SECONDS = 0.2


def connect(runtime_dir: Path, may_start: Callable[[], bool] = lambda: True) -> isoexec.Client:
    """Waits until the gateway answers, as it may be starting or restarting."""
    deadline = time.monotonic() + START_SECONDS
    while may_start() and time.monotonic() < deadline:
        with suppress(isoexec.ConnectionLost, isoexec.Unauthorized):
            client = isoexec.Client(runtime_dir=runtime_dir)
            client.capabilities()
            return client
        time.sleep(POLL_SECONDS)
    raise isoexec.ConnectionLost(f"the gateway of {runtime_dir} did not start; its actor's log says why")


class OwnedGateway:
    def __init__(self, executable: str, state: Path, *flags: str) -> None:
        self.runtime_dir = state / "run"
        # A restart takes the same port, where clients will look for their runs. The port is kept in a file,
        # because this process may be restarted too.
        self._address_file = state / "address"
        self._command = [
            *("setpriv", "--pdeathsig=TERM", executable, "serve", "--log-level=error", *flags),
            f"--runtime-dir={self.runtime_dir}",
            f"--isolation-upper-root={state / 'upper'}",
        ]
        self._stopped = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._keeper = threading.Thread(target=self._keep_running, daemon=True)
        self._keeper.start()

    def connect(self) -> isoexec.Client:
        client = connect(self.runtime_dir, self._keeper.is_alive)
        if not self._address_file.exists():
            self._address_file.write_text((self.runtime_dir / "address").read_text().strip())
        return client

    def stop(self) -> None:
        self._stopped.set()
        while self._keeper.is_alive():
            if self._process:
                self._process.terminate()
            self._keeper.join(RESTART_PAUSE_SECONDS)

    def _keep_running(self) -> None:
        while True:
            address = self._address_file.read_text() if self._address_file.exists() else "127.0.0.1:0"
            self._process = subprocess.Popen([*self._command, f"--listen={address}"])
            exit_code = self._process.wait()
            could_never_start = exit_code > 0 and not self._address_file.exists()
            if could_never_start or self._stopped.wait(RESTART_PAUSE_SECONDS):
                return
