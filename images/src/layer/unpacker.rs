//! Turning each member of a layer's tar into a change of the top layer.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use isoexec_protocol::{Context, Failure, Kind, Result};
use isoexec_tree::members::{EntryKind, Member, is_under_dev};
use isoexec_tree::stack::Stack;
use isoexec_tree::{self as tree, Attributes};
use rustix::fs::{self, Advice, AtFlags, FileType, Mode};
use rustix::io::Errno;

use super::top::{self, ENTRY_BYTES, TopLayer};
use super::{Charge, DISK_BLOCK_BYTES};
use crate::stream;

/// A file this large starts on its way to the disk at once, which leaves less for the final sync to wait for.
pub const EARLY_WRITE_BYTES: u64 = 256 << 10;
/// The extended attributes that Linux has. A tar from macOS carries others.
const XATTR_NAMESPACES: [&str; 4] = ["user.", "security.", "trusted.", "system.posix_acl_"];

/// Fills the empty directory at the top of a stack, so that the stack shows what umoci would unpack.
pub struct Unpacker<'a> {
    top: TopLayer<'a>,
    root: &'a OwnedFd,
    /// Whether this layer or one beneath has given the root its attributes.
    is_root_described: bool,
}

impl<'a> Unpacker<'a> {
    /// `is_open` says that the stack will lie over files that are not known yet. `scratch` is a directory for
    /// temporary files.
    pub fn new(stack: &'a Stack, is_open: bool, scratch: &'a Path, charge: Charge<'a>) -> Result<Self> {
        let root = &stack.0[0];
        let beneath = stack.0.get(1);
        if let Some(beneath) = beneath {
            let inherit =
                Attributes::of_dir(beneath).and_then(|it| it.give_at(root, "", FileType::Directory));
            inherit.cannot("give its root the attributes of the one beneath")?;
        }
        let top = TopLayer::new(stack, is_open, scratch, charge).cannot("open the layers")?;
        Ok(Self { top, root, is_root_described: beneath.is_some() })
    }

    pub fn unpack(&mut self, mut member: Member<'_>) -> Result<()> {
        let is_known =
            |name: &OsStr| XATTR_NAMESPACES.iter().any(|it| name.as_bytes().starts_with(it.as_bytes()));
        member.attributes.xattrs.retain(|(name, _)| is_known(name));
        self.apply(&mut member).map_err(|error| explain(&error, &member.path, &member.attributes))
    }

    pub fn finish(mut self) -> Result<()> {
        if !self.is_root_described {
            self.describe_root(&top::default_directory()).cannot("give its root an owner")?;
        }
        self.top.cursor.restore_times().cannot("set the times of a directory")
    }

    fn describe_root(&mut self, attributes: &Attributes) -> io::Result<()> {
        self.is_root_described = true;
        self.top.cursor.restore_times()?;
        // `tar -C $(mktemp -d) .` gives the root the mode 0700, which would shut out every other user.
        let attributes = Attributes { mode: attributes.mode | 0o755, ..attributes.clone() };
        attributes.give_at(self.root, "", FileType::Directory)
    }

    fn apply(&mut self, member: &mut Member<'_>) -> io::Result<()> {
        let Member { path, attributes, .. } = &*member;
        match &member.kind {
            EntryKind::File => self.write_file(member),
            EntryKind::Directory if path.as_os_str().is_empty() => self.describe_root(attributes),
            EntryKind::Directory => {
                let name = self.top.go_to_parent_of(path)?;
                self.top.make_directory(name, attributes)
            }
            EntryKind::Symlink(target) => {
                let name = self.top.go_to_parent_of(path)?;
                self.top.charge(ENTRY_BYTES + top::outside_inode(target.as_os_str().len()), 1)?;
                self.top.put(name, |parent| Ok(fs::symlinkat(target, parent, name)?))?;
                attributes.give_at(self.top.cursor.topmost(), name, FileType::Symlink)
            }
            EntryKind::Fifo => {
                let name = self.top.go_to_parent_of(path)?;
                self.top.charge(ENTRY_BYTES, 1)?;
                self.top
                    .put(name, |parent| Ok(fs::mknodat(parent, name, FileType::Fifo, Mode::empty(), 0)?))?;
                attributes.give_at(self.top.cursor.topmost(), name, FileType::Fifo)
            }
            EntryKind::HardLink(target) => self.link(path, target),
            EntryKind::Whiteout => match self.top.find(path)? {
                Some((name, entry)) => self.top.hide(name, &entry),
                None => self.top.hide_unknown(path),
            },
            EntryKind::Opaque if self.top.cursor.seek(path)?.is_empty() => self.top.hide_contents(),
            EntryKind::Opaque => Ok(()),
        }
    }

    fn write_file(&mut self, member: &mut Member<'_>) -> io::Result<()> {
        let name = self.top.go_to_parent_of(&member.path)?;
        self.top.charge(ENTRY_BYTES + top::room_for_xattrs(&member.attributes), 1)?;
        let file = self.top.put(name, |parent| tree::create_file(parent, name, 0o600))?;
        let mut length = 0_u64;
        member.for_each_chunk(|offset, chunk| {
            let counted = length.next_multiple_of(DISK_BLOCK_BYTES).max(offset - offset % DISK_BLOCK_BYTES);
            length = offset + chunk.len() as u64;
            self.top.charge(length.next_multiple_of(DISK_BLOCK_BYTES) - counted, 0)?;
            file.write_all_at(chunk, offset)
        })?;
        if length < member.size {
            file.set_len(member.size)?;
        }
        if member.stored >= EARLY_WRITE_BYTES {
            // This starts writing the pages out. None is clean yet, so they stay in the cache.
            fs::fadvise(&file, 0, None, Advice::DontNeed)?;
        }
        member.attributes.give(&file)
    }

    fn link(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        let refusal = |what| {
            io::Error::other(
                Kind::Invalid.because(format!("{path:?} is a hard link to {target:?}, which is {what}")),
            )
        };
        let (old_name, entry) = match self.top.find(target)? {
            Some((_, entry)) if entry.meta.is_dir() => return Err(refusal("a directory")),
            Some(found) => found,
            // The target is a device that was passed over.
            None if is_under_dev(path) && is_under_dev(target) => return Ok(()),
            None => return Err(refusal("not in the image")),
        };
        let old_parent = self.top.cursor.path().to_owned();
        if !entry.is_in_top_layer() {
            self.top.copy_up_file(old_name, &entry)?;
            self.top.cursor.seek(&old_parent)?;
        }
        let from = self.top.cursor.topmost().try_clone()?;
        let name = self.top.go_to_parent_of(path)?;
        // GNU tar writes a file that it is given twice as a link to itself.
        if (self.top.cursor.path(), name) == (&old_parent, old_name) {
            return Ok(());
        }
        self.top.charge(ENTRY_BYTES, 0)?;
        self.top.put(name, |to| Ok(fs::linkat(&from, old_name, to, name, AtFlags::empty())?))
    }
}

fn explain(error: &io::Error, path: &Path, attributes: &Attributes) -> Failure {
    /// These come of what the member says, and not of this machine.
    const INVALID: [Errno; 9] = [
        Errno::NOTDIR,
        Errno::LOOP,
        Errno::NAMETOOLONG,
        Errno::NOENT,
        Errno::INVAL,
        Errno::FBIG,
        Errno::MLINK,
        Errno::RANGE,
        Errno::TOOBIG,
    ];
    const MAX_SHOWN: usize = 500;
    let abridged = |text: String| format!("{text:.MAX_SHOWN$}");
    let mut step = format!("unpack {}", abridged(format!("{path:?}")));
    // An errno does not say what was refused, so the message names the owner and the attributes.
    if let Some((uid, gid)) =
        attributes.owner.filter(|_| tree::has_errno(error, &[Errno::PERM, Errno::INVAL]))
    {
        step += &format!(" as {uid}:{gid}");
    }
    if !attributes.xattrs.is_empty() {
        let names: Vec<_> = attributes.xattrs.iter().map(|(name, _)| name).collect();
        step += &format!(" with the extended attributes {}", abridged(format!("{names:?}")));
    }
    if tree::has_errno(error, &[Errno::NOTSUP]) {
        return Kind::Unsupported
            .because(format!("cannot {step}: the file system of the upper root does not support that"));
    }
    let is_invalid = tree::has_errno(error, &INVALID) || error.kind() == io::ErrorKind::InvalidInput;
    stream::failure_in(error, if is_invalid { Kind::Invalid } else { Kind::of(error) }, step)
}
