//! Why a new session cannot write where it starts.

use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Kind, Result};
use rustix::fs::OFlags;

use crate::plan::ServedMount;
use crate::rights::Rights;
use crate::sandbox::Sandbox;
use crate::threads::on_thread;
use crate::tree;

/// A warning, if one is due. A session that cannot even enter `workspace` is refused, unless its creator `is_lenient`.
pub async fn explain_no_write(
    sandbox: &Sandbox,
    rights: Rights,
    workspace: &ServedMount,
    is_lenient: bool,
) -> Result<Option<String>> {
    let ServedMount { dest, spelt, is_writable, .. } = workspace;
    let uid = rights.uid;
    let Ok(Some(barrier)) = barrier(sandbox, rights, dest.0.clone()).await else {
        return Ok(
            is_writable.then(|| format!("uid {uid} cannot write the workspace {spelt:?}; see workspace.own"))
        );
    };
    let remedy = if barrier == dest.0 { "see workspace.own" } else { "open that up, or hide it" };
    let why = format!("uid {uid} cannot enter {barrier:?} to work in {spelt:?}; {remedy}");
    if is_lenient { Ok(Some(why)) } else { Err(Kind::Invalid.because(why)) }
}

/// The outermost directory on the way to `workspace`, or that itself, which the session may not enter.
async fn barrier(sandbox: &Sandbox, rights: Rights, workspace: PathBuf) -> Result<Option<PathBuf>> {
    let root = sandbox.root();
    on_thread(move || {
        rights.assume_for_files().cannot("take on the session's rights")?;
        let is_shut = |directory: &&Path| {
            tree::open(&root, tree::relative(directory).join("."), OFlags::PATH)
                .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
        };
        Ok(workspace.ancestors().take_while(is_shut).last().map(Path::to_owned))
    })
    .await
}
