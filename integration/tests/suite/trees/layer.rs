//! Reads and applies a tar.gz in the OCI layer convention, with GNU tar doing the unpacking.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;
use isoexec_integration::Gateway;

use super::{Place, copy_of, member_path, pax_records};

/// One member of an archive.
pub struct Member {
    pub path: PathBuf,
    pub kind: tar::EntryType,
    pub records: BTreeMap<String, Vec<u8>>,
}

/// The members of an archive, in order.
pub fn members(archive: &[u8]) -> Vec<Member> {
    let mut archive = tar::Archive::new(MultiGzDecoder::new(archive));
    let describe = |mut member: tar::Entry<'_, _>| {
        let records = pax_records(&mut member);
        let name = records.get("GNU.sparse.name").cloned().unwrap_or_else(|| member.path_bytes().into());
        Member { path: member_path(&name), kind: member.header().entry_type(), records }
    };
    archive.entries().unwrap().map(Result::unwrap).map(describe).collect()
}

/// The sorted names of the members that are not directories.
pub fn file_names(archive: &[u8]) -> Vec<String> {
    let files = members(archive).into_iter().filter(|member| !member.kind.is_dir());
    let mut names: Vec<_> = files.map(|member| member.path.display().to_string()).collect();
    names.sort();
    names
}

/// A new copy of `original` with the layer applied.
#[track_caller]
pub fn applied(gateway: &Gateway, original: &Path, archive: &[u8]) -> PathBuf {
    let target = copy_of(gateway, original);
    for member in members(archive) {
        assert!(
            member.path.is_relative() && member.path.iter().all(|part| part != ".."),
            "{:?}",
            member.path
        );
        make_way(&target, &member);
    }
    let file = target.with_extension("tar.gz");
    fs::write(&file, archive).unwrap();
    let options = "--numeric-owner --xattrs --xattrs-include='*' --exclude='.wh.*'";
    target.edit(&format!("LC_ALL=C tar -xpzf '{}' {options}", file.display()));
    target
}

/// Removes what a member hides or replaces.
fn make_way(root: &Path, member: &Member) {
    let Some(name) = member.path.file_name() else { return };
    let path = root.join(&member.path);
    let parent = path.parent().unwrap();
    // A parent that was a link or a file is gone by now, with all that could be hidden beneath it.
    if !parent.canonicalize().is_ok_and(|real| real.starts_with(root.canonicalize().unwrap())) {
        return;
    }
    match name.as_bytes().strip_prefix(b".wh.") {
        Some(b".wh..opq") => fs::read_dir(parent).unwrap().for_each(|entry| remove(&entry.unwrap().path())),
        Some(hidden) => remove(&parent.join(OsStr::from_bytes(hidden))),
        None if member.kind.is_dir() && is_directory(&path) => clear_xattrs(&path),
        None => remove(&path),
    }
}

fn is_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|meta| meta.is_dir())
}

fn remove(path: &Path) {
    if is_directory(path) {
        fs::remove_dir_all(path).unwrap();
    } else if path.symlink_metadata().is_ok() {
        fs::remove_file(path).unwrap();
    }
}

/// A directory's attributes replace those of the one beneath it; tar would only add to them.
fn clear_xattrs(directory: &Path) {
    let mut names = [0; 4096];
    let length = rustix::fs::listxattr(directory, &mut names).unwrap();
    for name in names[..length].split(|&byte| byte == 0).filter(|name| name.starts_with(b"user.")) {
        rustix::fs::removexattr(directory, name).unwrap();
    }
}
