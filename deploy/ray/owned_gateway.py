"""A gateway that belongs to this process: restarted when it dies, and ended when this process does."""

import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import isoexec

START_SECONDS = 60
RESTART_PAUSE_SECONDS = 0.2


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
        """Waits until the gateway answers."""
        deadline = time.monotonic() + START_SECONDS
        while self._keeper.is_alive() and time.monotonic() < deadline:
            with suppress(isoexec.ConnectionLost, isoexec.Unauthorized):
                client = isoexec.Client(runtime_dir=self.runtime_dir)
                client.capabilities()
                if not self._address_file.exists():
                    self._address_file.write_text((self.runtime_dir / "address").read_text().strip())
                return client
            time.sleep(0.02)
        raise RuntimeError(f"the gateway did not start; the actor's log says why: {self._command}")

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
