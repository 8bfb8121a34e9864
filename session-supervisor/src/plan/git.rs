//! Workspaces whose git data lies elsewhere, as that of a linked worktree or a submodule does.
//!
//! Whoever wrote the workspace chose where its `.git` leads. So that place is only named, and never mounted unasked.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use isoexec_protocol::Host;
use rustix::fs::OFlags;

use super::{Access, Plan};
use crate::tree::{self, Meta, Root};

/// Room for any path.
const MAX_POINTER_BYTES: u64 = 8192;

/// A warning for each directory that git must write for a workspace of `plan`, and cannot.
pub fn warnings(host: &Host, root: &Root, plan: &Plan) -> Vec<String> {
    let mut warnings = Vec::new();
    // The workspaces come first.
    for workspace in plan
        .served
        .iter()
        .take(plan.spec.workspaces.len())
        .filter(|mount| mount.is_writable && !mount.is_surrounding)
    {
        for directory in data_of(root, &workspace.dest).unwrap_or_default() {
            let mut masked = host.state.iter().chain(plan.hidden.iter().map(|path| &path.0));
            if !is_writable(root, plan, &directory) && !masked.any(|path| directory.starts_with(path)) {
                warnings.push(format!(
                    "{:?} keeps its git data in {directory:?}; list that in overlays for git to write there",
                    workspace.spelt
                ));
            }
        }
    }
    warnings
}

/// The directories of the repository at `workspace`, unless that is its own `.git` or there is none.
fn data_of(root: &Root, workspace: &Path) -> Option<Vec<PathBuf>> {
    let entry = workspace.join(".git");
    if root.follow(&entry, OFlags::PATH | OFlags::NOFOLLOW).and_then(Meta::of).ok()?.is_dir() {
        return None;
    }
    let own = follow_pointer(root, workspace, ".git", b"gitdir: ").or_else(|| root.real(&entry))?;
    let common = follow_pointer(root, &own, "commondir", b"").unwrap_or_else(|| own.clone());
    root.real(own.join("HEAD")).and(root.real(common.join("objects")))?;
    Some(if own.starts_with(&common) { vec![common] } else { vec![common, own] })
}

/// The place that the file `name` in `directory` names after `prefix`, free of links.
fn follow_pointer(root: &Root, directory: &Path, name: &str, prefix: &[u8]) -> Option<PathBuf> {
    // Only a plain file is opened, since opening a device or a pipe has effects.
    let file = root.follow(directory.join(name), OFlags::PATH).ok()?;
    Meta::of(&file).ok().filter(Meta::is_file)?;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = rustix::fs::open(tree::path_of(&file), flags, rustix::fs::Mode::empty()).ok()?;
    let mut text = Vec::new();
    File::from(file).take(MAX_POINTER_BYTES).read_to_end(&mut text).ok()?;
    let end = text.iter().rposition(|byte| !b"\r\n".contains(byte))?;
    root.real(directory.join(OsStr::from_bytes(text[..=end].strip_prefix(prefix)?)))
}

/// Whether the innermost mount that the plan has around `directory` shows it, and takes writes.
fn is_writable(root: &Root, plan: &Plan, directory: &Path) -> bool {
    let device = |path: &Path| Some(root.follow(path, OFlags::PATH).and_then(Meta::of).ok()?.inode.0);
    // An overlay does not reach into the mounts beneath it.
    let volumes = plan.volumes.iter().map(|volume| {
        (&volume.dest, volume.base.as_ref().is_some_and(|base| device(base) == device(directory)))
    });
    let binds = plan.shell.iter().flat_map(|shell| &shell.binds).chain(&plan.binds);
    let mounts = binds.map(|bind| (&bind.dest, bind.access == Access::Writable)).chain(volumes);
    let around = mounts.filter(|(dest, _)| directory.starts_with(&dest.0));
    around.max_by_key(|(dest, _)| dest.as_os_str().len()).is_some_and(|(_, is_writable)| is_writable)
}
