"""The actor that owns a node's gateway, and so its store of images."""

import shutil
from pathlib import Path
from typing import Any

import ray

import rollout
from owned_gateway import OwnedGateway

PIECE_BYTES = 4 << 20
# A worker holds a patch in memory.
MAX_PATCH_BYTES = 64 << 20


class Node:
    """All that it knows is on disk, so Ray may restart it at any time."""

    def __init__(self, executable: str, state: Path) -> None:
        self._state, self._archive = state, state / "snapshot.tar"
        self._gateway = OwnedGateway(executable, state, f"--isolation-diff-max-bytes={MAX_PATCH_BYTES}")

    def runtime_dir(self) -> Path:
        """Where this node's workers find the gateway."""
        return self._gateway.runtime_dir

    def prepare(self, repository: bytes, code: str, hide: set[Path]) -> None:
        with self._gateway.connect() as client:
            rollout.prepare(client, repository, code, hide)

    def export(self) -> None:
        with self._gateway.connect() as client:
            client.images.export(rollout.SNAPSHOT, self._archive)

    def piece(self, offset: int) -> bytes:
        with self._archive.open("rb") as archive:
            archive.seek(offset)
            return archive.read(PIECE_BYTES)

    def import_from(self, source: Any) -> None:
        """Takes what the actor `source` has exported, with one piece at a time in Ray's object store."""
        with self._gateway.connect() as client:
            with self._archive.open("wb") as archive:
                while piece := ray.get(source.piece.remote(archive.tell())):
                    archive.write(piece)
            client.images.import_(self._archive, rollout.SNAPSHOT)
        self._archive.unlink()

    def close(self) -> None:
        with self._gateway.connect() as client:
            for left in client.sessions():
                client.attach(left.session_id).delete()
        self._gateway.stop()
        shutil.rmtree(self._state)
