//! What the gateway says about itself.

use std::collections::BTreeMap;
use std::path::PathBuf;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use super::Shared;
use super::spec::DEFAULT_RETAIN_SECONDS;
use super::wire::Json;
use crate::probe::Feature;

/// What this host can do. Every flag comes from a real session made at start-up.
#[derive(Serialize, ToSchema)]
pub struct Capabilities {
    available: bool,
    /// Why isolation is unavailable, and how to mend it.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
    isolator: &'static str,
    /// The isolator's.
    version: &'static str,
    isoexec_version: &'static str,
    profiles: Vec<&'static str>,
    /// Empty allows any.
    allowed_workspaces: Vec<String>,
    allowed_extra_writable_prefixes: Vec<String>,
    allowed_devices: Vec<String>,
    seccomp_profile_sha256: String,
    persist: PersistCapability,
    setpriv_available: bool,
    userns_available: bool,
    /// Whether that `uid_mode` also works with `share_net: false`.
    setpriv_net_available: bool,
    userns_net_available: bool,
    share_net_overridable: bool,
    /// Whether `network.mode` can be `private`.
    private_network_supported: bool,
    overlay_supported: bool,
    diff_supported: bool,
    /// Whether `changes` and `diff` take `since`, and `diff` takes `format=patch`.
    patch_supported: bool,
    commit_supported: bool,
    checkpoint_supported: bool,
    own_supported: bool,
    limits_supported: bool,
    /// Whether there is a store of images. It lies in the upper root, so `unavailable.persist` says why not.
    images_supported: bool,
    /// Whether a session can be saved as an image.
    snapshot_supported: bool,
    /// Whether images can be built from Dockerfiles.
    build_supported: bool,
    /// Whether `/` can be an overlay.
    writable_root_supported: bool,
    /// Whether runs take `fresh`, `argv` and `user`.
    fresh_runs_supported: bool,
    /// Whether `files/archive` is served.
    files_archive_supported: bool,
    /// Each missing feature's cause and remedy.
    unavailable: BTreeMap<String, String>,
}

#[derive(Serialize, ToSchema)]
struct PersistCapability {
    available: bool,
    max_size_bytes_default: u64,
    max_size_bytes_limit: u64,
    retain_seconds_default: u64,
}

/// Say what this host can do
#[utoipa::path(get, path = "/capabilities", responses((status = 200, body = Capabilities)))]
pub async fn capabilities(State(api): Shared) -> Json<Capabilities> {
    let findings = &api.findings;
    let host = &api.findings.host;
    let texts = |paths: &[PathBuf]| paths.iter().map(|path| path.to_string_lossy().into_owned()).collect();
    let ((isolator, version), overlay) = (findings.isolator(), findings.has(Feature::Overlay));
    let lack = |feature: Feature| Some((feature.name().to_owned(), findings.lack(feature)?.clone()));
    Json(Capabilities {
        available: findings.has(Feature::Isolation),
        message: findings.lack(Feature::Isolation).cloned(),
        isolator,
        version,
        isoexec_version: env!("CARGO_PKG_VERSION"),
        profiles: vec!["strict", "balanced"],
        allowed_workspaces: texts(&host.allowed_workspaces),
        allowed_extra_writable_prefixes: texts(&host.allowed_writable),
        allowed_devices: texts(&host.allowed_devices),
        seccomp_profile_sha256: findings.seccomp_digest.clone(),
        persist: PersistCapability {
            available: findings.has(Feature::Persist),
            max_size_bytes_default: api.defaults.persist_bytes(),
            max_size_bytes_limit: host.upper_max_bytes,
            retain_seconds_default: DEFAULT_RETAIN_SECONDS,
        },
        setpriv_available: findings.has(Feature::Setpriv),
        userns_available: findings.has(Feature::Userns),
        setpriv_net_available: findings.has(Feature::Setpriv) && findings.has(Feature::OwnNetwork),
        userns_net_available: findings.has(Feature::Userns) && findings.has(Feature::OwnNetwork),
        share_net_overridable: findings.has(Feature::OwnNetwork),
        private_network_supported: findings.has(Feature::PrivateNetwork),
        overlay_supported: overlay,
        diff_supported: overlay,
        patch_supported: overlay,
        commit_supported: overlay,
        checkpoint_supported: overlay,
        own_supported: findings.has(Feature::Own),
        limits_supported: findings.has(Feature::Limits),
        images_supported: findings.has(Feature::Persist),
        snapshot_supported: findings.has(Feature::Persist),
        build_supported: findings.has(Feature::Persist),
        writable_root_supported: overlay,
        fresh_runs_supported: findings.has(Feature::Isolation),
        files_archive_supported: findings.has(Feature::Isolation),
        unavailable: Feature::ALL.into_iter().filter_map(lack).collect(),
    })
}

/// Prometheus metrics
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String, content_type = "application/openmetrics-text")))]
pub async fn metrics(State(api): Shared) -> impl IntoResponse {
    if let Err(failure) = api.images.measure() {
        tracing::warn!(error = failure.message, "cannot measure the store of images");
    }
    if let Err(error) = api.metrics.read_refusals(&api.sessions.runtime_dir) {
        tracing::warn!(%error, "cannot read the counts of refusals");
    }
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        api.metrics.encode(),
    )
}

/// This document
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, body = Object)))]
pub async fn openapi() -> impl IntoResponse {
    super::wire::json_response(super::openapi::document().into())
}
