"""No cluster runs the manifests here. They meet Kubernetes' schemas, and their commands the Pod stand-in."""

import re
import shlex
import subprocess
import tomllib

import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from gateway_process import EXECUTABLE, REPOSITORY, TOKEN

DEPLOY = REPOSITORY / "deploy"
SERVICE, STATEFUL_SET = yaml.safe_load_all((DEPLOY / "kubernetes/isoexec.yaml").read_text())
RAY_CLUSTER = yaml.safe_load((DEPLOY / "kubernetes/raycluster.yaml").read_text())
RAY = RAY_CLUSTER["spec"]
GATEWAY, HEAD, WORKER = (
    group["template"]["spec"]
    for group in (STATEFUL_SET["spec"], RAY["headGroupSpec"], *RAY["workerGroupSpecs"])
)


def pod(spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_resources_meet_the_strict_schemas(version):
    for resource in (SERVICE, STATEFUL_SET, pod(HEAD), pod(WORKER)):
        assert kubernetes_validate.validate(resource, version, strict=True) == version
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pod({**WORKER, "misspelt": True}), version, strict=True)


def test_ray_reads_the_cluster_as_it_is_meant():
    applied = {**RAY_CLUSTER, "metadata": {**RAY_CLUSTER["metadata"], "namespace": "default"}}
    groups = _derive_autoscaling_config_from_ray_cr(applied)["available_node_types"]
    sizes = {name: (group["max_workers"], group["resources"]["CPU"]) for name, group in groups.items()}
    assert sizes == {"headgroup": (0, 0), "rollouts": (2, 4)}


def test_ray_workers_have_the_rights_and_volumes_of_the_gateway():
    (worker,), (gateway,) = WORKER["containers"], GATEWAY["containers"]
    assert worker["securityContext"] == gateway["securityContext"]
    assert all(mount in gateway["volumeMounts"] for mount in worker["volumeMounts"])
    for spec in (WORKER, GATEWAY):
        containers = spec["initContainers"] + spec["containers"]
        mounted = {mount["name"] for container in containers for mount in container["volumeMounts"]}
        assert mounted == {volume["name"] for volume in spec["volumes"]}


def gibibytes(quantity):
    assert quantity.endswith("Gi")
    return int(quantity.removesuffix("Gi"))


def default_of(flag):
    """The default as the manual gives it."""
    manual = (REPOSITORY / "docs/configuration.md").read_text()
    return int(re.findall(rf"^\| `{flag}\b.*\| (\d+)(?: GiB)? \|$", manual, re.MULTILINE)[0])


def most_sessions(container):
    if "command" in container:
        given = re.findall(r"--max-sessions=(\d+)", " ".join(container["command"]))
    else:
        given = [entry["value"] for entry in container["env"] if entry["name"] == "ISOEXEC_MAX_SESSIONS"]
    return int(given[0]) if given else default_of("--max-sessions")


@pytest.mark.parametrize("spec", [GATEWAY, WORKER], ids=["gateway", "worker"])
def test_sessions_within_their_limits_cannot_get_the_pod_evicted(spec):
    (container,) = spec["containers"]
    requests, limits = (container["resources"][kind] for kind in ("requests", "limits"))
    volumes = {volume["name"]: volume["emptyDir"] for volume in spec["volumes"]}
    sessions = most_sessions(container)
    # The workspace, and the private directories.
    each = 2 * default_of("--isolation-upper-max-bytes")
    assert "sizeLimit" not in volumes["state"]
    assert "ephemeral-storage" not in limits
    assert gibibytes(requests["ephemeral-storage"]) >= each

    # The sessions' bound follows the limit, and a node takes back only what is above the request.
    assert requests["memory"] == limits["memory"]
    assert all("medium" not in volume for volume in volumes.values())
    # An idle session takes under 1 MiB, and as much again is allowed for the kernel.
    assert sessions * 2 <= gibibytes(limits["memory"]) * 1024 / 4


def test_the_service_leaves_the_machine_memory_and_pids():
    unit = (DEPLOY / "package/isoexec.service").read_text()
    assert "--property=Delegate=yes" in unit
    for limit in ("MemoryMax", "TasksMax"):
        assert int(re.findall(rf"--property={limit}=(\d+)%% ", unit)[0]) < 100


def test_root_sessions_can_have_dockers_rights():
    (container,) = GATEWAY["containers"]
    granted = set(container["securityContext"]["capabilities"]["add"])
    assert granted >= {"AUDIT_WRITE", "NET_BIND_SERVICE", "NET_RAW", "SETFCAP", "SETPCAP", "SYS_CHROOT"}


def test_versions_agree():
    ours = tomllib.loads((REPOSITORY / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    text = "".join(path.read_text() for path in [DEPLOY / "Dockerfile", *DEPLOY.glob("kubernetes/*.yaml")])
    assert set(re.findall(r"isoexec(?:-ray)?:([\d.]+)", text)) == {ours}
    assert f"rayproject/ray:{RAY['rayVersion']}-" in text
    assert f"ray=={RAY['rayVersion']}\n" in (DEPLOY / "ray/requirements.txt").read_text()


def test_the_commands_of_the_pod_work_in_the_stand_in():
    (install,), (container,) = GATEWAY["initContainers"], GATEWAY["containers"]
    capabilities = container["securityContext"]["capabilities"]
    assert capabilities["drop"] == ["ALL"]
    granted = ",".join(["-all", *(f"+{name.lower()}" for name in capabilities["add"])])
    volumes = [
        f"mkdir $TMPDIR/{mount['name']}; mount --bind --mkdir $TMPDIR/{mount['name']} {mount['mountPath']}"
        for mount in container["volumeMounts"]
    ]
    api = f"http://127.0.0.1:{SERVICE['spec']['ports'][0]['port']}/v1/isolated"
    curl = f"curl -fsS --noproxy '*' -H 'X-EXECD-ACCESS-TOKEN: {TOKEN}' --retry 6 --retry-connrefused"
    executable = container["command"][0]
    steps = [
        shlex.join([*install["command"][:1], str(EXECUTABLE), *install["command"][2:]]),
        f"{container['env'][0]['name']}={TOKEN} {shlex.join(container['command'])} >&2 &",
        shlex.join(container["startupProbe"]["exec"]["command"]) + " >&2",
        f"""id=$({curl} {api}/session -d '{{"workspace": {{"path": "/workspace"}}}}' | cut -d'"' -f4)""",
        f"{executable} exec $id -- 'echo isolated | tee file'",
        "ls /workspace",
    ]
    start = shlex.join(["setpriv", f"--bounding-set={granted}", "bash", "-euc", "\n".join(steps)])
    command = [REPOSITORY / "integration/hosts/pod.sh", "bash", "-euc", "\n".join([*volumes, start])]
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=120) == "isolated\n"
