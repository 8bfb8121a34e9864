//! `changes`, `diff`, `apply` and `commit`.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use isoexec_protocol::{
    self as protocol, BytePath, Call, ChangeKind, Commit, Committed, Content, Context, FileKind, Filter,
    Kind, Progress, Result, Since, call,
};

use super::bodies::send_all;
use super::finder::resolve;
use super::output::{Output, print, printable, progress, table};
use super::patch::Painter;
use super::{checkpoints, input};
use crate::api::{ChangeEntry, ChangeList, CommitResult, DiffFormat};
use crate::service::Sessions;
use crate::supervisors::Link;

#[derive(Args)]
pub struct Target {
    id: String,
    /// Which of several overlays [default: the first]
    #[arg(long, value_name = "PATH")]
    workspace: Option<PathBuf>,
}

// Which of the changes a command takes.
#[derive(Args)]
pub struct Selection {
    /// Take only this and what lies beneath it, relative to the workspace
    #[arg(long)]
    path: Vec<PathBuf>,
    /// Leave out what matches this
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
}

impl Selection {
    pub fn is_given(&self) -> bool {
        !self.path.is_empty() || !self.exclude.is_empty()
    }
}

impl From<Selection> for Filter {
    fn from(Selection { path, exclude }: Selection) -> Self {
        Self {
            paths: (!path.is_empty()).then(|| path.into_iter().map(Into::into).collect()),
            exclude,
            since: None,
        }
    }
}

#[derive(Args)]
pub struct ChangesFlags {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    selection: Selection,
    /// Tell the changes from this checkpoint, or with `fork` from the session as created
    #[arg(long, value_name = "CHECKPOINT|fork")]
    since: Option<String>,
}

impl ChangesFlags {
    async fn open(self, sessions: &Sessions) -> Result<(Link, Option<BytePath>, Filter)> {
        let since = match self.since.as_deref().map(|text| (text, text.parse())) {
            None => None,
            Some((_, Ok(since))) => Some(since),
            Some((prefix, Err(_))) => {
                let session = resolve(sessions, &self.target.id).await?;
                checkpoints::find(sessions, session, Some(prefix)).await?.map(Since::Checkpoint)
            }
        };
        let (link, workspace) = self.target.open(sessions).await?;
        Ok((link, workspace, Filter { since, ..self.selection.into() }))
    }
}

#[derive(Args)]
pub struct DiffFlags {
    #[command(flatten)]
    changes: ChangesFlags,
    /// The form to write
    #[arg(long, default_value = "tar")]
    format: DiffFormat,
    /// Short for --format patch
    #[arg(long, conflicts_with = "format")]
    patch: bool,
    /// Write here and not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

// How a commit writes.
#[derive(Args)]
pub struct CommitPolicy {
    /// What a commit does with paths that the workspace has [default: fail-on-conflict]
    #[arg(long)]
    strategy: Option<Strategy>,
    /// Commit the setuid and setgid bits and the capabilities that the session gave to files
    #[arg(long)]
    keep_special_bits: bool,
}

impl CommitPolicy {
    pub fn is_given(&self) -> bool {
        self.strategy.is_some() || self.keep_special_bits
    }

    pub fn request(&self, Filter { paths, exclude, .. }: Filter) -> Commit {
        let strategy = match self.strategy {
            None => protocol::Strategy::default(),
            Some(Strategy::Overwrite) => protocol::Strategy::Overwrite,
            Some(Strategy::SkipExisting) => protocol::Strategy::SkipExisting,
            Some(Strategy::FailOnConflict) => protocol::Strategy::FailOnConflict,
        };
        Commit { strategy, paths, reset: false, exclude, keep_special_bits: self.keep_special_bits }
    }
}

#[derive(Args)]
pub struct CommitFlags {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    policy: CommitPolicy,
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

pub async fn changes(sessions: &Sessions, flags: ChangesFlags, output: Output) -> Result<()> {
    let (link, workspace, filter) = flags.open(sessions).await?;
    let list = ChangeList::fetch(link, workspace, filter).await?;
    output.show(&list, || {
        table(list.changes.iter().map(|change| {
            [
                verb_of(change.change).into(),
                change.mode.map(|digits| format!("{digits:03}")).unwrap_or_default(),
                change.uid.zip(change.gid).map(|(uid, gid)| format!("{uid}:{gid}")).unwrap_or_default(),
                name_of(change),
            ]
        }))
    })
}

pub fn verb_of(change: ChangeKind) -> &'static str {
    match change {
        ChangeKind::Added => "added",
        ChangeKind::Modified => "modified",
        ChangeKind::Deleted => "deleted",
    }
}

pub fn name_of(entry: &ChangeEntry) -> String {
    format!("{}{}", entry.path.display(), if entry.kind == FileKind::Directory { "/" } else { "" })
}

pub async fn diff(
    sessions: &Sessions,
    DiffFlags { changes, format, patch, output }: DiffFlags,
) -> Result<()> {
    let format = if patch { DiffFormat::Patch } else { format };
    let to_terminal = output.is_none() && io::stdout().is_terminal();
    if to_terminal && format == DiffFormat::Tar {
        return Err(Kind::Invalid.because("a diff is a tar.gz; pass -o FILE, or redirect it"));
    }
    let (mut link, workspace, filter) = changes.open(sessions).await?;
    let call = format.call(workspace, filter);
    if !to_terminal {
        return save_diff(link, call, output.as_deref()).await;
    }
    link.call(call).await?;
    let mut painter = Painter::new();
    while let Some(bytes) = link.data().await? {
        print(painter.paint(&bytes))?;
    }
    Ok(())
}

/// Opens `file` only once there is a diff to put in it.
pub async fn save_diff(mut link: Link, call: Call<Content>, file: Option<&Path>) -> Result<()> {
    let bar = progress("{spinner} diff: {bytes} ({bytes_per_sec})");
    link.call(call).await?;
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

#[derive(Args)]
pub struct ApplyFlags {
    #[command(flatten)]
    target: Target,
    /// What `diff` wrote, or any tar or tar.gz [default: standard input]
    file: Option<PathBuf>,
}

pub async fn apply(sessions: &Sessions, ApplyFlags { target, file }: ApplyFlags) -> Result<()> {
    let file = file.filter(|path| path != Path::new("-"));
    if file.is_none() && io::stdin().is_terminal() {
        return Err(Kind::Invalid.because("name a FILE, or redirect one to standard input"));
    }
    let (link, workspace) = target.open(sessions).await?;
    let Some(path) = file else { return input::send(link, call::apply(workspace)).await };
    let what = format!("{path:?}");
    send_all(link, call::apply(workspace), &what, |sink| io::copy(&mut File::open(path)?, sink).map(drop))
        .await
}

pub async fn commit(
    sessions: &Sessions,
    CommitFlags { target, selection, policy, reset }: CommitFlags,
    output: Output,
) -> Result<()> {
    let (link, workspace) = target.open(sessions).await?;
    let request = Commit { reset, ..policy.request(selection.into()) };
    let result = commit_with_progress(link, workspace, request).await?;
    let text = format!("{}committed {} change(s)\n", exceptions(&result), result.committed);
    output.show(&CommitResult::from(result), || text)
}

/// A line for each path that a commit did not write as the session had it.
pub fn exceptions(result: &Committed) -> String {
    let skipped = result.skipped.iter().map(|path| ("skipped", path));
    let cleared = result.cleared.iter().map(|path| ("cleared the special bits of", path));
    let line = |(what, path): (&str, &BytePath)| format!("{what} {}\n", printable(&path.to_string_lossy()));
    skipped.chain(cleared).map(line).collect()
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
