"""A task file, split into what the nodes get and what only the driver may know."""

import io
import subprocess
import tarfile
import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Rules:
    """How an attempt is run and graded. It holds no answer, so it may go to any node."""

    editable: list[str]
    command: list[str]
    inputs: list[str]
    attempt_seconds: float
    test_seconds: float

    def __post_init__(self) -> None:
        # With no --include at all, `git apply` would take every path.
        if not isinstance(self.editable, list) or not self.editable:
            raise ValueError("editable must be a list of at least one path")


@dataclass(frozen=True)
class Task:
    repository: bytes
    """A tar archive without git's history, so that the nodes need no shared file system."""
    prepare: str
    attempts: list[str]
    rules: Rules
    answers: list[str]
    private: set[Path]
    """The directories where a session could read the answers, or the repository's history."""

    @staticmethod
    def load(path: Path) -> "Task":
        path = path.resolve()
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        repository = (path.parent / fields.pop("repository")).resolve()
        prepare, attempts, tests = (fields.pop(key) for key in ("prepare", "attempts", "tests"))
        if not attempts or not tests:
            raise ValueError("a task needs attempts and tests")
        if path.is_relative_to(repository):
            raise ValueError(f"{path} holds the answers, and must not lie in the repository")
        rules = Rules(inputs=list(tests), **fields)
        private = _with_checkouts(path.parent) | _with_checkouts(repository)
        return Task(_pack(repository), prepare, attempts, rules, list(tests.values()), private)

    def score(self, outputs: list[str | None]) -> int:
        return sum(output == answer for output, answer in zip(outputs, self.answers, strict=True))


def _pack(repository: Path) -> bytes:
    def without_history(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if Path(member.name).name == ".git" else member

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(repository, arcname=".", filter=without_history)
    return packed.getvalue()


def _with_checkouts(directory: Path) -> set[Path]:
    """The directory, each git checkout that it lies in, and the worktrees that share their history."""
    found = {directory}
    for checkout in (directory, *directory.parents):
        if (checkout / ".git").exists():
            # The driver is root, and git refuses to read another user's checkout unless told.
            command = ["git", "-c", "safe.directory=*", "worktree", "list", "--porcelain", "-z"]
            lines = subprocess.check_output(command, cwd=checkout, text=True).split("\0")
            worktrees = (line.removeprefix("worktree ") for line in lines if line.startswith("worktree "))
            found |= {checkout, *map(Path, worktrees)}
    return found
