//! A directory as a tar, which is written while the directory is read.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use isoexec_protocol::{Channel, Context, Reply, Result};
use rustix::fs::{self, Access, AtFlags, FileType, OFlags};
use rustix::io::Errno;

use super::{About, Files, Last, in_place};
use crate::transfer::Outflow;
use crate::tree::archive::{Archive, Body, Entry, Padded, Ranges};
use crate::tree::{self, Attributes, Linker, Meta};

/// An entry that a walk has come to.
struct Found<'a> {
    directory: &'a OwnedFd,
    name: &'a OsStr,
    /// Relative to where the walk began.
    path: &'a Path,
    meta: Meta,
}

/// Goes depth first in name order. What is removed meanwhile is passed over.
struct Walk<'a> {
    /// How errors name the directory where it begins.
    asked: &'a Path,
    /// The names in that directory which are visited but not entered.
    closed: &'a [&'a str],
}

impl Walk<'_> {
    fn through(
        &self,
        directory: &OwnedFd,
        path: &Path,
        visit: &mut dyn FnMut(&Found<'_>) -> io::Result<()>,
    ) -> Result<()> {
        let entries = tree::if_present(tree::entries(directory));
        let mut entries = entries.about("read", &self.asked.join(path))?.unwrap_or_default();
        entries.retain(|(name, _)| !name.as_bytes().starts_with(tree::TEMPORARY_PREFIX.as_bytes()));
        entries.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        for (name, _) in &entries {
            let path = &path.join(name);
            let mut step = || {
                if path.as_os_str().len() >= tree::MAX_PATH_BYTES {
                    return Err(Errno::NAMETOOLONG.into());
                }
                let meta = Meta::at(directory, name)?;
                visit(&Found { directory, name, path, meta })?;
                let is_entered = meta.is_dir() && self.closed.iter().all(|closed| path != Path::new(closed));
                is_entered.then(|| tree::open_dir(directory, name)).transpose()
            };
            if let Some(child) = tree::if_present(step()).about("read", &self.asked.join(path))?.flatten() {
                self.through(&child, path, visit)?;
            }
        }
        Ok(())
    }
}

impl Files {
    pub(super) fn pack(&self, path: &Path, client: &Channel) -> Result<()> {
        let place = self.resolve(path, Last::Follow)?;
        let top = place.open(OFlags::RDONLY | OFlags::DIRECTORY).about("read", path)?;
        let attributes = Attributes::of_dir(&top).about("read", path)?;
        let walk = Walk { asked: path, closed: place.closed_entries() };
        // Once the reply has begun, a failure can no longer name its cause. Root can read everything.
        if !self.rights.may_chown() {
            walk.through(&top, Path::new(""), &mut check_readable)?;
        }
        client.send(&Reply::Done)?;

        let archive = Archive::new(Outflow::buffered(client));
        let mut packer = Packer { files: self, archive, linker: Linker::default() };
        let itself = packer.entry(Path::new("."), attributes, 0, Body::Directory);
        packer.archive.add(&itself, io::empty()).cannot("send the archive")?;
        match walk.through(&top, Path::new(""), &mut |found| packer.add(found)) {
            Ok(()) => packer.archive.finish().and_then(|mut out| out.flush()).cannot("send the archive"),
            Err(failure) => {
                // This fails only if the client has gone.
                let _ = packer.archive.break_off();
                Err(failure)
            }
        }
    }
}

fn check_readable(Found { directory, name, meta, .. }: &Found<'_>) -> io::Result<()> {
    if meta.is_file() {
        fs::accessat(directory, *name, Access::READ_OK, AtFlags::EACCESS)?;
    }
    Ok(())
}

struct Packer<'a, W: Write> {
    files: &'a Files,
    archive: Archive<W>,
    linker: Linker,
}

impl<W: Write> Packer<'_, W> {
    fn entry(&self, path: &Path, mut attributes: Attributes, size: u64, body: Body) -> Entry {
        attributes.owner = attributes.owner.map(|owner| self.files.shown_owner(owner));
        Entry { path: path.to_owned(), attributes, size, body }
    }

    fn add(&mut self, found @ Found { directory, name, path, meta }: &Found<'_>) -> io::Result<()> {
        let body = match meta.kind {
            FileType::RegularFile => return self.add_file(found),
            FileType::Directory => Body::Directory,
            FileType::Symlink => Body::Symlink(tree::read_link(directory, name)?),
            FileType::Fifo => Body::Fifo,
            // A tar cannot hold a socket, and no session could make the device again.
            _ => return Ok(()),
        };
        let entry = self.entry(path, Attributes::read(directory, name, meta)?, 0, body);
        self.archive.add(&entry, io::empty())
    }

    fn add_file(&mut self, Found { directory, name, path, .. }: &Found<'_>) -> io::Result<()> {
        let handle = in_place::look_up(|| tree::open(directory, name, OFlags::PATH))?;
        if !Meta::of(&handle)?.is_file() {
            return Ok(());
        }
        // Opening waits for an upload that is writing the file, so its size is known only afterwards.
        let file = File::open(tree::path_of(&handle))?;
        let meta = Meta::of(&file)?;
        let attributes = Attributes::read(directory, name, &meta)?;
        if let Some(first) = self.linker.earlier(&meta, path).map(Path::to_owned) {
            let entry = self.entry(path, attributes, 0, Body::HardLink(first));
            return self.archive.add(&entry, io::empty());
        }
        let ranges = tree::data_ranges(&file, &meta)?;
        let entry = self.entry(path, attributes, meta.size, Body::File(ranges.clone()));
        let mut content = Padded::new(Ranges::new(&file, &ranges));
        self.archive.add(&entry, (&mut content).take(entry.stored_bytes()))?;
        content.finish()
    }
}
