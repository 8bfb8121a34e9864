//! Carrying out a run in the main shell.

use std::pin::pin;
use std::time::Duration;

use isoexec_protocol::{Context, Kind, Outcome, Reason, Result, RunSpec, Stream, Usage};
use rustix::fs::OFlags;
use tokio::time::timeout;

use super::dump::{Dump, Extent};
use super::input::{self, Fifo};
use super::leftovers;
use super::outlet::Outlet;
use super::reports::Report;
use super::script::Script;
use super::shell::Shell;
use super::tap::Tap;
use super::{Launcher, Main, Run, Runner};
use crate::init::messages::Call;

const FIFOS: [&str; 2] = ["out", "err"];
/// For the shell to dump its state. bash takes ten seconds to list 50,000 new variables.
const DUMP_TIMEOUT: Duration = Duration::from_secs(50);
const UNSAVED: &str = "the shell ended without saving its state, as it does after `exec`, `set -n` or SIGKILL; \
    its variables, functions and directory are as they were before this run";

impl Main {
    pub(super) fn open_taps(&mut self, launcher: &Launcher) -> Result<()> {
        for (tap, name) in self.taps.iter_mut().zip(FIFOS).filter(|(tap, _)| tap.is_none()) {
            *tap = Some(launcher.open_fifo(name, OFlags::RDONLY).and_then(Tap::new).cannot("make a FIFO")?);
        }
        Ok(())
    }
}

impl Runner {
    /// Runs `spec` to its end and saves the state. Fails only if it could not be started.
    /// [`Runner::settle`] must follow.
    pub async fn execute(
        &self,
        main: &mut Main,
        run: &Run,
        spec: &RunSpec,
        limit: Duration,
    ) -> Result<Outcome> {
        if main.shell_pid().is_none() {
            self.replace_shell(main).await?;
        }
        main.open_taps(&self.launcher)?;
        let tag = self.foreground_tag.get() - 1;
        let command = self.prepare(main, tag, spec)?;
        let fifo = spec.is_stdin_open().then(|| Fifo::make(&self.launcher, "stdin"));
        let fifo = fifo.transpose().cannot("make a FIFO")?;
        main.warnings.drain(..).for_each(|text| run.warn(text));
        let (Some(shell), [Some(out), Some(err)]) = (&mut main.shell, std::mem::take(&mut main.taps)) else {
            return Err(Kind::Internal.because("the shell has gone"));
        };
        let oom_kills = self.launcher.oom_kills();
        self.foreground_tag.set(tag);
        shell.prepare_to_save(&self.launcher)?;
        shell.start_run(&self.launcher, &command)?;

        let mut out = Outlet::new(run, spec, Stream::Stdout, out);
        let mut err = Outlet::new(run, spec, Stream::Stderr, err);
        let first = spec.stdin.as_deref().unwrap_or_default();
        let mut feeding = pin!(input::alongside(fifo.map(|fifo| Box::pin(fifo.feed(&run.input, first)))));
        let mut timing = pin!(run.stop_after(limit));
        let mut killed_cpu_ms = 0;
        let mut dump = None;
        let mut is_dumping = false;
        let exit_code = loop {
            let has_room = run.has_room();
            tokio::select! {
                report = shell.next_report() => match report {
                    Report::Status(code) => {
                        is_dumping = true;
                        break code;
                    }
                    Report::Exited(exit) => break run.exit_code(exit),
                    Report::Dumped(on_exit) => dump = Some(on_exit),
                },
                () = out.tap.ready(), if has_room => out.pump().await,
                () = err.tap.ready(), if has_room => err.pump().await,
                () = run.until(Run::has_room), if !has_room => {}
                () = &mut feeding => {}
                () = &mut timing => {}
                signal = run.next_signal() => {
                    let call = Call::Signal { shell: shell.pid(), tags: 0..=tag, signal };
                    match self.launcher.sandbox.call(call).await {
                        Ok(cpu_ms) => killed_cpu_ms += cpu_ms,
                        Err(_) => break Outcome::KILLED,
                    }
                }
            }
        };
        let usage = Usage { cpu_ms: shell.cpu_ms_used() + killed_cpu_ms, ..Usage::default() };
        let pid = shell.pid();
        let is_coming = || leftovers::has_filter(&self.launcher.sandbox, pid, tag);
        main.taps = tokio::join!(out.close(is_coming), err.close(is_coming)).into();
        let outcome = self.outcome(run, exit_code, usage, oom_kills);
        if is_dumping {
            dump = self.await_enough(shell).await;
            if dump.is_none() {
                self.drop_shell(main).await;
            }
        }
        match dump {
            Some(dump) => self.save(main, run, *dump, spec).await,
            None if outcome.reason == Reason::SessionEnded => {}
            None => run.warn(UNSAVED.into()),
        }
        Ok(outcome)
    }

    /// The dump that follows a run. A brief one serves if the shell has no functions and no new limits.
    async fn await_enough(&self, shell: &mut Shell) -> Option<Box<Dump>> {
        // The shell is writing its dump meanwhile.
        let has_new_limits = shell.has_new_limits(&self.launcher);
        let dump = await_dump(shell).await?;
        if !dump.is_brief() || (dump.has_only_our_functions() && !has_new_limits) {
            return Some(dump);
        }
        shell.tell(&Script::new(self.launcher.plan.dialect).dump(false, Extent::Whole).text).ok()?;
        await_dump(shell).await
    }

    /// Writes the run's files, and returns what to tell the shell.
    fn prepare(&self, main: &Main, tag: u64, spec: &RunSpec) -> Result<Vec<u8>> {
        let launcher = &self.launcher;
        launcher.write("run", spec.code.as_bytes())?;
        if let Some(stdin) = spec.stdin.as_ref().filter(|_| !spec.is_stdin_open()) {
            launcher.write("stdin", stdin)?;
        }
        let setup = Script::setup(launcher.plan.dialect, spec, &self.state(), &self.workspace);
        if let Some(setup) = &setup {
            launcher.write("setup", &setup.text)?;
        }
        let has_older =
            main.shell.as_ref().is_some_and(|shell| leftovers::share_group(&launcher.sandbox, shell.pid()));
        let mut command = Script::new(launcher.plan.dialect);
        command.run(tag, spec, setup.is_some(), has_older).dump(true, self.likely_extent(&main.last_dump));
        Ok(command.text)
    }

    /// What follows a run, off its caller's path: removing what was for that run alone, and may be secret.
    pub async fn settle(&self, main: &mut Main, spec: &RunSpec) {
        if spec.has_input() {
            self.launcher.remove("stdin");
        }
        self.launcher.remove("setup");
        self.launcher.remove("run");
        // The shell went back by the name that its directory had before the run.
        if spec.cwd.is_some() && main.shell_pid().is_some() && self.enter(main, false).await.is_err() {
            self.drop_shell(main).await;
        }
    }

    /// Replaces a lost shell before the next run has to wait for that. If it fails, that run tries again.
    pub async fn revive(&self, main: &mut Main) -> Result<()> {
        if main.shell_pid().is_none() {
            self.replace_shell(main).await?;
        }
        Ok(())
    }
}

async fn await_dump(shell: &mut Shell) -> Option<Box<Dump>> {
    match timeout(DUMP_TIMEOUT, shell.next_report()).await {
        Ok(Report::Dumped(dump)) => Some(dump),
        _ => None,
    }
}
