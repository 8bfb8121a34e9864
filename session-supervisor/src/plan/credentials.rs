//! Leaving the daemon's credentials out of the home that a session sees. The session may make its own there.

use std::path::Path;

use isoexec_protocol::Host;
use rustix::fs::OFlags;

use super::{Role, SkeletonEntry, VolumePlan};
use crate::tree::{Meta, Root};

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
    let directory = |path: &Path| {
        let meta = root
            .open_link_free(&home.join(path), OFlags::PATH | OFlags::DIRECTORY)
            .and_then(Meta::of)
            .ok()?;
        Some(SkeletonEntry::Directory { path: path.into(), mode: meta.mode, owner: (meta.uid, meta.gid) })
    };
    for path in CREDENTIALS.map(Path::new) {
        if host.shown_secrets.iter().any(|shown| home.join(path).starts_with(shown)) {
            continue;
        }
        let parents = path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty());
        let Some(parents) = parents.map(directory).collect::<Option<Vec<_>>>() else { continue };
        for parent in parents.into_iter().rev() {
            if !skeleton.contains(&parent) {
                skeleton.push(parent);
            }
        }
        skeleton.push(SkeletonEntry::Whiteout { path: path.into() });
    }
}
