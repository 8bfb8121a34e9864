//! Upload and replace. A file gets its new content whole or not at all: in place where that is safe, so that its
//! watchers keep it, and otherwise by rename.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use isoexec_protocol::{Channel, Permissions, Replacement, Result};
use memchr::memmem::Finder;
use rustix::fs::{self, Access, AtFlags, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use xattr::FileExt;

use super::in_place::{self, IfOpen, Wanted};
use super::read::open_regular;
use super::resolve::Place;
use super::stage::Stage;
use super::{About, Files, Last, names_a_directory, take_turn};
use crate::layers::allowance::Claim;
use crate::log::OrLog;
use crate::transfer::Inflow;
use crate::tree::{self, Attributes, CHUNK_BYTES, Meta};

/// Writing in place copies the new content twice, and in an overlay the old content too.
const MAX_IN_PLACE_BYTES: u64 = 64 << 20;

/// A file in the making, which leaves no trace unless it is published.
pub struct Draft<'a> {
    directory: &'a OwnedFd,
    pub file: File,
    /// Its name meanwhile, where the file system cannot have files without one.
    name: Option<String>,
}

impl<'a> Draft<'a> {
    pub fn new(directory: &'a OwnedFd) -> io::Result<Self> {
        match tree::create(directory, "", OFlags::RDWR | OFlags::TMPFILE, 0o600) {
            Err(error) if tree::has_errno(&error, &[Errno::NOTSUP]) => {
                let name = tree::temporary_name();
                Ok(Self { directory, file: tree::create_file(directory, &name, 0o600)?, name: Some(name) })
            }
            unnamed => Ok(Self { directory, file: unnamed?.into(), name: None }),
        }
    }

    /// Puts it in the place of whatever is called `name`, unless that is a directory.
    pub fn publish(mut self, name: &OsStr) -> io::Result<()> {
        if self.name.is_none() {
            let link = |name: &OsStr| {
                fs::linkat(fs::CWD, tree::path_of(&self.file), self.directory, name, AtFlags::SYMLINK_FOLLOW)
            };
            match link(name) {
                Err(Errno::EXIST) => link(OsStr::new(self.name.insert(tree::temporary_name())))?,
                linked => return Ok(linked?),
            }
        }
        fs::renameat(self.directory, self.name.as_deref().unwrap_or_default(), self.directory, name)?;
        self.name = None;
        Ok(())
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            tree::remove_all(self.directory, name)
                .or_log(format_args!("remove the unfinished upload {name}"));
        }
    }
}

/// Counts what is written against the mount's allowance.
struct Metered<'a, 'b> {
    file: &'a mut dyn Write,
    claim: &'a mut Claim<'b>,
}

impl Write for Metered<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.claim.extend(bytes.len() as u64)?;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Files {
    pub(super) fn upload(&self, path: &Path, permissions: &Permissions, client: &mut Channel) -> Result<()> {
        let place = self.resolve_writable(path, Last::Follow)?;
        let owner = self.owner(permissions)?;
        if names_a_directory(path) {
            return Err(Errno::ISDIR).about("write", path);
        }
        let mut inflow = Inflow::new(client);
        let mut turn = None;
        let fill = |to: &mut dyn Write| {
            while let Some(chunk) = inflow.next_chunk()? {
                to.write_all(&chunk)?;
            }
            turn = Some(take_turn());
            Ok(())
        };
        rewrite(&place, permissions.mode, owner, fill).about("write", path)
    }

    pub(super) fn replace(&self, path: &Path, text: &Replacement) -> Result<u64> {
        let place = self.resolve_writable(path, Last::Follow)?;
        let (mut file, _) = open_regular(&place, path)?;
        // A file with no match is left alone: in an overlay it would become a change.
        let mut count = copy_replacing(&mut file, text, &mut io::sink()).about("read", path)?;
        if count > 0 {
            let count = &mut count;
            // The file is closed with this, since it could not be written in place while it is open.
            let fill = move |to: &mut dyn Write| {
                let mut to = BufWriter::with_capacity(CHUNK_BYTES, to);
                *count = file.rewind().and_then(|()| copy_replacing(&mut file, text, &mut to))?;
                to.flush()
            };
            rewrite(&place, None, (None, None), fill).about("write", path)?;
        }
        Ok(count)
    }
}

/// Gives `place` the content that `fill` writes. What is not given stays as the old file had it.
fn rewrite(
    place: &Place<'_>,
    mode: Option<u32>,
    (uid, gid): (Option<Uid>, Option<Gid>),
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let (directory, name) = place.made_parent()?;
    let old = tree::if_present(Meta::at(&directory, name))?;
    match old {
        Some(old) if old.is_dir() => return Err(Errno::ISDIR.into()),
        // A rename asks only the directory, but the shell's `>` would ask the file.
        Some(old) if old.is_file() => fs::accessat(&directory, name, Access::WRITE_OK, AtFlags::EACCESS)?,
        _ => {}
    }
    let is_new = old.is_none();
    let old = old.filter(Meta::is_file);
    let mut claim =
        place.mount.allowance.claim(place.path.strip_prefix(&place.mount.dest).unwrap_or(&place.path));
    let wanted = Wanted { mode, uid, gid };
    if let Err(refusal) = may_replace(&directory, old.as_ref()) {
        let scratch = old.ok_or(refusal).and_then(|_| place.scratch())?;
        let mut stage = Stage::new(&scratch);
        fill(&mut Metered { file: &mut stage, claim: &mut claim })?;
        in_place::overwrite(&directory, name, &mut stage, wanted, IfOpen::Write)?;
        claim.keep();
        return Ok(());
    }

    let mut stage = Stage::new(&directory);
    fill(&mut Metered { file: &mut stage, claim: &mut claim })?;
    let written = stage.length();
    let suits_in_place = |old: &Meta| {
        // The other names of a file may be a package manager's cache.
        old.links == 1
            && old.size.max(written) <= MAX_IN_PLACE_BYTES
            && claim.leaves_room_for(written + old.size)
    };
    let is_written = match &old {
        Some(old) => {
            suits_in_place(old)
                && in_place::overwrite(&directory, name, &mut stage, wanted, IfOpen::Fail).is_ok()
        }
        None => {
            is_new && stage.is_in_memory() && in_place::create(&directory, name, &mut stage, wanted).is_ok()
        }
    };
    if !is_written {
        rename_over(stage.take_draft()?, name, old, wanted)?;
    }
    claim.keep();
    Ok(())
}

/// Fails unless a new file can take the place of `old` in `directory`.
fn may_replace(directory: &OwnedFd, old: Option<&Meta>) -> io::Result<()> {
    fs::accessat(directory, ".", Access::WRITE_OK, AtFlags::EACCESS)?;
    let Some(old) = old else { return Ok(()) };
    let holder = Meta::of(directory)?;
    let is_sticky = Mode::from_raw_mode(holder.mode).contains(Mode::SVTX);
    let is_guarded = is_sticky && ![0, old.uid, holder.uid].contains(&rustix::process::geteuid().as_raw());
    if old.is_mount || is_guarded { Err(Errno::PERM.into()) } else { Ok(()) }
}

fn rename_over(
    draft: Draft<'_>,
    name: &OsStr,
    old: Option<Meta>,
    Wanted { mode, uid, gid }: Wanted,
) -> io::Result<()> {
    let directory = draft.directory;
    if let Some(old) = &old {
        // As far as the session's rights go.
        let _ = fs::fchown(&draft.file, Some(Uid::from_raw(old.uid)), Some(Gid::from_raw(old.gid)));
        for (name, value) in Attributes::read(directory, name, old).map(|old| old.xattrs).unwrap_or_default()
        {
            let _ = draft.file.set_xattr(name, &value);
        }
    }
    fs::fchown(&draft.file, uid, gid)?;
    fs::fchmod(&draft.file, Mode::from_raw_mode(mode.or(old.map(|old| old.mode)).unwrap_or(0o644)))?;
    // Closed last, so that a watcher that waits for one finished write hears of the one with the file's name.
    let _unnamed = draft.file.try_clone()?;
    draft.publish(name)?;
    in_place::announce(directory, name);
    Ok(())
}

/// Copies with every `old` replaced by `new`, and counts them.
fn copy_replacing(from: &mut impl Read, text: &Replacement, to: &mut impl Write) -> io::Result<u64> {
    let finder = Finder::new(&text.old);
    let mut window = Vec::new();
    let mut count = 0;
    loop {
        let has_ended = from.take(CHUNK_BYTES.max(text.old.len()) as u64).read_to_end(&mut window)? == 0;
        let mut copied = 0;
        for found in finder.find_iter(&window) {
            to.write_all(&window[copied..found])?;
            to.write_all(text.new.as_bytes())?;
            (copied, count) = (found + text.old.len(), count + 1);
        }
        // The end of the window may be the start of a match.
        let safe = if has_ended {
            window.len()
        } else {
            copied.max((window.len() + 1).saturating_sub(text.old.len().max(1)))
        };
        to.write_all(&window[copied..safe])?;
        window.drain(..safe);
        if has_ended {
            return Ok(count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_match_across_two_reads_is_found() {
        for shift in 0..4 {
            let content = format!("{}abcabc.ab", "x".repeat(CHUNK_BYTES - shift));
            let text = Replacement { old: "abc".into(), new: "-".into() };
            let mut copy = Vec::new();
            assert_eq!(copy_replacing(&mut content.as_bytes(), &text, &mut copy).unwrap(), 2);
            assert_eq!(copy, content.replace("abc", "-").as_bytes());
        }
    }
}
