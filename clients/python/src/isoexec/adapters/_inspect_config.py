"""What a task of Inspect may give as the configuration of its sandbox."""

import os
from typing import Any, Self

from inspect_ai._util.error import PrerequisiteError
from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile
from pydantic import BaseModel, model_validator

# A compose file is looked for, and first as with Docker, so that a task is refused and not run without it.
CONFIG_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]
_DEFAULT_IMAGE = "python:3.12-bookworm"


class IsoexecConfig(BaseModel, frozen=True, extra="forbid"):
    """An image or a Dockerfile, and the options of each sample's session."""

    image: str | None = None
    dockerfile: str | None = None
    """Its directory is the build's context."""
    build_args: dict[str, str] = {}
    session: dict[str, Any] = {}
    """Options of `Client.create`, such as `network`, `user`, `envs` and `idle_timeout_seconds`."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.image) == bool(self.dockerfile) or "image" in self.session:
            raise ValueError("give either image or dockerfile, outside session")
        if self.build_args and not self.dockerfile:
            raise ValueError("build_args needs a dockerfile")
        return self

    def __hash__(self) -> int:
        """Inspect keeps configurations in sets, and the dictionaries have no hash."""
        return hash((self.image, self.dockerfile))


def resolve(config: SandboxEnvironmentConfigType | None) -> IsoexecConfig:
    """Spells out a shorthand."""
    match config:
        case IsoexecConfig():
            return config
        case None:
            return resolve(next(filter(os.path.isfile, CONFIG_FILES), _DEFAULT_IMAGE))
        case str() if config.endswith((".yaml", ".yml")):
            refused = f"the compose file {config}"
        case str():
            return IsoexecConfig(dockerfile=config) if is_dockerfile(config) else IsoexecConfig(image=config)
        case ComposeConfig():
            refused = "a ComposeConfig"
        case _:
            refused = f"a {type(config).__name__}"
    raise PrerequisiteError(
        f"The isoexec sandbox cannot use {refused}. Give it an image, a Dockerfile or an IsoexecConfig."
    )
