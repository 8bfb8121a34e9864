"""A gateway that belongs to this process: restarted when it dies, and ended when this process does."""

import asyncio
from contextlib import suppress
from pathlib import Path

import isoexec

START_SECONDS = 60


class OwnedGateway:
    def __init__(self, executable: str, state: Path) -> None:
        self._runtime_dir = state / "run"
        self._address_file = self._runtime_dir / "address"
        self._address = "127.0.0.1:0"
        self._command = [
            *("setpriv", "--pdeathsig=TERM", executable, "serve", "--log-level=error"),
            f"--runtime-dir={self._runtime_dir}",
            f"--isolation-upper-root={state / 'upper'}",
        ]

    async def start(self) -> isoexec.AsyncClient:
        self._address_file.unlink(missing_ok=True)
        self._keeper = asyncio.create_task(self._keep_running())
        async with asyncio.timeout(START_SECONDS):
            while not self._address_file.exists():
                if self._keeper.done():
                    self._keeper.result()
                await asyncio.sleep(0.02)
        # A restart takes the same port, where the client will look for its runs.
        self._address = self._address_file.read_text().strip()
        return isoexec.AsyncClient(runtime_dir=self._runtime_dir)

    async def stop(self) -> None:
        self._keeper.cancel()
        with suppress(ProcessLookupError):
            self._process.terminate()
        await self._process.wait()

    async def _keep_running(self) -> None:
        while True:
            self._process = await asyncio.create_subprocess_exec(*self._command, f"--listen={self._address}")
            await self._process.wait()
            await asyncio.sleep(0.2)
