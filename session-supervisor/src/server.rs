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
    ArtifactRequest, AsyncChannel, Boot, Channel, ChannelError, Context, FileRequest, Guess, Host, Kind,
    Reply, Request, Result, Role, RunRequest, Uuid, watch,
};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with, sockopt};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio_util::sync::CancellationToken;

use crate::client::Client;
use crate::session::{Session, Spare};
use crate::{process, threads};

/// For replies that are under way when the session ends.
const FAREWELL: Duration = Duration::from_secs(5);
/// Before accepting again, when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Runs the supervisor of session `id`. Its standard input is a socket on which a [`Boot`] arrives.
pub fn main(id: Uuid) -> ExitCode {
    process::start_clean(c"isoexec");
    process::tune_allocator();
    let ended = supervise(id);
    threads::finish_chores();
    match ended {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("isoexec supervise: {failure}");
            ExitCode::FAILURE
        }
    }
}

fn supervise(id: Uuid) -> Result<()> {
    // Blocked before any thread exists, so that they arrive only through the descriptor.
    let endings = Signal::SIGTERM | Signal::SIGINT;
    endings.thread_block().cannot("block signals")?;
    let mut first = Channel::new(std::io::stdin().as_fd().try_clone_to_owned().cannot("take the socket")?);
    let Boot { host, role } = match first.receive() {
        // Its gateway was killed while starting it.
        Err(ChannelError::Closed) => return Ok(()),
        boot => boot?,
    };
    process::silence_stdio().cannot("open /dev/null")?;
    process::abort_on_panic(host.runtime_dir.last_words(id));

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_io_events_per_tick(32)
        .build_local(Default::default());
    let runtime = runtime.cannot("start the event loop")?;
    let ended = runtime.block_on(async {
        let bwrap = first.take_fd().ok();
        let (first, host) = (Client::new(AsyncChannel::new(first)?), Rc::new(host));
        match role {
            Role::Spare(guess) => Server::new(id, host).run(first, guess, bwrap, endings).await,
            Role::Retained => serve_retained(id, host, first).await,
            Role::Collect => answer(&first, crate::collect(&host).map(|()| Reply::Done)).await,
        }
    });
    threads::begin_exit();
    ended
}

async fn answer(client: &Client, reply: Result<Reply>) -> Result<()> {
    Ok(client.channel()?.send(&reply.unwrap_or_else(Reply::Failed)).await?)
}

async fn serve_retained(id: Uuid, host: Rc<Host>, mut client: Client) -> Result<()> {
    answer(&client, Ok(Reply::Done)).await?;
    let request = client.channel_mut()?.receive().await?;
    let writes = matches!(
        request,
        Request::Delete { .. } | Request::Artifact { request: ArtifactRequest::Commit(_), .. }
    );
    let reply = match Session::from_record(id, host, !writes) {
        Ok(session) => dispatch(&session, request, &mut client).await,
        Err(failure) => Err(failure),
    };
    answer(&client, reply).await
}

async fn dispatch(session: &Rc<Session>, request: Request, client: &mut Client) -> Result<Reply> {
    match request {
        Request::Create(_) => Err(Kind::Conflict.because("this supervisor has a session already")),
        Request::Status => Ok(Reply::Status(session.status().into())),
        Request::Inspect => Ok(Reply::Inspection(Box::pin(session.inspect()).await?.into())),
        Request::Delete { purge } => session.delete(purge).await.map(|()| Reply::Done),
        Request::Run(request) => Box::pin(session.serve_run(request, client)).await,
        Request::File(request) => Box::pin(session.serve_file(request, client)).await,
        Request::Artifact { workspace, request } => {
            Box::pin(session.serve_artifact(workspace, request, client)).await
        }
        Request::Checkpoint(request) => Box::pin(session.serve_checkpoint(request, client)).await,
    }
}

struct Server {
    id: Uuid,
    host: Rc<Host>,
    spare: RefCell<Option<Spare>>,
    session: OnceCell<Rc<Session>>,
    /// Whether the session ends with the first connection, as a spare does.
    is_tethered: Cell<bool>,
    in_flight: Cell<usize>,
    changed: Notify,
    /// Cancelled to ask for the end.
    dismissed: CancellationToken,
}

impl Server {
    fn new(id: Uuid, host: Rc<Host>) -> Rc<Self> {
        Rc::new(Self {
            id,
            host,
            spare: RefCell::new(None),
            session: OnceCell::new(),
            is_tethered: Cell::new(true),
            in_flight: Cell::new(0),
            changed: Notify::new(),
            dismissed: CancellationToken::new(),
        })
    }

    async fn run(
        self: Rc<Self>,
        mut first: Client,
        guess: Guess,
        bwrap: Option<OwnedFd>,
        endings: SigSet,
    ) -> Result<()> {
        let prepare = async {
            let mut spare = Spare::start(self.id, self.host.clone(), bwrap).await?;
            spare.expect(guess).await?;
            self.spare.replace(Some(spare));
            let signals = SignalFd::with_flags(&endings, SfdFlags::SFD_CLOEXEC).cannot("watch signals")?;
            let signals = watch(signals.into(), Interest::READABLE).cannot("watch signals")?;
            let listener =
                self.host.runtime_dir.listen(self.id).and_then(|socket| watch(socket, Interest::READABLE));
            Ok((signals, listener.cannot("listen in the runtime directory")?))
        };
        let (signals, listener) = match Box::pin(prepare).await {
            Ok(prepared) => prepared,
            Err(failure) => return answer(&first, Err(failure)).await,
        };
        let server = self.clone();
        spawn_local(async move {
            if answer(&first, Ok(Reply::Done)).await.is_ok() {
                server.converse(&mut first).await;
            }
            if server.is_tethered.get() {
                server.dismissed.cancel();
            }
        });
        tokio::select! {
            () = self.accept(&listener) => {}
            _ = signals.readable() => {}
            () = self.dismissed.cancelled() => {}
            () = self.session_closed() => {}
        }
        drop(listener);
        if let Some(session) = self.session.get() {
            session.delete(false).await?;
        }
        let _ = std::fs::remove_file(self.host.runtime_dir.socket(self.id));
        let farewells = tokio::time::timeout(FAREWELL, self.until(|| self.in_flight.get() == 0)).await;
        threads::begin_exit();
        farewells.map_err(|_| Kind::Internal.because("a request outlasted its session"))
    }

    async fn until(&self, condition: impl Fn() -> bool) {
        while !condition() {
            self.changed.notified().await;
        }
    }

    async fn session_closed(&self) {
        self.until(|| self.session.get().is_some()).await;
        if let Some(session) = self.session.get() {
            session.closed.cancelled().await;
        }
    }

    async fn accept(self: &Rc<Self>, listener: &AsyncFd<OwnedFd>) {
        while let Ok(mut ready) = listener.readable().await {
            match accept_with(listener.get_ref(), SocketFlags::CLOEXEC) {
                Ok(socket) => drop(spawn_local(self.clone().welcome(socket))),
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
        while let Ok(channel) = client.channel_mut()
            && let Ok(request) = channel.receive().await
        {
            let has_body = matches!(
                request,
                Request::File(FileRequest::Upload(..))
                    | Request::Run(RunRequest::Input { .. })
                    | Request::Artifact { request: ArtifactRequest::Apply, .. }
            );
            self.in_flight.set(self.in_flight.get() + 1);
            let reply = self.serve(request, client).await;
            // The rest of a refused body is not worth reading.
            let is_over = has_body && reply.is_err();
            let is_new = matches!(reply, Ok(Reply::Created { .. }));
            let answered = answer(client, reply).await;
            // Nobody knows of this session, and so nobody would delete it.
            if is_new && answered.is_err() {
                self.dismissed.cancel();
            }
            self.in_flight.set(self.in_flight.get() - 1);
            self.changed.notify_waiters();
            if is_over || answered.is_err() {
                return;
            }
        }
    }

    async fn serve(&self, request: Request, client: &mut Client) -> Result<Reply> {
        let no_session = || Kind::NoSession.because(format!("no session {}", self.id));
        match (self.session.get(), request) {
            (Some(session), request) => dispatch(session, request, client).await,
            (None, Request::Create(create)) => {
                let spare = self.spare.take().ok_or_else(no_session)?;
                let (tethered, namespace_micros) =
                    (create.tethered, spare.namespace_time.as_micros().try_into().unwrap_or(u64::MAX));
                let (session, warnings) =
                    Box::pin(spare.create(*create)).await.inspect_err(|_| self.dismissed.cancel())?;
                self.is_tethered.set(tethered);
                Ok(Reply::Created {
                    status: self.session.get_or_init(|| session).fresh_status().into(),
                    warnings,
                    namespace_micros,
                })
            }
            (None, _) => Err(no_session()),
        }
    }
}
