"""An image's services, started as by `docker compose up --wait` with a command that only idles."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from ..errors import IsoexecError
from ..models import Image
from ..session import AsyncSession

# With `-v`, tail prints a heading, which shows that the entrypoint has done its work and handed over.
_IDLE_COMMAND = ["tail", "-v", "-f", "/dev/null"]
_IDLE_HEADING = b"==> /dev/null <=="
# An entrypoint that is itself the server never hands over. Compose takes about this long to come up.
_HANDOVER_SECONDS = 3

_PROBE_PAUSE_SECONDS = 0.1
# Docker's defaults, for what a HEALTHCHECK leaves at zero. Times are in nanoseconds.
_HEALTH_DEFAULTS = {"Interval": 30e9, "Timeout": 30e9, "StartPeriod": 0, "Retries": 3}


def entrypoint_argv(image: Image) -> list[str] | None:
    """The image's ENTRYPOINT, if it has one, with an idle command in place of its CMD."""
    entrypoint = image.config.get("Entrypoint") or []
    # `ENTRYPOINT [""]` clears that of a base image.
    return [*entrypoint, *_IDLE_COMMAND] if any(entrypoint) else None


async def start_entrypoint(session: AsyncSession, image: Image) -> None:
    """Gives the ENTRYPOINT a head start on the first command, and fails if it ends meanwhile."""
    if not (argv := entrypoint_argv(image)):
        return
    run_id = await session.start(argv=argv)
    deadline = time.monotonic() + _HANDOVER_SECONDS
    printed, cursor = b"", 0
    while _IDLE_HEADING not in printed and (left := deadline - time.monotonic()) > 0:
        log = await session.logs(run_id, cursor, wait=left)
        printed, cursor = printed[-2000:] + log.data, log.cursor
        if not log.data and (status := await session.status(run_id)).state == "finished":
            output = printed[-2000:].decode(errors="replace")
            raise IsoexecError(f"the image's ENTRYPOINT ended with exit code {status.exit_code}: {output}")


async def wait_until_healthy(session: AsyncSession, image: Image) -> None:
    """Repeats the HEALTHCHECK until it passes, for as long as Docker takes to call a container unhealthy."""
    given: Mapping[str, Any] = image.config.get("Healthcheck") or {}
    match given.get("Test"):
        case ["CMD", *argv]:
            pass
        case ["CMD-SHELL", code]:
            argv = [*(image.config.get("Shell") or ["/bin/sh", "-c"]), code]
        case _:
            return
    check = {key: given.get(key) or default for key, default in _HEALTH_DEFAULTS.items()}
    deadline = time.monotonic() + (check["StartPeriod"] + check["Retries"] * check["Interval"]) / 1e9
    while not (probe := await session.run(argv=argv, timeout=check["Timeout"] / 1e9, merge_stderr=True)).ok:
        if time.monotonic() >= deadline:
            raise IsoexecError(f"the image's HEALTHCHECK does not pass: {probe.stdout[-2000:]}")
        await asyncio.sleep(_PROBE_PAUSE_SECONDS)
