//! Removing, moving, making directories and setting permissions.

use std::io;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Kind, Permissions, Result};
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use super::resolve::Place;
use super::{About, Files, Last, names_a_directory};
use crate::database::Database;
use crate::tree::{self, Meta};

impl Files {
    pub(super) fn remove(&self, path: &Path) -> Result<()> {
        let place = self.resolve_writable(path, Last::Keep)?;
        let removed =
            place.parent().and_then(|(parent, name)| Ok(fs::unlinkat(parent, name, AtFlags::empty())?));
        unless_absent(removed).about("remove", path)
    }

    pub(super) fn remove_directory(&self, path: &Path) -> Result<()> {
        let place = self.resolve_writable(path, Last::Keep)?;
        // Refused before its contents are gone, not after.
        if self.all_mount_points().any(|point| point.starts_with(&place.path)) {
            return Err(Errno::BUSY).about("remove", path);
        }
        unless_absent(place.parent().and_then(|(parent, name)| tree::remove_all(parent, name)))
            .about("remove", path)
    }

    fn all_mount_points(&self) -> impl Iterator<Item = &PathBuf> {
        self.mounts.iter().map(|mount| &mount.dest).chain(&self.mount_points)
    }

    pub(super) fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let source = self.resolve_writable(from, Last::Keep)?;
        let dest = self.resolve_writable(to, Last::Keep)?;
        let (parent, name) = source.parent().about("move", from)?;
        let meta = Meta::at(&parent, name).about("move", from)?;
        // Refused before any parent of `to` is made.
        if meta.is_mount {
            return Err(Errno::BUSY).about("move", from);
        } else if !meta.is_dir() && names_a_directory(to) {
            return Err(Errno::ISDIR).about("move a file to", to);
        }
        let (new_parent, new_name) = dest.made_parent().about("move to", to)?;
        fs::renameat(parent, name, new_parent, new_name).about(&format!("move {from:?} to"), to)
    }

    pub(super) fn set_permissions(&self, path: &Path, permissions: &Permissions) -> Result<()> {
        let place = self.resolve_writable(path, Last::Follow)?;
        let owner = self.owner(permissions)?;
        give(&place, permissions.mode, owner).about("set the permissions of", path)
    }

    pub(super) fn make_directory(&self, path: &Path, permissions: &Permissions) -> Result<()> {
        let place = self.resolve_writable(path, Last::Follow)?;
        let owner = self.owner(permissions)?;
        let make = || {
            let (parent, name) = place.made_parent()?;
            match tree::ensure_dir(parent, name, 0o755)? {
                true => give(&place, permissions.mode, owner),
                false => place.open(OFlags::PATH | OFlags::DIRECTORY).map(drop),
            }
        };
        make().about("make the directory", path)
    }

    /// The ids on disk of the owner and group that `permissions` name.
    pub(super) fn owner(&self, permissions: &Permissions) -> Result<(Option<Uid>, Option<Gid>)> {
        if permissions.owner.is_none() && permissions.group.is_none() {
            return Ok((None, None));
        }
        let look_up = |field, name: &Option<String>, database: &Database, own, real| {
            let Some(name) = name else { return Ok(None) };
            let id = database
                .id(name)
                .ok_or_else(|| Kind::Invalid.because(format!("{field}: there is no {name:?}")))?;
            Result::<_>::Ok(Some(if id == own { real } else { id }))
        };
        let ((users, groups), (real_uid, real_gid)) = (self.databases(), self.rights.real_ids());
        let uid = look_up("owner", &permissions.owner, users, self.rights.uid, real_uid)?;
        let gid = look_up("group", &permissions.group, groups, self.rights.gid, real_gid)?;
        Ok((uid.map(Uid::from_raw), gid.map(Gid::from_raw)))
    }
}

fn give(place: &Place<'_>, mode: Option<u32>, (uid, gid): (Option<Uid>, Option<Gid>)) -> io::Result<()> {
    let entry = place.open(OFlags::PATH)?;
    if uid.is_some() || gid.is_some() {
        fs::chownat(&entry, "", uid, gid, AtFlags::EMPTY_PATH)?;
    }
    Ok(mode.map_or(Ok(()), |mode| fs::chmod(tree::path_of(&entry), Mode::from_raw_mode(mode)))?)
}

fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
