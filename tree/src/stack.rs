//! Reads a stack of layers as overlayfs would, without mounting it.
//!
//! A name shows the topmost entry that has it. A directory also takes in the directories of that name beneath
//! it, unless it is *opaque*; one with a *redirect* was renamed, and takes in those at its old place instead.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType, Mode, XattrFlags};
use rustix::io::Errno;

use crate::Meta;

pub const OPAQUE: &str = "trusted.overlay.opaque";
pub const REDIRECT: &str = "trusted.overlay.redirect";
/// On an entry that was copied up from beneath.
pub const ORIGIN: &str = "trusted.overlay.origin";

/// The roots of some layers, topmost first.
pub struct Stack(pub Vec<OwnedFd>);

/// A directory of the merged view.
#[derive(Default)]
pub struct Dir {
    /// The real directories that make it up, topmost first.
    pub parts: Vec<Part>,
    /// The directory beneath the whole stack that it takes in, if it takes in any.
    pub origin: Option<PathBuf>,
}

pub struct Part {
    pub layer: usize,
    /// Where it lies in that layer.
    pub path: PathBuf,
    pub directory: OwnedFd,
}

impl Stack {
    /// The directory at `path`.
    pub fn find(&self, path: &Path) -> io::Result<Dir> {
        self.find_from(0, path)
    }

    /// What `path` shows, and the real directory that holds it.
    pub fn look_up(&self, path: &Path) -> io::Result<Option<(OwnedFd, Meta)>> {
        let mut parent = self.find(path.parent().unwrap_or(path))?;
        let entry = parent.entry(path.file_name().unwrap_or_default())?.filter(|(_, meta)| !meta.is_whiteout);
        Ok(entry.map(|(part, meta)| (parent.parts.swap_remove(part).directory, meta)))
    }

    fn find_from(&self, first: usize, path: &Path) -> io::Result<Dir> {
        let root =
            |(layer, root)| Ok(Part { layer, path: PathBuf::new(), directory: crate::open_dir(root, "")? });
        let parts = self.0.iter().enumerate().skip(first).map(root).collect::<io::Result<_>>()?;
        path.iter()
            .try_fold(Dir { parts, origin: Some(PathBuf::new()) }, |parent, name| self.enter(&parent, name))
    }

    /// The directory `name` in `parent`. It has no parts if no layer shows a directory there.
    pub fn enter(&self, parent: &Dir, name: &OsStr) -> io::Result<Dir> {
        let mut parts = Vec::new();
        let mut name = name.to_owned();
        for part in &parent.parts {
            let directory = match crate::open_dir(&part.directory, &name) {
                Err(error) if crate::has_errno(&error, &[Errno::NOENT]) => continue,
                Err(error) if crate::has_errno(&error, &[Errno::NOTDIR, Errno::LOOP]) => {
                    return Ok(Dir { parts, origin: None });
                }
                opened => opened?,
            };
            let is_opaque = is_opaque(&directory)?;
            let redirect = mark(&directory, REDIRECT)?;
            parts.push(Part { layer: part.layer, path: part.path.join(&name), directory });
            match redirect {
                _ if is_opaque => return Ok(Dir { parts, origin: None }),
                Some(from_root) if Path::new(&from_root).is_absolute() => {
                    let beneath = self.find_from(part.layer + 1, crate::relative(Path::new(&from_root)))?;
                    parts.extend(beneath.parts);
                    return Ok(Dir { parts, origin: beneath.origin });
                }
                Some(sibling) => name = sibling,
                None => {}
            }
        }
        Ok(Dir { parts, origin: parent.origin.as_ref().map(|origin| origin.join(name)) })
    }
}

impl Dir {
    /// The topmost entry of each name, whiteouts too, with the index of the part that has it.
    pub fn entries(&self) -> io::Result<BTreeMap<OsString, (usize, Meta)>> {
        let mut entries = BTreeMap::new();
        for (index, part) in self.parts.iter().enumerate() {
            for (name, _) in crate::if_present(crate::entries(&part.directory))?.unwrap_or_default() {
                if !entries.contains_key(&name)
                    && let Some(meta) = crate::if_present(Meta::at(&part.directory, &name))?
                {
                    entries.insert(name, (index, meta));
                }
            }
        }
        Ok(entries)
    }

    /// The names in any of its parts.
    pub fn names(&self) -> io::Result<BTreeSet<OsString>> {
        let mut names = BTreeSet::new();
        for part in &self.parts {
            let entries = crate::if_present(crate::entries(&part.directory))?.unwrap_or_default();
            names.extend(entries.into_iter().map(|(name, _)| name));
        }
        Ok(names)
    }

    /// One of its [`Dir::entries`].
    pub fn entry(&self, name: &OsStr) -> io::Result<Option<(usize, Meta)>> {
        for (index, part) in self.parts.iter().enumerate() {
            if let Some(meta) = crate::if_present(Meta::at(&part.directory, name))? {
                return Ok(Some((index, meta)));
            }
        }
        Ok(None)
    }

    /// Whether the entry `name` in the part at `index` hides only what lay beneath the whole stack.
    pub fn hides_original(&self, index: usize, name: &OsStr) -> bool {
        self.parts[index + 1..].iter().all(|part| Meta::at(&part.directory, name).is_err())
    }
}

pub fn is_opaque(directory: impl AsFd) -> io::Result<bool> {
    Ok(mark(directory, OPAQUE)?.is_some_and(|value| value == "y"))
}

/// Deletes `name` from whatever lies beneath the layer that `directory` is in.
pub fn make_whiteout(directory: &OwnedFd, name: &OsStr) -> io::Result<()> {
    // In a directory that merges with nothing and has no origin, overlayfs would list a whiteout as an entry.
    fs::fsetxattr(crate::open_dir(directory, "")?, ORIGIN, b"", XattrFlags::empty())?;
    Ok(fs::mknodat(directory, name, FileType::CharacterDevice, Mode::empty(), 0)?)
}

/// Whether overlayfs made `copy` from `original`. `None` where it could not record that.
pub fn is_copy_of(copy: &OwnedFd, original: &OwnedFd) -> io::Result<Option<bool>> {
    /// The origin is a header of this length, and then the original's file handle.
    const HEADER_BYTES: usize = 21;
    #[repr(C)]
    struct Handle {
        length: u32,
        kind: i32,
        bytes: [u8; 128],
    }
    let origin = mark(copy, ORIGIN)?.unwrap_or_default();
    let Some(recorded) = origin.as_bytes().get(HEADER_BYTES..) else { return Ok(None) };
    let mut handle = Handle { length: 128, kind: 0, bytes: [0; 128] };
    let mut mount_id = 0_i32;
    let (fd, path, flags) = (original.as_raw_fd(), c"".as_ptr(), libc::AT_EMPTY_PATH);
    // SAFETY: `handle` is laid out as a `file_handle` with the room that its length says, and all three outlive the call.
    let result = unsafe {
        libc::syscall(libc::SYS_name_to_handle_at, fd, path, &raw mut handle, &raw mut mount_id, flags)
    };
    Ok((result == 0).then(|| handle.bytes.get(..handle.length as usize) == Some(recorded)))
}

/// The value of one of overlayfs's own extended attributes.
pub fn mark(file: impl AsFd, name: &str) -> io::Result<Option<OsString>> {
    let mut value = [0; libc::PATH_MAX as usize];
    match fs::fgetxattr(file, name, &mut value) {
        Ok(length) => Ok(Some(OsString::from_vec(value[..length].to_vec()))),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}
