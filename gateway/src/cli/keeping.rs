//! Keeping the changes of `run`, whose session ends with it.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Commit, Context, Failure, Filter, Result, Uuid, call};

use super::artifacts::{commit_with_progress, exceptions, save_diff};
use crate::service::Sessions;

/// Leaves no new file, which the command would see in its workspace.
pub fn check_writable(path: &Path) -> io::Result<()> {
    match File::create_new(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            File::options().append(true).create(true).open(path).map(drop)
        }
        made => made.and_then(|_| std::fs::remove_file(path)),
    }
}

pub struct Changes<'a> {
    pub sessions: &'a Sessions,
    pub session: Uuid,
}

/// Why the changes were not kept as asked. The message says where they are.
pub struct NotKept {
    pub failure: Failure,
    /// Whether only the session has them, so that it must live on.
    pub needs_session: bool,
}

impl Changes<'_> {
    /// Tries both ways that were asked for. If none works, saves a diff among the temporary files, and failing that
    /// leaves the changes in the session.
    pub async fn keep(
        &self,
        diff: Option<&Path>,
        filter: Filter,
        commit: Option<Commit>,
    ) -> Result<(), NotKept> {
        let mut failure = None;
        let mut fate = None;
        if let Some(path) = diff {
            match self.save(path, filter).await {
                Ok(()) => fate = Some(format!("the changes are in {path:?}")),
                Err(failed) => failure = Some(failed),
            }
        }
        if let Some(request) = commit {
            match self.commit(request).await {
                Ok(()) => fate = Some("the changes were committed".into()),
                Err(failed) => failure = Some(failed),
            }
        }
        let Some(failure) = failure else { return Ok(()) };
        if fate.is_none() {
            fate = self.rescue().await.ok().map(|path| format!("the changes are in {path:?}"));
        }
        let needs_session = fate.is_none() && self.session_answers().await;
        let fate = fate.unwrap_or_else(|| match needs_session {
            true => format!("the changes are in session {}, which lives until `isoexec rm`", self.session),
            false => "the changes are lost".into(),
        });
        Err(NotKept { failure: failure.kind.because(format!("{failure}; {fate}")), needs_session })
    }

    /// Saves all the changes, since the filter may be what failed.
    async fn rescue(&self) -> Result<PathBuf> {
        let path = std::env::temp_dir().join(format!("isoexec-{}.tar.gz", self.session));
        File::options().write(true).create_new(true).mode(0o600).open(&path).cannot("make a file")?;
        let saved = self.save(&path, Filter::default()).await;
        if saved.is_err() {
            // Half a diff is of no use, and the caller is not told of this file.
            let _ = std::fs::remove_file(&path);
        }
        saved.map(|()| path)
    }

    async fn session_answers(&self) -> bool {
        let Ok(link) = self.sessions.link(self.session).await else { return false };
        link.ask(call::status()).await.is_ok()
    }

    /// Like `commit`, it takes a connection of its own, since a failure may leave one in the middle of a reply.
    async fn save(&self, path: &Path, filter: Filter) -> Result<()> {
        save_diff(self.sessions.link(self.session).await?, call::diff(None, filter), Some(path)).await
    }

    async fn commit(&self, request: Commit) -> Result<()> {
        let result = commit_with_progress(self.sessions.link(self.session).await?, None, request).await?;
        exceptions(&result).lines().for_each(|line| eprintln!("isoexec: {line}"));
        Ok(())
    }
}
