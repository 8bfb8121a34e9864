//! One connection to the supervisor, which a request may take to a thread and back.

use std::sync::{Arc, Mutex};

use isoexec_protocol::{AsyncChannel, Channel, ChannelError, Result};

use crate::{threads, transfer};

/// Empty while a thread has the connection, or if it could not be brought back.
pub struct Client(Option<AsyncChannel>);

impl Client {
    pub fn new(channel: AsyncChannel) -> Self {
        Self(Some(channel))
    }

    pub fn channel(&self) -> Result<&AsyncChannel, ChannelError> {
        self.0.as_ref().ok_or(ChannelError::Closed)
    }

    pub fn channel_mut(&mut self) -> Result<&mut AsyncChannel, ChannelError> {
        self.0.as_mut().ok_or(ChannelError::Closed)
    }

    /// Resolves when the other end has gone.
    pub async fn closed(&self) {
        if let Some(channel) = &self.0 {
            channel.closed().await;
        }
    }

    /// Runs `work` on a thread of its own, with the connection.
    pub async fn on_thread<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Channel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut channel = self.0.take().ok_or(ChannelError::Closed)?.into_blocking();
        channel.stall_timeout = Some(transfer::STALL_TIMEOUT);
        // Shared, so that it comes back even if no thread can be started.
        let shared = Arc::new(Mutex::new(channel));
        let lent = shared.clone();
        let result = threads::on_thread(move || work(&mut threads::locked(&lent))).await;
        let channel = Arc::into_inner(shared).and_then(|channel| channel.into_inner().ok());
        self.0 = channel.and_then(|channel| AsyncChannel::new(channel).ok());
        result
    }
}
