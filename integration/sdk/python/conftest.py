"""A gateway of the tests' own, and the released SDK's two adapters pointed at it."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path
from typing import Any

import pytest
from opensandbox.adapters.isolated_adapter import IsolatedSessionsAdapter
from opensandbox.config import ConnectionConfig
from opensandbox.config.connection_sync import ConnectionConfigSync
from opensandbox.models.isolated import CreateIsolatedSessionRequest
from opensandbox.models.sandboxes import SandboxEndpoint
from opensandbox.sync.adapters.isolated_adapter import IsolatedSessionsAdapterSync

from gateway_process import HEADERS, Gateway


class Blocking:
    """Drives an object of the async SDK to completion, so that one test serves both adapters."""

    def __init__(self, target: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._target = target
        self._loop = loop

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if callable(member):
            return lambda *args, **kwargs: self._settle(member(*args, **kwargs))
        return self._settle(member)

    def _settle(self, value: Any) -> Any:
        if inspect.isawaitable(value):
            return self._settle(self._loop.run_until_complete(value))
        if isinstance(value, AsyncIterator):
            return self._settle(self._collect(value))
        if isinstance(value, AbstractAsyncContextManager):
            return self._enter(value)
        if type(value).__module__.startswith("opensandbox.adapters."):
            return Blocking(value, self._loop)
        return value

    @staticmethod
    async def _collect(items: AsyncIterator[Any]) -> list[Any]:
        return [item async for item in items]

    @contextmanager
    def _enter(self, manager: AbstractAsyncContextManager[Any]) -> Iterator[Any]:
        entered = self._settle(manager.__aenter__())
        try:
            yield entered
        finally:
            self._settle(manager.__aexit__(None, None, None))


@pytest.fixture(scope="session")
def shared_gateway(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Gateway]:
    writable = f"--isolation-allowed-writable={tmp_path_factory.getbasetemp()}"
    environment = {"PLAIN": "plain", "DEMO_TOKEN": "secret"}
    with Gateway(tmp_path_factory.mktemp("gateway"), writable, environment=environment) as gateway:
        yield gateway


@pytest.fixture
def endpoint(shared_gateway: Gateway) -> Iterator[SandboxEndpoint]:
    yield SandboxEndpoint(endpoint=shared_gateway.address, headers=HEADERS)
    shared_gateway.delete_sessions()


@pytest.fixture(params=["sync", "async"])
def isolation(request: pytest.FixtureRequest, endpoint: SandboxEndpoint) -> Iterator[Any]:
    if request.param == "sync":
        sync_config = ConnectionConfigSync().with_transport_if_missing()
        yield IsolatedSessionsAdapterSync(sync_config, endpoint)
        sync_config.close_transport_if_owned()
        return
    config = ConnectionConfig().with_transport_if_missing()
    with asyncio.Runner() as runner:
        yield Blocking(IsolatedSessionsAdapter(config, endpoint), runner.get_loop())
        runner.run(config.close_transport_if_owned())


@pytest.fixture
def workspace(tmp_path: Path) -> Path:
    path = tmp_path / "workspace"
    (path / "docs").mkdir(parents=True)
    (path / "docs/guide.md").write_text("one\ntwo\nthree\n")
    return path


@pytest.fixture
def create(isolation: Any, workspace: Path) -> Callable[..., Any]:
    """Creates a session over `workspace`, with more fields of the request."""

    def create_session(mode: str | None = None, **fields: Any) -> Any:
        body = {"workspace": {"path": str(workspace), "mode": mode}, **fields}
        return isolation.create(CreateIsolatedSessionRequest.model_validate(body))

    return create_session
