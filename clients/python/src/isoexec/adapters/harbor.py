"""Harbor's tasks in isoexec sessions: `harbor run -e isoexec.adapters.harbor:Environment`.

The measure is Harbor's own Docker environment. docs/harbor.md lists what differs from it.
"""

# Harbor does not declare its types.
# mypy: disable-error-code="import-untyped", allow-subclassing-any

import ipaddress
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy, TaskOS
from harbor.models.trial.config import ResourceMode
from pydantic import Field

from ..client import AsyncClient, Client
from ..errors import BuildFailed, ConnectionLost, ImageNotFound, InvalidRequest, IsoexecError, SessionNotFound
from ..models import RunOptions, SessionOptions
from ._harbor_container import Container
from ._sessions import IDLE_TIMEOUT_SECONDS, session_options

# On a shared network, concurrent trials would answer each other's requests.
_NEEDED_FEATURES = ("images_supported", "private_network_supported")
# What `docker exec` ends with when it cannot start the command.
_CANNOT_START = 126
# A trial names the directories that it needs. These are for any other caller.
_LOG_DIRECTORIES = ("/logs/agent", "/logs/artifacts", "/logs/verifier")


class Options(EnvironmentOptions):
    """What `--ek NAME=VALUE` can set."""

    url: str | None = Field(None, description="The gateway. By default ISOEXEC_URL, or this machine's.")
    token: str | None = Field(
        None, description="Its token. By default EXECD_ACCESS_TOKEN, or this machine's."
    )
    idle_timeout_seconds: int = Field(
        IDLE_TIMEOUT_SECONDS, gt=0, description="How long a session outlives a Harbor that was killed."
    )
    entrypoint_seconds: float = Field(
        2, gt=0, description="The head start of an image's ENTRYPOINT on the first command."
    )


class UnsupportedTaskError(RuntimeError):
    """The task needs something that a session, or this gateway's host, does not have."""


class RuntimeRequestError(RuntimeError):
    """The gateway or the session was lost. Harbor retries an error of this name, and does not grade it."""


class Environment(BaseEnvironment):
    """One session, on the task's image."""

    options_model = Options
    options: Options

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cleanup = AsyncExitStack()
        self._container: Container | None = None
        self._loss: IsoexecError | None = None

    @staticmethod
    def type() -> str:
        return "isoexec"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        options = cast(Options, cls.parse_options(kwargs))
        try:
            with Client(options.url, options.token) as client:
                host = client.capabilities()
        except IsoexecError as error:
            raise SystemExit(f"isoexec: {error}") from error
        for feature in _NEEDED_FEATURES:
            if not host.get(feature):
                raise SystemExit(f"isoexec: Harbor needs {feature}: {_why_not(host, feature)}")

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    def _refuse_later(self) -> None:
        """An error in the constructor would end the whole job. One in `start` fails only this trial."""

    _validate_gpu_support = _validate_tpu_support = _validate_windows_support = _refuse_later

    def _refuse_unsupported(self) -> None:
        task = self.task_env_config
        needs = {
            f"Docker Compose ({COMPOSE_FILE_NAME})": (self.environment_dir / COMPOSE_FILE_NAME).exists(),
            "GPUs": task.gpus,
            "TPUs": task.tpu,
            "Windows": task.os == TaskOS.WINDOWS,
            "mounts from the host": self._host_mounts,
        }
        if lacking := " and ".join(name for name, is_needed in needs.items() if is_needed):
            raise UnsupportedTaskError(
                f"{self.environment_name} needs {lacking}, which isoexec does not have"
            )

    async def start(self, force_build: bool) -> None:
        self._refuse_unsupported()
        with self._errors_for_harbor():
            client = await self._cleanup.enter_async_context(
                AsyncClient(self.options.url, self.options.token)
            )
            limits = self._limits(await client.capabilities())
            fields = session_options("harbor", self._labels(), self.options.idle_timeout_seconds)
            fields |= await self._image(client, force_build)
            fields["envs"] = self._startup_env()
            fields["network"] = {"allow": _allowed(self.network_policy)}
            if limits:
                fields["limits"] = limits
            session = await client.create(**fields)
            self._container = Container(session)
            self._cleanup.push_async_callback(self._container.remove)
            self.logger.debug("isoexec session %s runs on %s", session.id, fields["image"])
            for warning in session.warnings:
                self.logger.warning("isoexec: %s", warning)
            stored = await client.images.get(fields["image"])
            await self._container.boot(stored, self.options.entrypoint_seconds)
        await self._upload_environment_dir_after_start()
        made = await self.ensure_dirs(self._mount_targets() or _LOG_DIRECTORIES)
        if made and made.return_code != 0:
            raise RuntimeError(f"the first command in {self.environment_name} failed: {made.stdout}")

    def _labels(self) -> dict[str, object]:
        trial = self.trial_paths.trial_dir.absolute()
        return {
            "job": trial.parent.name,
            "task": self.environment_name,
            "trial": trial.name,
            "environment": self.session_id,
        }

    def _limits(self, host: dict[str, Any]) -> dict[str, float]:
        cpus, megabytes = self._effective_cpus, self._effective_memory_mb
        stated = {"cpus": cpus, "memory_bytes": megabytes and megabytes << 20}
        limits = {name: value for name, value in stated.items() if value}
        if not limits or host["limits_supported"]:
            return limits
        problem = f"isoexec cannot enforce the limits of {self.environment_name}"
        cause = _why_not(host, "limits_supported")
        if ResourceMode.LIMIT in (self._resource_mode("cpu"), self._resource_mode("memory")):
            raise UnsupportedTaskError(f"{problem}, as `--cpus limit` or `--memory limit` demands: {cause}")
        self.logger.warning("%s, so it runs without them: %s", problem, cause)
        return {}

    async def _image(self, client: AsyncClient, force_build: bool) -> SessionOptions:
        directory, prebuilt = self.environment_dir, self.task_env_config.docker_image
        if should_use_prebuilt_docker_image(directory, docker_image=prebuilt, force_build=force_build):
            return {"image": cast(str, prebuilt)}
        # With no name, the image is the store's to evict, and no trial has to remove it.
        return {"image": (await client.images.build(directory)).name, "pull": "never"}

    async def stop(self, delete: bool) -> None:
        """The session ends either way, as a container does. A built image stays, as part of the cache."""
        container, self._container = self._container, None
        try:
            async with self._cleanup:
                if container and not self._loss:
                    await self._rescue_test_output(container)
        except IsoexecError as error:
            # A trial that has its reward must not fail here, and the idle timeout will end the session.
            self.logger.warning("isoexec could not clean up after %s: %s", self.session_id, error)

    async def _rescue_test_output(self, container: Container) -> None:
        """Harbor fetches nothing after a verifier's timeout. Other files there could pass for a reward."""
        wanted = self.trial_paths.test_stdout_path
        if wanted.parent.is_dir() and not wanted.exists():
            with suppress(IsoexecError, RuntimeError):
                await container.download_file(f"/logs/verifier/{wanted.name}", wanted)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        options: RunOptions = {"argv": ["bash", "-c", command], "envs": self._merge_env(env) or {}}
        if cwd := cwd or self.task_env_config.workdir:
            options["cwd"] = cwd
        if (user := self._resolve_user(user)) not in (None, ""):
            options["user"] = str(user)
        callback = self._output_callback()
        with self._running() as container:
            try:
                code, output = await container.run(
                    wait=timeout_sec or None,
                    on_line=(lambda line: callback(line, "stdout")) if callback else None,
                    **options,
                )
            except TimeoutError:
                # Harbor would take a `TimeoutError` for the end of the agent's own time.
                raise RuntimeError(f"Command timed out after {timeout_sec} seconds") from None
            except InvalidRequest as error:
                if not error.message.startswith("user"):
                    raise
                code, output = _CANNOT_START, f"{error.message}\n"
        return ExecResult(stdout=output or None, return_code=code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        with self._running() as container:
            await container.upload_file(Path(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        with self._running() as container:
            await container.upload_directory(Path(source_dir), target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        with self._running() as container:
            await container.download_file(source_path, Path(target_path))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        with self._running() as container:
            if left_out := await container.download_directory(source_dir, Path(target_dir)):
                self.logger.debug("isoexec left out FIFOs and links that lead outside: %s", left_out)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        with self._running() as container:
            await container.session.allow(_allowed(network_policy))

    @contextmanager
    def _running(self) -> Iterator[Container]:
        if self._container is None:
            raise RuntimeError(f"the environment {self.session_id} is not running")
        # An agent may swallow the first error, and a grade would then measure the outage.
        if self._loss:
            raise RuntimeRequestError(f"an earlier request to isoexec was lost: {self._loss}")
        with self._errors_for_harbor():
            yield self._container

    @contextmanager
    def _errors_for_harbor(self) -> Iterator[None]:
        """Agents catch the `RuntimeError` of Docker's environment, and jobs go by an error's name."""
        try:
            yield
        except (BuildFailed, ImageNotFound) as error:
            raise SandboxBuildFailedError(f"isoexec: {error}") from error
        except (ConnectionLost, SessionNotFound) as error:
            self._loss = error
            raise RuntimeRequestError(f"isoexec: {error}") from error
        except IsoexecError as error:
            raise RuntimeError(f"isoexec: {error}") from error


def _allowed(policy: NetworkPolicy) -> list[str]:
    """Each policy is a list, so that a phase can change to any other. That of `no-network` is empty."""
    if policy.network_mode == NetworkMode.PUBLIC:
        return ["*"]
    return [host for host in policy.allowed_hosts if not _is_loopback(host)]


def _is_loopback(host: str) -> bool:
    """A session always reaches its own loopback, and the gateway refuses an entry for it."""
    try:
        return ipaddress.ip_network(host).is_loopback
    except ValueError:
        return host == "localhost"


def _why_not(host: dict[str, Any], feature: str) -> object:
    return host["unavailable"].get(feature.removesuffix("_supported")) or host.get("message")
