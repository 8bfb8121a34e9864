//! How a gateway is to be started, and the scratch directory that it owns.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{Gateway, TOKEN};
use crate::{MountNamespace, host};

/// Sessions inherit the gateway's environment, so it gets no more of the caller's than this.
const INHERITED: [&str; 4] = ["PATH", "HOME", "LANG", "RUST_BACKTRACE"];

/// The settings of a gateway. By default it has its own directories, a free port and [`TOKEN`].
#[must_use]
pub struct GatewayBuilder {
    pub(super) executable: PathBuf,
    args: Vec<OsString>,
    omitted: Vec<String>,
    pub(super) env: Vec<(OsString, OsString)>,
    prefix: Vec<OsString>,
    // Before `root`, so that the test's mounts go before the directories beneath them.
    pub(super) namespace: Option<MountNamespace>,
    root: TempDir,
}

impl GatewayBuilder {
    pub(super) fn new() -> Self {
        let root = TempDir::with_prefix("isoexec-").expect("a temporary directory");
        // Sessions of any uid must be able to reach their workspaces.
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        let executable = host::executable();
        Self { executable, args: vec![], omitted: vec![], env: vec![], prefix: vec![], namespace: None, root }
    }

    /// The scratch directory, which holds `run` (the runtime directory), `upper` and whatever a test adds.
    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// Makes a directory in the scratch directory.
    pub fn directory(&self, name: &str) -> PathBuf {
        let path = self.root().join(name);
        fs::create_dir_all(self.reach(&path)).unwrap();
        path
    }

    /// Adds an argument of `serve`. A flag that the harness also sets replaces the harness's.
    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.args.push(arg.as_ref().into());
        self
    }

    /// Adds arguments of `serve`.
    pub fn args(self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        args.into_iter().fold(self, Self::arg)
    }

    /// Allows `extra_writable` paths and bind sources anywhere in the scratch directory.
    pub fn allow_writable(self) -> Self {
        let root = self.root().to_owned();
        self.arg("--isolation-allowed-writable").arg(root)
    }

    /// Leaves out a flag that the harness would set, such as `--access-token`.
    pub fn without(mut self, flag: &str) -> Self {
        self.omitted.push(flag.into());
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// Starts `serve` through another command, such as `setpriv` or `prlimit`.
    pub fn prefix(mut self, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.prefix.extend(words.into_iter().map(|word| word.as_ref().into()));
        self
    }

    /// Uses another copy of the executable.
    pub fn executable(mut self, path: impl Into<PathBuf>) -> Self {
        self.executable = path.into();
        self
    }

    /// Gives the gateway a private mount namespace, which outlasts restarts, and runs `script` there now,
    /// in the scratch directory.
    #[track_caller]
    pub fn mounts(mut self, script: &str) -> Self {
        self.namespace.get_or_insert_with(MountNamespace::create).sh(self.root.path(), script);
        self
    }

    /// Starts the gateway and waits until it listens.
    #[track_caller]
    pub fn start(self) -> Gateway {
        self.try_start().unwrap_or_else(|(status, log)| panic!("the gateway ended with {status:?}:\n{log}"))
    }

    /// As [`start`](Self::start); a gateway that ends instead gives its exit code and log.
    pub fn try_start(self) -> Result<Gateway, (Option<i32>, String)> {
        Gateway::launch(self)
    }

    pub(super) fn reach(&self, path: &Path) -> PathBuf {
        self.namespace.as_ref().map_or_else(|| path.into(), |namespace| namespace.reach(path))
    }

    pub(super) fn runtime_dir(&self) -> PathBuf {
        self.root().join("run")
    }

    pub(super) fn upper_root(&self) -> PathBuf {
        self.root().join("upper")
    }

    pub(super) fn serve_command(&self) -> Command {
        let defaults: [(&str, OsString); 5] = [
            ("--listen", "127.0.0.1:0".into()),
            ("--access-token", TOKEN.into()),
            ("--runtime-dir", self.runtime_dir().into()),
            ("--isolation-upper-root", self.upper_root().into()),
            ("--isolator", host::isolator().into()),
        ];
        let mut command = self.command(&self.prefix);
        command.arg("serve");
        for (flag, value) in defaults {
            if !self.args.iter().any(|arg| arg == flag) && !self.omitted.iter().any(|name| name == flag) {
                command.arg(flag).arg(value);
            }
        }
        command.args(&self.args);
        command
    }

    /// The executable in the gateway's mounts and environment.
    pub(super) fn command(&self, prefix: &[OsString]) -> Command {
        let enter = self.namespace.iter().flat_map(MountNamespace::prefix).map(OsString::from);
        let mut words = enter.chain(prefix.iter().cloned()).chain([self.executable.clone().into()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).stdin(Stdio::null());
        command.env_clear().envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        // No test may use this machine's logins to registries.
        command.env("DOCKER_CONFIG", "/nonexistent/docker");
        command.env("ISOEXEC_PEERS_DIR", self.runtime_dir().join("peers")).envs(self.env.iter().cloned());
        command
    }
}
