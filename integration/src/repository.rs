//! Workspace fixtures.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::host;

const FILES: [(&str, &str); 5] = [
    ("README.md", "# Calculator\n"),
    (".gitignore", "__pycache__/\n"),
    ("calculator/__init__.py", "def add(a, b):\n    return a + b\n"),
    ("docs/guide.md", "Call `add`.\n"),
    ("test_calculator.py", "from calculator import add\n\n\ndef test_add():\n    assert add(2, 3) == 5\n"),
];

/// Writes a file, making its parents.
#[track_caller]
pub fn write_file(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    let path = path.as_ref();
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// Runs git outside any session, with none of the machine's settings, and returns its output.
#[track_caller]
pub fn git(repository: &Path, args: &[&str]) -> String {
    let no_settings = [("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_SYSTEM", "/dev/null")];
    host::output(Command::new("git").current_dir(repository).envs(no_settings).args(args))
}

/// Makes `directory` a repository with one commit and an author: `README.md`, `.gitignore`,
/// `calculator/__init__.py`, `docs/guide.md` and `test_calculator.py`.
pub fn git_repository(directory: &Path) {
    for (name, content) in FILES {
        write_file(directory.join(name), content);
    }
    git(directory, &["init", "-q", "-b", "main"]);
    git(directory, &["config", "user.name", "test"]);
    git(directory, &["config", "user.email", "test@example.invalid"]);
    git(directory, &["add", "."]);
    git(directory, &["commit", "-q", "-m", "Add the calculator"]);
}

/// Every entry beneath `root` with its mode, owner, time and content, to show that nothing touched it.
pub fn snapshot(root: &Path) -> BTreeMap<PathBuf, String> {
    let mut found = BTreeMap::new();
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let meta = fs::symlink_metadata(&path).unwrap();
        if meta.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        }
        let content = if meta.is_file() { fs::read(&path).unwrap() } else { Vec::new() };
        let (mode, uid, gid, time) = (meta.mode(), meta.uid(), meta.gid(), meta.modified().unwrap());
        let description = format!("{mode:o} {uid}:{gid} {time:?} {}", content.escape_ascii());
        found.insert(path.strip_prefix(root).unwrap().to_owned(), description);
    }
    found
}
