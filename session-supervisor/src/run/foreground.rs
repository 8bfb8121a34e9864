//! Carrying out a run in the main shell.

use std::time::Duration;

use isoexec_protocol::{Context, Kind, Outcome, Reason, Result, RunSpec, Stream, Usage};
use rustix::fs::OFlags;
use tokio::time::{sleep, timeout};

use super::effect::{Effect, Forecast};
use super::lines::Lines;
use super::script::Script;
use super::shell::{REPORT_TIMEOUT, Report, Shell};
use super::tap::Tap;
use super::{Launcher, Main, Run, Runner};
use crate::init::messages::Call;

const FIFOS: [&str; 2] = ["out", "err"];

impl Main {
    pub(super) fn open_taps(&mut self, launcher: &Launcher) -> Result<()> {
        for (tap, name) in self.taps.iter_mut().zip(FIFOS).filter(|(tap, _)| tap.is_none()) {
            *tap = Some(launcher.open_fifo(name, OFlags::RDONLY).and_then(Tap::new).cannot("make a FIFO")?);
        }
        Ok(())
    }
}

/// One of a run's two streams, on its way from the pipe to the record.
struct Outlet<'a> {
    run: &'a Run,
    stream: Stream,
    is_raw: bool,
    tap: Tap,
    lines: Lines,
}

impl Outlet<'_> {
    fn pump(&mut self) {
        self.tap.take(&mut self.lines.buffer);
        while let Some(event) = if self.is_raw { self.lines.rest() } else { self.lines.next_event() } {
            self.run.push(self.stream, event);
        }
    }

    /// Passes on all that the run wrote, whether or not its reader has room: it is at most a pipe's worth.
    async fn close(mut self, linger: bool) -> Option<Tap> {
        self.pump();
        let tap = if linger {
            self.tap.linger(&mut self.lines.buffer).await;
            None
        } else {
            self.tap.release()
        };
        while let Some(event) = self.lines.next_event().or_else(|| self.lines.rest()) {
            self.run.push(self.stream, event);
        }
        tap
    }
}

impl Runner {
    /// Runs `spec` to its end. Fails only if it could not be started. [`Runner::settle`] must follow.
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
        let (command, forecast) = self.prepare(tag, spec)?;
        let (Some(shell), [Some(out), Some(err)]) = (&mut main.shell, std::mem::take(&mut main.taps)) else {
            return Err(Kind::Internal.because("the shell has gone"));
        };
        let oom_kills = self.launcher.oom_kills();
        self.foreground_tag.set(tag);
        if forecast.effect != Effect::Nothing {
            shell.prepare_to_save(&self.launcher)?;
        }
        shell.tell(&command)?;
        if forecast.may_stop_executing {
            shell.dismiss();
        }

        let outlet = |stream, tap| Outlet { run, stream, is_raw: spec.raw, tap, lines: Lines::default() };
        let mut out = outlet(Stream::Stdout, out);
        let mut err = outlet(Stream::Stderr, err);
        let mut deadline = std::pin::pin!(sleep(limit));
        let mut may_time_out = !limit.is_zero();
        let mut killed_cpu_ms = 0;
        let exit_code = loop {
            let has_room = run.has_room();
            tokio::select! {
                report = shell.next_report(&self.state) => match report {
                    Report::Status(code) => {
                        main.is_dumping = forecast.effect != Effect::Nothing;
                        break code;
                    }
                    Report::Exited(exit) => break run.exit_code(exit),
                    Report::Dumped => {}
                },
                () = out.tap.ready(), if has_room => out.pump(),
                () = err.tap.ready(), if has_room => err.pump(),
                () = run.until(Run::has_room), if !has_room => {}
                () = &mut deadline, if may_time_out => {
                    may_time_out = false;
                    run.stop(libc::SIGKILL, Reason::Timeout);
                }
                signal = run.next_signal() => {
                    let call = Call::Signal { shell: shell.pid(), tags: 0..=tag, signal };
                    match self.launcher.sandbox.call(call).await {
                        Ok(cpu_ms) => killed_cpu_ms += cpu_ms,
                        Err(_) => break Outcome::KILLED,
                    }
                }
            }
        };
        if forecast.may_have_hurt_parser(exit_code) {
            shell.dismiss();
        }
        let usage = Usage { cpu_ms: shell.cpu_ms_used() + killed_cpu_ms, ..Usage::default() };
        main.taps = [out.close(forecast.may_leave_output).await, err.close(forecast.may_leave_output).await];
        self.is_settled.send_replace(false);
        Ok(self.outcome(run, exit_code, usage, oom_kills))
    }

    /// Writes the run's files, and returns what to tell the shell.
    fn prepare(&self, tag: u64, spec: &RunSpec) -> Result<(Vec<u8>, Forecast)> {
        let launcher = &self.launcher;
        let state = self.state.borrow();
        launcher.write("run", spec.code.as_bytes())?;
        if let Some(stdin) = &spec.stdin {
            launcher.write("stdin", stdin)?;
        }
        let mut forecast = Forecast::of(&spec.code, &state.commands);
        let setup = Script::setup(launcher.plan.dialect, spec, forecast.may_trap, &state, &self.workspace);
        if let Some(setup) = &setup {
            launcher.write("setup", &setup.text)?;
            forecast.effect = forecast.effect.max(Effect::Variables);
        }
        let mut command = Script::new(launcher.plan.dialect);
        command.run(tag, spec, setup.is_some(), forecast.effect);
        Ok((command.text, forecast))
    }

    /// What follows a run, off its caller's path: waiting for the dump.
    pub async fn settle(&self, main: &mut Main, spec: &RunSpec) {
        if std::mem::take(&mut main.is_dumping)
            && let Some(shell) = &mut main.shell
            && !matches!(timeout(REPORT_TIMEOUT, shell.next_report(&self.state)).await, Ok(Report::Dumped))
        {
            self.drop_shell(main).await;
        }
        if main.shell.as_ref().is_some_and(Shell::is_dismissed) {
            self.drop_shell(main).await;
        }
        if spec.stdin.is_some() {
            self.launcher.remove("stdin");
        }
        self.is_settled.send_replace(true);
    }

    /// Replaces a lost shell before the next run has to wait for that. If it fails, that run tries again.
    pub async fn revive(&self, main: &mut Main) -> Result<()> {
        if main.shell_pid().is_none() {
            self.replace_shell(main).await?;
        }
        Ok(())
    }
}
