//! `kcr_ray_io` is generated from KubeRay's CRD. Its types refuse a missing field or one of the wrong type, and
//! drop an unknown one, so a manifest that comes back from them unchanged has none of these.

use kcr_ray_io::v1::rayclusters::RayCluster;
use serde_json::Value;

const MANIFEST: &str = include_str!("../../../deploy/kubernetes/raycluster.yaml");

fn meets_the_crd(manifest: &str) -> Result<(), String> {
    let written: Value = yaml_serde::from_str(manifest).unwrap();
    let cluster: RayCluster = serde_json::from_value(written.clone()).map_err(|error| error.to_string())?;
    let kept = serde_json::to_value(cluster).unwrap();
    if kept == written { Ok(()) } else { Err(format!("only this was kept: {kept}")) }
}

#[test]
fn the_manifest_meets_the_crd() {
    assert_eq!(meets_the_crd(MANIFEST), Ok(()));
}

#[test]
fn mistakes_are_noticed() {
    let mistakes = [
        ("ray.io/v1", "ray.io/v2"),
        ("minReplicas", "minReplica"),
        ("replicas: 2", "replicas: two"),
        ("groupName", "name"),
    ];
    for (right, wrong) in mistakes {
        assert!(meets_the_crd(&MANIFEST.replace(right, wrong)).is_err(), "{wrong}");
    }
}
