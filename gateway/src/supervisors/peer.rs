//! The other end of a connection: how to reach a supervisor, and what to say when it has gone.

use std::io::ErrorKind;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use isoexec_protocol::{
    AsyncChannel, Channel, ChannelError, Context, Failure, Kind, Result, RuntimeDir, Uuid,
};
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

use crate::lock;

/// A request may rightly take minutes, but a supervisor's event loop never stalls. So a long wait is checked by
/// asking for a greeting on another connection, which has this long to come.
const GREETING_TIMEOUT: Duration = Duration::from_secs(4);
const CHECK_AFTER: Duration = Duration::from_secs(1);
/// From a connection's closing until whoever watches the process says how that ended.
const FATE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_IDLE_CONNECTIONS: usize = 2;

pub struct Peer {
    runtime_dir: Arc<RuntimeDir>,
    pub id: Uuid,
    idle: Mutex<Vec<AsyncChannel>>,
    /// `None` if no one watches the process.
    fate: Option<SetOnce<Fate>>,
}

/// What became of a session whose supervisor can no longer be asked.
pub enum Fate {
    Ended,
    Died(String),
}

pub fn unknown(id: Uuid) -> Failure {
    Kind::NoSession.because(format!("no session {id}"))
}

impl Peer {
    pub fn unwatched(runtime_dir: Arc<RuntimeDir>, id: Uuid) -> Arc<Self> {
        Arc::new(Self { runtime_dir, id, idle: Mutex::default(), fate: None })
    }

    /// One that will be told its [`Fate`].
    pub fn watched(runtime_dir: Arc<RuntimeDir>, id: Uuid) -> Arc<Self> {
        Arc::new(Self { runtime_dir, id, idle: Mutex::default(), fate: Some(SetOnce::new()) })
    }

    /// The first fate that it is told stands.
    pub fn seal(&self, fate: Fate) {
        if self.fate.as_ref().is_some_and(|slot| slot.set(fate).is_ok()) {
            lock(&self.idle).clear();
        }
    }

    /// Keeps a connection for the next request.
    pub fn keep_idle(&self, channel: AsyncChannel) {
        let mut idle = lock(&self.idle);
        if idle.len() < MAX_IDLE_CONNECTIONS && self.fate.as_ref().is_some_and(|fate| !fate.initialized()) {
            idle.push(channel);
        }
    }

    /// An idle connection, or else a new one.
    pub async fn channel(&self) -> Result<AsyncChannel> {
        let idle = lock(&self.idle).pop();
        match idle {
            Some(channel) => Ok(channel),
            None => Box::pin(self.connect()).await,
        }
    }

    async fn connect(&self) -> Result<AsyncChannel> {
        let socket = match self.runtime_dir.connect(self.id) {
            // A supervisor that ends well removes its socket.
            Err(error) if error.kind() == ErrorKind::ConnectionRefused && self.fate.is_none() => {
                return Err(
                    Kind::Dead.because(format!("session {} is dead: its supervisor was lost", self.id))
                );
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                return Err(self.why_gone().await);
            }
            socket => socket.cannot("connect to the session's supervisor")?,
        };
        match greet(socket).await {
            Ok(channel) => Ok(channel),
            Err(error) => Err(self.explain(error).await),
        }
    }

    /// Whether the supervisor greets a new connection.
    pub async fn is_serving(&self) -> bool {
        match self.runtime_dir.connect(self.id) {
            Ok(socket) => greet(socket).await.is_ok(),
            Err(_) => false,
        }
    }

    /// Does `work`, unless the supervisor stops answering.
    pub async fn unless_hung<T>(
        &self,
        work: impl Future<Output = Result<T, ChannelError>>,
    ) -> Result<T, ChannelError> {
        let hung = async {
            loop {
                sleep(CHECK_AFTER).await;
                if let Ok(socket) = self.runtime_dir.connect(self.id)
                    && let Err(error @ ChannelError::TimedOut) = greet(socket).await
                {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            result = work => result,
            error = hung => Err(error),
        }
    }

    pub async fn explain(&self, error: ChannelError) -> Failure {
        match error {
            ChannelError::Closed => self.why_gone().await,
            ChannelError::TimedOut => {
                Kind::Unavailable.because("the session's supervisor does not answer; deleting it still works")
            }
            other => other.into(),
        }
    }

    /// What to tell a caller whose connection to the supervisor has closed.
    pub async fn why_gone(&self) -> Failure {
        let Some(fate) = &self.fate else {
            return Kind::NoSession.because(format!("the supervisor of session {} has gone", self.id));
        };
        match timeout(FATE_TIMEOUT, fate.wait()).await {
            Ok(Fate::Died(detail)) => Kind::Dead.because(format!("the session is dead: {detail}")),
            Ok(Fate::Ended) => unknown(self.id),
            Err(_) => Kind::Unavailable.because("the session's supervisor closed the connection"),
        }
    }
}

async fn greet(socket: std::os::fd::OwnedFd) -> Result<AsyncChannel, ChannelError> {
    let mut channel = AsyncChannel::new(Channel::new(socket))?;
    timeout(GREETING_TIMEOUT, channel.greet_supervisor()).await.map_err(|_| ChannelError::TimedOut)??;
    Ok(channel)
}
