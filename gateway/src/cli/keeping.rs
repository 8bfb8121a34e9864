//! Keeping the changes of `run`, whose session ends with it.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use isoexec_protocol::{Commit, Context, Result, Uuid};

use super::artifacts::{commit_with_progress, save_diff};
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

impl Changes<'_> {
    /// Tries both ways that were asked for. If none works, saves a diff among the temporary files.
    pub async fn keep(&self, diff: Option<&Path>, commit: bool) -> Result<()> {
        let mut results = Vec::new();
        if let Some(path) = diff {
            results.push(self.save(path).await);
        }
        if commit {
            results.push(self.commit().await);
        }
        let failures: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
        let Some(failure) = failures.last() else { return Ok(()) };
        let fate = match diff {
            _ if failures.len() == results.len() => self.rescue().await,
            Some(path) if results[0].is_ok() => format!("the changes are in {path:?}"),
            _ => "the changes were committed".into(),
        };
        Err(failure.kind.because(format!("{failure}; {fate}")))
    }

    /// Says what became of the changes.
    async fn rescue(&self) -> String {
        let path = std::env::temp_dir().join(format!("isoexec-{}.tar.gz", self.session));
        let save = async {
            File::options().write(true).create_new(true).mode(0o600).open(&path).cannot("make a file")?;
            self.save(&path).await.inspect_err(|_| drop(std::fs::remove_file(&path)))
        };
        save.await.map_or("the changes are lost".into(), |()| format!("the changes are in {path:?}"))
    }

    /// Like `commit`, it takes a connection of its own, since a failure may leave one in the middle of a reply.
    async fn save(&self, path: &Path) -> Result<()> {
        save_diff(self.sessions.link(self.session).await?, None, Some(path)).await
    }

    async fn commit(&self) -> Result<()> {
        commit_with_progress(self.sessions.link(self.session).await?, None, Commit::default()).await.map(drop)
    }
}
