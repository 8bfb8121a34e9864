"""Every test that takes `client` or `connect` runs once with each flavour, against the real executable."""

import asyncio
import inspect
from contextlib import ExitStack

import pytest

import isoexec

pytest_plugins = ["gateway_process"]


class Driven:
    """Presents an object of the async client as a blocking one."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        member = getattr(self._target, name)
        return (
            (lambda *args, **kwargs: self._settle(member(*args, **kwargs)))
            if callable(member)
            else self._settle(member)
        )

    def __enter__(self):
        return self._settle(self._target.__aenter__())

    def __exit__(self, *error):
        return self._settle(self._target.__aexit__(*error))

    def _settle(self, value):
        if inspect.iscoroutine(value):
            value = self._runner.run(value)
        if isinstance(value, list):
            return [self._settle(item) for item in value]
        is_async = isinstance(value, isoexec.AsyncClient | isoexec.AsyncSession | isoexec.AsyncImages)
        return Driven(value, self._runner) if is_async else value


@pytest.fixture(params=["sync", "async"])
def connect(request, gateway):
    with asyncio.Runner() as runner, ExitStack() as clients:

        def connect(url=gateway.url, token=gateway.token, **options):
            if request.param == "sync":
                return clients.enter_context(isoexec.Client(url, token, **options))
            return clients.enter_context(Driven(isoexec.AsyncClient(url, token, **options), runner))

        yield connect


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def workspace(tmp_path):
    path = tmp_path / "workspace"
    path.mkdir()
    (path / "kept").write_text("original\n")
    return path


@pytest.fixture
def session(client, workspace):
    return client.create(workspace)
