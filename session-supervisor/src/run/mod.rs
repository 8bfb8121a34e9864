//! Runs: shell code, its output and its end.
//!
//! Foreground runs take turns in one long-lived shell, which sources each at top level. After every run the
//! shell dumps its state; a shell that is lost, a background run and a fork all start from the last whole dump.
//! A fresh run starts from the plan alone, and is all that a session with no shell has.
//! Nothing is ever inferred from a run's text. Each run's processes inherit a tag, by which they are found and killed
//! (see `crate::tag`).

mod aside;
mod background;
mod cap;
mod directory;
mod dump;
mod foreground;
mod fresh;
mod functions;
mod input;
mod job;
mod launcher;
mod leftovers;
mod lines;
mod outlet;
mod record;
mod registry;
mod reports;
mod saved;
mod saving;
mod script;
mod shell;
mod spool;
mod tap;
mod terminal;

use std::cell::{Cell, RefCell};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{Context, Kind, Outcome, Reason, Result, ShellState, Time, Usage};
use rustix::fs::{Access, AtFlags, accessat};

pub use self::aside::StateChange;
use self::directory::HeldDirectory;
pub use self::job::Job;
pub use self::launcher::Launcher;
use self::launcher::NOWHERE;
pub use self::record::{Output, Run};
pub use self::registry::{Admission, Registry};
pub use self::saved::SavedShell;
use self::saving::LastDump;
use self::script::Script;
use self::shell::Shell;
use self::tap::Tap;
pub use self::terminal::Terminal;
use crate::threads::on_thread;

/// Foreground tags fall from here, since a shell can only lower its limit. Jobs' tags rise from here.
/// Any number is high enough if no session has that many runs.
const FIRST_TAG: u64 = 1 << 40;

pub struct Runner {
    pub launcher: Launcher,
    /// The last whole dump.
    state: RefCell<Arc<ShellState>>,
    /// The state's directory, unless that is the workspace, which cannot move.
    directory: RefCell<Option<HeldDirectory>>,
    workspace: PathBuf,
    /// The pid of the latest main shell. A fork, or a session that is rolled back, may have none until a run needs it,
    /// since many only ever have fresh runs.
    latest_shell: Cell<Option<u32>>,
    foreground_tag: Cell<u64>,
    job_tag: Cell<u64>,
}

/// What foreground runs use in turn.
#[derive(Default)]
pub struct Main {
    shell: Option<Shell>,
    /// For stdout and stderr.
    taps: [Option<Tap>; 2],
    last_dump: LastDump,
    /// What was lost between runs, for the next run to tell.
    warnings: Vec<String>,
}

impl Main {
    /// The pid of the main shell, if there is one.
    pub fn shell_pid(&self) -> Option<u32> {
        self.shell.as_ref().filter(|shell| shell.is_alive()).map(Shell::pid)
    }

    fn warn(&mut self, text: String) {
        if !self.warnings.contains(&text) {
            self.warnings.push(text);
        }
    }
}

impl Runner {
    pub fn new(launcher: Launcher) -> Self {
        Self {
            launcher,
            directory: RefCell::default(),
            state: RefCell::default(),
            workspace: "/".into(),
            latest_shell: Cell::new(None),
            foreground_tag: Cell::new(FIRST_TAG),
            job_tag: Cell::new(FIRST_TAG),
        }
    }

    /// Starts a shell, if the plan has one, that will wait for its workspace.
    pub async fn start(&self, main: &mut Main) -> Result<()> {
        if self.launcher.plan.program.is_some() {
            self.start_shell(main).await?;
            main.open_taps(&self.launcher)?;
        }
        Ok(())
    }

    async fn start_shell(&self, main: &mut Main) -> Result<()> {
        // Below every earlier run's tag and above the next one's.
        let shell = main.shell.insert(Shell::start(&self.launcher, self.foreground_tag.get()).await?);
        self.latest_shell.set(Some(shell.pid()));
        Ok(())
    }

    /// Waits until the shell has started.
    pub async fn ready(&self, main: &mut Main) -> Result<()> {
        let Some(shell) = &mut main.shell else { return Ok(()) };
        shell.prepare_to_save(&self.launcher)?;
        let mut script = Script::new(self.launcher.plan.dialect);
        script.raw("__isoexec_end 0");
        shell.carry_out(&self.launcher, script).await.map(drop)
    }

    /// Sends the shell into `workspace`, or into the state that it has `inherited`. Says whether it can write there.
    pub async fn begin(
        &mut self,
        main: &mut Main,
        workspace: &Path,
        inherited: Option<Arc<ShellState>>,
    ) -> Result<bool> {
        let has_state = inherited.is_some();
        let initial = || Arc::new(script::initial_state(&self.launcher.plan.environment, workspace));
        self.state.replace(inherited.unwrap_or_else(initial));
        self.workspace = workspace.into();
        match main.shell_pid() {
            Some(_) => self.enter(main, has_state).await,
            None if self.latest_shell.get().is_some() => self.replace_shell(main).await,
            None => {
                self.hold_directory();
                Ok(has_state || self.may_write_workspace().await?)
            }
        }
    }

    /// Whether the session has any process but its main shell.
    pub fn has_other_processes(&self) -> Result<bool> {
        self.has_processes_besides(self.latest_shell.get())
    }

    fn has_processes_besides(&self, shell: Option<u32>) -> Result<bool> {
        let pids = self.launcher.sandbox.procfs.pids().cannot("list the session's processes")?;
        Ok(pids.into_iter().any(|pid| Some(pid) != shell))
    }

    /// What a shell would have said.
    async fn may_write_workspace(&self) -> Result<bool> {
        let Some(workspace) = directory::open(&self.launcher.sandbox, self.workspace.as_os_str().as_bytes())
        else {
            return Ok(false);
        };
        let rights = self.launcher.plan.rights.clone();
        on_thread(move || {
            rights.assume_for_files().cannot("take on the session's rights")?;
            Ok(accessat(workspace, ".", Access::WRITE_OK, AtFlags::empty()).is_ok())
        })
        .await
    }

    /// The state after the last foreground run, with the directory under the name that it has now.
    pub fn state(&self) -> Arc<ShellState> {
        self.follow_directory();
        self.state.borrow().clone()
    }

    /// Whether anything but the idle shell's directory could keep a volume's mount in use.
    pub fn has_other_users(&self, main: &Main) -> Result<bool> {
        // This is asked before mounts are replaced, after which a moved directory could not be found.
        self.follow_directory();
        Ok(self.has_processes_besides(main.shell_pid())?
            || main.shell.as_ref().is_some_and(|shell| shell.is_alive() && shell.holds_files(&self.launcher)))
    }

    /// Has the shell look its directory up again. One that does not is replaced.
    pub async fn reenter(&self, main: &mut Main) -> Result<()> {
        if self.latest_shell.get().is_none() {
            self.hold_directory();
        } else if self.enter(main, false).await.is_err() {
            self.replace_shell(main).await?;
        }
        Ok(())
    }

    /// Has runs go on from `state`, in a new shell.
    pub async fn restart(&self, main: &mut Main, state: Arc<ShellState>) -> Result<()> {
        self.directory.take();
        self.state.replace(state);
        main.warnings.clear();
        let has_run_in_shell = self.foreground_tag.get() != FIRST_TAG;
        if has_run_in_shell {
            return self.replace_shell(main).await.map(drop);
        }
        self.drop_shell(main).await;
        self.latest_shell.set(None);
        self.hold_directory();
        Ok(())
    }

    async fn replace_shell(&self, main: &mut Main) -> Result<bool> {
        self.drop_shell(main).await;
        self.start_shell(main).await?;
        let entered = self.enter(main, true).await;
        if entered.is_err() {
            self.drop_shell(main).await;
        }
        entered
    }

    /// Sends the shell to the state's directory by path, which also takes it out of a mount that has been replaced.
    /// With `restore`, it takes on the rest of the state. Says whether it can write there.
    async fn enter(&self, main: &mut Main, restore: bool) -> Result<bool> {
        let environment = &self.launcher.plan.environment;
        let take_on = |script: &mut Script, state: &ShellState| _ = script.restore(state, environment);
        self.enter_after(main, restore.then_some(take_on)).await
    }

    /// The same, where `take_on` writes how the shell is to take on the state.
    async fn enter_after(
        &self,
        main: &mut Main,
        take_on: Option<impl FnOnce(&mut Script, &ShellState)>,
    ) -> Result<bool> {
        const ELSEWHERE: u8 = 2;
        const UNREAD: u8 = 4;
        let shell = main.shell.as_mut().ok_or_else(|| Kind::Internal.because("the shell has gone"))?;
        let state = self.state();
        let mut script = Script::new(self.launcher.plan.dialect);
        let restore = take_on.is_some();
        if let Some(take_on) = take_on {
            // Later, the state's aliases and limits could spoil the reading of it.
            shell.prepare_to_save(&self.launcher)?;
            take_on(&mut script, &state);
        }
        script.raw("__isoexec_enter ").word(&state.directory).raw(" ").raw(NOWHERE).raw(";__isoexec_end ");
        script.raw(if restore { format!("$(($?+{UNREAD}*${{__isoexec_unread-0}}))") } else { "$?".into() });
        let status = shell.carry_out(&self.launcher, script).await?;
        self.hold_directory();
        if status & ELSEWHERE != 0 || state.directory == NOWHERE.as_bytes() {
            main.warn(directory::lost_warning(&state.directory));
        }
        if status & UNREAD != 0 {
            main.warn("a new shell could not read all of the saved functions; define them again".into());
        }
        Ok(status & !UNREAD == 0)
    }

    fn hold_directory(&self) {
        let state = self.state.borrow();
        // A workspace is a mount point, but a directory that the spec names need not be one.
        let mount_point =
            if self.launcher.plan.shape.cwd.is_some() { Path::new("/") } else { &self.workspace };
        let can_move = state.directory != mount_point.as_os_str().as_bytes();
        let held = can_move.then(|| HeldDirectory::open(&self.launcher.sandbox, &state.directory));
        self.directory.replace(held.flatten());
    }

    fn follow_directory(&self) {
        let mut state = self.state.borrow_mut();
        if let Some(held) = &*self.directory.borrow()
            && let Some(path) = held.moved_from(&self.launcher.sandbox, &state.directory)
        {
            Arc::make_mut(&mut state).directory = path;
        }
    }

    async fn drop_shell(&self, main: &mut Main) {
        if let Some(shell) = main.shell.take().filter(Shell::is_alive) {
            self.launcher.kill(shell.pid()).await;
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
