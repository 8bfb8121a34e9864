//! `changes`, `diff` and `commit`.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use isoexec_protocol::{
    self as protocol, ArtifactRequest, ChangeKind, Commit, Committed, Context, FileKind, Kind, Request,
    Result,
};

use super::finder::Finder;
use super::output::{Output, progress, table};
use crate::api::ChangeList;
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
    async fn open(self, finder: &Finder, request: ArtifactRequest) -> Result<(Link, Request)> {
        let link = finder.link_or_retained(finder.resolve(&self.id).await?).await?;
        Ok((link, Request::Artifact { workspace: self.workspace.map(Into::into), request }))
    }
}

pub async fn changes(finder: &Finder, target: Target, output: Output) -> Result<()> {
    let (link, request) = target.open(finder, ArtifactRequest::Changes).await?;
    let (changes, stale) = link.changes(&request).await?;
    let list = ChangeList { changes, stale };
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

pub async fn diff(finder: &Finder, target: Target, file: Option<PathBuf>) -> Result<()> {
    if file.is_none() && io::stdout().is_terminal() {
        return Err(Kind::Invalid.because("a diff is a tar.gz; pass -o FILE, or redirect it"));
    }
    let (mut link, request) = target.open(finder, ArtifactRequest::Diff).await?;
    save_diff(&mut link, &request, file.as_deref()).await
}

/// Opens `file` only once there is a diff to put in it.
pub async fn save_diff(link: &mut Link, request: &Request, file: Option<&Path>) -> Result<()> {
    let bar = progress("{spinner} diff: {bytes} ({bytes_per_sec})");
    link.call(request).await?;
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
    finder: &Finder,
    CommitFlags { target, strategy, path, reset }: CommitFlags,
    output: Output,
) -> Result<()> {
    let strategy = match strategy {
        Strategy::Overwrite => protocol::Strategy::Overwrite,
        Strategy::SkipExisting => protocol::Strategy::SkipExisting,
        Strategy::FailOnConflict => protocol::Strategy::FailOnConflict,
    };
    let paths = (!path.is_empty()).then(|| path.into_iter().map(Into::into).collect());
    let (mut link, request) =
        target.open(finder, ArtifactRequest::Commit(Commit { strategy, paths, reset })).await?;
    let result = commit_with_progress(&mut link, &request).await?;
    output.show(&result, || {
        let skipped = table(result.skipped.iter().map(|path| ["skipped".into(), path.display().to_string()]));
        format!("{skipped}committed {} change(s)\n", result.committed)
    })
}

pub async fn commit_with_progress(link: &mut Link, request: &Request) -> Result<Committed> {
    let bar = progress("{spinner} commit: {pos}/{len} {wide_bar}");
    let show = |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    };
    link.commit(request, show).await
}
