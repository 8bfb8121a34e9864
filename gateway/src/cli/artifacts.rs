//! `changes`, `diff` and `commit`.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use isoexec_protocol::{
    self as protocol, BytePath, ChangeKind, Commit, Committed, Context, FileKind, Kind, Progress, Result,
    call,
};

use super::finder::resolve;
use super::output::{Output, progress, table};
use crate::api::ChangeList;
use crate::service::Sessions;
use crate::supervisors::Link;

#[derive(Args)]
pub struct Target {
    id: String,
    /// Which of several overlays [default: the first]
    #[arg(long, value_name = "PATH")]
    workspace: Option<PathBuf>,
}

#[derive(Args)]
pub struct CommitFlags {
    #[command(flatten)]
    target: Target,
    /// What to do with paths that the workspace has
    #[arg(long, default_value = "overwrite")]
    strategy: Strategy,
    /// Commit only this, relative to the workspace
    #[arg(long)]
    path: Vec<PathBuf>,
    /// Kill background processes, and drop what was committed from the upper
    #[arg(long)]
    reset: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Strategy {
    Overwrite,
    SkipExisting,
    FailOnConflict,
}

impl Target {
    async fn open(self, sessions: &Sessions) -> Result<(Link, Option<BytePath>)> {
        let link = sessions.link_or_retained(resolve(sessions, &self.id).await?).await?;
        Ok((link, self.workspace.map(Into::into)))
    }
}

pub async fn changes(sessions: &Sessions, target: Target, output: Output) -> Result<()> {
    let (link, workspace) = target.open(sessions).await?;
    let list = ChangeList::fetch(link, workspace).await?;
    output.show(&list, || {
        table(list.changes.iter().map(|change| {
            let verb = match change.change {
                ChangeKind::Added => "added",
                ChangeKind::Modified => "modified",
                ChangeKind::Deleted => "deleted",
            };
            [
                verb.into(),
                format!(
                    "{}{}",
                    change.path.display(),
                    if change.kind == FileKind::Directory { "/" } else { "" }
                ),
            ]
        }))
    })
}

pub async fn diff(sessions: &Sessions, target: Target, file: Option<PathBuf>) -> Result<()> {
    if file.is_none() && io::stdout().is_terminal() {
        return Err(Kind::Invalid.because("a diff is a tar.gz; pass -o FILE, or redirect it"));
    }
    let (link, workspace) = target.open(sessions).await?;
    save_diff(link, workspace, file.as_deref()).await
}

/// Opens `file` only once there is a diff to put in it.
pub async fn save_diff(mut link: Link, workspace: Option<BytePath>, file: Option<&Path>) -> Result<()> {
    let bar = progress("{spinner} diff: {bytes} ({bytes_per_sec})");
    link.call(call::diff(workspace, Default::default())).await?;
    let mut sink: Box<dyn Write> = match file {
        Some(path) => Box::new(File::create(path).cannot(format_args!("write {path:?}"))?),
        None => Box::new(io::stdout()),
    };
    while let Some(bytes) = link.data().await? {
        sink.write_all(&bytes).cannot("write the diff")?;
        bar.inc(bytes.len() as u64);
    }
    sink.flush().cannot("write the diff")
}

pub async fn commit(
    sessions: &Sessions,
    CommitFlags { target, strategy, path, reset }: CommitFlags,
    output: Output,
) -> Result<()> {
    let strategy = match strategy {
        Strategy::Overwrite => protocol::Strategy::Overwrite,
        Strategy::SkipExisting => protocol::Strategy::SkipExisting,
        Strategy::FailOnConflict => protocol::Strategy::FailOnConflict,
    };
    let paths = (!path.is_empty()).then(|| path.into_iter().map(Into::into).collect());
    let (link, workspace) = target.open(sessions).await?;
    let result =
        commit_with_progress(link, workspace, Commit { strategy, paths, reset, ..Commit::default() }).await?;
    output.show(&result, || {
        let skipped = table(result.skipped.iter().map(|path| ["skipped".into(), path.display().to_string()]));
        format!("{skipped}committed {} change(s)\n", result.committed)
    })
}

pub async fn commit_with_progress(
    link: Link,
    workspace: Option<BytePath>,
    commit: Commit,
) -> Result<Committed> {
    let bar = progress("{spinner} commit: {pos}/{len} {wide_bar}");
    let show = |Progress { done, total }| {
        bar.set_length(total);
        bar.set_position(done);
    };
    link.gather(call::commit(workspace, commit), show).await
}
