//! The session's main shell: telling it what to do, and hearing what it reports.

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use isoexec_protocol::{Context, Kind, Result, ShellState, Watched};
use rustix::buffer::spare_capacity;
use rustix::fs::OFlags;
use rustix::pipe::fcntl_setpipe_size;
use tokio::io::Interest;

use super::launcher::{CONTROL, Launcher};
use super::script::{OURS, Script, named_lines, without_ours};
use super::tap::IDLE_PIPE_BYTES;
use crate::init::messages::Exit;
use crate::procfs::Stat;
use crate::sandbox::Spawned;

/// For the shell to do something of ours, which takes it microseconds unless it is wedged.
pub const REPORT_TIMEOUT: Duration = Duration::from_secs(30);
/// A longer record is dropped, and the state stays that of the last whole dump.
const MAX_RECORD_BYTES: usize = 8 << 20;
/// The shell reads its commands a byte at a time, so more than this is quicker read from a file.
const SHORT_BYTES: usize = 200;
/// Standard input, output and error, and the script.
const OWN_DESCRIPTORS: usize = 4;

/// The last whole dump.
pub type SharedState = RefCell<Arc<ShellState>>;

#[derive(Debug, Clone, Copy)]
pub enum Report {
    /// A run, or something of ours, ended with this code.
    Status(u8),
    /// The state is up to date.
    Dumped,
    Exited(Exit),
}

pub struct Shell {
    process: Spawned,
    /// `None` once it has been told that no more will come.
    commands: Option<OwnedFd>,
    reports: Watched,
    /// Read from `reports` and not yet understood.
    inbox: Vec<u8>,
    /// The records of the dump that is arriving; `None` after one that was too long.
    draft: Option<Vec<Vec<u8>>>,
    exit: Option<Exit>,
    can_save: bool,
    stat: File,
    /// What it and its children had used when last asked.
    cpu_ms: u64,
}

impl Shell {
    /// Starts a shell. It is ready when [`Shell::enter`] or [`Shell::ready`] returns.
    pub async fn start(launcher: &Launcher, tag: u64) -> Result<Self> {
        // Open for both reading and writing, neither FIFO ever shows an end.
        let fifo = |name, bytes| {
            let fifo = launcher.open_fifo(name, OFlags::RDWR)?;
            fcntl_setpipe_size(&fifo, bytes)?;
            std::io::Result::Ok(fifo)
        };
        let commands = fifo("commands", IDLE_PIPE_BYTES).cannot("make a FIFO")?;
        let reports =
            fifo("reports", 4 * IDLE_PIPE_BYTES).and_then(|fifo| Watched::new(fifo, Interest::READABLE));
        let reports = reports.cannot("make a FIFO")?;
        let process = launcher.spawn("commands", tag, &[]).await?;
        let commands = Some(commands);
        let stat = launcher.sandbox.procfs.open_stat(process.pid).cannot("watch the shell")?;
        let shell = Self {
            process,
            commands,
            reports,
            inbox: Vec::new(),
            draft: None,
            exit: None,
            can_save: false,
            stat,
            cpu_ms: 0,
        };
        shell.tell(format!(". {CONTROL}/prelude\n").as_bytes())?;
        Ok(shell)
    }

    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    pub fn is_alive(&self) -> bool {
        // `init` may not have reaped it yet, so the kernel is asked.
        self.exit.is_none() && Stat::read(&self.stat).is_some_and(|stat| !matches!(stat.state, 'Z' | 'X'))
    }

    /// Whether a run left it with a file open, as `exec 3>log` does.
    pub fn holds_files(&self, launcher: &Launcher) -> bool {
        !launcher.sandbox.procfs.descriptors(self.pid()).is_ok_and(|open| open.len() <= OWN_DESCRIPTORS)
    }

    /// Gives it whole lines, few enough to arrive in one piece.
    pub fn tell(&self, lines: &[u8]) -> Result<()> {
        let commands = self.commands.as_ref().ok_or(rustix::io::Errno::PIPE);
        commands
            .and_then(|commands| rustix::io::write(commands, lines))
            .map(drop)
            .cannot("write to the shell")
    }

    /// Teaches it to save its state, unless it knows already.
    pub fn prepare_to_save(&mut self, launcher: &Launcher) -> Result<()> {
        if !self.can_save {
            launcher.write_saving()?;
            self.tell(format!(". {CONTROL}/saving\n").as_bytes())?;
            self.can_save = true;
        }
        Ok(())
    }

    /// Ends its script, so that it exits after what it has been told, even if it no longer executes any of that.
    pub fn dismiss(&mut self) {
        self.commands = None;
    }

    pub fn is_dismissed(&self) -> bool {
        self.commands.is_none()
    }

    /// Waits until it has done all that it was told.
    pub async fn ready(&mut self, state: &SharedState) -> Result<()> {
        self.tell(b"__isoexec_end 0\n")?;
        self.status(state).await.map(drop)
    }

    /// Sends it to the state's directory by path, which also takes it out of a mount that has been replaced, or
    /// else to the workspace. With `restore`, it takes on the rest of the state. Says whether it can write there.
    pub async fn enter(
        &mut self,
        launcher: &Launcher,
        state: &SharedState,
        workspace: &Path,
        restore: bool,
    ) -> Result<bool> {
        let mut script = Script::new(launcher.plan.dialect);
        let saved = state.borrow().clone();
        if restore {
            // Later, they could take over the words of what it has yet to read.
            if !saved.commands.is_empty() {
                self.prepare_to_save(launcher)?;
            }
            script.restore(&saved, &launcher.plan.environment).raw("\n");
        }
        script.raw("__isoexec_enter ").word(&saved.directory);
        if saved.directory != workspace.as_os_str().as_bytes() {
            script.raw(" ").word(workspace.as_os_str().as_bytes());
        }
        if restore || script.text.len() > SHORT_BYTES {
            launcher.write("setup", &script.text)?;
            // If a state cannot be read back whole, the shell must still answer.
            script = Script::new(launcher.plan.dialect);
            script.builtin(". /dev/shell/setup || __isoexec_enter /");
        }
        self.tell(&script.raw("\n").text)?;
        Ok(self.status(state).await? == 0)
    }

    async fn status(&mut self, state: &SharedState) -> Result<u8> {
        match tokio::time::timeout(REPORT_TIMEOUT, self.next_report(state)).await {
            Ok(Report::Status(code)) => Ok(code),
            Ok(Report::Exited(exit)) => {
                Err(Kind::Unavailable.because(format!("the shell exited with {}", exit.code)))
            }
            Ok(Report::Dumped) | Err(_) => Err(Kind::Unavailable.because("the shell does not answer")),
        }
    }

    /// The CPU time that it and the children it waited for have used since the last call.
    pub fn cpu_ms_used(&mut self) -> u64 {
        let total = self.exit.map(|exit| exit.cpu_ms).or_else(|| Some(Stat::read(&self.stat)?.cpu_ms));
        let before = self.cpu_ms;
        self.cpu_ms = total.unwrap_or(before).max(before);
        self.cpu_ms - before
    }

    /// Waits for the next report. All that the shell wrote comes before its exit. May be cancelled.
    pub async fn next_report(&mut self, state: &SharedState) -> Report {
        loop {
            if let Some(report) = self.take_report(state) {
                return report;
            }
            if self.read_more() {
                tokio::task::coop::consume_budget().await;
            } else if let Some(exit) = self.exit {
                return Report::Exited(exit);
            } else {
                tokio::select! {
                    Ok(mut ready) = self.reports.readable() => ready.clear_ready(),
                    exit = self.process.ended() => self.exit = Some(exit),
                }
            }
        }
    }

    fn read_more(&mut self) -> bool {
        if self.inbox.len() > MAX_RECORD_BYTES {
            (self.inbox, self.draft) = (vec![b'?'], None);
        }
        self.inbox.reserve(1024);
        rustix::io::read(self.reports.get_ref(), spare_capacity(&mut self.inbox)).is_ok_and(|bytes| bytes > 0)
    }

    fn take_report(&mut self, state: &SharedState) -> Option<Report> {
        while let Some(end) = memchr::memchr(0, &self.inbox) {
            let rest = self.inbox.split_off(end + 1);
            let mut record = std::mem::replace(&mut self.inbox, rest);
            record.pop();
            match record.as_slice() {
                [b'S', code @ ..] => {
                    return Some(Report::Status(str::from_utf8(code).ok()?.parse().unwrap_or(1)));
                }
                [b'P', ..] => self.draft = Some(vec![record]),
                [b'D'] => {
                    let mut state = state.borrow_mut();
                    self.draft
                        .take()
                        .into_iter()
                        .flatten()
                        .for_each(|record| update(Arc::make_mut(&mut state), &record));
                    return Some(Report::Dumped);
                }
                _ => self
                    .draft
                    .iter_mut()
                    .filter(|draft| draft.len() < 8)
                    .for_each(|draft| draft.push(record.clone())),
            }
        }
        None
    }
}

/// Takes in one record of a dump; the prelude says which there are.
fn update(state: &mut ShellState, record: &[u8]) {
    let names =
        |listing| named_lines(listing).map(|(name, _)| name.to_vec()).filter(|name| !name.starts_with(OURS));
    match record {
        [b'P', directory @ .., b'\n'] => state.directory = directory.to_vec(),
        [b'U', umask @ .., b'\n'] => state.umask = umask.to_vec(),
        [b'V', variables @ ..] => state.variables = variables.to_vec(),
        [b'N', listing @ ..] => state.commands = names(listing).collect(),
        [b'F', functions @ ..] => state.functions = without_ours(functions),
        [b'A', aliases @ ..] => {
            state.commands.extend(names(aliases));
            state.aliases = aliases.to_vec();
        }
        _ => {}
    }
}
