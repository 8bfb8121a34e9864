"""The steps of best-of-N on one gateway. docs/best-of-n.md gives the reason for each."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import isoexec
from task import Rules

SNAPSHOT = "prepared"
# A session's /tmp starts empty, so no file of the node's gets into the repository.
REPOSITORY = "/tmp/repository"
UNPACK = """tar -x --no-same-owner && git init -q && git add --all --force &&
    git config user.name isoexec && git config user.email isoexec@localhost && git commit -qm Start"""
PREPARE_SECONDS = 3600
# Sessions outlive a worker that is killed, so each ends itself after this long without a run.
IDLE_SECONDS = 3600
MAX_OUTPUT_BYTES = 1 << 16


@dataclass(frozen=True)
class Graded:
    patch: bytes
    """The part of the attempt's patch that was graded."""
    outputs: list[str | None]
    """What each test printed, or None if it did not end well."""


def prepare(client: isoexec.Client, repository: bytes, code: str, hide: Iterable[Path]) -> None:
    """Saves the prepared task as SNAPSHOT, in whose sessions `hide` stays masked."""
    # The node's /tmp never shows, and a mask there could cover the session's own files.
    masked = sorted(path for path in hide if not path.is_relative_to("/tmp"))
    with client.create("/", cwd=REPOSITORY, hide=masked, idle_timeout_seconds=IDLE_SECONDS) as session:
        session.run(UNPACK, stdin=repository).check()
        session.run(code, timeout=PREPARE_SECONDS, max_output_bytes=MAX_OUTPUT_BYTES).check()
        session.snapshot(SNAPSHOT)


def attempt(client: isoexec.Client, rules: Rules, code: str) -> bytes | None:
    """The attempt's patch, or None if it left the repository so that there is none."""
    with _clean_fork(client) as session:
        # An agent's loop of model calls and runs goes here.
        session.run(code, timeout=rules.attempt_seconds, max_output_bytes=MAX_OUTPUT_BYTES)
        try:
            return session.patch(since="fork", path=REPOSITORY)
        except (isoexec.Conflict, isoexec.LimitExceeded):
            return None


def grade(client: isoexec.Client, rules: Rules, patch: bytes) -> Graded | None:
    """Runs the tests on the editable part of the patch. Gives None if that does not apply."""
    with _clean_fork(client) as session:
        apply = ["git", "apply", "--allow-empty", *(f"--include={path}" for path in rules.editable)]
        if not session.run(argv=apply, stdin=patch, max_output_bytes=MAX_OUTPUT_BYTES).ok:
            return None
        # The patch is taken before any of the attempt's code runs, which could change the files.
        applied = session.patch(since="fork", path=REPOSITORY)
        return Graded(applied, [_output(session, rules, text) for text in rules.inputs])


def _output(session: isoexec.Session, rules: Rules, text: str) -> str | None:
    result = session.run(
        argv=rules.command, stdin=text, timeout=rules.test_seconds, max_output_bytes=MAX_OUTPUT_BYTES
    )
    return result.stdout if result.ok and not result.truncated else None


def _clean_fork(client: isoexec.Client) -> isoexec.Session:
    # An imported snapshot may lie over this node's root only if the create lists it. With the network, a
    # session could ask Ray for anything, the tests included.
    with client.create(
        image=SNAPSHOT,
        pull="never",
        overlays=[{"path": "/"}],
        share_net=False,
        idle_timeout_seconds=IDLE_SECONDS,
    ) as resumed:
        return resumed.fork()[0]
