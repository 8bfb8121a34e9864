//! Finding sessions without a gateway: by their sockets and their records.

use std::collections::BTreeSet;
use std::sync::Arc;

use isoexec_protocol::{Context, Host, Kind, Record, Records, Result, Role, RuntimeDir, Uuid};

use crate::probe::{isolator_executable, raise_open_files};
use crate::serve::read_host;
use crate::supervisors::{Launcher, Link, load_record};

pub struct Finder {
    pub runtime_dir: RuntimeDir,
}

/// The one of `ids` that starts with `prefix`.
pub fn by_prefix(what: &str, prefix: &str, ids: impl IntoIterator<Item = Uuid>) -> Result<Uuid> {
    let matches: Vec<_> =
        ids.into_iter().filter(|id| id.to_string().starts_with(&prefix.to_ascii_lowercase())).collect();
    match matches[..] {
        [id] if !prefix.is_empty() => Ok(id),
        [] => Err(Kind::NoSession.because(format!("no {what} starts with {prefix:?}"))),
        _ => Err(Kind::Invalid
            .because(format!("{prefix:?} is ambiguous: {} {what}s start with it", matches.len()))),
    }
}

impl Finder {
    pub fn new(runtime_dir: RuntimeDir) -> Self {
        Self { runtime_dir }
    }

    pub fn host(&self) -> Option<Host> {
        read_host(&self.runtime_dir)
    }

    /// Starts supervisors as the last gateway here did.
    pub fn launcher(&self) -> Result<Arc<Launcher>> {
        let host = self.host().ok_or_else(|| {
            Kind::Unavailable.because(format!("no gateway has run in {:?}", self.runtime_dir.0))
        })?;
        raise_open_files();
        isolator_executable(host.isolator).map(|bwrap| Launcher::new(host, bwrap))
    }

    pub fn record(&self, id: Uuid) -> Result<Option<Record>> {
        self.host().map_or(Ok(None), |host| load_record(&host, id))
    }

    /// The ids of all sockets, spares' too, and of the records that are not another gateway's to serve.
    pub fn ids(&self) -> Result<BTreeSet<Uuid>> {
        let directory = &self.runtime_dir.0;
        let mut ids =
            self.runtime_dir.ids().cannot(format_args!("read {directory:?}, which only root may"))?;
        if let Some(host) = self.host()
            && let Some(upper_root) = &host.upper_root
        {
            let recorded = Records::under(upper_root).ids().cannot("list the records")?;
            ids.extend(recorded.into_iter().filter(|&id| !matches!(load_record(&host, id), Ok(None))));
        }
        Ok(ids.into_iter().collect())
    }

    pub async fn resolve(&self, prefix: &str) -> Result<Uuid> {
        let mut candidates = Vec::new();
        for id in
            self.ids()?.into_iter().filter(|id| id.to_string().starts_with(&prefix.to_ascii_lowercase()))
        {
            // A spare has an id too, and must not make a prefix ambiguous.
            let is_spare = async { Link::connect(&self.runtime_dir, id).await.ok()?.status().await.err() };
            if prefix.parse() == Ok(id)
                || is_spare.await.is_none_or(|failure| failure.kind != Kind::NoSession)
            {
                candidates.push(id);
            }
        }
        by_prefix("session", prefix, candidates)
    }

    /// A connection to a live session.
    pub async fn link(&self, prefix: &str) -> Result<Link> {
        Link::connect(&self.runtime_dir, self.resolve(prefix).await?).await
    }

    /// A connection, good for one request, to a session that is live or retained.
    pub async fn link_or_retained(&self, id: Uuid) -> Result<Link> {
        match Link::connect(&self.runtime_dir, id).await {
            Err(failure) if failure.kind == Kind::NoSession && self.record(id)?.is_some() => {
                self.launcher()?.helper(id, Role::Retained).await
            }
            link => link,
        }
    }
}
