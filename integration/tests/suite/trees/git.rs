//! Judges a patch with real git: which files it should be about, and what it does to them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use isoexec_integration::Gateway;

use super::Place;

/// Starts a script in which git has no settings from this machine.
pub const SETTINGS: &str = "export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_SYSTEM=/dev/null XDG_CONFIG_HOME=/none
git() { command git -c user.name=test -c user.email=test@localhost -c init.templateDir= -c init.defaultBranch=main \
    -c safe.directory='*' -c protocol.file.allow=always \"$@\"; }";
/// Makes a repository of the working directory, with one commit.
pub const INIT: &str = "git init -q; git add -A; git commit -q --allow-empty -m first";

/// Runs a script that uses git.
#[track_caller]
pub fn run(place: &impl Place, script: &str) -> String {
    place.edit(&format!("{SETTINGS}\n{script}"))
}

/// What git keeps of a file.
#[derive(Debug, Clone, PartialEq)]
pub enum Blob {
    File { is_executable: bool, bytes: Vec<u8> },
    Link(PathBuf),
}

/// Each file and link beneath `top`, but for those in a `.git`.
pub fn blobs(top: &Path) -> BTreeMap<PathBuf, Blob> {
    let mut blobs = BTreeMap::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(top.join(&directory)).into_iter().flatten().map(Result::unwrap) {
            let path = directory.join(entry.file_name());
            let meta = entry.metadata().unwrap();
            if entry.file_name() == ".git" {
                continue;
            } else if meta.is_dir() {
                pending.push(path);
            } else if meta.is_symlink() {
                blobs.insert(path, Blob::Link(fs::read_link(entry.path()).unwrap()));
            } else if meta.is_file() {
                let is_executable = meta.permissions().mode() & 0o100 != 0;
                blobs.insert(path, Blob::File { is_executable, bytes: fs::read(entry.path()).unwrap() });
            }
        }
    }
    blobs
}

/// The paths beneath `directory` that git tracks or would add.
fn visible(directory: &Path) -> BTreeSet<PathBuf> {
    let listing =
        directory.output(&format!("{SETTINGS}\ngit ls-files -z --cached --others --exclude-standard"));
    listing.split(|&byte| byte == 0).map(|path| OsStr::from_bytes(path).into()).collect()
}

/// Runs `command`, which takes a file with the patch, in `directory`.
#[track_caller]
pub fn apply(directory: &Path, command: &str, patch: &[u8]) {
    let file = directory.with_extension("patch");
    fs::write(&file, patch).unwrap();
    let ceiling = directory.parent().unwrap();
    run(&directory.to_owned(), &format!("export GIT_CEILING_DIRECTORIES={ceiling:?}; {command} {file:?}"));
}

/// The paths that git finds in a patch, sorted.
#[track_caller]
pub fn paths(gateway: &Gateway, patch: &[u8]) -> Vec<String> {
    let directory = gateway.workspace();
    apply(&directory, ">paths git apply --allow-empty --numstat -z", patch);
    let listing = String::from_utf8_lossy(&fs::read(directory.join("paths")).unwrap()).into_owned();
    let paths = listing.split_terminator('\0').map(|line| line.splitn(3, '\t').last().unwrap().to_owned());
    paths.collect::<BTreeSet<_>>().into_iter().collect()
}

/// Asserts that `patch` leads from `before` to `after`, for just the files that git sees in either.
#[track_caller]
pub fn assert_patch(gateway: &Gateway, before: &Path, after: &Path, patch: &[u8]) {
    let seen: BTreeSet<_> =
        [before, after].into_iter().filter(|top| top.exists()).flat_map(visible).collect();
    let [before, after] = [before, after].map(|top| {
        let mut blobs = blobs(top);
        blobs.retain(|path, _| seen.contains(path));
        blobs
    });
    let copy = gateway.workspace();
    for (path, blob) in &before {
        let path = copy.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match blob {
            Blob::Link(target) => symlink(target, path).unwrap(),
            Blob::File { is_executable, bytes } => {
                fs::write(&path, bytes).unwrap();
                let mode = if *is_executable { 0o755 } else { 0o644 };
                fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
            }
        }
    }
    apply(&copy, "git apply --allow-empty --whitespace=nowarn", patch);
    let result = blobs(&copy);
    let differing: BTreeSet<_> =
        result.keys().chain(after.keys()).filter(|path| result.get(*path) != after.get(*path)).collect();
    assert!(
        differing.is_empty(),
        "{differing:?} differ after\n{}",
        patch[..patch.len().min(4000)].escape_ascii()
    );

    let changed = before.keys().chain(after.keys()).filter(|path| before.get(*path) != after.get(*path));
    let changed =
        changed.map(|path| String::from_utf8_lossy(&path.clone().into_os_string().into_vec()).into_owned());
    assert_eq!(paths(gateway, patch), Vec::from_iter(changed.collect::<BTreeSet<_>>()));
}
