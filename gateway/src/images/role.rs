//! `isoexec image-worker`: the process that does one job on the store.
//!
//! It exists so that an image that crashes a parser, or takes much memory or time, costs one request and not the
//! gateway. The gateway or the command line starts and reaps it, and learns its result from its last [`Report`].

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bytes::Bytes;
use isoexec_images::build::Build;
use isoexec_images::{Digest, Held, Name, Progress, Pruned, Store, registry};
use isoexec_protocol::{Channel, Context, Kind, Result, is_pending};
use rustix::event::PollFlags;
use rustix::fs::{FlockOperation, Mode, flock};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::builds;
use super::job::{Job, Named, Outcome, Report, Task};
use crate::lock;

/// The least time between two reports on one blob.
const PROGRESS_PAUSE: Duration = Duration::from_millis(100);
/// A reader that takes nothing for this long loses its export, whose place others may be waiting for.
const EXPORT_STALL_TIMEOUT: Duration = Duration::from_secs(300);
const FRAME_BYTES: usize = 256 << 10;

/// Does the job that comes on standard input.
pub fn main() -> ExitCode {
    match serve() {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

fn serve() -> Result<()> {
    let connect = || rustix::io::fcntl_dupfd_cloexec(io::stdin(), 0).map(Channel::new);
    let mut incoming = connect().cannot("take the connection")?;
    let outgoing = connect().cannot("take the connection")?;
    let reporter = Reporter { channel: Mutex::new(outgoing), last: Mutex::default() };
    let mut added = None;
    let outcome = prepare().and_then(|()| {
        let job = incoming.receive()?;
        work(job, &mut incoming, &reporter, &mut added)
    });
    lock(&reporter.channel).send(&Report::Done(outcome))?;
    // Nothing can evict `added` before the other end has held it too, and has hung up.
    while incoming.receive_data().is_ok() {}
    Ok(())
}

fn prepare() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL)).cannot("follow the parent")?;
    if is_pending(io::stdin(), PollFlags::RDHUP) {
        return Err(Kind::Unavailable.because("the parent has ended already"));
    }
    isoexec_supervisor::give_way();
    rustix::thread::set_name(c"isoexec-image").cannot("take a name")?;
    // The parent's directory may be one that a session writes to.
    rustix::process::chdir("/").cannot("leave the parent's directory")?;
    rustix::process::umask(Mode::WGRP | Mode::WOTH);
    std::fs::write("/proc/self/oom_score_adj", "1000").cannot("set oom_score_adj")
}

fn work(job: Job, incoming: &mut Channel, reporter: &Reporter, added: &mut Option<Held>) -> Result<Outcome> {
    let Job { setup, task } = job;
    let store = Store::under(&setup.upper_root);
    let progress = |progress| reporter.report(progress);
    let mut keep = |name: Name, held: Held| {
        let held = added.insert(held);
        let pruned = Pruned { names: held.evicted().into(), ..Pruned::default() };
        Outcome { added: Some(Named { name, digest: held.image().digest.clone() }), pruned }
    };
    let nothing = |()| Outcome::default();
    let remove = |removal: &dyn Fn() -> Result<Pruned>| {
        let _turn = lock_removals(&setup.upper_root)?;
        Ok(Outcome { pruned: removal()?, added: None })
    };
    match task {
        Task::Pull(name, credentials) => {
            let access = (&setup.registries, credentials.as_ref());
            registry::pull(&store, &name, access, setup.limits, &progress).map(|held| keep(name, held))
        }
        Task::Push(Named { name, digest }, credentials) => {
            let access = (&setup.registries, credentials.as_ref());
            let digest = registry::push(&store.hold(&digest)?, &name, access, &progress)?;
            Ok(Outcome { added: Some(Named { name, digest }), ..Outcome::default() })
        }
        Task::Import(name) => {
            let mut archive = Incoming { channel: incoming, piece: Bytes::new(), has_ended: false };
            let (name, held) = store.import(name.as_ref(), &mut archive, setup.limits, &progress)?;
            // The padding after a tar's end is read, so that its writer is not cut off.
            io::copy(&mut archive, &mut io::sink()).cannot("read the archive")?;
            Ok(keep(name, held))
        }
        Task::Build(request) => {
            let context = Incoming { channel: incoming, piece: Bytes::new(), has_ended: false };
            let build = Build::receive(store.clone(), setup.limits, request, context)?;
            builds::direct(&build, incoming, &reporter.channel).map(|(name, held)| keep(name, held))
        }
        Task::Export(Named { name, digest }) => {
            export(&store.hold(&digest)?, &name, &mut lock(&reporter.channel)).map(nothing)
        }
        Task::Tag(Named { name, digest }) => store.tag(&store.hold(&digest)?, &name).map(nothing),
        Task::Remove(name) => remove(&|| store.remove(&name)),
        Task::Prune => remove(&|| store.prune()),
        Task::Collect => remove(&|| store.trim(setup.limits)),
    }
}

/// Removals take turns. Otherwise a collect could take over what an `rm` had freed, which would then end before the
/// room was back, and count none of it.
fn lock_removals(upper_root: &Path) -> Result<File> {
    let directory = File::open(upper_root).cannot(format_args!("open {upper_root:?}"))?;
    flock(&directory, FlockOperation::LockExclusive).cannot("wait for other removals").map(|()| directory)
}

fn export(image: &Held, name: &Name, channel: &mut Channel) -> Result<()> {
    channel.stall_timeout = Some(EXPORT_STALL_TIMEOUT);
    let mut archive = BufWriter::with_capacity(FRAME_BYTES, Outgoing(channel));
    let written = image.export(name, &mut archive).and_then(|()| archive.flush().cannot("send the archive"));
    // After a failure the buffer may hold a tar's end, which must not be sent.
    drop(archive.into_parts());
    written
}

struct Reporter {
    channel: Mutex<Channel>,
    /// When each blob was last reported.
    last: Mutex<HashMap<Digest, Instant>>,
}

impl Reporter {
    fn report(&self, progress: Progress) {
        let mut last = lock(&self.last);
        let is_due = last.get(&progress.digest).is_none_or(|at| at.elapsed() >= PROGRESS_PAUSE);
        if is_due || progress.done_bytes == progress.total_bytes {
            last.insert(progress.digest.clone(), Instant::now());
            // Whoever hangs up kills this process too.
            let _ = lock(&self.channel).send(&Report::Progress(progress));
        }
    }
}

/// An archive that arrives in frames. A connection that closes is an error, and never the archive's end.
struct Incoming<'a> {
    channel: &'a mut Channel,
    piece: Bytes,
    has_ended: bool,
}

impl Read for Incoming<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.is_empty() && !self.has_ended {
            self.piece = self.channel.receive_data().map_err(io::Error::other)?;
            self.has_ended = self.piece.is_empty();
        }
        let length = self.piece.len().min(buffer.len());
        buffer[..length].copy_from_slice(&self.piece.split_to(length));
        Ok(length)
    }
}

struct Outgoing<'a>(&'a Channel);

impl Write for Outgoing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let frame = &bytes[..bytes.len().min(FRAME_BYTES)];
        self.0.send_data(frame).map(|()| frame.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
