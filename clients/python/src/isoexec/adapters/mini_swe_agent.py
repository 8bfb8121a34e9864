"""An environment for mini-swe-agent. As a program, this module is its SWE-bench batch runner on isoexec."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

from minisweagent import Environment
from minisweagent.environments.docker import DockerEnvironment, DockerEnvironmentConfig
from pydantic import Field, field_validator

from ..client import Client
from ..errors import InvalidRequest, IsoexecError
from ..models import RunStatus
from ._entrypoint import entrypoint_argv
from ._sessions import overridden_options

_ENVIRONMENT_CLASS = "isoexec.adapters.mini_swe_agent.IsoexecEnvironment"
_LONGEST_WAIT_SECONDS = 600
# A session has room for 64 background runs.
_MOST_LEFT_RUNNING = 60


class IsoexecEnvironmentConfig(DockerEnvironmentConfig):
    """The fields of the Docker environment, so that its configuration files serve unchanged."""

    session: dict[str, Any] = Field(default_factory=dict)
    """Options of `Client.create`, such as `network`, `user`, `limits` and `idle_timeout_seconds`."""

    @field_validator("run_args")
    @classmethod
    def _refuse_docker_flags(cls, flags: list[str]) -> list[str]:
        """To pass over a flag such as `--network=none` would change the task."""
        if unknown := [flag for flag in flags if flag != "--rm"]:
            raise ValueError(f"isoexec takes no flags of Docker; put what {unknown} means under `session`")
        return flags


class IsoexecEnvironment(DockerEnvironment):
    """A session in place of the container. Submitting and the trajectory's record are inherited."""

    config: IsoexecEnvironmentConfig

    def __init__(self, *, config_class: type = IsoexecEnvironmentConfig, **kwargs: Any) -> None:
        self._owned = ExitStack()
        self._timed_out: list[str] = []
        super().__init__(config_class=config_class, **kwargs)

    def _start_container(self) -> None:
        config = self.config
        chosen = {"cwd": config.cwd, **config.session, "image": config.image}
        with ExitStack() as owned:
            client = owned.enter_context(Client())
            options = overridden_options("mini-swe-agent", {}, chosen)
            self.session = owned.enter_context(client.create(**options))
            if "entrypoint" not in options and (argv := entrypoint_argv(client.images.get(config.image))):
                self.session.start(argv=argv)
            self._owned = owned.pop_all()
        self.logger.info("Started isoexec session %s on %s", self.session.id, config.image)
        for warning in self.session.warnings:
            self.logger.warning(warning)

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        """Raises if the session or the gateway is gone, so that the instance ends as an error."""
        config = self.config
        argv = [*config.interpreter, action.get("command", "")]
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        seconds = timeout or config.timeout
        try:
            run_id = self.session.start(argv=argv, cwd=cwd or config.cwd, envs=forwarded | config.env)
        except InvalidRequest as error:
            # The model wrote the command, so it is the one to hear that it holds a NUL.
            return _failure(ValueError(error.message))
        status, text, lost_bytes = self._follow(run_id, seconds)
        if status.state != "finished":
            self._leave_running(run_id)
            return _failure(subprocess.TimeoutExpired(argv, seconds), text)
        if status.reason in ("session_ended", "upper_limit"):
            raise IsoexecError(f"the session {self.session.id} is not running ({status.reason})")
        if lost_bytes:
            # A part of a patch must not be submitted as the whole.
            return _failure(IsoexecError(f"{lost_bytes} bytes of the output were dropped"), text)
        # The Docker environment reads its pipe in text mode, which makes every line ending a line feed.
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        output = {"output": text, "returncode": status.exit_code, "exception_info": ""}
        self._check_finished(output)
        return output

    def _follow(self, run_id: str, seconds: float) -> tuple[RunStatus, str, int]:
        """A run's status, output and count of lost bytes, at its end or after `seconds`."""
        deadline = time.monotonic() + seconds
        printed, cursor, lost_bytes = bytearray(), 0, 0
        while True:
            left = max(0, deadline - time.monotonic())
            # The status comes first, so that the log of a run that it calls finished is complete.
            status = self.session.status(run_id)
            log = self.session.logs(run_id, cursor, wait=min(left, _LONGEST_WAIT_SECONDS))
            printed += log.data
            cursor, lost_bytes = log.cursor, lost_bytes + log.skipped
            if not (log.data if status.state == "finished" else left):
                return status, printed.decode(errors="replace"), lost_bytes

    def _leave_running(self, run_id: str) -> None:
        """As with Docker, a slow install that has timed out goes on, and later commands find its result."""
        self._timed_out.append(run_id)
        if len(self._timed_out) > _MOST_LEFT_RUNNING:
            self.session.interrupt(self._timed_out.pop(0))

    def cleanup(self) -> None:
        """Deletes the session. If the gateway is out of reach, the idle timeout does."""
        with suppress(IsoexecError):
            self._owned.close()


def _failure(error: Exception, output: str = "") -> dict[str, Any]:
    extra = {"exception_type": type(error).__name__, "exception": str(error)}
    return {"output": output, "returncode": -1, "exception_info": str(error), "extra": extra}


def main() -> None:
    """Runs `mini-extra swebench`, which by itself names an instance's image only to its own environments."""
    from minisweagent.run.benchmarks import swebench

    stock_environment = swebench.get_sb_environment

    def environment(config: dict[str, Any], instance: dict[str, Any]) -> Environment:
        fields = {**config.get("environment", {}), "image": swebench.get_swebench_docker_image_name(instance)}
        if fields.get("environment_class", "docker") == "docker":
            fields["environment_class"] = _ENVIRONMENT_CLASS
        session = fields.get("session", {})
        labels = {"instance": instance["instance_id"], **session.get("labels", {})}
        fields["session"] = {**session, "labels": labels}
        return stock_environment({**config, "environment": fields}, instance)

    if "--help" not in sys.argv:
        _require_gateway()
    swebench.get_sb_environment = environment
    swebench.app()


def _require_gateway() -> None:
    """Without one, the runner would record an empty patch for every instance, and skip them all next time."""
    try:
        with Client() as client:
            client.capabilities()
    except IsoexecError as error:
        sys.exit(f"isoexec: {error}")


if __name__ == "__main__":
    main()
