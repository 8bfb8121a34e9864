//! The session's main shell: telling it what to do, and hearing what it reports.

use std::fs::File;
use std::time::Duration;

use isoexec_protocol::{Context, Kind, Result, Watched};
use tokio::io::Interest;

use super::launcher::{CONTROL, Launcher};
use super::reports::{Report, Reports, open_fifo};
use super::script::Script;
use super::tap::IDLE_PIPE_BYTES;
use crate::init::messages::Exit;
use crate::log::OrLog;
use crate::procfs::Stat;
use crate::sandbox::Spawned;

/// For the shell to do something of ours, which takes it microseconds unless it is wedged.
pub const REPORT_TIMEOUT: Duration = Duration::from_secs(30);
/// The shell reads its commands a byte at a time, so more than this is quicker read from a file.
const SHORT_BYTES: usize = 200;
/// Standard input, output and error, and the script.
const OWN_DESCRIPTORS: usize = 4;

/// How far the shell has read past a run. After `set -n` it reads on but executes nothing, not even a report.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Probe {
    Off,
    /// It has yet to read the run's lines.
    Lines,
    /// It has yet to read a blank line after them, which it does only once it is done with them.
    Blank,
}

pub struct Shell {
    process: Spawned,
    /// `None` once it has been told that no more will come.
    commands: Option<Watched>,
    probe: Probe,
    reports: Reports,
    exit: Option<Exit>,
    can_save: bool,
    stat: File,
    /// What it and its children had used when last asked.
    cpu_ms: u64,
    /// Its limits when last asked.
    limits: Option<String>,
}

impl Shell {
    /// Starts a shell. It is ready when [`Shell::carry_out`] returns.
    pub async fn start(launcher: &Launcher, tag: u64) -> Result<Self> {
        // A pipe of one page becomes writable just when it has been emptied.
        let commands = open_fifo(launcher, "commands", IDLE_PIPE_BYTES)
            .and_then(|fifo| Watched::new(fifo, Interest::WRITABLE))
            .cannot("make a FIFO")?;
        let reports = Reports::open(launcher).cannot("make a FIFO")?;
        let process = launcher.spawn(launcher.main_shell("commands", tag)?, &[]).await?;
        let commands = Some(commands);
        let stat = launcher.sandbox.procfs.open_stat(process.pid).cannot("watch the shell")?;
        let shell = Self {
            process,
            commands,
            reports,
            probe: Probe::Off,
            exit: None,
            can_save: false,
            stat,
            cpu_ms: 0,
            limits: None,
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
            .and_then(|commands| rustix::io::write(commands.get_ref(), lines))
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

    /// Gives it the lines of a run. It will report a status or exit, whatever the run does to it.
    pub fn start_run(&mut self, launcher: &Launcher, lines: &[u8]) -> Result<()> {
        if self.limits.is_none() {
            self.limits = launcher.sandbox.procfs.limits(self.pid());
        }
        self.probe = Probe::Lines;
        self.tell(lines)
    }

    /// Has it carry out `script` of ours, whose last line reports a status, and returns that.
    pub async fn carry_out(&mut self, launcher: &Launcher, mut script: Script) -> Result<u8> {
        let is_long = script.text.len() > SHORT_BYTES;
        if is_long {
            launcher.write("setup", &script.text)?;
            // If a state cannot be read back whole, the shell must still answer.
            script = Script::new(launcher.plan.dialect);
            script.builtin(". /dev/shell/setup || __isoexec_end 255");
        }
        self.tell(&script.raw("\n").text)?;
        let report = tokio::time::timeout(REPORT_TIMEOUT, self.next_report()).await;
        if is_long {
            launcher.remove("setup");
        }
        match report {
            Ok(Report::Status(code)) => Ok(code),
            Ok(Report::Exited(exit)) => {
                Err(Kind::Unavailable.because(format!("the shell exited with {}", exit.code)))
            }
            Ok(Report::Dumped(_)) | Err(_) => Err(Kind::Unavailable.because("the shell does not answer")),
        }
    }

    /// Whether its limits may have changed since the last call.
    pub fn has_new_limits(&mut self, launcher: &Launcher) -> bool {
        let now = launcher.sandbox.procfs.limits(self.pid());
        std::mem::replace(&mut self.limits, now).is_none_or(|before| Some(before) != self.limits)
    }

    /// The CPU time that it and the children it waited for have used since the last call.
    pub fn cpu_ms_used(&mut self) -> u64 {
        let total = self.exit.map(|exit| exit.cpu_ms).or_else(|| Some(Stat::read(&self.stat)?.cpu_ms));
        let before = self.cpu_ms;
        self.cpu_ms = total.unwrap_or(before).max(before);
        self.cpu_ms - before
    }

    /// Waits for the next report. All that the shell wrote comes before its exit. May be cancelled.
    pub async fn next_report(&mut self) -> Report {
        let mut has_read_all = false;
        loop {
            if let Some(report) = self.reports.take() {
                if matches!(report, Report::Status(_)) {
                    self.probe = Probe::Off;
                }
                return report;
            }
            if self.reports.read_more() {
                tokio::task::coop::consume_budget().await;
            } else if let Some(exit) = self.exit {
                return Report::Exited(exit);
            } else if std::mem::take(&mut has_read_all) {
                self.advance_probe();
            } else {
                tokio::select! {
                    () = self.reports.ready() => {}
                    exit = self.process.ended() => self.exit = Some(exit),
                    Some(()) = emptied(self.commands.as_ref()), if self.probe != Probe::Off => has_read_all = true,
                }
            }
        }
    }

    /// The shell has read all that it was told, and has reported no status.
    fn advance_probe(&mut self) {
        if self.probe == Probe::Lines {
            self.probe = Probe::Blank;
            self.tell(b"\n").or_log("probe the shell");
        } else {
            // The end of its script makes it exit.
            self.probe = Probe::Off;
            self.commands = None;
        }
    }
}

/// Resolves once all that was written to `fifo` has been read.
async fn emptied(fifo: Option<&Watched>) -> Option<()> {
    let fifo = fifo?;
    while rustix::io::ioctl_fionread(fifo.get_ref()).ok()? > 0 {
        fifo.writable().await.ok()?.clear_ready();
    }
    Some(())
}
