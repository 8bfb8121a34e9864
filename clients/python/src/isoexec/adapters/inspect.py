"""The sandbox `isoexec` of Inspect: a session for each sample. Inspect finds it by its entry point."""

import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from inspect_ai._util.error import PrerequisiteError
from inspect_ai.log._samples import sample_active
from inspect_ai.util import SandboxEnvironment, SandboxEnvironmentConfigType, sandboxenv
from inspect_ai.util._subprocess import default_max_subprocesses

from ..client import AsyncClient
from ..errors import ImageNotFound, IsoexecError, RegistryError
from ..models import SessionOptions
from ..session import AsyncSession
from ._entrypoint import start_entrypoint, wait_until_healthy
from ._inspect_config import CONFIG_FILES, IsoexecConfig, resolve
from ._inspect_sandbox import SessionSandbox
from ._sessions import overridden_options

__all__ = ["IsoexecConfig", "IsoexecSandboxEnvironment"]

_logger = logging.getLogger(__name__)

_built: dict[IsoexecConfig, str] = {}
# Inspect runs one eval at a time in a process, so these are all the present eval's.
_open: list["IsoexecSandboxEnvironment"] = []


@sandboxenv(name="isoexec")
class IsoexecSandboxEnvironment(SessionSandbox):
    """`sandbox().as_type(IsoexecSandboxEnvironment).session` is the sample's `AsyncSession`."""

    def __init__(self, client: AsyncClient, session: AsyncSession, description: str) -> None:
        super().__init__(session)
        self._client, self._description = client, description

    @classmethod
    def config_files(cls) -> list[str]:
        return CONFIG_FILES

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> IsoexecConfig:
        return IsoexecConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * default_max_subprocesses()

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        resolved = resolve(config)
        # The Dockerfile may have changed since an earlier eval of this process.
        _built.pop(resolved, None)
        async with _prerequisite_client() as client:
            # A trial session pulls the image, and finds a wrong option before any sample has begun.
            options = await _session_options(client, resolved, task=task_name)
            options["entrypoint"] = False
            try:
                await (await client.create(**options)).delete()
            except (ImageNotFound, RegistryError) as error:
                _logger.error("The samples on the image %s will fail: %s", options["image"], error)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        active = sample_active()
        sample, epoch = (active.sample.id, active.epoch) if active else (None, None)
        client = AsyncClient()
        try:
            options = await _session_options(
                client, resolve(config), task=task_name, sample=sample, epoch=epoch
            )
            session = await client.create(**options)
        except BaseException:
            await client.close()
            raise
        sandbox = cls(client, session, f"{task_name}, sample {sample}, epoch {epoch}")
        _open.append(sandbox)
        try:
            await sandbox._start(options)
        except BaseException:
            await sandbox._close()
            raise
        return {"default": sandbox}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        # Only `task_cleanup` is told whether the user wants to look at what was interrupted.
        if not interrupted:
            for environment in environments.values():
                await environment.as_type(cls)._close()

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        if _open and not cleanup:
            print("These sessions stay until their idle timeout, or `inspect sandbox cleanup isoexec [ID]`:")
            print("\n".join(f"  {sandbox.session.id}  {sandbox._description}" for sandbox in _open))
        for sandbox in list(_open):
            await sandbox._close(delete=cleanup)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with _prerequisite_client() as client:
            if id is None:
                deleted = await client.delete_sessions({"framework": "inspect"})
            elif id in {session.session_id for session in await client.sessions({"framework": "inspect"})}:
                await client.attach(id).delete()
                deleted = [id]
            else:
                raise PrerequisiteError(f"Inspect has no isoexec session {id}.")
        print(f"Deleted {len(deleted)} isoexec session(s).")

    async def _start(self, options: SessionOptions) -> None:
        for warning in self.session.warnings:
            _logger.warning("isoexec: %s", warning)
        image = await self._client.images.get(options["image"])
        if "entrypoint" not in options:
            await start_entrypoint(self.session, image)
        if options.get("entrypoint", True):
            await wait_until_healthy(self.session, image)

    async def _close(self, *, delete: bool = True) -> None:
        """A failure here must not cost a sample its score, and the idle timeout makes up for it."""
        _open.remove(self)
        with anyio.CancelScope(shield=True):
            try:
                if delete:
                    await self.session.delete()
            except IsoexecError as error:
                _logger.warning("The isoexec session %s was not deleted: %s", self.session.id, error)
            finally:
                await self._end_runs()
                await self._client.close()


async def _session_options(client: AsyncClient, config: IsoexecConfig, **labels: object) -> SessionOptions:
    """Like Inspect's containers, a session has no network unless it asks for one."""
    offline = {} if "share_net" in config.session else {"network": {"mode": "none"}}
    chosen = {"image": await _image(client, config), **offline, **config.session}
    if config.dockerfile:
        chosen["pull"] = "never"
    return overridden_options("inspect", labels, chosen)


@asynccontextmanager
async def _prerequisite_client() -> AsyncIterator[AsyncClient]:
    """Inspect shows a `PrerequisiteError` as a plain message, without a traceback."""
    try:
        async with AsyncClient() as client:
            yield client
    except IsoexecError as error:
        raise PrerequisiteError(f"isoexec: {error}") from error


async def _image(client: AsyncClient, config: IsoexecConfig) -> str:
    if not config.dockerfile:
        return str(config.image)
    # The store may have evicted what `task_init` built.
    with suppress(KeyError, ImageNotFound):
        await client.images.get(_built[config])
        return _built[config]
    dockerfile = Path(config.dockerfile)
    built = await client.images.build(
        dockerfile.parent,
        dockerfile=dockerfile.name,
        args=config.build_args,
        on_step=lambda step: print(f"[{step.status}] {step.text}", file=sys.stderr),
        on_output=sys.stderr.write,
    )
    _built[config] = built.name
    return built.name
