//! Who holds images: live sessions, and the spares that a gateway has prepared for one.
//!
//! The command line cannot end a gateway's spares itself. It connects to `spares.sock` in the runtime directory, sends
//! the digests whose spares may stay, and is answered once the others have gone.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use isoexec_images::Digest;
use isoexec_protocol::{AsyncChannel, Channel, Context, Kind, Result, Status, Uuid, call};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::Images;

const SOCKET: &str = "spares.sock";
/// For a supervisor to say its status.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
/// For the whole of one exchange on the socket. A spare that does not end is killed sooner.
const DISMISS_TIMEOUT: Duration = Duration::from_secs(15);
const SESSIONS_AT_ONCE: usize = 64;

impl Images {
    /// The live sessions on each image, by its digest.
    pub(super) async fn users(&self) -> Result<HashMap<String, Vec<Uuid>>> {
        let statuses: Vec<_> = match &self.table {
            Some(table) => table
                .list(&[])
                .await?
                .into_iter()
                .map(|seen| seen.status.filter(|_| seen.death.is_none()))
                .collect(),
            None => {
                let ids = self.sessions.runtime_dir.ids().cannot("list the sessions' sockets")?;
                let asked =
                    stream::iter(ids).map(|id| async move { self.status(id).await.ok().map(Arc::new) });
                asked.buffer_unordered(SESSIONS_AT_ONCE).collect().await
            }
        };
        let mut users = HashMap::<_, Vec<_>>::new();
        for status in statuses.iter().flatten().filter(|status| status.death.is_none()) {
            if let Some(image) = status.spec.shape.stored() {
                users.entry(image.digest.clone()).or_default().push(status.id);
            }
        }
        Ok(users)
    }

    /// One live session on the image, if it has any.
    pub(super) async fn any_user(&self, digest: &Digest) -> Result<Option<Uuid>> {
        for id in self.users().await?.remove(&digest.to_string()).unwrap_or_default() {
            // A gateway's table still lists a session that the command line has only just ended.
            match self.status(id).await {
                Err(failure) if matches!(failure.kind, Kind::NoSession | Kind::Dead) => {}
                _ => return Ok(Some(id)),
            }
        }
        Ok(None)
    }

    async fn status(&self, id: Uuid) -> Result<Status> {
        let ask = async { self.sessions.link(id).await?.ask(call::status()).await };
        timeout(STATUS_TIMEOUT, ask).await.cannot("ask for a session's status")?
    }

    /// Ends the spares that are prepared for any other image than these, and waits until they have let go of it.
    pub(super) async fn dismiss_spares_but_for(&self, wanted: Vec<Digest>) {
        let wanted: Vec<_> = wanted.iter().map(Digest::to_string).collect();
        match &self.table {
            Some(table) => table.spares.dismiss_images_but(&wanted).await,
            None => {
                let ask = async {
                    let socket = self.at_socket(std::os::unix::net::UnixStream::connect)?;
                    let mut gateway = AsyncChannel::new(Channel::new(socket))?;
                    gateway.send(&wanted).await?;
                    Result::<()>::Ok(gateway.receive().await?)
                };
                // With no gateway there are no spares.
                timeout(DISMISS_TIMEOUT, ask).await.ok();
            }
        }
    }

    /// Listens for the command line. The caller has the runtime directory's lock.
    pub fn listen(&self) -> Result<UnixListener> {
        self.at_socket(|path: String| {
            // The last gateway's may be there.
            std::fs::remove_file(&path).ok();
            UnixListener::bind(path)
        })
    }

    /// Does for the command line what [`Images::dismiss_spares_but_for`] does here.
    pub(super) async fn answer(&self, socket: UnixStream) -> Result<()> {
        let exchange = async {
            let mut caller = AsyncChannel::new(Channel::new(socket.into_std().cannot("take a connection")?))?;
            self.dismiss_spares_but_for(caller.receive().await?).await;
            Ok(caller.send(&()).await?)
        };
        timeout(DISMISS_TIMEOUT, exchange).await.cannot("answer the command line")?
    }

    /// Goes through the open directory, since its path may be too long for a socket address.
    fn at_socket<T>(&self, action: impl FnOnce(String) -> io::Result<T>) -> Result<T> {
        let path = &self.sessions.runtime_dir.0;
        let done = File::open(path)
            .and_then(|directory| action(format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd())));
        done.cannot(format_args!("use {:?}", path.join(SOCKET)))
    }
}
