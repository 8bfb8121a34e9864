"""Where the gateway is, and the token that it wants."""

import os
from contextlib import suppress
from pathlib import Path

from .errors import ConnectionLost
from .models import StrPath

HOW_TO_START = (
    "start one with `sudo isoexec serve`, or set ISOEXEC_URL and EXECD_ACCESS_TOKEN to those of one elsewhere"
)


class Address:
    """A given URL, or else whatever the runtime directory names, which a restart may change."""

    def __init__(self, url: str | None, token: str | None, runtime_dir: StrPath | None) -> None:
        self._given_token = self._token = token or os.environ.get("EXECD_ACCESS_TOKEN")
        self._url = url or ("" if runtime_dir else os.environ.get("ISOEXEC_URL", ""))
        self._directory: Path | None = None
        if not self._url:
            self._directory = Path(runtime_dir or os.environ.get("ISOEXEC_RUNTIME_DIR", "/run/isoexec"))
            try:
                self._read(self._directory)
            except PermissionError as error:
                raise ConnectionLost(
                    f"{error}; run as root, or set ISOEXEC_URL and EXECD_ACCESS_TOKEN to the gateway's"
                ) from error
            except OSError as error:
                raise ConnectionLost(f"no isoexec gateway was found ({error}); {HOW_TO_START}") from error

    def _read(self, directory: Path) -> None:
        self._url = f"http://{(directory / 'address').read_text().strip()}"
        with suppress(FileNotFoundError):
            self._token = self._given_token or (directory / "token").read_text().strip()

    def of(self, route: str) -> tuple[str, dict[str, str]]:
        """The route's URL and the token's header. Another program may have the port of the last request."""
        if self._directory:
            # The files are away while the gateway restarts.
            with suppress(OSError):
                self._read(self._directory)
        headers = {"X-EXECD-ACCESS-TOKEN": self._token} if self._token else {}
        return f"{self._url.rstrip('/')}/v1/isolated/{route}", headers
