"""Schemathesis against a live gateway. `test_openapi.py` runs this in a sealed Pod stand-in."""

import json
import os
import random
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hypothesis
import pytest
import requests
import schemathesis
from schemathesis import Case, GenerationMode
from schemathesis.specs.openapi import checks

from gateway_process import HEADERS, REPOSITORY, Gateway

DOCUMENT = json.loads((REPOSITORY / "docs/openapi.json").read_text())
OPERATIONS = [(method.upper(), path) for path, methods in DOCUMENT["paths"].items() for method in methods]
SEED = int(os.environ.get("ISOEXEC_FUZZ_SEED", "13"))
EXAMPLES = int(os.environ.get("ISOEXEC_FUZZ_EXAMPLES", "15"))
CHECKS = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
FILES = ["notes.txt", "docs", "docs/guide.md", "link", "made.txt", "absent/file"]

schemathesis.serializer.alias("application/gzip", "application/octet-stream")


class Api:
    def __init__(self, origin: str, workspaces: Path) -> None:
        self.origin = origin
        self.workspaces = workspaces
        self.http = requests.Session()
        self.http.trust_env = False

    def ask(self, method: str, route: str, body: Any = None) -> requests.Response:
        url = f"{self.origin}/v1/isolated/{route}"
        reply = self.http.request(method, url, json=body, headers=HEADERS, timeout=60)
        assert reply.ok, reply.text
        return reply

    def delete_sessions(self) -> None:
        for session in self.ask("GET", "sessions").json()["sessions"]:
            url = f"{self.origin}/v1/isolated/session/{session['session_id']}?purge=true"
            # A generated idle timeout may have been quicker.
            assert self.http.delete(url, headers=HEADERS).status_code in (200, 404)


class Scene:
    """A live session with files, changes, a checkpoint and runs, for generated requests to act on."""

    def __init__(self, api: Api) -> None:
        self.workspace = api.workspaces / str(uuid.uuid4())
        (self.workspace / "docs").mkdir(parents=True)
        (self.workspace / "docs/guide.md").write_text("one\ntwo\n")
        (self.workspace / "notes.txt").write_text("three\n")
        (self.workspace / "link").symlink_to("notes.txt")
        created = api.ask("POST", "session", {"workspace": {"path": str(self.workspace)}})
        self.session_id = created.json()["session_id"]
        route = f"session/{self.session_id}"
        self.checkpoint_id = api.ask("POST", f"{route}/checkpoints").json()["checkpoint_id"]
        self.durable_run = str(uuid.uuid4())
        api.ask("POST", f"{route}/run", {"code": "echo 4 | tee made.txt", "run_id": self.durable_run})
        reader = {"code": "cat", "background": True, "tty": {"rows": 24, "cols": 80}}
        self.background_run = api.ask("POST", f"{route}/run", reader).json()["run_id"]
        writer = {"code": "seq 100", "background": True}
        self.finished_run = api.ask("POST", f"{route}/run", writer).json()["run_id"]

    def steer(self, case: Case, chance: random.Random) -> None:
        """Swaps most generated ids and paths for real ones, since no generator would guess them."""
        is_create = case.path.endswith("/session")
        real = {
            "session_id": [self.session_id],
            "checkpoint_id": [self.checkpoint_id],
            "run_id": [self.durable_run if case.path.endswith("/events") else self.background_run],
            "workspace": [str(self.workspace)],
            "path": [str(self.workspace)] if is_create else FILES,
            "src": FILES,
        }

        def swap(value: Any, field: str = "") -> Any:
            if isinstance(value, dict):
                return {name: swap(inner, name) for name, inner in value.items()}
            if isinstance(value, list):
                return [swap(inner, field) for inner in value]
            if isinstance(value, str) and field in real and chance.random() < 0.9:
                return chance.choice(real[field])
            return value

        case.path_parameters, case.query = swap(case.path_parameters), swap(case.query)
        case.body = swap(case.body)
        if case.path.endswith("/logs"):
            # The run that never ends would keep a read with `wait` for up to ten minutes.
            case.path_parameters["run_id"] = self.finished_run
        if not isinstance(case.body, dict):
            return
        if is_create and not case.body.get("workspace"):
            case.body["workspace"] = {"path": str(self.workspace)}
        elif case.path.endswith(("/permissions", "/replace", "/directories")):
            case.body = {chance.choice([path, *FILES]): value for path, value in case.body.items()}


@pytest.fixture(scope="module")
def api(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Api]:
    assert os.environ.get("ISOEXEC_TEST_HOST") == "pod", "run test_openapi.py instead"
    assert not any(os.access(path, os.W_OK) for path in ["/", "/tmp", REPOSITORY])
    state, workspaces = map(tmp_path_factory.mktemp, ["state", "workspaces"])
    with Gateway(state, f"--isolation-allowed-workspace={workspaces}", "--max-sessions=32") as gateway:
        yield Api(gateway.url, workspaces)


@pytest.fixture(scope="module")
def schema(api: Api) -> Any:
    loaded = schemathesis.openapi.from_url(f"{api.origin}/v1/isolated/openapi.json", headers=HEADERS)
    # A generated token would only ever be answered with 401.
    loaded.config.generation.update(with_security_parameters=False)
    return loaded


def generate(operation: Any, mode: GenerationMode) -> list[Case]:
    cases: list[Case] = []

    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def collect(case: Case) -> None:
        cases.append(case)

    collect()
    return cases


def test_the_served_document_is_the_checked_in_one(api: Api) -> None:
    assert api.ask("GET", "openapi.json").json() == DOCUMENT, "run `make openapi`"


@pytest.mark.parametrize(("method", "path"), OPERATIONS)
def test_replies_keep_to_the_schema(api: Api, schema: Any, method: str, path: str) -> None:
    operation = schema[path][method]
    cases = generate(operation, GenerationMode.POSITIVE)
    takes_input = DOCUMENT["paths"][path][method.lower()].keys() & {"parameters", "requestBody"}
    if takes_input and ("{" in path or method == "POST"):
        cases += generate(operation, GenerationMode.NEGATIVE)
    api.delete_sessions()
    scene, chance, outcomes = Scene(api), random.Random(SEED), Counter[str]()
    for case in cases:
        scene.steer(case, chance)
        reply = case.call(session=api.http, headers=HEADERS, timeout=60)
        assert reply.status_code != 500, f"{reply.text}\n{case.as_curl_command()}"
        case.validate_response(reply, checks=CHECKS)
        is_success = reply.status_code < 300
        outcomes["success" if is_success else reply.json()["code"]] += 1
        if is_success and (method == "DELETE" or path.endswith(("/fork", "/commit"))):
            api.delete_sessions()
            scene = Scene(api)
    print(dict(outcomes))
    assert outcomes["SESSION_NOT_FOUND"] + outcomes["NOT_FOUND"] < len(cases) / 2, outcomes
