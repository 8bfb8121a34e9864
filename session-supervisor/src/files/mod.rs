//! The file routes. They go through the session's own tree, with its own rights, so they and its shell agree.
//!
//! Each request has a thread to itself, which takes on those rights for good.

mod change;
mod in_place;
mod list;
mod pack;
mod read;
mod resolve;
mod stage;
mod write;

use std::cell::OnceCell;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use isoexec_protocol::{Channel, Context, Failure, FileRequest, Kind, Reply, Result};
use rustix::io::Errno;

pub use self::in_place::WholeFiles;
pub use self::resolve::{Last, Place, made_parent};
pub use self::write::Draft;
use crate::database::{Database, GROUPS, USERS};
use crate::layers::allowance::Allowance;
use crate::rights::Rights;
use crate::sandbox::Sandbox;

/// A mount that the file routes serve.
#[derive(Debug, Clone)]
pub struct Served {
    /// Where it is in the session, free of links.
    pub dest: PathBuf,
    /// How the request that made it spelt that.
    pub spelt: PathBuf,
    pub is_writable: bool,
    /// Whether it is a private directory, which may surround the others as `/tmp` does a workspace in it. A path that
    /// starts in one of those may not climb out into it.
    pub is_surrounding: bool,
    pub allowance: Allowance,
}

/// Whom a request acts as.
pub struct Actor {
    pub rights: Rights,
    /// What `~` stands for.
    pub home: Option<PathBuf>,
}

/// One request's access to a session's files.
pub struct Files {
    root: Arc<OwnedFd>,
    mount_namespace: Arc<OwnedFd>,
    mounts: Vec<Served>,
    /// Masks and single files too, which are not served in their own right.
    mount_points: Vec<PathBuf>,
    /// Where relative paths start.
    start: PathBuf,
    home: Option<PathBuf>,
    rights: Rights,
    databases: OnceCell<(Database, Database)>,
}

impl Files {
    pub fn new(
        sandbox: &Sandbox,
        mounts: Vec<Served>,
        mount_points: Vec<PathBuf>,
        start: PathBuf,
        Actor { rights, home }: Actor,
    ) -> Self {
        let root = sandbox.root();
        let mount_namespace = sandbox.mount_namespace.clone();
        Self { root, mount_namespace, mounts, mount_points, start, home, rights, databases: OnceCell::new() }
    }

    pub fn mounts(&self) -> &[Served] {
        &self.mounts
    }

    pub fn rights(&self) -> Rights {
        self.rights.clone()
    }

    /// Gives the calling thread the session's rights, for good.
    pub fn assume_rights(&self) -> Result<()> {
        // The kernel keeps a mount point from being renamed or removed only for callers in the mount's namespace.
        crate::mounts::join(&self.mount_namespace).cannot("join the session's mounts")?;
        self.rights.assume_for_files().cannot("take on the session's rights")
    }

    pub fn serve(&self, request: FileRequest, client: &mut Channel) -> Result<Reply> {
        self.assume_rights()?;
        let alters_a_file = matches!(
            request,
            FileRequest::Replace(_)
                | FileRequest::Remove(_)
                | FileRequest::Move(_)
                | FileRequest::SetPermissions(_)
        );
        let _turn = alters_a_file.then(take_turn);
        let done = |()| Reply::Done;
        match request {
            FileRequest::Info(paths) => self.info(&paths, client),
            FileRequest::Search { path, pattern } => self.search(&path, &pattern, client),
            FileRequest::List { path, depth } => self.list(&path, depth, client),
            FileRequest::Download { path, part } => self.download(&path, part, client).map(done),
            FileRequest::Upload(path, permissions) => self.upload(&path, &permissions, client).map(done),
            FileRequest::Remove(paths) => paths.iter().try_for_each(|path| self.remove(path)).map(done),
            FileRequest::Move(moves) => {
                moves.iter().try_for_each(|(from, to)| self.rename(from, to)).map(done)
            }
            FileRequest::SetPermissions(all) => {
                all.iter().try_for_each(|(path, to)| self.set_permissions(path, to)).map(done)
            }
            FileRequest::Replace(all) => all
                .iter()
                .map(|(path, text)| self.replace(path, text))
                .collect::<Result<_>>()
                .map(Reply::Replaced),
            FileRequest::MakeDirectories(all) => {
                all.iter().try_for_each(|(path, to)| self.make_directory(path, to)).map(done)
            }
            FileRequest::RemoveDirectories(paths) => {
                paths.iter().try_for_each(|path| self.remove_directory(path)).map(done)
            }
            FileRequest::Pack(path) => self.pack(&path, client).map(done),
            FileRequest::Unpack(_) => {
                Err(Kind::Internal.because("an archive cannot be unpacked without a spool"))
            }
        }
    }

    /// An owner on disk as the actor's processes see it.
    fn shown_owner(&self, (uid, gid): (u32, u32)) -> (u32, u32) {
        let (real_uid, real_gid) = self.rights.real_ids();
        let shown = |id, real, own| if id == real { own } else { id };
        (shown(uid, real_uid, self.rights.uid), shown(gid, real_gid, self.rights.gid))
    }

    /// The session's users and groups. Where it may not read their names, ids go by number.
    fn databases(&self) -> &(Database, Database) {
        let read = |path| Database::read(&self.root, path).unwrap_or_default();
        self.databases.get_or_init(|| (read(USERS), read(GROUPS)))
    }
}

/// A replace reads a file and then writes its copy over it, which would undo what another call did in between.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    crate::threads::locked(&TURN)
}

/// Resolving a path drops its last slash, and two files sent to `out/` would become one called `out`.
fn names_a_directory(asked: &Path) -> bool {
    let bytes = asked.as_os_str().as_encoded_bytes();
    bytes.ends_with(b"/") || bytes.ends_with(b"/.")
}

/// Turns an error about a path that the caller named into a [`Failure`].
pub trait About<T> {
    fn about(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> About<T> for Result<T, E> {
    fn about(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| failure(error.into(), verb, path))
    }
}

fn failure(error: io::Error, verb: &str, path: &Path) -> Failure {
    let (kind, cause) = match Errno::from_io_error(&error) {
        Some(Errno::NOENT) => (Kind::NoFile, None),
        Some(Errno::ACCESS | Errno::PERM | Errno::ROFS) => (Kind::Denied, None),
        Some(Errno::ISDIR) => (Kind::IsADirectory, None),
        Some(Errno::NOTDIR) => (Kind::NotADirectory, None),
        // Links were resolved beforehand, so this one is new.
        Some(Errno::LOOP) => (Kind::Invalid, Some("a link took the place of part of it")),
        Some(Errno::XDEV) => (Kind::Invalid, Some("that would cross from one mount to another")),
        Some(Errno::BUSY) => (Kind::Invalid, Some("it is, or holds, a mount point")),
        Some(Errno::EXIST | Errno::NOTEMPTY | Errno::NAMETOOLONG | Errno::INVAL | Errno::NXIO) => {
            (Kind::Invalid, None)
        }
        _ if error.kind() == io::ErrorKind::FileTooLarge => (Kind::TooLarge, None),
        _ => (Kind::of(&error), None),
    };
    kind.because(format!(
        "cannot {verb} {path:?}: {}",
        cause.map_or_else(|| error.to_string(), str::to_owned)
    ))
}
