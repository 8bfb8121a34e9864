//! The changes as a patch that `git apply` takes.
//!
//! Git is never run: the repository is the session's, and so is its configuration. What git would see is worked out
//! from the ignore files and the index, in the earlier state and in the present one.

mod binary;
mod blob;
mod format;
mod ignore;
mod index;
mod names;
mod repository;
mod text;
mod trees;
mod visibility;

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use isoexec_protocol::{Channel, Content, Context, Failure, FileKind, Kind, Reply, Result};
use rustix::io::Errno;

use self::blob::{Blob, Mode, ObjectFormat};
pub use self::trees::Surroundings;
use self::visibility::Visibility;
use super::changes::{Change, Changes, Source};
use super::diff::check_size;
use super::merged::Merged;
use super::notes::{Found, modified};
use super::selection::{Fate, Selection};
use super::{Overlay, Scope, Witness};
use crate::layers::Layer;
use crate::transfer::Outflow;
use crate::tree::space::Space;
use crate::tree::{CHUNK_BYTES, Digest, Meta};

/// For finding short edits in all the files. Later ones get longer hunks, which give the same result.
const TEXT_DIFF_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Patch<'a> {
    changes: Changes<'a>,
    before: Merged,
    files: Vec<FileChange>,
    format: ObjectFormat,
    /// The whole patch, once it has been written out.
    spool: Option<File>,
    size: u64,
}

/// A file or link that differs in what git keeps of it.
struct FileChange {
    /// As the patch names it.
    path: PathBuf,
    /// In [`Patch::before`].
    old: Option<(Source, Mode)>,
    /// In [`Patch::changes`].
    new: Option<(Source, Mode)>,
}

impl<'a> Patch<'a> {
    /// Nothing may write to the session meanwhile. Fails if the files, old and new, hold more than `limit` bytes.
    pub fn of(
        overlay: &'a Overlay,
        witness: &mut Witness,
        scope: &Scope,
        surroundings: &Surroundings,
        limit: u64,
    ) -> Result<Self> {
        let changes = overlay.changes(witness, scope)?;
        let selection = Selection::of_scope(overlay, scope, &changes)?;
        let mut visibility =
            Visibility::of(overlay, scope.earlier.as_ref(), surroundings, selection.paths())?;
        let root = visibility.root().to_owned();
        let fates = selection.excluding_from(&root).fates(&changes, |_| false);
        let before = overlay.before(scope.earlier.as_ref())?;
        let format = visibility.object_format()?;
        let mut patch = Self { changes, before, files: Vec::new(), format, spool: None, size: 0 };
        for (index, fate) in fates.into_iter().enumerate() {
            let change = &patch.changes.list[index];
            let is_picked = fate.is_step() || fate == Fate::Implied;
            let Some(path) = change.path.strip_prefix(&root).ok().filter(|_| is_picked) else { continue };
            if !names::is_accepted(path) || overlay.is_covered(&change.path) {
                continue;
            }
            if let Some(obstacle) = &change.obstacle {
                match visibility.includes(change)? {
                    true => return Err(Failure::clone(obstacle)),
                    false => continue,
                }
            }
            let new = change.source().and_then(|source| Some((source.clone(), Mode::of(&source.meta)?)));
            let new = new.filter(|(_, mode)| *mode != Mode::Link || names::is_accepted_for_link(path));
            let had_file = matches!(change.found.kind(), Some(FileKind::File | FileKind::Symlink));
            if (had_file || new.is_some()) && visibility.includes(change)? {
                let file = FileChange { path: path.into(), old: None, new };
                patch.add(&change.clone(), file, had_file)?;
            }
        }
        check_size(patch.size, limit).map(|()| patch)
    }

    /// Adds `file` with its old version, unless git would see no difference.
    fn add(&mut self, change: &Change, mut file: FileChange, had_file: bool) -> Result<()> {
        let step = format!("add {:?} to the patch", change.name());
        if had_file {
            let old = self.original(change).cannot(&step)?;
            if self.is_same(change, old.as_ref(), &file).cannot(&step)? {
                return Ok(());
            }
            let message = || {
                format!(
                    "{:?} has been changed outside the session, so the version that a patch starts from is no longer \
                     to be had; exclude it, or take the diff as a tar",
                    change.path
                )
            };
            let lost = || Failure { paths: vec![change.name()], ..Kind::Stale.because(message()) };
            file.old = Some(old.ok_or_else(lost)?);
        }
        let sizes = file.old.iter().chain(&file.new).map(|(source, _)| source.meta.size);
        self.size = sizes.fold(self.size, u64::saturating_add);
        self.files.push(file);
        Ok(())
    }

    /// Where the version that was found can be read, if it still can.
    fn original(&mut self, change: &Change) -> io::Result<Option<(Source, Mode)>> {
        let Found::File(found) = change.found else { return Ok(None) };
        let shown = self.before.look_up(&change.path)?;
        // What the session has committed lies in the base, where another session's undo layer may hide it.
        let root = self.before.roots().count() - 1;
        let committed = change.present.map(|meta| Source { root, path: change.path.clone(), meta });
        let overlay = self.changes.survey.overlay;
        for source in shown.into_iter().chain(committed).filter(|source| overlay.shows(&self.before, source))
        {
            let meta = &source.meta;
            let is_found = match found.content {
                _ if found.is_still(meta) => true,
                _ if (found.kind, found.size) != (meta.file_kind(), meta.size) => false,
                Some(content) => content == digest(&self.before, &source)?,
                // A commit stamps the other names of the files that it replaces.
                None => {
                    (found.stamp.0, found.modified) == (meta.inode.1, modified(meta))
                        && self.before.beneath.is_older(meta, self.changes.survey.began)
                }
            };
            if is_found {
                let mode = Mode::of(&Meta { mode: found.access.mode(), ..*meta });
                return Ok(mode.map(|mode| (source, mode)));
            }
        }
        Ok(None)
    }

    /// Whether only times, owners and the like differ. A note can tell that even if the `old` version is gone.
    fn is_same(&self, change: &Change, old: Option<&(Source, Mode)>, file: &FileChange) -> io::Result<bool> {
        let (Found::File(found), Some((new, mode))) = (change.found, &file.new) else { return Ok(false) };
        if (found.kind, found.size) != (new.meta.file_kind(), new.meta.size)
            || Mode::of(&Meta { mode: found.access.mode(), ..new.meta }) != Some(*mode)
        {
            return Ok(false);
        }
        let content = match (found.content, old) {
            (Some(content), _) => content,
            (None, Some((old, _))) => digest(&self.before, old)?,
            (None, None) => return Ok(false),
        };
        Ok(self.changes.digest(new)? == content)
    }

    /// Writes the whole patch into `layer`. Until this returns, nothing may write to the session.
    pub fn spool(&mut self, layer: &Layer) -> io::Result<()> {
        let file = layer.temporary_file()?;
        let room = Space::of(&file)?.bytes.room();
        self.write(&mut io::BufWriter::with_capacity(CHUNK_BYTES, Bounded { file: &file, room }))?;
        self.spool = Some(file);
        Ok(())
    }

    /// Unless the patch was spooled, a file that changes breaks the stream off.
    pub fn send(self, client: &Channel) -> Result<Reply> {
        client.send(&Reply::Content(Content { size: self.size, range: None }))?;
        let mut out = Outflow::buffered(client);
        let sent = match self.spool.as_ref() {
            Some(mut spool) => spool.rewind().and_then(|()| io::copy(&mut spool, &mut out)).map(drop),
            None => self.write(&mut out),
        };
        sent.and_then(|()| out.flush()).cannot("send the patch").map(|()| Reply::Done)
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let deadline = Instant::now() + TEXT_DIFF_TIMEOUT;
        for FileChange { path, old, new } in &self.files {
            let open = |(directory, name), (source, mode): &(Source, Mode)| {
                Blob::open(&directory, name, &source.meta, *mode, self.format)
            };
            let old = old.as_ref().map(|old| open(self.before.locate(&old.0)?, old)).transpose()?;
            let new = new.as_ref().map(|new| open(self.changes.locate(&new.0)?, new)).transpose()?;
            format::write(out, path, old.as_ref(), new.as_ref(), deadline)?;
        }
        out.flush()
    }
}

fn digest(merged: &Merged, source: &Source) -> io::Result<Digest> {
    merged.locate(source).and_then(|(directory, name)| Digest::of_entry(directory, name, &source.meta))
}

/// A file that takes no more than the disk can spare.
struct Bounded<'a> {
    file: &'a File,
    room: u64,
}

impl Write for Bounded<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.room = self.room.checked_sub(bytes.len() as u64).ok_or(Errno::NOSPC)?;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
