//! Why a new session cannot write where it starts.

use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Kind, Result};
use rustix::fs::OFlags;

use crate::plan::Plan;
use crate::rights::Rights;
use crate::sandbox::Sandbox;
use crate::threads::on_thread;
use crate::tree::{self, Root};

/// A warning, if one is due. A session that cannot even enter where it starts is refused, unless its creator
/// `is_lenient`.
pub async fn explain_no_write(
    sandbox: &Sandbox,
    rights: Rights,
    plan: &Plan,
    is_lenient: bool,
) -> Result<Option<String>> {
    let uid = rights.uid;
    let root = Root::open(tree::path_of(&sandbox.root()).as_ref()).cannot("open the session's root")?;
    let start =
        root.follow(plan.start(), OFlags::PATH | OFlags::DIRECTORY).and_then(|found| root.place_of(found));
    let start = start
        .map_err(|error| Kind::Invalid.because(format!("cwd: cannot use {:?}: {error}", plan.start())))?;
    let workspace = plan.served.first().filter(|first| *first.dest == start && !first.is_surrounding);
    let spelt = workspace.map_or(plan.start(), |workspace| &workspace.spelt);
    let Ok(Some(barrier)) = barrier(sandbox, rights, start.clone()).await else {
        let warning = || format!("uid {uid} cannot write the workspace {spelt:?}; see workspace.own");
        return Ok(workspace.is_some_and(|workspace| workspace.is_writable).then(warning));
    };
    let remedy = match workspace {
        Some(_) if barrier == start => "see workspace.own",
        Some(_) => "open that up, or hide it",
        None => "give another cwd or user",
    };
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
