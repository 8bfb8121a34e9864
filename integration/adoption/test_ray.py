import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from gateway_process import REPOSITORY

# Ray probes the network when it starts, so it gets one with only loopback. The shell stays as PID 1 to reap.
CONFINED = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
CONFINED += ["bash", "-c", 'ip link set lo up && "$@"; exit', "init"]


def test_the_best_diff_comes_home_though_a_gateway_and_an_actor_are_killed(tmp_path):
    # Ray's socket paths would be too long under tmp_path.
    with tempfile.TemporaryDirectory() as ray_directory:
        environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "PYTHONPATH": f"{REPOSITORY}/clients/python/src:{REPOSITORY}/integration/python",
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": ray_directory,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(100 << 20),
            **{name: value for name, value in os.environ.items() if name == "ISOEXEC_BIN"},
        }
        scenario = [sys.executable, Path(__file__).with_name("ray_scenario.py"), tmp_path]
        printed = subprocess.check_output(CONFINED + scenario, env=environment, text=True, timeout=400)

    assert "attempt 3 passed 3 of 3 tests" in printed
    with tarfile.open(tmp_path / "best.tar.gz") as diff:
        assert diff.getnames() == ["slug.py"]
        assert b"re.findall" in diff.extractfile("slug.py").read()
    # The worker that lost its gateway, with attempts 0 and 2, repeated nothing.
    started = json.loads((tmp_path / "started.json").read_text())
    assert started == {"prepare": 3, "0": 1, "2": 1, "1": 2, "3": 2}
    assert list((tmp_path / "state").iterdir()) == []
