//! `isoexec supervise`: one process for one session.
//!
//! It exists so that whatever goes wrong in a session stays there. The gateway starts it but it owes that gateway
//! nothing: it leaves its process group, and any later gateway finds it by its socket. It ends with its session.
//! If it ends well it removes the socket first; one that is left tells of a crash.

use std::cell::{Cell, OnceCell, RefCell};
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use isoexec_protocol::{
    ArtifactRequest, AsyncChannel, Boot, Channel, ChannelError, Context, Create, Host, Kind, Reply, Request,
    Result, Role, Uuid, Watched,
};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with, sockopt};
use tokio::io::Interest;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio_util::sync::CancellationToken;

use crate::client::Client;
use crate::log::{self, OrLog};
use crate::record::Records;
use crate::session::{Intent, Session};
use crate::spare::Spare;
use crate::{cgroup, commits, layers, process, requests, threads, tree};

/// For replies that are under way when the session ends.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// Before accepting again, when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// For preparing or making a session. The gateway gives up sooner, but may have been killed meanwhile.
const SETUP_SECONDS: u32 = 120;
/// The same for a fork, which may wait for a long commit.
const FORK_SECONDS: u32 = 900;

/// Runs the supervisor of session `id`. Its standard input is a socket on which a [`Boot`] arrives.
///
/// # Safety
/// It closes every descriptor above 2, so it must be the first thing that `main` does.
pub unsafe fn main(id: Uuid) -> ExitCode {
    // SAFETY: nothing has opened a descriptor yet.
    let cleaned = unsafe { process::start_clean(c"isoexec") }.cannot("drop what the supervisor inherited");
    process::tune_allocator();
    process::make_room_for_descriptors();
    let ended = cleaned.and_then(|()| supervise(id));
    threads::finish_chores();
    match ended {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            // Standard error leads somewhere only until the boot message has come, and the log only afterwards.
            eprintln!("isoexec supervise: {failure}");
            log::failure(failure.message);
            ExitCode::FAILURE
        }
    }
}

fn supervise(id: Uuid) -> Result<()> {
    // Blocked before any thread exists, so that they arrive only through the descriptor.
    let endings = Signal::SIGTERM | Signal::SIGINT;
    endings.thread_block().cannot("block signals")?;
    let mut first = Channel::new(std::io::stdin().as_fd().try_clone_to_owned().cannot("take the socket")?);
    let Boot { host, environment, role } = match first.receive() {
        // Its gateway was killed while starting it.
        Err(ChannelError::Closed) => return Ok(()),
        boot => boot?,
    };
    process::silence_stdio().cannot("open /dev/null")?;
    process::abort_on_panic(host.runtime_dir.last_words(id));
    log::copy_failures_to(host.runtime_dir.failure_log(id));

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_io_events_per_tick(32)
        .build_local(Default::default());
    let runtime = runtime.cannot("start the event loop")?;
    let ended = runtime.block_on(async {
        let bwrap = first.take_fd().ok();
        let first = Client::new(AsyncChannel::new(first)?);
        let host = Rc::new(host);
        match role {
            Role::Spare(preparation) => {
                let spare =
                    Spare::prepare(id, host.clone(), environment.into_iter().collect(), bwrap, preparation);
                match or_die_after(SETUP_SECONDS, Box::pin(spare)).await {
                    Ok(spare) => Server::new(id, host, spare).run(first, endings).await,
                    Err(failure) => conclude(&first, Err(failure)).await,
                }
            }
            Role::Retained => serve_retained(id, host, first).await,
            Role::Collect => conclude(&first, collect(&host).map(|()| Reply::Done)).await,
        }
    });
    threads::begin_exit();
    ended
}

/// Has the kernel end this process if `work` takes too long. A hung mount blocks the event loop and its timers.
async fn or_die_after<T>(seconds: u32, work: impl Future<Output = T>) -> T {
    nix::unistd::alarm::set(seconds);
    let done = work.await;
    nix::unistd::alarm::cancel();
    done
}

async fn answer(client: &Client, reply: Result<Reply>) -> Result<(), ChannelError> {
    client.channel()?.send(&reply.unwrap_or_else(Reply::Failed)).await
}

/// Gives this process's last answer. It is no failure if whoever asked has gone.
async fn conclude(client: &Client, reply: Result<Reply>) -> Result<()> {
    match answer(client, reply).await {
        Err(ChannelError::Closed) => Ok(()),
        answered => Ok(answered?),
    }
}

/// Removes what crashed supervisors left: layers, what commits keep for other sessions, and cgroups.
fn collect(host: &Host) -> Result<()> {
    if let Some(upper_root) = &host.upper_root {
        let records = Records::under(upper_root);
        layers::collect(upper_root, |id| records.has(id)).cannot("collect unused layers")?;
    }
    commits::collect(&host.commits_dir()).cannot("collect old commits")?;
    host.cgroup.as_deref().map_or(Ok(()), cgroup::collect).cannot("collect unused cgroups")
}

async fn serve_retained(id: Uuid, host: Rc<Host>, mut client: Client) -> Result<()> {
    conclude(&client, Ok(Reply::Done)).await?;
    let request = match client.channel_mut()?.receive().await {
        Err(ChannelError::Closed) => return Ok(()),
        request => request?,
    };
    let intent = match request {
        Request::Delete { .. } | Request::Artifact { request: ArtifactRequest::Commit(_), .. } => {
            Intent::Write
        }
        _ => Intent::Read,
    };
    let reply = match Session::reopen(id, host, intent) {
        Ok(session) => requests::serve(&Rc::new(session), request, &mut client).await,
        Err(failure) => Err(failure),
    };
    conclude(&client, reply).await
}

struct Server {
    id: Uuid,
    host: Rc<Host>,
    spare: RefCell<Option<Box<Spare>>>,
    session: OnceCell<Rc<Session>>,
    /// Whether the session may outlive the first connection. Until then, no one is known to have its id.
    is_kept: Cell<bool>,
    /// Cancelled when the first connection has ended without that.
    abandoned: CancellationToken,
    in_flight: Cell<usize>,
    changed: Notify,
}

impl Server {
    fn new(id: Uuid, host: Rc<Host>, spare: Spare) -> Rc<Self> {
        Rc::new(Self {
            id,
            host,
            spare: RefCell::new(Some(Box::new(spare))),
            session: OnceCell::new(),
            is_kept: Cell::new(false),
            abandoned: CancellationToken::new(),
            in_flight: Cell::new(0),
            changed: Notify::new(),
        })
    }

    async fn run(self: Rc<Self>, mut first: Client, endings: SigSet) -> Result<()> {
        let (signals, listener) = match self.listen(endings) {
            Ok(listening) => listening,
            Err(failure) => return conclude(&first, Err(failure)).await,
        };
        let server = self.clone();
        spawn_local(async move {
            if answer(&first, Ok(Reply::Done)).await.is_ok() {
                server.converse(&mut first).await;
            }
            if !server.is_kept.get() {
                server.abandoned.cancel();
            }
        });
        tokio::select! {
            () = self.accept(&listener) => {}
            _ = signals.readable() => {}
            () = self.abandoned.cancelled() => {}
            () = self.session_closed() => {}
        }
        drop(listener);
        if let Some(session) = self.session.get() {
            session.delete(self.abandoned.is_cancelled()).await?;
        }
        let socket = self.host.runtime_dir.socket(self.id);
        tree::if_present(std::fs::remove_file(&socket)).or_log(format_args!("remove {socket:?}"));
        let drained = tokio::time::timeout(DRAIN_TIMEOUT, self.until(|| self.in_flight.get() == 0)).await;
        threads::begin_exit();
        drained.map_err(|_| Kind::Internal.because("a request outlasted its session"))
    }

    fn listen(&self, endings: SigSet) -> Result<(Watched, Watched)> {
        let signals = SignalFd::with_flags(&endings, SfdFlags::SFD_CLOEXEC).cannot("watch signals")?;
        let signals = Watched::new(signals.into(), Interest::READABLE).cannot("watch signals")?;
        let listener = self.host.runtime_dir.listen(self.id);
        let listener = listener.and_then(|socket| Watched::new(socket, Interest::READABLE));
        Ok((signals, listener.cannot("listen in the runtime directory")?))
    }

    async fn until(&self, condition: impl Fn() -> bool) {
        while !condition() {
            self.changed.notified().await;
        }
    }

    async fn session_closed(&self) {
        self.until(|| self.session.get().is_some()).await;
        if let Some(session) = self.session.get() {
            session.closed().await;
        }
    }

    async fn accept(self: &Rc<Self>, listener: &Watched) {
        while let Ok(mut ready) = listener.readable().await {
            match accept_with(listener.get_ref(), SocketFlags::CLOEXEC) {
                Ok(socket) => {
                    spawn_local(self.clone().welcome(socket));
                }
                Err(Errno::AGAIN) => ready.clear_ready(),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    async fn welcome(self: Rc<Self>, socket: OwnedFd) {
        if sockopt::socket_peercred(&socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
            && let Ok(mut channel) = AsyncChannel::new(Channel::new(socket))
            && channel.greet_client().await.is_ok()
        {
            self.converse(&mut Client::new(channel)).await;
        }
    }

    /// Serves one request after another, until the connection ends.
    async fn converse(&self, client: &mut Client) {
        while let Ok(channel) = client.channel_mut() {
            let request = match channel.receive().await {
                Ok(Request::Keep) => {
                    self.is_kept.set(true);
                    continue;
                }
                Ok(request) => request,
                Err(ChannelError::UnknownField(name)) => return refuse(client, &format!("`{name}`")).await,
                Err(ChannelError::Malformed(_)) => return refuse(client, "this request").await,
                Err(_) => return,
            };
            let has_body = request.has_body();
            let is_create = matches!(request, Request::Create(_));
            self.in_flight.set(self.in_flight.get() + 1);
            let reply = self.serve(request, client).await;
            // The rest of a refused body is not worth reading, and a spare serves only one create.
            let is_over = (has_body || is_create) && reply.is_err();
            let answered = answer(client, reply).await;
            self.in_flight.set(self.in_flight.get() - 1);
            self.changed.notify_waiters();
            if is_over || answered.is_err() {
                return;
            }
        }
    }

    async fn serve(&self, request: Request, client: &mut Client) -> Result<Reply> {
        match (self.session.get(), request) {
            (Some(session), request) => requests::serve(session, request, client).await,
            (None, Request::Create(create)) => Box::pin(self.create(*create)).await,
            (None, _) => Err(Kind::NoSession.because(format!("no session {}", self.id))),
        }
    }

    async fn create(&self, create: Create) -> Result<Reply> {
        let spare = self.spare.take().ok_or_else(|| Kind::Conflict.because("this spare is taken"))?;
        let seconds = if create.parent.is_some() { FORK_SECONDS } else { SETUP_SECONDS };
        let (session, created) = or_die_after(seconds, spare.create(create)).await?;
        let session = self.session.get_or_init(|| Rc::new(session)).clone();
        spawn_local(async move { requests::watch(&session).await });
        Ok(Reply::Created(created.into()))
    }
}

/// Answers a request from a later release.
async fn refuse(client: &Client, what: &str) {
    conclude(client, Err(Kind::outdated(what))).await.or_log("refuse a request");
}
