"""The package as a user gets it: installed outside the checkout, and seen by a type checker."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]
TYPED_USE = """
from typing import assert_type
import isoexec

def blocking(client: isoexec.Client) -> None:
    with client.create("/w", share_net=False) as session:
        assert_type(session.run("true", timeout_seconds=1), isoexec.RunResult)
        assert_type(session.fork(2), list[isoexec.Session])
        assert_type(client.images.list(), list[isoexec.Image])
        session.run("true", seconds=1)  # type: ignore[call-arg]

async def awaited(client: isoexec.AsyncClient) -> None:
    async with await client.create("/w") as session:
        assert_type(await session.read("file"), bytes)
        assert_type(await session.fork(2), list[isoexec.AsyncSession])
        assert_type(await client.images.pull("name"), isoexec.NamedImage)
        session.checkpoint()  # type: ignore[unused-coroutine]
"""


def python(*arguments, **options):
    subprocess.run([sys.executable, *arguments], check=True, **options)


def wheel(checkout):
    python("-m", "build", "--no-isolation", "--outdir", checkout / "dist", checkout / "clients/python")
    return next(checkout.glob("dist/*.whl"))


def git_url(checkout):
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
    subprocess.run(commit, shell=True, cwd=checkout, check=True)
    return f"git+{checkout.as_uri()}#subdirectory=clients/python"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_package_runs_its_readme(source, gateway, workspace, tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(PROJECT, checkout / "clients/python", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    # httpx and the build backend come from this environment, so that the test needs no network.
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    python("-m", "pip", "install", *offline, "--target", site, source(checkout))
    shutil.rmtree(checkout)
    assert (site / "isoexec/py.typed").exists()
    assert list(site.glob("isoexec-*.dist-info/licenses/LICENSE"))
    (entry_points,) = site.glob("isoexec-*.dist-info/entry_points.txt")
    assert entry_points.read_text().strip() == "[inspect_ai]\nisoexec = isoexec.adapters.inspect"

    (example,) = re.findall(r"```python\n(.*?)```", (PROJECT / "README.md").read_text(), re.DOTALL)
    environment = {
        "PYTHONPATH": site,
        "ISOEXEC_RUNTIME_DIR": gateway.runtime_dir,
        "EXECD_ACCESS_TOKEN": gateway.token,
    }
    printed = subprocess.check_output(
        [sys.executable, "-c", example], cwd=workspace, env=environment, text=True
    )
    assert "text='hello\\n'" in printed
    assert "path='greeting', change='added'" in printed
    assert not (workspace / "greeting").exists()


def test_each_adapter_has_an_extra_with_a_lower_bound():
    extras = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    adapters = (PROJECT / "src/isoexec/adapters").glob("[a-z]*.py")
    assert set(extras) == {adapter.stem.replace("_", "-") for adapter in adapters}
    assert all(">=" in requirement for requirements in extras.values() for requirement in requirements)


def test_importing_the_package_imports_no_adapter_or_framework():
    code = "import sys, isoexec, isoexec.adapters; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PROJECT / "src", text=True).split()
    optional = ("isoexec.adapters.", "deepagents", "harbor", "inspect_ai", "minisweagent", "pydantic")
    assert "isoexec.client" in loaded
    assert [module for module in loaded if module.startswith(optional)] == []


def test_a_type_checker_tells_the_flavours_apart(tmp_path):
    python(
        "-m",
        "mypy",
        "--strict",
        "-c",
        TYPED_USE,
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": PROJECT / "src"},
    )
