//! A running gateway that cleans up after itself.

mod builder;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub use builder::GatewayBuilder;
use serde_json::{Value, json};

use crate::process::{self, Signal};
use crate::{Client, MountNamespace, Session, eventually_some, host, merged, progress_timeout};

/// The token that a gateway has unless a test says otherwise.
pub const TOKEN: &str = "integration-test-token";

/// A gateway, and by `Deref` a client for the routes beneath `/v1/isolated`: `gateway.get("/sessions")`.
///
/// Dropping it ends the gateway and its supervisors and removes its directories. A failing test prints the log.
pub struct Gateway {
    child: Child,
    client: Client,
    workspaces_made: AtomicU32,
    settings: GatewayBuilder,
}

impl Gateway {
    /// Starts a gateway with the harness's defaults.
    #[track_caller]
    pub fn start() -> Self {
        Self::builder().start()
    }

    /// Settings to change before starting.
    pub fn builder() -> GatewayBuilder {
        GatewayBuilder::new()
    }

    fn launch(settings: GatewayBuilder) -> Result<Self, (Option<i32>, String)> {
        let client = Client::new((Ipv4Addr::LOCALHOST, 0).into(), Some(TOKEN));
        let child = spawn(&settings);
        let mut gateway = Self { child, client, workspaces_made: AtomicU32::new(0), settings };
        match gateway.await_address() {
            Ok(()) => Ok(gateway),
            Err(status) => Err((status.code(), gateway.log())),
        }
    }

    fn await_address(&mut self) -> Result<(), ExitStatus> {
        let file = self.reach(self.runtime_dir().join("address"));
        let address: SocketAddr = eventually_some("the gateway listens or ends", || {
            let written = fs::read_to_string(&file).ok().and_then(|text| text.trim().parse().ok());
            written.map(Ok).or_else(|| self.child.try_wait().unwrap().map(Err))
        })?;
        self.client = Client::new((Ipv4Addr::LOCALHOST, address.port()).into(), Some(TOKEN));
        Ok(())
    }

    /// The process that was started: the gateway, unless a prefix forks.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Signals that process and waits for it to end.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        if self.child.try_wait().unwrap().is_none() {
            process::signal(self.pid(), signal);
        }
        eventually_some("the gateway ends", || self.child.try_wait().unwrap())
    }

    /// Ends the gateway with SIGKILL, leaving its supervisors.
    pub fn kill(&mut self) {
        self.stop(Signal::KILL);
    }

    /// Kills the gateway if it runs, and starts another on the same directories.
    /// The port changes: get new handles with [`Client::attach`].
    #[track_caller]
    pub fn restart(&mut self) {
        self.kill();
        self.child = spawn(&self.settings);
        self.await_address().expect("the gateway starts again");
    }

    /// Sets an environment variable for later restarts and commands.
    pub fn set_env(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.settings.env.push((name.into(), value.as_ref().into()));
    }

    /// Chooses the executable for later restarts and commands.
    pub fn set_executable(&mut self, path: impl Into<PathBuf>) {
        self.settings.executable = path.into();
    }

    /// The command that started this gateway, to try a second one.
    pub fn serve_command(&self) -> Command {
        self.settings.serve_command()
    }

    /// The executable, set by its environment to this gateway's directories and isolator.
    pub fn command(&self) -> Command {
        let mut command = self.settings.command(&[]);
        command.env("ISOEXEC_RUNTIME_DIR", self.runtime_dir()).env("ISOEXEC_UPPER_ROOT", self.upper_root());
        command.env("ISOEXEC_ISOLATOR", host::isolator());
        command
    }

    /// Runs a subcommand to its end.
    pub fn cli(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Output {
        self.command().args(args).output().expect("the executable starts")
    }

    /// All that the gateway has written to standard output and error, over every start.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(log_path(&self.settings)).unwrap_or_default()).into_owned()
    }

    /// The scratch directory.
    pub fn root(&self) -> &Path {
        self.settings.root()
    }

    /// The runtime directory.
    pub fn runtime_dir(&self) -> PathBuf {
        self.settings.runtime_dir()
    }

    /// The upper root.
    pub fn upper_root(&self) -> PathBuf {
        self.settings.upper_root()
    }

    /// Makes a directory in the scratch directory.
    pub fn directory(&self, name: &str) -> PathBuf {
        self.settings.directory(name)
    }

    /// Makes a new, empty directory to serve as a workspace.
    pub fn workspace(&self) -> PathBuf {
        self.directory(&format!("workspace-{}", self.workspaces_made.fetch_add(1, Ordering::Relaxed)))
    }

    /// The namespace that [`GatewayBuilder::mounts`] made.
    pub fn namespace(&self) -> &MountNamespace {
        self.settings.namespace.as_ref().expect("the gateway has mounts of its own")
    }

    /// Where the test can reach a path as the gateway sees it.
    pub fn reach(&self, path: impl AsRef<Path>) -> PathBuf {
        self.settings.reach(path.as_ref())
    }

    /// The live supervisors, spares included.
    pub fn supervisors(&self) -> Vec<u32> {
        process::supervisors(&self.reach(self.runtime_dir()))
    }

    /// The reply of `GET /capabilities`.
    #[track_caller]
    pub fn capabilities(&self) -> Value {
        self.get("/capabilities").expect(200).json()
    }

    /// Creates a session with the flat body's defaults over a new workspace.
    #[track_caller]
    pub fn session(&self) -> Session {
        self.session_with(json!({}))
    }

    /// Creates a session over a new workspace, with more fields of the flat body.
    #[track_caller]
    pub fn session_with(&self, fields: Value) -> Session {
        self.session_over(&self.workspace(), fields)
    }

    /// Creates a session over `workspace`, with more fields, such as `{"workspace": {"mode": "rw"}}`.
    #[track_caller]
    pub fn session_over(&self, workspace: &Path, fields: Value) -> Session {
        self.create(merged(json!({"workspace": {"path": workspace}}), fields))
    }
}

fn log_path(settings: &GatewayBuilder) -> PathBuf {
    settings.root().join("gateway.log")
}

fn spawn(settings: &GatewayBuilder) -> Child {
    let _ = fs::remove_file(settings.reach(&settings.runtime_dir().join("address")));
    let log = File::options().create(true).append(true).open(log_path(settings)).unwrap();
    let mut command = settings.serve_command();
    command.stdout(log.try_clone().unwrap()).stderr(log);
    command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?} (run `make build`): {error}"))
}

impl Deref for Gateway {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("-- end of the gateway's log\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
        }
        let mut doomed = Vec::new();
        if matches!(self.child.try_wait(), Ok(None)) {
            // Stopped first, so that it starts no spare between the listing and its end.
            process::signal(self.pid(), Signal::STOP);
            doomed = process::descendants(self.pid());
        }
        let _ = self.child.kill();
        doomed.extend(self.supervisors());
        // No `eventually` here: a second panic would abort the other tests.
        let deadline = Instant::now() + progress_timeout();
        while !doomed.is_empty() && Instant::now() < deadline {
            doomed.retain(|&pid| process::is_alive(pid) && process::signal(pid, Signal::KILL));
            std::thread::sleep(Duration::from_millis(2));
            if doomed.is_empty() {
                doomed = self.supervisors();
            }
        }
        let _ = self.child.wait();
    }
}
