//! Carrying out a run in a process of its own, which `background`, `fresh` or `aside` describes.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::time::Duration;

use isoexec_protocol::{Context, Outcome, Result, RunSpec, Stream, Usage};
use rustix::fs::Mode;
use rustix::pipe::{PipeFlags, pipe_with};
use tokio::net::unix::pipe::Sender;

use super::aside::{Dumps, StateChange};
use super::fresh::Login;
use super::outlet::Outlet;
use super::tap::Tap;
use super::terminal::Terminal;
use super::{Run, Runner, input, leftovers};
use crate::init::messages::Call;
use crate::sandbox::Spawned;

/// A run with a process of its own, which has started.
pub struct Job {
    process: Spawned,
    pipes: Pipes,
    /// Given if it has stepped aside.
    dumps: Option<Dumps>,
    tag: u64,
    oom_kills: u64,
}

/// Our ends of a job's standard streams.
struct Pipes {
    /// `None` if the job reads `/dev/null`.
    input: Option<Sender>,
    out: Tap,
    /// `None` if its errors go with its output.
    err: Option<Tap>,
}

/// The names of a job's files in the control directory.
pub(super) struct JobFiles {
    /// The script that a background run's shell starts with, and the state that it restores.
    pub start: String,
    pub state: String,
    pub code: String,
    /// For a run that steps aside: how its shell saves its state, where to, and what leads its terminal.
    pub saving: String,
    pub dump: String,
    pub leader: String,
}

impl JobFiles {
    pub fn of(tag: u64) -> Self {
        let name = |kind| format!("{kind}-{}", tag - super::FIRST_TAG);
        Self {
            start: name("start"),
            state: name("state"),
            code: name("run"),
            saving: name("saving"),
            dump: name("dump"),
            leader: name("leader"),
        }
    }
}

/// A pipe that a process of any uid may open again, as `/dev/stdout` or `/dev/stdin`.
pub(super) fn open_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fchmod(&reader, Mode::from_raw_mode(0o666))?;
    Ok((reader, writer))
}

fn open_tap() -> io::Result<(Tap, OwnedFd)> {
    let (reader, writer) = open_pipe()?;
    rustix::io::ioctl_fionbio(&reader, true)?;
    Ok((Tap::new(reader)?, writer))
}

impl Runner {
    /// Starts `spec`, as `actor` if it names a user. [`Runner::watch_job`] must follow.
    pub async fn start_job(&self, run: &Run, spec: &RunSpec, actor: Option<Login>) -> Result<Job> {
        let tag = self.job_tag.get() + 1;
        self.job_tag.set(tag);
        let start = async {
            let (mut request, dumps) = match spec {
                RunSpec { fresh: true, .. } => (self.prepare_fresh(spec, actor, tag)?, None),
                RunSpec { background: true, .. } => (self.prepare_background(spec, tag)?, None),
                _ => self.prepare_aside(spec, tag).map(|(request, dumps)| (request, Some(dumps)))?,
            };
            let (pipes, stdio) = match &run.terminal {
                Some(terminal) => {
                    request.job.iter_mut().for_each(|job| job.has_terminal = true);
                    let (uid, _) = request.rights.real_ids();
                    self.plumb_terminal(spec, terminal, uid).cannot("make the run's terminal")?
                }
                None => self.plumb(spec).cannot("make the run's pipes")?,
            };
            let oom_kills = self.launcher.oom_kills();
            let process = self.launcher.spawn(request, &stdio.each_ref().map(AsFd::as_fd)).await?;
            Ok(Job { process, pipes, dumps, tag, oom_kills })
        };
        start.await.inspect_err(|_| self.remove_files(spec, tag))
    }

    /// Our ends, and the job's.
    fn plumb(&self, spec: &RunSpec) -> io::Result<(Pipes, [OwnedFd; 3])> {
        let (stdin, input) = if spec.has_input() {
            let (reader, writer) = open_pipe()?;
            (reader, Some(Sender::from_owned_fd(writer)?))
        } else {
            (crate::tree::open_file(self.launcher.sandbox.root(), "dev/null")?.into(), None)
        };
        let (out, stdout) = open_tap()?;
        let (err, stderr) = match spec.background || spec.merge_stderr {
            true => (None, stdout.try_clone()?),
            false => open_tap().map(|(tap, writer)| (Some(tap), writer))?,
        };
        Ok((Pipes { input, out, err }, [stdin, stdout, stderr]))
    }

    fn plumb_terminal(
        &self,
        spec: &RunSpec,
        terminal: &Terminal,
        uid: u32,
    ) -> io::Result<(Pipes, [OwnedFd; 3])> {
        let (master, slave) = terminal.connect(&self.launcher.sandbox.root(), uid)?;
        let stdio = [slave.try_clone()?, slave.try_clone()?, slave.try_clone()?];
        let input =
            spec.has_input().then(|| Sender::from_owned_fd_unchecked(master.try_clone()?)).transpose()?;
        Ok((Pipes { input, out: Tap::on_terminal(master, slave)?, err: None }, stdio))
    }

    /// Passes on the job's input and output until its first process ends. A `limit` of zero is none.
    pub async fn watch_job(
        &self,
        run: &Run,
        spec: &RunSpec,
        job: Job,
        limit: Duration,
    ) -> (Outcome, Option<StateChange>) {
        let Job { mut process, pipes, mut dumps, tag, oom_kills } = job;
        let pid = process.pid;
        let first = spec.stdin.as_deref().unwrap_or_default();
        let feeding = pipes.input.map(|pipe| run.input.feed(first, pipe, spec.tty.is_some()));
        let mut feeding = pin!(input::alongside(feeding));
        let mut timing = pin!(run.stop_after(limit));
        let mut out = Outlet::new(run, spec, Stream::Stdout, pipes.out);
        let mut err = pipes.err.map(|tap| Outlet::new(run, spec, Stream::Stderr, tap));
        let mut killed_cpu_ms = 0;
        let exit = loop {
            let has_room = run.has_room();
            tokio::select! {
                exit = process.ended() => break exit,
                () = out.tap.ready(), if has_room => out.pump().await,
                Some(err) = ready(err.as_mut()), if has_room => err.pump().await,
                () = run.until(Run::has_room), if !has_room => {}
                () = &mut feeding => {}
                () = &mut timing => {}
                () = input::alongside(dumps.as_mut().map(Dumps::read_on)) => {}
                signal = run.next_signal() => {
                    let call = Call::Signal { shell: pid, tags: tag..=tag, signal };
                    killed_cpu_ms += self.launcher.sandbox.call(call).await.unwrap_or(0);
                }
            }
        };
        let is_coming = || leftovers::has_filter(&self.launcher.sandbox, pid, tag);
        tokio::join!(out.close(is_coming), async { err?.close(is_coming).await });
        self.remove_files(spec, tag);
        let usage = Usage {
            cpu_ms: exit.cpu_ms + killed_cpu_ms,
            wall_ms: 0,
            peak_memory_bytes: Some(exit.peak_memory_bytes),
        };
        (self.outcome(run, run.exit_code(exit), usage, oom_kills), dumps.and_then(Dumps::into_change))
    }

    fn remove_files(&self, spec: &RunSpec, tag: u64) {
        let JobFiles { start, state, code, saving, dump, leader } = JobFiles::of(tag);
        if spec.steps_aside {
            [saving, dump, leader].iter().for_each(|name| self.launcher.remove(name));
        }
        self.launcher.remove_written_for(&code);
        [start, state, code].iter().for_each(|name| self.launcher.remove(name));
    }
}

/// Resolves to `outlet` once it has something to take.
async fn ready<'a, 'run>(outlet: Option<&'a mut Outlet<'run>>) -> Option<&'a mut Outlet<'run>> {
    outlet.as_ref()?.tap.ready().await;
    outlet
}
