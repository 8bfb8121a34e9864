//! What is done around the jobs that someone asked for: making room, clearing up, and hiding the credentials.

use std::time::Duration;

use isoexec_images::{Lookup, Name, Origin};
use isoexec_protocol::{ImageRef, Result};
use tokio::net::UnixListener;
use tokio::time::{sleep, timeout};

use super::Images;
use super::job::Task;
use crate::supervisors::Table;

/// For more reasons to collect to be served in one pass.
const LITTER_DELAY: Duration = Duration::from_millis(200);
/// For what a gateway is not told of: a retained session or `isoexec run` that lets go of an image, and a spare
/// whose image loses its name.
const SWEEP_PAUSE: Duration = Duration::from_secs(60);
/// Between two looks for a `config.json` that a `docker login` has made.
const LOGIN_PAUSE: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(5);

impl Images {
    /// A gateway's part. Never returns.
    pub async fn maintain(&self, command_line: UnixListener) {
        let Some(table) = self.table.as_ref().filter(|_| self.store().is_ok()) else {
            return std::future::pending().await;
        };
        tokio::join!(
            self.sweep(),
            self.follow_sessions(table),
            self.serve(command_line),
            self.watch_for_login()
        );
    }

    async fn sweep(&self) {
        loop {
            if !self.collect().await {
                sleep(RETRY_AFTER).await;
            }
            timeout(SWEEP_PAUSE, self.litter.notified()).await.ok();
            sleep(LITTER_DELAY).await;
        }
    }

    async fn watch_for_login(&self) {
        loop {
            sleep(LOGIN_PAUSE).await;
            self.hide_docker_config().await;
        }
    }

    async fn follow_sessions(&self, table: &Table) {
        // Most sessions' images still have the name that they were asked for by, and need no collection.
        let has_its_name = |image: &ImageRef| {
            let found = image.name.parse().and_then(|name| self.store.try_find(&name));
            !image.name.contains('@')
                && matches!(found, Ok(Lookup::Found(held)) if held.image().digest.to_string() == image.digest)
        };
        loop {
            if !table.released_images().await.iter().all(has_its_name) {
                self.litter.notify_one();
            }
            sleep(LITTER_DELAY).await;
        }
    }

    async fn serve(&self, command_line: UnixListener) {
        loop {
            match command_line.accept().await {
                // A command that has been interrupted needs no answer.
                Ok((socket, _)) => self.answer(socket).await.unwrap_or_default(),
                Err(_) => sleep(LITTER_DELAY).await,
            }
        }
    }

    /// A gateway collects in the background. The command line has no later time.
    pub(super) async fn collect_soon(&self) {
        match self.table {
            Some(_) => self.litter.notify_one(),
            None => _ = self.collect().await,
        }
    }

    /// Removes what has no name and no session, and says whether it could.
    async fn collect(&self) -> bool {
        let collect = async {
            // A gateway that has never had an image starts no worker.
            if self.store().is_ok() && self.store.exists()? {
                self.dismiss_spares_but_for(self.digests(|_, _| true)?).await;
                self.chore(Task::Collect).await?;
            }
            Result::<()>::Ok(())
        };
        let warn = |failure: &isoexec_protocol::Failure| {
            tracing::warn!(error = failure.message, "cannot collect in the store of images");
        };
        collect.await.inspect_err(warn).is_ok()
    }

    /// If the store has a bound, frees the images that only spares hold, but for the one that is being `renewed`.
    pub(super) async fn allow_evictions(&self, renewed: Option<&Name>) -> Result<()> {
        if self.setup.limits.store_bytes == 0 {
            return Ok(());
        }
        let staying = self.digests(|name, origin| origin == Origin::Kept || Some(name) == renewed)?;
        self.dismiss_spares_but_for(staying).await;
        Ok(())
    }

    /// Has sessions mask a `config.json` that was not there when the gateway started.
    pub(super) async fn hide_docker_config(&self) {
        let (Some(host), Some(file)) = (self.sessions.host(), &self.setup.registries.docker_config) else {
            return;
        };
        if !host.private_files.contains(file)
            && crate::settings::must_hide(file, &host.shown_secrets)
            && let Err(failure) = crate::peers::hide(host, file).await
        {
            tracing::warn!(why = failure.message, "sessions may be able to read Docker's config.json");
        }
    }
}
