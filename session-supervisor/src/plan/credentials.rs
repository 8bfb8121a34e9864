//! Leaving the daemon's credentials out of the home that a session sees. The session may make its own there.

use std::path::Path;

use isoexec_protocol::Host;
use rustix::fs::OFlags;

use super::{Role, SkeletonEntry, VolumePlan};
use crate::tree::Root;

/// Where common tools keep keys, tokens and passwords.
#[rustfmt::skip]
const CREDENTIALS: [&str; 16] = [
    ".aws", ".azure", ".git-credentials", ".gnupg", ".kube", ".netrc", ".pgpass", ".pypirc", ".ssh", ".vault-token",
    ".cache/huggingface/token", ".cache/huggingface/stored_tokens", ".cargo/credentials.toml", ".config/gcloud",
    ".config/gh", ".docker/config.json",
];

/// Changes only a private volume that has a base, which is a home.
pub fn leave_out(host: &Host, root: &Root, volume: &mut VolumePlan) {
    let (Some(home), Role::Private { skeleton, .. }) = (&volume.base, &mut volume.role) else { return };
    let has_parent = |path: &Path| {
        let parent = home.join(path.parent().unwrap_or(path));
        root.open_link_free(&parent, OFlags::PATH | OFlags::DIRECTORY).is_ok()
    };
    for path in CREDENTIALS.map(Path::new) {
        if !host.shown_secrets.iter().any(|shown| home.join(path).starts_with(shown)) && has_parent(path) {
            skeleton.push(SkeletonEntry::Whiteout { path: path.into() });
        }
    }
}
