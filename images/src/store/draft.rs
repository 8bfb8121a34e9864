//! Pieces in the making, and how they come to be in the store.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, Result, new_id};
use isoexec_tree as tree;
use rustix::fs::{Advice, FileType};

use super::Store;
use super::layout::{Area, Piece};

const CONTENT: &str = "content";
/// How often an add looks whether another has finished a piece that both need.
pub const CLAIM_INTERVAL: Duration = Duration::from_millis(20);
/// How long a finished draft waits for others, so that one sync serves them all.
const BATCH_WINDOW: Duration = Duration::from_millis(250);
/// Each draft keeps a descriptor open.
pub const MAX_BATCH: usize = 128;
/// A batch of more entries is synced with its whole file system. That is one call, but waits for what sessions wrote too.
const MAX_SYNCED_SINGLY: usize = 300;

/// A directory under `work/` that is locked while this value lives, and removed with it.
#[derive(Debug)]
pub struct Draft {
    pub path: PathBuf,
    directory: OwnedFd,
}

impl Draft {
    /// One that no other process asks for.
    pub fn unnamed(store: &Store) -> io::Result<Self> {
        loop {
            // A collect may take the directory for a killed process's before it is locked.
            if let Some(draft) = Self::try_claim(store.work().join(new_id().to_string()))? {
                return Ok(draft);
            }
        }
    }

    /// The sole right to make `piece`, or `None` once the store has it. `go_on` may end the wait for another add.
    pub fn of(store: &Store, piece: &Piece, go_on: impl Fn() -> Result<()>) -> Result<Option<Self>> {
        let is_stored = || fs::exists(store.path_of(piece)).cannot("read the image store");
        while !is_stored()? {
            go_on()?;
            match Self::try_of(store, piece).cannot("write to the image store")? {
                Some(draft) => return Ok((!is_stored()?).then_some(draft)),
                None => std::thread::sleep(CLAIM_INTERVAL),
            }
        }
        Ok(None)
    }

    /// The same right, whether or not the store has `piece`. `None` while another has it.
    pub fn try_of(store: &Store, piece: &Piece) -> io::Result<Option<Self>> {
        Self::try_claim(Self::path_for(store, piece))
    }

    /// Opens a piece that is finished, and may be published at any moment.
    pub fn open_finished(store: &Store, piece: &Piece) -> io::Result<File> {
        let published = || File::open(store.path_of(piece));
        let drafted = || File::open(Self::path_for(store, piece).join(CONTENT));
        published().or_else(|_| drafted()).or_else(|_| published())
    }

    /// Where the piece itself is to be made.
    pub fn content(&self) -> PathBuf {
        self.path.join(CONTENT)
    }

    fn path_for(store: &Store, piece: &Piece) -> PathBuf {
        store.work().join(format!("{}-{}", piece.area.name(), piece.id.hex()))
    }

    fn try_claim(path: PathBuf) -> io::Result<Option<Self>> {
        tree::ensure_dir(rustix::fs::CWD, &path, 0o700)?;
        let Some(directory) = tree::claim_unused(&path)? else { return Ok(None) };
        // A killed process may have left something.
        empty(&directory)?;
        Ok(Some(Self { path, directory }))
    }
}

fn empty(directory: &OwnedFd) -> io::Result<()> {
    tree::try_scan(directory, |name, _| tree::remove_all(directory, name))
}

impl Drop for Draft {
    fn drop(&mut self) {
        // What cannot be removed now is left for a collect.
        let _ = empty(&self.directory).and_then(|()| fs::remove_dir(&self.path));
    }
}

/// A draft that is whole and verified, with what it is to become.
pub type Finished = (Draft, Piece);

/// Waits for a finished draft, and takes those that follow it closely. Empty once no more can come.
pub fn next_batch(finished: &Receiver<Finished>) -> Vec<Finished> {
    let Ok(first) = finished.recv() else { return Vec::new() };
    let deadline = Instant::now() + BATCH_WINDOW;
    let rest =
        std::iter::from_fn(|| finished.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok());
    std::iter::once(first).chain(rest).take(MAX_BATCH).collect()
}

/// Syncs the drafts and moves them into place. `disk` was opened before they were written, so it reports any write
/// that failed on its way to the disk. `borrowed` are the directories of sessions' layers that they use.
pub fn publish(store: &Store, disk: &OwnedFd, batch: &[Finished], borrowed: &[PathBuf]) -> Result<()> {
    sync(disk, batch, borrowed).cannot("sync the image store")?;
    for area in Area::ALL.into_iter().rev() {
        let mut drafts = batch.iter().filter(|(_, piece)| piece.area == area).peekable();
        if drafts.peek().is_some() {
            drafts
                .try_for_each(|(draft, piece)| fs::rename(draft.content(), store.path_of(piece)))
                .cannot("write to the image store")?;
            store.sync(area)?;
        }
    }
    Ok(())
}

fn sync(disk: &OwnedFd, batch: &[Finished], borrowed: &[PathBuf]) -> io::Result<()> {
    let roots = borrowed.iter().map(|layer| layer.join(tree::pins::FILES));
    let Some(mut files) = open_if_few(roots.chain(batch.iter().map(|(draft, _)| draft.content())))? else {
        return Ok(rustix::fs::syncfs(disk)?);
    };
    for directory in borrowed.iter().map(|layer| &**layer).chain(borrowed.first().and_then(|it| it.parent()))
    {
        files.push(File::open(directory)?);
    }
    // With the small files all on their way, one commit of the journal serves most of them.
    for file in &files {
        if file.metadata()?.len() < crate::layer::EARLY_WRITE_BYTES {
            rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?;
        }
    }
    files.iter().try_for_each(File::sync_all)
}

/// The files and directories at and beneath `paths`. Other entries cannot be opened, and are synced with their directory.
fn open_if_few(paths: impl Iterator<Item = PathBuf>) -> io::Result<Option<Vec<File>>> {
    let mut pending = paths.map(File::open).collect::<io::Result<Vec<_>>>()?;
    let mut count = pending.len();
    let mut opened = Vec::new();
    while let Some(file) = pending.pop() {
        let mut names = Vec::new();
        if tree::is_dir(&file)? {
            tree::scan(&file, |name, kind| {
                if matches!(kind, FileType::RegularFile | FileType::Directory) {
                    names.push(name.to_owned());
                }
                count += 1;
                count <= MAX_SYNCED_SINGLY
            })?;
        }
        if count > MAX_SYNCED_SINGLY {
            return Ok(None);
        }
        for name in names {
            pending.push(tree::open_file(&file, name)?);
        }
        opened.push(file);
    }
    Ok(Some(opened))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_file_and_directory_of_a_small_batch_is_synced_and_no_link_is_followed() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |path: &str| scratch.path().join(path);
        let count = || open_if_few([at("layer"), at("blob")].into_iter()).unwrap().map(|files| files.len());
        fs::create_dir_all(at("layer/root")).unwrap();
        ["blob", "layer/root/file"].into_iter().for_each(|path| fs::write(at(path), "").unwrap());
        std::os::unix::fs::symlink("..", at("layer/root/link")).unwrap();
        assert_eq!(count(), Some(4));
        (0..MAX_SYNCED_SINGLY).for_each(|number| fs::write(at(&format!("layer/root/{number}")), "").unwrap());
        assert_eq!(count(), None);
    }
}
