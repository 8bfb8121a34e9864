//! Info, search and listing.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use isoexec_protocol::{BytePath, Channel, FileInfo, Kind, Reply, Result, Time};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::{About, Files, Last, names_a_directory};
use crate::transfer::Batches;
use crate::tree::{self, Meta};

const MAX_ENTRIES: usize = 1_000_000;

/// Sends a `FileInfo` for each entry that it is given.
struct Listing<'a> {
    files: &'a Files,
    batches: Batches<'a, FileInfo>,
    names: HashMap<(u32, u32), (String, String)>,
    count: usize,
}

impl<'a> Listing<'a> {
    fn new(files: &'a Files, client: &'a Channel) -> Self {
        Self { files, batches: Batches::new(client, Reply::Files), names: HashMap::new(), count: 0 }
    }

    fn add(&mut self, path: PathBuf, meta: &Meta) -> Result<()> {
        self.count += 1;
        if self.count > MAX_ENTRIES {
            return Err(
                Kind::TooLarge.because(format!("over {MAX_ENTRIES} entries match; narrow the request"))
            );
        }
        let (owner, group) = self.names.entry((meta.uid, meta.gid)).or_insert_with(|| {
            let (users, groups) = self.files.databases();
            let (uid, gid) = self.files.shown_owner((meta.uid, meta.gid));
            let or_number = |name: Option<&str>, id: u32| name.map_or_else(|| id.to_string(), str::to_owned);
            (or_number(users.name(uid), uid), or_number(groups.name(gid), gid))
        });
        let modified_at =
            Time::from_parts(meta.modified.tv_sec, meta.modified.tv_nsec.try_into().unwrap_or(0));
        self.batches.push(FileInfo {
            path: path.into(),
            kind: meta.file_kind(),
            size: meta.size,
            modified_at,
            created_at: meta.born.unwrap_or(meta.changed),
            owner: owner.clone(),
            group: group.clone(),
            mode: meta.mode,
        })
    }

    /// Goes depth first through `directory`, which the reply calls `path`. What the session may not read, or
    /// removes meanwhile, is passed over, and the directories named in `closed` are listed but not entered.
    fn walk(
        &mut self,
        directory: &OwnedFd,
        closed: &[&str],
        path: &mut PathBuf,
        depth: usize,
        walk: &Walk<'_>,
    ) -> Result<()> {
        let mut entries = tree::if_present(tree::entries(directory)).about("list", path)?.unwrap_or_default();
        // A directory sorts among whole paths as if it ended in its slash.
        let key = |(name, kind): &(std::ffi::OsString, FileType)| {
            let slash: &[u8] = if walk.by_whole_path && *kind == FileType::Directory { b"/" } else { b"" };
            [name.as_bytes(), slash].concat()
        };
        entries.retain(|(name, kind)| *kind == FileType::Directory || (walk.wants)(path, name, *kind));
        entries.sort_by_cached_key(key);
        for (name, kind) in entries {
            let is_dir = kind == FileType::Directory;
            if (!is_dir || (walk.wants)(path, &name, kind))
                && let Ok(meta) = Meta::at(directory, &name)
            {
                self.add(path.join(&name), &meta)?;
            }
            if is_dir && depth > 1 && closed.iter().all(|closed| name != *closed) {
                path.push(&name);
                match tree::if_present(tree::open_dir(directory, &name)) {
                    Ok(Some(child)) => self.walk(&child, &[], path, depth - 1, walk)?,
                    Err(error) if !tree::has_errno(&error, &[Errno::ACCESS]) => {
                        return Err(error).about("list", path);
                    }
                    _ => {}
                }
                path.pop();
            }
        }
        Ok(())
    }
}

struct Walk<'a> {
    /// Given an entry's directory, name and kind.
    wants: &'a dyn Fn(&Path, &OsStr, FileType) -> bool,
    by_whole_path: bool,
}

impl Files {
    pub(super) fn info(&self, paths: &[BytePath], client: &Channel) -> Result<Reply> {
        let mut listing = Listing::new(self, client);
        for path in paths {
            let last = if names_a_directory(path) { Last::Follow } else { Last::Keep };
            let opened = self.resolve(path, last)?.open(OFlags::PATH | OFlags::NOFOLLOW);
            listing.add(self.absolute(path), &opened.and_then(Meta::of).about("find", path)?)?;
        }
        listing.batches.finish()
    }

    pub(super) fn list(&self, path: &Path, depth: u64, client: &Channel) -> Result<Reply> {
        self.walk(
            path,
            depth.try_into().unwrap_or(usize::MAX),
            &Walk { wants: &|_, _, _| true, by_whole_path: false },
            client,
        )
    }

    pub(super) fn search(&self, path: &Path, pattern: &str, client: &Channel) -> Result<Reply> {
        let top = self.absolute(path);
        let mut pattern = pattern.strip_prefix("./").unwrap_or(pattern);
        if let Some(name) = pattern.strip_prefix("**/").filter(|name| !name.contains('/')) {
            pattern = name;
        }
        let glob = GlobBuilder::new(pattern).literal_separator(true).build();
        let glob =
            glob.map_err(|error| Kind::Invalid.because(format!("pattern: {error}")))?.compile_matcher();
        let wants = |directory: &Path, name: &OsStr, kind| match kind {
            FileType::Directory => false,
            _ if pattern.contains('/') => {
                glob.is_match(directory.strip_prefix(&top).unwrap_or(directory).join(name))
            }
            _ => glob.is_match(name),
        };
        match self.walk(path, usize::MAX, &Walk { wants: &wants, by_whole_path: true }, client) {
            Err(failure) if failure.kind == Kind::NoFile => Ok(Reply::Done),
            other => other,
        }
    }

    fn walk(&self, path: &Path, depth: usize, walk: &Walk<'_>, client: &Channel) -> Result<Reply> {
        let place = self.resolve(path, Last::Follow)?;
        let directory = place.open(OFlags::RDONLY | OFlags::DIRECTORY).about("list", path)?;
        let mut listing = Listing::new(self, client);
        if depth > 0 {
            listing.walk(
                &directory,
                place.closed_entries(),
                &mut self.absolute(path),
                depth.min(tree::MAX_DEPTH),
                walk,
            )?;
        }
        listing.batches.finish()
    }
}
