//! A model of the destination, here called the workspace, on which an archive is tried before anything is written.
//!
//! Entries are read from the session's tree when they are first met, and changes are made only in memory. Each
//! change fails as the kernel would fail it for the calling thread, which has the session's rights.

use std::collections::{HashMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, Access, AtFlags, FileType, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use crate::rights::Rights;
use crate::tree;

const MAX_NAME_BYTES: usize = 255;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NodeKind {
    Absent,
    Directory,
    Symlink(PathBuf),
    /// Anything that a path cannot lead through.
    Leaf,
}

struct Node {
    kind: NodeKind,
    /// `None` for an entry of the archive's making, which is the session's to change.
    on_disk: Option<Stat>,
    mount: u64,
    /// Whether the session is known to be able to add and remove entries in this directory.
    is_writable: bool,
    /// The entries met so far, as indexes into [`Model::nodes`].
    children: HashMap<OsString, usize>,
}

impl Node {
    fn planned(kind: NodeKind, mount: u64) -> Self {
        Self { kind, on_disk: None, mount, is_writable: true, children: HashMap::new() }
    }

    fn found(kind: NodeKind, stat: Stat) -> Self {
        Self { kind, on_disk: Some(stat), mount: stat.mount, is_writable: false, children: HashMap::new() }
    }
}

/// What decides whether an entry may be removed.
#[derive(Clone, Copy)]
struct Stat {
    kind: FileType,
    uid: u32,
    is_sticky: bool,
    mount: u64,
    attributes: StatxAttributes,
}

impl Stat {
    fn at(directory: impl AsFd, name: &OsStr) -> io::Result<Self> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
        let stat = fs::statx(directory, name, flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?;
        Ok(Self {
            kind: FileType::from_raw_mode(stat.stx_mode.into()),
            uid: stat.stx_uid,
            is_sticky: Mode::from_raw_mode(stat.stx_mode.into()).contains(Mode::SVTX),
            mount: stat.stx_mnt_id,
            attributes: stat.stx_attributes,
        })
    }
}

/// A path in the model that holds no link.
#[derive(Clone)]
pub struct Location {
    /// Relative to the workspace.
    pub path: PathBuf,
    /// The workspace's node, and then one for each name.
    nodes: Vec<usize>,
}

impl Location {
    fn root() -> Self {
        Self { path: PathBuf::new(), nodes: vec![0] }
    }

    fn node(&self) -> usize {
        self.nodes[self.nodes.len() - 1]
    }

    /// Goes to the parent, unless this is the workspace.
    fn pop(&mut self) -> bool {
        self.path.pop() && self.nodes.pop().is_some()
    }

    pub fn parent(&self) -> Self {
        let mut parent = self.clone();
        parent.pop();
        parent
    }
}

/// Where a path leads.
pub enum Lookup {
    Inside(Location),
    /// Out of the workspace, through a link.
    Outside,
    /// To a link that the caller chose not to follow.
    Stopped,
}

pub struct Model<'a> {
    workspace: &'a OwnedFd,
    /// The absolute paths by which a link can name the workspace.
    spellings: [&'a Path; 2],
    rights: Rights,
    nodes: Vec<Node>,
}

impl<'a> Model<'a> {
    pub fn new(workspace: &'a OwnedFd, spellings: [&'a Path; 2], rights: Rights) -> io::Result<Self> {
        let root = Node::found(NodeKind::Directory, Stat::at(workspace, OsStr::new(""))?);
        Ok(Self { workspace, spellings, rights, nodes: vec![root] })
    }

    pub fn kind(&self, at: &Location) -> &NodeKind {
        &self.nodes[at.node()].kind
    }

    /// Walks `directory`, following each link whose own path `follows` accepts, and then goes to `last` in it.
    pub fn look_up(
        &mut self,
        directory: &Path,
        last: Option<&OsStr>,
        follows: impl Fn(&Path) -> bool,
    ) -> io::Result<Lookup> {
        let mut ahead: VecDeque<OsString> = directory.iter().map(OsStr::to_owned).collect();
        let mut at = Location::root();
        let mut links = 0;
        while let Some(name) = ahead.pop_front() {
            if name == ".." {
                // The parent of `/` is `/`.
                if !at.pop() && self.spellings[0].parent().is_some() {
                    return Ok(Lookup::Outside);
                }
                continue;
            }
            self.enter(&mut at, &name)?;
            let NodeKind::Symlink(target) = self.kind(&at) else { continue };
            if !follows(&at.path) {
                return Ok(Lookup::Stopped);
            }
            links += 1;
            if links > tree::MAX_LINKS {
                return Err(Errno::LOOP.into());
            }
            let mut target = target.as_path();
            at.pop();
            if target.is_absolute() {
                let inside = self.spellings.iter().find_map(|top| target.strip_prefix(top).ok());
                let Some(inside) = inside else { return Ok(Lookup::Outside) };
                target = inside;
                at = Location::root();
            }
            for name in target.iter().rev().filter(|name| *name != ".") {
                ahead.push_front(name.to_owned());
            }
        }
        if let Some(name) = last {
            self.enter(&mut at, name)?;
        }
        Ok(Lookup::Inside(at))
    }

    /// Moves `at` to its entry `name`.
    fn enter(&mut self, at: &mut Location, name: &OsStr) -> io::Result<()> {
        let length = self.spellings[0].as_os_str().len() + at.path.as_os_str().len() + name.len() + 2;
        if name.len() > MAX_NAME_BYTES || length >= libc::PATH_MAX as usize {
            return Err(Errno::NAMETOOLONG.into());
        }
        let index = match self.nodes[at.node()].children.get(name) {
            Some(&index) => index,
            None => {
                let index = self.nodes.len();
                self.nodes.push(self.read(at, name)?);
                self.nodes[at.node()].children.insert(name.to_owned(), index);
                index
            }
        };
        at.path.push(name);
        at.nodes.push(index);
        Ok(())
    }

    fn read(&self, parent: &Location, name: &OsStr) -> io::Result<Node> {
        let holder = &self.nodes[parent.node()];
        let absent = Node::planned(NodeKind::Absent, holder.mount);
        if holder.on_disk.is_none() || holder.kind != NodeKind::Directory {
            return Ok(absent);
        }
        let directory = tree::open(self.workspace, &parent.path, OFlags::PATH)?;
        let Some(stat) = tree::if_present(Stat::at(&directory, name))? else { return Ok(absent) };
        let kind = match stat.kind {
            FileType::Directory => NodeKind::Directory,
            FileType::Symlink => NodeKind::Symlink(tree::read_link(&directory, name)?),
            _ => NodeKind::Leaf,
        };
        Ok(Node::found(kind, stat))
    }

    /// Removes an entry and all beneath it.
    pub fn remove(&mut self, at: &Location) -> io::Result<()> {
        if *self.kind(at) == NodeKind::Absent {
            return Ok(());
        }
        let parent = at.parent();
        self.check_writable(&parent)?;
        let holder = &self.nodes[parent.node()];
        if let (Some(holder), Some(_)) = (holder.on_disk, self.nodes[at.node()].on_disk) {
            let (directory, name) = tree::open_parent(self.workspace, &at.path)?;
            self.check_removable(directory, holder, name)?;
        }
        self.nodes[at.node()] = Node::planned(NodeKind::Absent, holder.mount);
        Ok(())
    }

    /// Removes all that a directory of the workspace holds.
    pub fn empty(&mut self, at: &Location) -> io::Result<()> {
        if *self.kind(at) != NodeKind::Directory {
            return Ok(());
        }
        for (name, _) in tree::entries(tree::open_dir(self.workspace, &at.path)?)? {
            let mut entry = at.clone();
            self.enter(&mut entry, &name)?;
            self.remove(&entry)?;
        }
        Ok(())
    }

    /// Puts an entry in the place of what is there, and makes its parents. A directory stays if there is one.
    pub fn put(&mut self, at: &Location, kind: NodeKind) -> io::Result<()> {
        if kind == NodeKind::Directory && *self.kind(at) == NodeKind::Directory {
            self.unlock(at);
            return Ok(());
        }
        self.remove(at)?;
        let mut holder = at.parent();
        while *self.kind(&holder) == NodeKind::Absent {
            self.nodes[holder.node()].kind = NodeKind::Directory;
            holder.pop();
        }
        if *self.kind(&holder) != NodeKind::Directory {
            return Err(Errno::NOTDIR.into());
        }
        self.check_writable(&holder)?;
        self.nodes[at.node()].kind = kind;
        Ok(())
    }

    /// Unpacking gives the owner of a directory that the archive has all rights to it until the end.
    pub fn unlock(&mut self, directory: &Location) {
        let is_own = self.nodes[directory.node()].on_disk.is_some_and(|stat| self.owns(stat));
        self.nodes[directory.node()].is_writable |= is_own;
    }

    /// Makes `at` another name of `target`.
    pub fn link(&mut self, at: &Location, target: &Location) -> io::Result<()> {
        if at.path.starts_with(&target.path) || target.path.starts_with(&at.path) {
            return Err(Errno::INVAL.into());
        }
        let Node { kind, on_disk, mount, .. } = &self.nodes[target.node()];
        if *kind == NodeKind::Directory {
            return Err(Errno::ISDIR.into());
        }
        if *mount != self.nodes[at.parent().node()].mount {
            return Err(Errno::XDEV.into());
        }
        // This is the rule of `fs.protected_hardlinks`, which distributions switch on.
        if let Some(stat) = on_disk.filter(|stat| !self.owns(*stat)) {
            if stat.kind != FileType::RegularFile {
                return Err(Errno::PERM.into());
            }
            let (directory, name) = tree::open_parent(self.workspace, &target.path)?;
            fs::accessat(directory, name, Access::READ_OK | Access::WRITE_OK, AtFlags::EACCESS)?;
        }
        self.put(at, kind.clone())
    }

    fn owns(&self, stat: Stat) -> bool {
        self.rights.may_chown() || stat.uid == self.rights.real_ids().0
    }

    fn check_writable(&mut self, directory: &Location) -> io::Result<()> {
        if !self.nodes[directory.node()].is_writable {
            check_access(&tree::open(self.workspace, &directory.path, OFlags::PATH)?)?;
            self.nodes[directory.node()].is_writable = true;
        }
        Ok(())
    }

    /// Fails unless `name` and all beneath it can be removed from `directory`, which is writable.
    fn check_removable(&self, directory: OwnedFd, holder: Stat, name: &OsStr) -> io::Result<()> {
        let mut pending = vec![(Rc::new(directory), holder, name.to_owned())];
        while let Some((directory, holder, name)) = pending.pop() {
            let Some(stat) = tree::if_present(Stat::at(&directory, &name))? else { continue };
            if stat.attributes.contains(StatxAttributes::MOUNT_ROOT) {
                return Err(Errno::BUSY.into());
            }
            let is_locked = stat.attributes.intersects(StatxAttributes::IMMUTABLE | StatxAttributes::APPEND);
            if is_locked || (holder.is_sticky && !self.owns(holder) && !self.owns(stat)) {
                return Err(Errno::PERM.into());
            }
            if stat.kind == FileType::Directory {
                let inner = Rc::new(tree::open_dir(&directory, &name)?);
                let entries = tree::entries(&inner)?;
                if !entries.is_empty() && !self.owns(stat) {
                    check_access(&inner)?;
                }
                pending.extend(entries.into_iter().map(|(name, _)| (inner.clone(), stat, name)));
            }
        }
        Ok(())
    }
}

/// Fails unless the calling thread may add and remove entries in `directory`.
fn check_access(directory: &OwnedFd) -> io::Result<()> {
    Ok(fs::accessat(directory, ".", Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS)?)
}
