//! Builds. A worker directs each, and asks this process for the pulls and the sessions that it needs.

mod role;
mod session;
mod text;

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use bytes::Bytes;
use futures_util::Stream;
use isoexec_images::build::{Execution, Notice, Request, Status};
use isoexec_images::{Digest, Held, Name, Progress};
use isoexec_protocol::{Failure, Frame, Kind, Limits, Result};
use serde::{Deserialize, Serialize};

pub(super) use self::role::direct;
use self::text::Tail;
use super::archives::feed;
use super::job::{Named, Report, Task};
use super::worker::Worker;
use super::{Images, Pull, check_has_tag};
use crate::network::AskedNetwork;
use crate::supervisors::Launcher;

/// Most of them only wait for a step, their own or another's, and a cached build should not wait for those.
pub(super) const AT_ONCE: usize = 64;
/// Steps spend much of their time on the network.
pub(super) static STEPS_AT_ONCE: LazyLock<usize> =
    LazyLock::new(|| (2 * std::thread::available_parallelism().map_or(1, usize::from)).max(8));

/// From the worker. The two that ask for an image are answered with its digest, or a failure.
#[derive(Serialize, Deserialize)]
pub enum Message {
    HasContext,
    Notice(Notice),
    Pull(Name),
    Run(Box<Execution>),
    /// The line to blame for the failure that follows.
    Blame(usize),
}

pub enum Event {
    Step(Notice),
    /// What a RUN printed, on either stream.
    Output(String),
    /// Of the pull of a base image.
    Progress(Progress),
}

/// Whoever asked for a build.
pub trait Patron {
    /// A cached build never asks.
    fn sessions(&mut self) -> impl Future<Output = Result<Steps>>;

    /// The build waits for this, and fails with it.
    fn show(&mut self, event: Event) -> impl Future<Output = Result<()>>;

    /// The same for an event that may be dropped, since a later one says as much.
    fn offer(&mut self, event: Event);
}

/// What the sessions of a build's steps are made with.
pub struct Steps {
    pub launcher: Arc<Launcher>,
    pub limits: Limits,
    pub network: AskedNetwork,
}

#[derive(Debug)]
pub struct BuildError {
    /// Its message starts with the line, if there is one.
    pub failure: Failure,
    pub line: Option<usize>,
    /// That of a RUN that failed.
    pub exit_code: Option<u8>,
    /// The end of what the last step printed.
    pub output: String,
}

/// A build whose worker has the whole context. Dropping it ends the worker and any session.
pub struct Build {
    images: Arc<Images>,
    worker: Worker,
    started: Instant,
    tally: Tally,
}

/// What is known of how a build ends. It is counted when this is dropped.
struct Tally {
    images: Arc<Images>,
    result: &'static str,
    line: Option<usize>,
    exit_code: Option<u8>,
    output: Tail,
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.images.metrics.image_builds.get_or_create(&[("result", self.result)]).inc();
    }
}

fn out_of_turn() -> Failure {
    Kind::Internal.because("the worker for this build spoke out of turn")
}

impl Images {
    /// Waits for a turn, and then reads `context`, whose pieces must not be empty.
    pub async fn begin_build<E: From<Failure>>(
        self: &Arc<Self>,
        request: Request,
        context: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<Build, E> {
        self.store()?;
        request.name.iter().try_for_each(check_has_tag)?;
        let turn = self.builds.join()?.turn().await;
        let started = Instant::now();
        let mut worker = self.start(Task::Build(request), turn).await?;
        let sender = worker.sender()?;
        let first = tokio::select! {
            biased;
            first = worker.next() => first?,
            error = feed(sender, context) => return Err(error),
        };
        match first {
            Frame::Message(Report::Build(Message::HasContext)) => {
                let images = self.clone();
                let tally = Tally {
                    images,
                    result: "cancelled",
                    line: None,
                    exit_code: None,
                    output: Tail::default(),
                };
                Ok(Build { images: self.clone(), worker, started, tally })
            }
            Frame::Message(Report::Done(Err(failure))) => Err(failure.into()),
            _ => Err(out_of_turn().into()),
        }
    }
}

impl Build {
    pub async fn finish(mut self, patron: &mut impl Patron) -> Result<Named, BuildError> {
        let outcome = self.serve(patron).await;
        let Self { images, worker, started, mut tally } = self;
        let built = images.take_over(worker, outcome).await;
        tally.result = if built.is_ok() { "ok" } else { "failed" };
        match built {
            Ok((named, _)) => {
                images.metrics.image_build_seconds.observe(started.elapsed().as_secs_f64());
                tracing::info!(image = %named.name, digest = %named.digest, "image built");
                Ok(named)
            }
            Err(mut failure) => {
                let Tally { line, exit_code, .. } = tally;
                if let Some(line) = line {
                    failure.message = format!("Dockerfile line {line}: {failure}");
                }
                tracing::info!(line, exit_code, "build failed");
                Err(BuildError { failure, line, exit_code, output: tally.output.text() })
            }
        }
    }

    /// Does what the worker asks, until it is done.
    async fn serve(&mut self, patron: &mut impl Patron) -> Result<super::job::Outcome> {
        let answers = self.worker.sender()?;
        // The image of the last answer, which the worker holds by its next message.
        let mut _given: Option<Held> = None;
        let mut makes_any = false;
        let mut early = None;
        loop {
            let next = match early.take() {
                Some(next) => next,
                None => self.worker.next().await?,
            };
            let message = match next {
                Frame::Message(Report::Build(message)) => message,
                Frame::Message(Report::Done(outcome)) => return outcome,
                _ => return Err(out_of_turn()),
            };
            let image = match message {
                Message::HasContext => return Err(out_of_turn()),
                Message::Blame(line) => {
                    self.tally.line = Some(line);
                    continue;
                }
                Message::Notice(notice) => {
                    if notice.status == Status::Running && !std::mem::replace(&mut makes_any, true) {
                        self.images.allow_evictions(None).await?;
                    }
                    self.count(notice.status);
                    patron.show(Event::Step(notice)).await?;
                    continue;
                }
                Message::Pull(name) => {
                    self.images
                        .obtain_showing(&name, Pull::Missing, |it| patron.offer(Event::Progress(it)))
                        .await
                }
                Message::Run(execution) => tokio::select! {
                    image = session::run(&self.images, *execution, &mut self.tally, patron) => image,
                    // The worker has given up on the step, or has ended.
                    next = self.worker.next() => {
                        early = Some(next?);
                        continue;
                    }
                },
            };
            let digest: Result<Digest> = image.map(|image| _given.insert(image).image().digest.clone());
            // If the worker has gone, the next read says how.
            answers.send(&digest).await.ok();
        }
    }

    fn count(&mut self, status: Status) {
        self.tally.output = Tail::default();
        let source = match status {
            Status::Cached => "cached",
            Status::Running => "run",
            Status::Waiting => return,
        };
        self.images.metrics.image_build_steps.get_or_create(&[("source", source)]).inc();
    }
}
