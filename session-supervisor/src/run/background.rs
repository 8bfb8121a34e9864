//! Carrying out a run in a shell of its own.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use isoexec_protocol::{Context, Outcome, Result, RunSpec, Stream, Usage};
use rustix::fs::Mode;
use rustix::pipe::{PipeFlags, pipe_with};
use tokio::net::unix::pipe::Sender;

use super::launcher::{CONTROL, NOWHERE};
use super::script::Script;
use super::tap::Tap;
use super::{Run, Runner, directory, leftovers};
use crate::init::messages::Call;
use crate::plan::Dialect;
use crate::sandbox::Spawned;

/// A background run that has started.
pub struct Job {
    process: Spawned,
    tap: Tap,
    tag: u64,
    oom_kills: u64,
}

/// Its files in the control directory: the script that the shell starts with, the state, and the code.
fn file_names(tag: u64) -> [String; 3] {
    ["start", "state", "run"].map(|kind| format!("{kind}-{}", tag - super::FIRST_TAG))
}

/// A pipe that a process of any uid may open again, as `/dev/stdout` or `/dev/stdin`.
pub(super) fn open_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fchmod(&reader, Mode::from_raw_mode(0o666))?;
    Ok((reader, writer))
}

impl Runner {
    /// Starts `spec` from the session's present state. With input to give, `run.input` is left open.
    pub async fn start_job(&self, run: &Run, spec: &RunSpec) -> Result<Job> {
        let tag = self.background_tag.get() + 1;
        self.background_tag.set(tag);
        let job = self.spawn_job(run, spec, tag).await;
        if job.is_err() {
            self.remove_files(tag);
        }
        job
    }

    async fn spawn_job(&self, run: &Run, spec: &RunSpec, tag: u64) -> Result<Job> {
        let (launcher, state, [start_name, state_name, code_name]) =
            (&self.launcher, self.state(), file_names(tag));
        let mut restore = Script::new(launcher.plan.dialect);
        if launcher.plan.dialect == Dialect::Bash {
            restore.raw("BASH_ARGV0=bash; shopt -s expand_aliases\n");
        }
        restore.change_directory(&state.directory).restore(&state, &launcher.plan.environment);
        let mut start = Script::new(launcher.plan.dialect);
        // A background run has no `warnings`, so its log tells.
        let lost = format!("isoexec: warning: {}", directory::lost_warning(&state.directory));
        start.builtin(&format!(". {CONTROL}/{state_name} >/dev/null 2>&1\n"));
        if spec.cwd.is_none() {
            start.builtin(&format!("test . -ef {NOWHERE} && ")).builtin("printf '%s\\n' ").word(lost);
        }
        start.raw("\n{\n").settings(spec, &self.workspace);
        start.raw("} && ").builtin(&format!(". {CONTROL}/{code_name}\n"));
        launcher.write(&state_name, &restore.text)?;
        launcher.write(&start_name, &start.text)?;
        launcher.write(&code_name, spec.code.as_bytes())?;

        let plumb = || {
            let (reader, output) = open_pipe()?;
            rustix::io::ioctl_fionbio(&reader, true)?;
            let (input, feed) = match spec.stdin_open || spec.stdin.is_some() {
                true => {
                    open_pipe().and_then(|(input, feed)| Ok((input, Some(Sender::from_owned_fd(feed)?))))?
                }
                false => (crate::tree::open_file(launcher.sandbox.root(), "dev/null")?.into(), None),
            };
            io::Result::Ok((Tap::new(reader)?, input, output, feed))
        };
        let (tap, input, output, feed) = plumb().cannot("make the run's pipes")?;
        let oom_kills = launcher.oom_kills();
        let process = launcher.spawn(&start_name, tag, &[input.as_fd(), output.as_fd()]).await?;
        *run.input.lock().await = feed;
        Ok(Job { process, tap, tag, oom_kills })
    }

    /// Logs the job's output until its shell ends.
    pub async fn watch_job(&self, run: &Run, job: Job) -> Outcome {
        let Job { mut process, mut tap, tag, oom_kills } = job;
        let pump = |tap: &mut Tap| {
            let mut bytes = Vec::new();
            tap.take(&mut bytes);
            if !bytes.is_empty() {
                run.push(Stream::Stdout, bytes);
            }
        };
        let mut killed_cpu_ms = 0;
        let exit = loop {
            let shell = process.pid;
            tokio::select! {
                exit = process.ended() => break exit,
                () = tap.ready() => pump(&mut tap),
                signal = run.next_signal() => {
                    let call = Call::Signal { shell, tags: tag..=tag, signal };
                    killed_cpu_ms += self.launcher.sandbox.call(call).await.unwrap_or(0);
                }
            }
        };
        let mut rest = Vec::new();
        tap.finish(&mut rest, || leftovers::has_filter(&self.launcher.sandbox, process.pid, tag)).await;
        if !rest.is_empty() {
            run.push(Stream::Stdout, rest);
        }
        self.remove_files(tag);
        let usage = Usage {
            cpu_ms: exit.cpu_ms + killed_cpu_ms,
            wall_ms: 0,
            peak_memory_bytes: Some(exit.peak_memory_bytes),
        };
        self.outcome(run, run.exit_code(exit), usage, oom_kills)
    }

    fn remove_files(&self, tag: u64) {
        file_names(tag).iter().for_each(|name| self.launcher.remove(name));
    }
}
