"""Requests and replies. Fields mean what they do in the HTTP API."""

from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from datetime import datetime
from os import PathLike
from typing import IO, Any, Literal, Self, TypedDict

from .errors import RunFailed

StrPath = str | PathLike[str]
Source = (
    str
    | bytes
    | IO[bytes]
    | IO[str]
    | Iterable[bytes]
    | Iterable[str]
    | AsyncIterable[bytes]
    | AsyncIterable[str]
)
"""Data of any size. A file is read from where it stands. Only `AsyncClient` takes an async iterable."""
Selectors = Mapping[str, str | None]
"""Labels to look for. `None` stands for any value."""
Reason = Literal["exited", "timeout", "interrupted", "out_of_memory", "upper_limit", "session_ended"]


class Network(TypedDict, total=False):
    """Whose ports a session has, and what it may reach. `allow` alone means `private`."""

    mode: Literal["shared", "private", "none"]
    allow: Sequence[str]


class SessionOptions(TypedDict, total=False):
    """The fields of a new session, beside its first workspace."""

    image: str
    pull: Literal["missing", "always", "never"]
    entrypoint: bool
    user: str
    cwd: StrPath
    envs: Mapping[str, str]
    profile: Literal["strict", "balanced"]
    overlays: Sequence[Mapping[str, Any]]
    extra_writable: Sequence[StrPath]
    binds: Sequence[Mapping[str, Any]]
    hide: Sequence[StrPath]
    devices: Sequence[StrPath]
    share_net: bool
    network: Network
    env_passthrough: Mapping[str, Any]
    uid: int
    gid: int
    uid_mode: Literal["setpriv", "userns"]
    idle_timeout_seconds: int
    keepalive: bool
    """Keep the session while this process refers to it, and end it `idle_timeout_seconds` after that."""
    labels: Mapping[str, str]
    limits: Mapping[str, float]


class WindowSize(TypedDict):
    rows: int
    cols: int


class RunOptions(TypedDict, total=False):
    """Settings for one run only."""

    envs: Mapping[str, str]
    cwd: StrPath
    argv: Sequence[StrPath]
    """A program and its arguments, in place of code."""
    fresh: bool
    tty: WindowSize
    """A terminal for all three streams."""
    user: str
    timeout: float
    """Short for `timeout_seconds`."""
    timeout_seconds: float
    max_output_bytes: int
    merge_stderr: bool


@dataclass(frozen=True)
class _Reply:
    @classmethod
    def _parse(cls, body: Mapping[str, Any]) -> Self:
        """Ignores unknown fields, which a newer gateway may add."""
        given = (f.name for f in fields(cls) if f.default_factory is MISSING or body.get(f.name) is not None)
        values = {name: body.get(name) for name in given}
        times = {k: datetime.fromisoformat(v) for k, v in values.items() if v and k.endswith("_at")}
        return cls(**values | times)


@dataclass(frozen=True)
class Output:
    """Text as it was written, so a prompt or a part of a line too."""

    stream: Literal["stdout", "stderr"]
    text: str


@dataclass(frozen=True)
class RunResult(_Reply):
    run_id: str
    exit_code: int
    reason: Reason
    stdout: str
    stderr: str
    truncated: bool
    """Some output was dropped: past `max_output_bytes`, or while the client was away."""
    usage: Mapping[str, int]
    warnings: list[str] = field(default_factory=list)
    """What the session could not keep of the shell's state."""

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def check(self) -> Self:
        """Raises `RunFailed` unless the exit code is 0."""
        if not self.ok:
            raise RunFailed(self)
        return self


@dataclass(frozen=True)
class RunStatus(_Reply):
    run_id: str
    state: Literal["queued", "running", "finished"]
    background: bool
    started_at: datetime
    finished_at: datetime | None
    exit_code: int | None
    reason: Reason | None


@dataclass(frozen=True)
class Log:
    data: bytes
    cursor: int
    """Where the next read starts."""
    skipped: int
    """How many bytes before `data` are no longer kept."""


@dataclass(frozen=True)
class SessionInfo(_Reply):
    session_id: str
    status: Literal["active", "dead", "retained"]
    created_at: datetime
    last_run_at: datetime
    stale: bool
    reason: str | None
    detail: str | None
    env_removed: list[str] | None = None
    """The names of the gateway's variables that `deny` kept from it. `Client.sessions` leaves this out."""
    labels: Mapping[str, str] = field(default_factory=dict)
    parent_id: str | None = None
    idle_remaining_seconds: int | None = None
    expires_at: datetime | None = None
    """When a retained session's changes are dropped."""


@dataclass(frozen=True)
class FileInfo(_Reply):
    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    modified_at: datetime
    owner: str
    group: str
    mode: int
    """Permission bits as `os.chmod` takes them: `0o644`."""

    @classmethod
    def _parse(cls, body: Mapping[str, Any]) -> Self:
        return super()._parse({**body, "mode": int(str(body["mode"]), 8)})


@dataclass(frozen=True)
class Change(_Reply):
    path: str
    change: Literal["added", "modified", "deleted"]
    type: str
    size: int
    mode: int | None = None
    """Permission bits as `os.chmod` takes them. Set, with the owner, if the path is new or these changed."""
    uid: int | None = None
    gid: int | None = None

    @classmethod
    def _parse(cls, body: Mapping[str, Any]) -> Self:
        digits = body.get("mode")
        return super()._parse({**body, "mode": None if digits is None else int(str(digits), 8)})


@dataclass(frozen=True)
class Commit(_Reply):
    committed: int
    skipped: list[str]
    cleared: list[str] = field(default_factory=list)
    """The files that were written without their setuid and setgid bits and capabilities."""


@dataclass(frozen=True)
class Checkpoint(_Reply):
    checkpoint_id: str
    created_at: datetime


@dataclass(frozen=True)
class NamedImage(_Reply):
    name: str
    """In its shortest spelling, with its tag."""
    digest: str


@dataclass(frozen=True)
class Snapshot(NamedImage):
    warnings: list[str]
    """What the image does not hold, though the session showed it."""


@dataclass(frozen=True)
class Image(NamedImage):
    size_bytes: int
    layers: list[str]
    config: Mapping[str, Any]
    """How it is to be run: `Env`, `User`, `WorkingDir` and their like."""
    sessions: int
    """How many live sessions run on it."""
    origin: Literal["pulled", "kept", "built"]
    added_at: datetime


@dataclass(frozen=True)
class Progress(_Reply):
    """How far the transfer of one blob has come."""

    digest: str
    done_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class BuildStep(_Reply):
    """An instruction that a build has come to. One that is `waiting` for another build comes again."""

    line: int
    text: str
    status: Literal["cached", "waiting", "running"]


@dataclass(frozen=True)
class Removed(_Reply):
    names: list[str]
    freed_bytes: int


class RegistryAuth(TypedDict, total=False):
    """`username` and `password`, or else a bearer `token`."""

    username: str
    password: str
    token: str
