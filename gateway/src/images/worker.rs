//! Starting workers, a few at a time, and seeing each to its end.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use isoexec_images::Progress;
use isoexec_protocol::{AsyncChannel, Channel, ChannelError, Context, Failure, Frame, Kind, Result};
use rustix::process::Pid;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, SetOnce};
use tokio::time::timeout;

use super::job::{Job, Outcome, Report};
use crate::supervisors::Process;

/// The first argument of a worker.
pub const ROLE: &str = "image-worker";
/// Each works on several layers at once, so more would only share the same disk and CPUs.
const AT_ONCE: usize = 4;
const MAX_WAITING: usize = 1024;
/// For a worker to be gone once it has been killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// The jobs of one sort, served in order of arrival.
pub struct Queue {
    /// Such as "pushes and exports".
    jobs: &'static str,
    places: Arc<Semaphore>,
    turns: Arc<Semaphore>,
}

/// A place in a [`Queue`].
pub struct Place {
    place: OwnedSemaphorePermit,
    turns: Arc<Semaphore>,
}

/// The right to run one worker.
pub struct Turn(#[expect(dead_code, reason = "they are only held")] [OwnedSemaphorePermit; 2]);

impl Queue {
    pub fn new(jobs: &'static str) -> Self {
        Self::with_turns(jobs, AT_ONCE)
    }

    pub fn with_turns(jobs: &'static str, at_once: usize) -> Self {
        let places = Arc::new(Semaphore::new(at_once + MAX_WAITING));
        Self { jobs, places, turns: Arc::new(Semaphore::new(at_once)) }
    }

    pub fn join(&self) -> Result<Place> {
        let full = |_| Kind::TooMany.because(format!("{MAX_WAITING} {} are waiting; try again", self.jobs));
        Ok(Place { place: self.places.clone().try_acquire_owned().map_err(full)?, turns: self.turns.clone() })
    }
}

impl Place {
    pub async fn turn(self) -> Turn {
        Turn([self.place, self.turns.acquire_owned().await.expect("a queue is never closed")])
    }
}

/// A worker that has its job. Dropping this kills it.
pub struct Worker {
    channel: AsyncChannel,
    child: Arc<Child>,
    verb: &'static str,
}

struct Child {
    process: Process,
    /// Set once it has been reaped: to how it ended, unless that was well.
    end: SetOnce<Option<String>>,
    /// Set once it has reported its result, after which it leaves nothing behind.
    is_done: SetOnce<()>,
}

impl Worker {
    /// `litter` is told if it ends in the middle of its job.
    pub async fn start(job: Job, turn: Turn, litter: Arc<Notify>) -> Result<Self> {
        let (verb, name) = job.task.title();
        let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
        let channel = AsyncChannel::new(Channel::new(ours))?;
        let child = Command::new("/proc/self/exe")
            .arg0("isoexec")
            .args([ROLE, verb])
            .args(name.map(ToString::to_string))
            .env_remove("EXECD_ACCESS_TOKEN")
            .env_remove("ISOEXEC_METRICS_TOKEN")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .map(|child| Pid::from_child(&child))
            .cannot("start a worker")?;
        let process = Process::of_child(child).cannot("watch a worker")?;
        let child = Arc::new(Child { process, end: SetOnce::new(), is_done: SetOnce::new() });
        tokio::spawn(child.clone().see_out(turn, litter));
        let worker = Self { channel, child, verb };
        match worker.channel.send(&job).await {
            Ok(()) => Ok(worker),
            Err(error) => Err(worker.explain(error).await),
        }
    }

    /// A second handle on the connection, to send an archive by while reports are read.
    pub fn sender(&self) -> Result<AsyncChannel> {
        let socket = self.channel.as_fd().try_clone_to_owned().cannot("share a worker's connection")?;
        Ok(AsyncChannel::new(Channel::new(socket))?)
    }

    pub async fn next(&mut self) -> Result<Frame<Report>> {
        match self.channel.receive_frame().await {
            Ok(frame) => {
                if matches!(frame, Frame::Message(Report::Done(_))) {
                    self.child.is_done.set(()).ok();
                }
                Ok(frame)
            }
            Err(error) => Err(self.explain(error).await),
        }
    }

    /// Waits for its result, and gives `show` its progress meanwhile.
    pub async fn outcome(&mut self, mut show: impl FnMut(Progress)) -> Result<Outcome> {
        loop {
            match self.next().await? {
                Frame::Message(Report::Progress(progress)) => show(progress),
                Frame::Message(Report::Done(outcome)) => return outcome,
                _ => return Err(Kind::Internal.because("a worker spoke out of turn")),
            }
        }
    }

    /// Kills it, and waits until it holds nothing in the store.
    pub async fn end(self) {
        self.child.process.kill();
        timeout(EXIT_TIMEOUT, self.child.end.wait()).await.ok();
    }

    async fn explain(&self, error: ChannelError) -> Failure {
        let how = match error {
            ChannelError::Closed => {
                timeout(EXIT_TIMEOUT, self.child.end.wait()).await.ok().cloned().flatten()
            }
            error => Some(format!("cannot be understood: {error}")),
        };
        let how = how.unwrap_or("gave no result".into());
        Kind::Internal.because(format!("the worker for this {} {how}", self.verb))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.child.process.kill();
    }
}

impl Child {
    async fn see_out(self: Arc<Self>, _turn: Turn, litter: Arc<Notify>) {
        self.process.ended().await;
        self.end.set(self.process.reap()).expect("a worker ends once");
        if !self.is_done.initialized() {
            litter.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_few_have_their_turn_and_a_full_queue_refuses() {
        let queue = Queue::new("pulls");
        let turn = || queue.join().unwrap().turn().now_or_never();
        let mut turns: Vec<_> = std::iter::from_fn(turn).collect();
        assert_eq!(turns.len(), AT_ONCE);
        let waiting: Vec<_> = std::iter::from_fn(|| queue.join().ok()).collect();
        assert_eq!(waiting.len(), MAX_WAITING);
        assert_eq!(queue.join().err().unwrap().kind, Kind::TooMany);
        turns.pop();
        assert!(turn().is_some());
    }
}
