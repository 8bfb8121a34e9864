//! Undo layers: what a commit displaced, kept for the sessions that began before it.
//!
//! Mounted just above the workspace, such a layer makes it look as it did. Each commit that anyone may need to know of
//! has a directory `undo/<workspace's key>.<start>/`, with the layer in `upper`. A session holds a read lock on the
//! workspace's directory at the offset of the time that it began, which tells a commit whether anyone will ask, and
//! tells a collector when no one can. Whoever has joined an undo layer holds a shared `flock` on it.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use isoexec_protocol::{BytePath, Time};
use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{self, FlockOperation};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::key;
use crate::log::OrLog;
use crate::tree;
use crate::tree::space::Space;

/// How many commits to one workspace are kept, and so how many a session can stay behind.
pub const MAX_KEPT: usize = 64;
/// What the undo layers of one workspace may hold together.
const MAX_KEPT_BYTES: u64 = 1 << 30;

const ABOUT: &str = "about.json";
const STAMPS: &str = "stamps.json";

/// One commit.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct About {
    pub workspace: BytePath,
    pub started: Time,
    pub ended: Time,
    /// The workspace's stamp before it, by which a reader finds any commit that left no trace here.
    pub previous: Time,
    /// What its layer holds; `None` if it has no layer.
    pub bytes: Option<u64>,
}

impl About {
    pub fn spans(&self, time: Time) -> bool {
        (self.started..=self.ended).contains(&time)
    }

    fn path(&self, commits: &Path) -> PathBuf {
        commits.join("undo").join(format!("{}.{}", key(&self.workspace), self.started.0))
    }
}

/// For each entry of an undo layer, the inode number and change time that it had in the workspace.
pub type Stamps = Vec<(BytePath, u64, Time)>;

#[derive(Debug)]
pub struct Undo {
    pub about: About,
    lock: OwnedFd,
    pub root: OwnedFd,
    /// A mount of `root` with other owners, made when it is first needed.
    pub id_mapped: OnceLock<OwnedFd>,
    pub stamps: HashMap<PathBuf, (u64, Time)>,
}

impl Undo {
    /// `None` if the commit has no layer, or no longer has.
    pub fn join(commits: &Path, about: &About) -> io::Result<Option<Self>> {
        let join = || {
            let lock = tree::join_users(&about.path(commits))?;
            let about = read(&lock, ABOUT)?;
            let stamps = read::<Stamps>(&lock, STAMPS)?.into_iter();
            let stamps = stamps.map(|(path, inode, changed)| (path.0, (inode, changed))).collect();
            Ok(Self {
                about,
                root: tree::open_dir(&lock, "upper")?,
                lock,
                id_mapped: OnceLock::new(),
                stamps,
            })
        };
        if about.bytes.is_some() { tree::if_present(join()) } else { Ok(None) }
    }

    /// Lets it be removed, once nothing will read it again.
    pub fn leave(&self) {
        fs::flock(&self.lock, FlockOperation::Unlock).or_log("unlock an undo layer");
    }
}

fn read<T: DeserializeOwned>(directory: &OwnedFd, name: &str) -> io::Result<T> {
    Ok(serde_json::from_reader(io::BufReader::new(tree::open_file(directory, name)?))?)
}

fn write(directory: &OwnedFd, name: &str, value: &impl Serialize) -> io::Result<()> {
    io::Write::write_all(&mut tree::create_file(directory, name, 0o600)?, &serde_json::to_vec(value)?)
}

/// The directory of a commit that is under way. No one reads it until it is published.
pub struct Draft {
    about: About,
    directory: OwnedFd,
}

impl Draft {
    pub fn begin(commits: &Path, about: About) -> io::Result<Self> {
        let path = about.path(commits);
        tree::ensure_dir(fs::CWD, commits.join("undo"), 0o700)?;
        // A collector leaves a draft alone while its workspace's turn is taken.
        tree::ensure_dir(fs::CWD, &path, 0o700)?;
        Ok(Self { about, directory: tree::join_users(&path)? })
    }

    /// Has `fill` make the layer, of `bytes` bytes, unless that is more than is ever kept or the disk can spare.
    pub fn add_layer(
        &mut self,
        bytes: u64,
        fill: impl FnOnce(&OwnedFd) -> io::Result<Stamps>,
    ) -> io::Result<()> {
        if bytes > MAX_KEPT_BYTES.min(Space::of(&self.directory)?.bytes.room()) {
            return Ok(());
        }
        let make = || {
            tree::ensure_dir(&self.directory, "upper", 0o700)?;
            write(&self.directory, STAMPS, &fill(&tree::open_dir(&self.directory, "upper")?)?)
        };
        match make() {
            Ok(()) => self.about.bytes = Some(bytes),
            Err(error) => return tree::remove_all(&self.directory, "upper").and(Err(error)),
        }
        Ok(())
    }

    pub fn publish(self, ended: Time) -> io::Result<()> {
        write(&self.directory, ABOUT, &About { ended, ..self.about })
    }
}

fn entries(commits: &Path) -> io::Result<Vec<PathBuf>> {
    let listing = tree::if_present(std::fs::read_dir(commits.join("undo")))?;
    listing.into_iter().flatten().map(|entry| Ok(entry?.path())).collect()
}

fn about(path: &Path) -> Option<About> {
    read(&tree::open_trusted_dir(path).ok()?, ABOUT).ok()
}

/// The commits to `workspace` that are on record.
pub fn list(commits: &Path, workspace: &Path) -> io::Result<Vec<About>> {
    let key = key(workspace);
    let paths =
        entries(commits)?.into_iter().filter(|path| path.file_stem().is_some_and(|stem| *stem == *key));
    Ok(paths.filter_map(|path| about(&path)).collect())
}

/// Removes the commits that no one can ask for, and those beyond the bounds, unless they are in use.
pub fn collect(commits: &Path) -> io::Result<()> {
    let mut entries: Vec<_> = entries(commits)?.into_iter().map(|path| (about(&path), path)).collect();
    entries.sort_by_key(|(about, _)| std::cmp::Reverse(about.as_ref().map(|about| about.started)));
    let mut kept: HashMap<BytePath, (usize, u64)> = HashMap::new();
    for (about, path) in entries {
        let is_wanted = match about {
            Some(about) => {
                let (count, bytes) = kept.entry(about.workspace.clone()).or_default();
                *count += 1;
                *bytes += about.bytes.unwrap_or(0);
                let workspace = tree::open_trusted_dir(&about.workspace);
                *count <= MAX_KEPT
                    && *bytes <= MAX_KEPT_BYTES
                    && workspace.is_ok_and(|it| has_reader(&it, about.ended))
            }
            None => {
                super::stamps::is_turn_taken(commits, &path.file_stem().unwrap_or_default().to_string_lossy())
            }
        };
        if !is_wanted {
            tree::if_present(remove_if_unused(&path))?;
        }
    }
    Ok(())
}

fn remove_if_unused(path: &Path) -> io::Result<()> {
    let Some(directory) = tree::claim_unused(path)? else { return Ok(()) };
    // Without this file, what a crash leaves of the rest is never joined.
    tree::remove_all(&directory, ABOUT)?;
    std::fs::remove_dir_all(path)
}

/// A length of zero reaches to the end.
#[expect(
    clippy::cast_possible_truncation,
    reason = "the constants are small, and C gives them another type than the fields"
)]
fn range(kind: i32, start: u64, length: u64) -> libc::flock {
    let (l_start, l_len) = (start.cast_signed(), length.cast_signed());
    libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start, l_len, l_pid: 0 }
}

/// Says that whoever has `workspace` open reads it as it was at `since`, or with `None` that they no longer do.
pub fn set_reader(workspace: &OwnedFd, since: Option<Time>) -> io::Result<()> {
    if let Some(since) = since {
        fcntl(workspace, FcntlArg::F_OFD_SETLK(&range(libc::F_RDLCK, since.0, 0)))?;
    }
    fcntl(workspace, FcntlArg::F_OFD_SETLK(&range(libc::F_UNLCK, 0, since.map_or(0, |since| since.0))))?;
    Ok(())
}

/// Whether anyone else reads `workspace` as it was at `time` or earlier.
pub fn has_reader(workspace: &OwnedFd, time: Time) -> bool {
    let mut lock = range(libc::F_WRLCK, time.0, 1);
    fcntl(workspace, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && i32::from(lock.l_type) != libc::F_UNLCK
}
