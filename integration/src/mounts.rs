//! A private mount namespace, so that a test's mounts never reach the machine.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::host;

/// A mount namespace that lasts as long as this value and the processes started in it.
pub struct MountNamespace {
    /// Waits on a pipe from the test, so it ends even if the test is killed.
    holder: Child,
}

impl MountNamespace {
    /// Makes a copy of the test's own mounts.
    pub fn create() -> Self {
        let mut holder = Command::new("unshare")
            .args(["--mount", "--propagation", "private", "sh", "-c", "echo ready; read _"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("unshare starts");
        let mut line = String::new();
        BufReader::new(holder.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n", "a private mount namespace needs CAP_SYS_ADMIN");
        Self { holder }
    }

    /// The words that put a command inside.
    pub fn prefix(&self) -> [String; 2] {
        ["nsenter".into(), format!("--mount=/proc/{}/ns/mnt", self.holder.id())]
    }

    /// Runs a script that must succeed inside, in `directory`, and returns its standard output.
    #[track_caller]
    pub fn sh(&self, directory: impl AsRef<Path>, script: &str) -> String {
        let [program, namespace] = self.prefix();
        let script = format!("cd \"$0\"\n{script}");
        host::output(Command::new(program).args([&namespace, "sh", "-ec", &script]).arg(directory.as_ref()))
    }

    /// Where the test can reach an absolute path as it is inside.
    pub fn reach(&self, path: impl AsRef<Path>) -> PathBuf {
        format!("/proc/{}/root{}", self.holder.id(), path.as_ref().display()).into()
    }
}

impl Drop for MountNamespace {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}
