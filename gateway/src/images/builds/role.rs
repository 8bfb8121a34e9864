//! The worker's side of a build.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use isoexec_images::build::{Build, Execution, Host, Notice};
use isoexec_images::{Digest, Held, Name};
use isoexec_protocol::{Channel, Context, Result, wait_for};
use rustix::event::PollFlags;

use super::Message;
use crate::images::job::Report;
use crate::lock;

/// How often the worker looks whether a step may go on.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// The process that started this one.
struct Parent<'a> {
    incoming: &'a mut Channel,
    outgoing: &'a Mutex<Channel>,
}

pub fn direct(build: &Build, incoming: &mut Channel, outgoing: &Mutex<Channel>) -> Result<(Name, Held)> {
    let mut parent = Parent { incoming, outgoing };
    parent.tell(Message::HasContext)?;
    build.run(&mut parent).or_else(|error| {
        error.line.map_or(Ok(()), |line| parent.tell(Message::Blame(line)))?;
        Err(error.failure)
    })
}

impl Parent<'_> {
    fn tell(&self, message: Message) -> Result<()> {
        Ok(lock(self.outgoing).send(&Report::Build(message))?)
    }
}

impl Host for Parent<'_> {
    fn pull(&mut self, name: &Name) -> Result<Digest> {
        self.tell(Message::Pull(name.clone()))?;
        self.incoming.receive()?
    }

    fn run(&mut self, execution: Execution, go_on: &dyn Fn() -> Result<()>) -> Result<Digest> {
        self.tell(Message::Run(execution.into()))?;
        let answer = || wait_for(&*self.incoming, PollFlags::IN, Some(Instant::now() + WATCH_INTERVAL));
        while answer().cannot("wait for a step")?.is_empty() {
            go_on()?;
        }
        self.incoming.receive()?
    }

    fn notify(&mut self, notice: Notice) -> Result<()> {
        self.tell(Message::Notice(notice))
    }
}
