//! Directory trees, edited and described in the same way inside a session and outside.

mod calls;
mod gate;
pub mod git;
pub mod layer;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fmt;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use calls::{Calls, layer_files_named, on_disk, on_each_upper, overwrite};
pub use gate::Gate;
use isoexec_integration::{Gateway, Session, host, json};

/// What every script may use. The system's Python comes first, as a version manager's starts slowly.
const PRELUDE: &str = r#"set -e; umask 022
py() { PATH=/usr/bin:$PATH python3 -ISc "import os, sys; $1" "${@:2}"; }
xattr() { py 'os.setxattr(sys.argv[1], sys.argv[2], os.fsencode(sys.argv[3]))' "$@"; }
put() { mkdir -p -- "$(dirname -- "$1")"; printf %s "${2-$1}" > "$1"; }"#;

/// GNU tar describes a tree, so that the description owes nothing to the code under test.
/// `find` goes first because an overlay may label a directory at its first lookup, which tar takes for a change.
const DESCRIBE: &str = "find . -ls >/dev/null &&
    LC_ALL=C tar -cf - --format=posix --hard-dereference --numeric-owner --xattrs --xattrs-include='*' .";

/// A working directory: a plain one, or that of a session's shell.
pub trait Place {
    /// Runs a script that must succeed and returns its output.
    fn output(&self, script: &str) -> Vec<u8>;

    /// Runs a script with `put PATH [TEXT]`, `xattr PATH NAME VALUE` and `py CODE` defined.
    #[track_caller]
    fn edit(&self, script: &str) -> String {
        String::from_utf8_lossy(&self.output(&format!("(\n{PRELUDE}\n{script}\n)"))).into_owned()
    }

    /// Everything beneath the directory.
    #[track_caller]
    fn tree(&self) -> Tree {
        Tree::parse(&self.output(DESCRIBE))
    }
}

impl Place for Path {
    #[track_caller]
    fn output(&self, script: &str) -> Vec<u8> {
        let output = Command::new("bash").args(["-c", script]).current_dir(self).output().unwrap();
        assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }
}

impl Place for PathBuf {
    #[track_caller]
    fn output(&self, script: &str) -> Vec<u8> {
        self.as_path().output(script)
    }
}

impl Place for Session {
    #[track_caller]
    fn output(&self, script: &str) -> Vec<u8> {
        let run = self.run_with(json!({"code": script, "output": "raw"}));
        assert!(run.exit_code == 0, "{script}\n{} with {}: {}", run.reason, run.exit_code, run.stderr);
        run.bytes("stdout")
    }
}

/// A new workspace that `script` has filled.
#[track_caller]
pub fn workspace_with(gateway: &Gateway, script: &str) -> PathBuf {
    let workspace = gateway.workspace();
    workspace.edit(script);
    workspace
}

/// A new directory with all that `source` holds.
pub fn copy_of(gateway: &Gateway, source: &Path) -> PathBuf {
    let copy = gateway.workspace();
    host::output(Command::new("cp").arg("-aT").arg(source).arg(&copy));
    copy
}

/// One name in a [`Tree`].
#[derive(Clone, PartialEq)]
pub struct Entry {
    kind: tar::EntryType,
    mode: u32,
    owner: (u64, u64),
    /// Left out for directories, where every edit moves it.
    modified: Option<u64>,
    xattrs: BTreeMap<String, Vec<u8>>,
    /// The bytes of a file or the target of a link.
    content: Vec<u8>,
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, mode, owner, modified, xattrs, content } = self;
        let start = content[..content.len().min(60)].escape_ascii();
        write!(f, "{kind:?} {mode:o} {owner:?} {modified:?} {xattrs:?} {} bytes: {start}", content.len())
    }
}

/// The entries beneath a directory, by relative path.
#[derive(Clone)]
pub struct Tree(pub BTreeMap<PathBuf, Entry>);

impl Tree {
    fn parse(archive: &[u8]) -> Self {
        let mut entries = BTreeMap::new();
        for member in tar::Archive::new(archive).entries().unwrap().skip(1) {
            let mut member = member.unwrap();
            let mut content = member.link_name_bytes().unwrap_or_default().into_owned();
            let mut xattrs = pax_records(&mut member);
            xattrs.retain(|key, _| key.starts_with("SCHILY.xattr."));
            member.read_to_end(&mut content).unwrap();
            let header = member.header();
            let kind = header.entry_type();
            let owner = (header.uid().unwrap(), header.gid().unwrap());
            let modified = (!kind.is_dir()).then(|| header.mtime().unwrap());
            let entry = Entry { kind, mode: header.mode().unwrap(), owner, modified, xattrs, content };
            entries.insert(member_path(&member.path_bytes()), entry);
        }
        Self(entries)
    }

    /// The same tree with no times, to compare edits that were made at different moments.
    pub fn without_times(mut self) -> Self {
        self.0.values_mut().for_each(|entry| entry.modified = None);
        self
    }

    /// Asserts equality, and lists the entries that differ.
    #[track_caller]
    pub fn assert_is(&self, expected: &Self, what: &str) {
        let paths: BTreeSet<_> = self.0.keys().chain(expected.0.keys()).collect();
        let differences: Vec<_> = paths
            .into_iter()
            .map(|path| (path, self.0.get(path), expected.0.get(path)))
            .filter(|(_, got, expected)| got != expected)
            .map(|(path, got, expected)| format!("{path:?}\n  got      {got:?}\n  expected {expected:?}"))
            .take(20)
            .collect();
        assert!(differences.is_empty(), "{what} differs:\n{}", differences.join("\n"));
    }
}

fn pax_records(member: &mut tar::Entry<'_, impl Read>) -> BTreeMap<String, Vec<u8>> {
    let records = member.pax_extensions().unwrap().into_iter().flatten().map(Result::unwrap);
    records.map(|record| (record.key().unwrap().to_owned(), record.value_bytes().to_vec())).collect()
}

/// A member's name without `./` before it or `/` after.
fn member_path(name: &[u8]) -> PathBuf {
    Path::new(OsStr::from_bytes(name)).iter().filter(|part| *part != ".").collect()
}
