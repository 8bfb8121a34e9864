//! Writing what comes out of a session to this machine, as root.
//!
//! The content is the session's. So nothing keeps its owner or its special bits, the umask applies, and no link is
//! followed, not even one that an earlier copy has brought.

use std::fs::Permissions;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use isoexec_protocol::{Context, Kind, Result};
use isoexec_tree::members::{Convention, EntryKind, Member, for_each_in};
use isoexec_tree::{self as tree, Meta};
use rustix::fs::{self, AtFlags, FileType, Mode};

const PLAIN_BITS: u32 = 0o777;

/// Writes the file `path` whole or not at all.
pub fn write_file(mut content: impl Read, path: &Path, mode: u32) -> Result<()> {
    let is_special = std::fs::metadata(path).is_ok_and(|old| !old.is_file() && !old.is_dir());
    if is_special || path == Path::new("/dev/stdout") {
        return Err(Kind::Invalid.because(format!("{path:?} is not a regular file; `-` is standard output")));
    }
    let mut write = || {
        let mut drafts = tempfile::Builder::new();
        drafts.permissions(Permissions::from_mode(mode & PLAIN_BITS));
        let mut draft = drafts.tempfile_in(std::path::absolute(path)?.parent().unwrap_or(path))?;
        io::copy(&mut content, &mut draft)?;
        draft.persist(path).map(drop).map_err(io::Error::from)
    };
    write().cannot(format_args!("write {path:?}"))
}

/// Merges a tar into `name` of the directory `parent`, or with an empty name into `parent` itself.
pub fn write_tree(archive: impl Read, parent: &Path, name: &Path) -> Result<()> {
    let top = tree::open_trusted_dir(parent).cannot(format_args!("open {parent:?}"))?;
    for_each_in(archive, Convention::Plain, u64::MAX, |member| {
        let path = tree::join(name, &member.path);
        match path.as_os_str().is_empty() {
            true => Ok(()),
            false => {
                write_member(&top, name, &path, member).cannot(format_args!("write {:?}", parent.join(&path)))
            }
        }
    })
}

/// `base` is where the archive's names start under `top`.
fn write_member(top: &OwnedFd, base: &Path, path: &Path, mut member: Member<'_>) -> io::Result<()> {
    let (parent, name) = tree::open_parent(top, path)?;
    let mode = member.attributes.mode & PLAIN_BITS;
    match tree::if_present(Meta::at(&parent, name))? {
        Some(old) if member.kind == EntryKind::Directory && old.kind != FileType::Symlink => {
            return if old.is_dir() { Ok(()) } else { Err(io::ErrorKind::NotADirectory.into()) };
        }
        Some(_) => fs::unlinkat(&parent, name, AtFlags::empty())?,
        None => {}
    }
    match &member.kind {
        EntryKind::Directory => fs::mkdirat(parent, name, Mode::from_raw_mode(mode))?,
        EntryKind::Symlink(target) => fs::symlinkat(target, parent, name)?,
        EntryKind::Fifo => fs::mknodat(parent, name, FileType::Fifo, Mode::from_raw_mode(mode), 0)?,
        EntryKind::HardLink(first) => {
            let first = base.join(first);
            let (first_parent, first_name) = tree::open_parent(top, &first)?;
            fs::linkat(first_parent, first_name, parent, name, AtFlags::empty())?;
        }
        EntryKind::File => {
            let file = tree::create_file(parent, name, mode)?;
            member.write_to(&file)?;
            fs::futimens(file, &member.attributes.times)?;
        }
        EntryKind::Whiteout | EntryKind::Opaque => return Err(io::ErrorKind::Unsupported.into()),
    }
    Ok(())
}
