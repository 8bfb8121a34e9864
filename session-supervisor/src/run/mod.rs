//! Runs: shell code, its output and its end.
//!
//! Foreground runs take turns in one long-lived shell, which sources each at top level. After a run that can have
//! changed it, the shell dumps its state; a shell that is lost, a background run and a fork all start from the last
//! whole dump. Each run's processes inherit a tag, by which they are found and killed (see `Procfs::tag`).

mod background;
mod effect;
mod foreground;
mod launcher;
mod lines;
mod record;
mod registry;
mod script;
mod shell;
mod spool;
mod tap;

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{Context, Outcome, Reason, Result, ShellState, Time, Usage};
use tokio::sync::watch;

pub use self::background::Job;
pub use self::launcher::Launcher;
pub use self::record::{Output, Run};
pub use self::registry::{Admission, Registry};
use self::shell::{SharedState, Shell};
use self::tap::Tap;
use crate::init::messages::Call;
use crate::log::OrLog;

/// Foreground tags fall from here, since a shell can only lower its limit. Background tags rise from here.
/// Any number is high enough if no session has that many runs.
const FIRST_TAG: u64 = 1 << 40;

pub struct Runner {
    pub launcher: Launcher,
    /// False from before a run's end is told until its dump has come.
    is_settled: watch::Sender<bool>,
    state: SharedState,
    workspace: PathBuf,
    foreground_tag: Cell<u64>,
    background_tag: Cell<u64>,
}

/// What foreground runs use in turn.
#[derive(Default)]
pub struct Main {
    shell: Option<Shell>,
    /// For stdout and stderr.
    taps: [Option<Tap>; 2],
    /// Whether the shell is still writing its dump.
    is_dumping: bool,
}

impl Main {
    /// The pid of the main shell, if there is one.
    pub fn shell_pid(&self) -> Option<u32> {
        self.shell.as_ref().filter(|shell| shell.is_alive()).map(Shell::pid)
    }
}

impl Runner {
    /// Starts a shell that will wait for its workspace.
    pub async fn start(launcher: Launcher) -> Result<(Self, Main)> {
        let mut main = Main { shell: Some(Shell::start(&launcher, FIRST_TAG).await?), ..Main::default() };
        main.open_taps(&launcher)?;
        let runner = Self {
            launcher,
            is_settled: watch::Sender::new(true),
            state: RefCell::default(),
            workspace: "/".into(),
            foreground_tag: Cell::new(FIRST_TAG),
            background_tag: Cell::new(FIRST_TAG),
        };
        Ok((runner, main))
    }

    /// Waits until the shell has started.
    pub async fn ready(&self, main: &mut Main) -> Result<()> {
        match &mut main.shell {
            Some(shell) => shell.ready(&self.state).await,
            None => Ok(()),
        }
    }

    /// Sends the shell into `workspace`, or for a fork into its parent's state. Says whether it can write there.
    pub async fn begin(
        &mut self,
        main: &mut Main,
        workspace: &Path,
        inherited: Option<Arc<ShellState>>,
    ) -> Result<bool> {
        let is_fork = inherited.is_some();
        let initial = || Arc::new(script::initial_state(&self.launcher.plan.environment, workspace));
        self.state.replace(inherited.unwrap_or_else(initial));
        self.workspace = workspace.into();
        match main.shell.as_mut().filter(|shell| shell.is_alive()) {
            Some(shell) => shell.enter(&self.launcher, &self.state, workspace, is_fork).await,
            None => self.replace_shell(main).await,
        }
    }

    pub fn state(&self) -> Arc<ShellState> {
        self.state.borrow().clone()
    }

    /// Waits until the state is that after the last foreground run that has ended.
    async fn until_settled(&self) {
        self.is_settled.subscribe().wait_for(|is_settled| *is_settled).await.expect("the sender is here");
    }

    /// Whether anything but the idle shell's directory could keep a volume's mount in use.
    pub fn has_other_users(&self, main: &Main) -> Result<bool> {
        let pids = self.launcher.sandbox.procfs.pids().cannot("list the session's processes")?;
        Ok(pids.iter().any(|&pid| Some(pid) != main.shell_pid())
            || main.shell.as_ref().is_some_and(|shell| shell.is_alive() && shell.holds_files(&self.launcher)))
    }

    /// Has the shell look its directory up again. One that does not is replaced.
    pub async fn reenter(&self, main: &mut Main) -> Result<()> {
        if let Some(shell) = &mut main.shell
            && shell.enter(&self.launcher, &self.state, &self.workspace, false).await.is_ok()
        {
            return Ok(());
        }
        self.replace_shell(main).await.map(drop)
    }

    /// Starts a new shell in `state`.
    pub async fn restart(&self, main: &mut Main, state: Arc<ShellState>) -> Result<()> {
        self.state.replace(state);
        self.replace_shell(main).await.map(drop)
    }

    async fn replace_shell(&self, main: &mut Main) -> Result<bool> {
        self.drop_shell(main).await;
        // Below every earlier run's tag and above the next one's.
        let shell = main.shell.insert(Shell::start(&self.launcher, self.foreground_tag.get()).await?);
        let entered = shell.enter(&self.launcher, &self.state, &self.workspace, true).await;
        if entered.is_err() {
            self.drop_shell(main).await;
        }
        entered
    }

    async fn drop_shell(&self, main: &mut Main) {
        main.is_dumping = false;
        if let Some(shell) = main.shell.take().filter(Shell::is_alive) {
            // No process has the highest tag, so this kills the shell alone.
            let alone = Call::Signal { shell: shell.pid(), tags: u64::MAX..=u64::MAX, signal: libc::SIGKILL };
            self.launcher.sandbox.call_unless_lost(alone).await.or_log("kill the shell");
        }
    }

    /// The outcome of `run`, which has just ended with `exit_code`.
    fn outcome(&self, run: &Run, exit_code: u8, usage: Usage, oom_kills_before: u64) -> Outcome {
        let finished_at = Time::now();
        let is_out_of_memory = || exit_code != 0 && self.launcher.oom_kills() > oom_kills_before;
        let reason = run.stopped_for.get().or_else(|| is_out_of_memory().then_some(Reason::OutOfMemory));
        let wall_ms = finished_at.since(run.status().started_at).as_millis().try_into().unwrap_or(u64::MAX);
        Outcome {
            exit_code,
            reason: reason.unwrap_or(Reason::Exited),
            finished_at,
            usage: Usage { wall_ms, ..usage },
        }
    }
}
