"""One gateway with Debian in its store, which the frameworks find as they would a user's."""

import os

import pytest

import isoexec
from gateway_process import REPOSITORY, Gateway

# Frameworks read these when they are imported.
os.environ.update(
    HARBOR_TELEMETRY="0",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
)

DOCKERFILE = """
FROM debian:12
RUN --mount=target=/packages \\
    rm -f /etc/apt/sources.list /etc/apt/sources.list.d/* \\
    && echo force-unsafe-io >/etc/dpkg/dpkg.cfg.d/speed \\
    && echo 'deb [trusted=yes] copy:/packages ./' >/etc/apt/sources.list \\
    && apt-get update -qq \\
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends python3
"""


@pytest.fixture(scope="session")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway")) as started, pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISOEXEC_RUNTIME_DIR", str(started.runtime_dir))
        patch.setenv("EXECD_ACCESS_TOKEN", started.token)
        patch.delenv("ISOEXEC_URL", raising=False)
        yield started


@pytest.fixture(scope="session")
def client(gateway):
    with isoexec.Client() as connected:
        yield connected


@pytest.fixture(scope="session")
def debian(client):
    """The name of a bare Debian 12."""
    return client.images.import_(REPOSITORY / "target/debian/root.tar", "debian:12").name


@pytest.fixture(scope="session")
def debian_with_python(client, debian, tmp_path_factory):
    dockerfile = tmp_path_factory.mktemp("python") / "Dockerfile"
    dockerfile.write_text(DOCKERFILE)
    packages = REPOSITORY / "target/debian/packages"
    return client.images.build(packages, "debian-python:12", dockerfile=dockerfile).name
