//! Receiving an archive, and telling what it is.
//!
//! An image's archive is wanted member by member, and a root tar whole. The names of the first members nearly always
//! tell which it is. Until they do, it is kept both ways.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use isoexec_protocol::{Context, Kind, Result, new_id};
use isoexec_tree::Compression;
use isoexec_tree::members::{self, BLOCK_BYTES, Convention, EntryKind, Member};
use serde::de::DeserializeOwned;
use sha2::{Digest as _, Sha256};

use super::{docker, layout};
use crate::store::room::Disk;
use crate::store::writer::{BlobWriter, Written};
use crate::store::{Limits, blueprint};
use crate::{Digest, oci, stream};

/// What an image's archive may have. Their names are held in memory.
const MAX_MEMBERS: usize = 10_000;
/// No tool gives a longer name to a member of an image's archive.
const MAX_NAME_BYTES: usize = 255;
const MAX_LINKS: usize = 8;
/// A tar that has one of these before anything that is named by a digest is a root.
const ROOT_DIRECTORIES: [&str; 12] =
    ["app", "bin", "boot", "dev", "etc", "home", "lib", "opt", "root", "sbin", "usr", "var"];

pub enum Received {
    Layout,
    Docker,
    Root { blob: Written, diff_id: Digest },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Guess {
    Unknown,
    Image,
    Root,
}

impl Guess {
    fn from_name(path: &Path) -> Self {
        const HEX_DIGITS: usize = 64;
        let name = path.strip_prefix("blobs/sha256").unwrap_or(path).as_os_str().as_encoded_bytes();
        if name.get(..HEX_DIGITS).is_some_and(|start| start.iter().all(u8::is_ascii_hexdigit)) {
            Self::Image
        } else if ROOT_DIRECTORIES.iter().any(|directory| path.starts_with(directory)) {
            Self::Root
        } else {
            Self::Unknown
        }
    }
}

enum Kept {
    File(Written),
    /// To the member with this path.
    Link(PathBuf),
}

/// The members of an archive, in files of a draft.
pub struct Spool<'a> {
    directory: &'a Path,
    disk: &'a Disk,
    limits: Limits,
    guess: Guess,
    members: HashMap<PathBuf, Kept>,
    count: usize,
    stored_bytes: u64,
}

impl<'a> Spool<'a> {
    pub fn new(directory: &'a Path, disk: &'a Disk, limits: Limits) -> Self {
        Self {
            directory,
            disk,
            limits,
            guess: Guess::Unknown,
            members: HashMap::new(),
            count: 0,
            stored_bytes: 0,
        }
    }

    pub fn receive(&mut self, mut archive: &mut (dyn Read + Send)) -> Result<Received> {
        let start = stream::read_start(&mut archive)
            .map_err(|error| stream::failure_in(&error, Kind::Invalid, "read the archive"))?;
        let compression = Compression::of(&start);
        if compression == Compression::None && start.len() < BLOCK_BYTES {
            return Err(Kind::Invalid.because("the archive is not a tar, plain or with gzip or zstd"));
        }
        let limits = self.limits;
        let may_be_root = AtomicBool::new(true);
        let mut whole = self.create()?;
        let mut tar_hasher = Sha256::new();
        let raw = stream::watched(start.chain(archive), |bytes| match may_be_root.load(Ordering::Relaxed) {
            true => whole.write(bytes).and_then(|()| limits.check_image(whole.size())),
            false => Ok(()),
        });
        let tar = stream::watched(stream::decompressed(raw, compression)?, |bytes| {
            if compression != Compression::None && may_be_root.load(Ordering::Relaxed) {
                tar_hasher.update(bytes);
            }
            Ok(())
        });
        members::for_each_in(tar, Convention::Root, u64::MAX, |member| {
            self.keep(member)?;
            may_be_root.store(self.guess != Guess::Image, Ordering::Relaxed);
            Ok(())
        })?;

        let blob = whole.finish();
        if let Some(received) = self.recognise()? {
            return fs::remove_file(blob.path).cannot("remove a copy of the archive").map(|()| received);
        }
        for (_, kept) in self.members.drain() {
            if let Kept::File(file) = kept {
                fs::remove_file(file.path).cannot("remove a copy of a member")?;
            }
        }
        let diff_id = if compression == Compression::None { blob.digest.clone() } else { tar_hasher.into() };
        Ok(Received::Root { blob, diff_id })
    }

    /// Keeps a file that the archive lacks.
    pub fn write(&self, content: &[u8]) -> Result<Written> {
        let mut writer = self.create()?;
        writer.write(content).map(|()| writer.finish())
    }

    /// The file at `path`, which may be a link to another member.
    pub fn member(&self, path: &str) -> Result<&Written> {
        let mut place = &tidy(Path::new(path));
        for _ in 0..MAX_LINKS {
            match self.members.get(place) {
                Some(Kept::File(written)) => return Ok(written),
                Some(Kept::Link(target)) => place = target,
                None => break,
            }
        }
        Err(Kind::Invalid.because(format!("the archive lacks {:.300}", path.escape_debug().to_string())))
    }

    /// The JSON document at `path`.
    pub fn parse<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let what = format!("the archive's {path}");
        oci::parse(&what, &read_document(self.member(path)?, &what)?)
    }

    fn create(&self) -> Result<BlobWriter<'a>> {
        BlobWriter::create(&self.directory.join(new_id().to_string()), self.disk)
    }

    fn keep(&mut self, mut member: Member<'_>) -> Result<()> {
        self.count += 1;
        self.stored_bytes = self.stored_bytes.saturating_add(member.stored);
        if self.guess == Guess::Unknown {
            self.guess = if self.count > MAX_MEMBERS { Guess::Root } else { Guess::from_name(&member.path) };
        }
        if self.guess == Guess::Root {
            return self.limits.check_layer(self.stored_bytes);
        } else if self.count > MAX_MEMBERS {
            return Err(Kind::TooLarge.because(format!("the archive has more than {MAX_MEMBERS} members")));
        }
        let is_short = |path: &Path| path.as_os_str().len() <= MAX_NAME_BYTES;
        let kept = match &member.kind {
            _ if !is_short(&member.path) => return Ok(()),
            EntryKind::File => Kept::File(self.copy(&mut member)?),
            EntryKind::HardLink(target) if is_short(target) => Kept::Link(target.clone()),
            EntryKind::Symlink(target) if is_short(target) => {
                Kept::Link(tidy(&member.path.with_file_name(target)))
            }
            _ => return Ok(()),
        };
        self.members.insert(member.path, kept);
        Ok(())
    }

    fn copy(&self, member: &mut Member<'_>) -> Result<Written> {
        self.limits.check_image(member.stored)?;
        let mut writer = self.create()?;
        // A blob that `tar --sparse` packed is wanted with its zeros. The holes of a root's file may be endless.
        let fills_holes = self.guess == Guess::Image;
        let fill_to = |writer: &mut BlobWriter<'_>, offset: u64| {
            const ZEROS: &[u8] = &[0; 64 << 10];
            while fills_holes && writer.size() < offset {
                self.limits.check_image(offset)?;
                writer.write(
                    &ZEROS[..ZEROS.len().min((offset - writer.size()).try_into().unwrap_or(usize::MAX))],
                )?;
            }
            Ok(())
        };
        member
            .for_each_chunk(|offset, chunk| {
                fill_to(&mut writer, offset).and_then(|()| writer.write(chunk)).map_err(io::Error::other)
            })
            .map_err(|error| stream::failure_in(&error, Kind::Invalid, "read the archive"))?;
        fill_to(&mut writer, member.size).map(|()| writer.finish())
    }

    /// `None` for a root tar, which may have an `index.json` or a `manifest.json` of its own.
    fn recognise(&self) -> Result<Option<Received>> {
        let has = |path| self.member(path).is_ok();
        let lists_images = self.parse(layout::INDEX).is_ok_and(|index: crate::oci::Index| {
            index.manifests.is_some_and(|manifests| !manifests.is_empty())
        });
        match self.guess {
            Guess::Root => Ok(None),
            _ if lists_images => Ok(Some(Received::Layout)),
            _ if self.parse::<Vec<docker::Entry>>(docker::MANIFEST).is_ok() => Ok(Some(Received::Docker)),
            Guess::Unknown if !has("oci-layout") => Ok(None),
            // Reading the one that it has will say what is wrong.
            _ if has(docker::MANIFEST) => Ok(Some(Received::Docker)),
            _ if has(layout::INDEX) => Ok(Some(Received::Layout)),
            _ => Err(Kind::Invalid
                .because("the archive of an image has neither an index.json nor a manifest.json")),
        }
    }
}

/// `path` with its `.` and `..` worked out. It is only ever a key, so where it would lead on a disk does not matter.
fn tidy(path: &Path) -> PathBuf {
    let mut tidied = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => tidied.push(name),
            Component::ParentDir => {
                tidied.pop();
            }
            _ => {}
        }
    }
    tidied
}

pub fn read_document(file: &Written, what: &str) -> Result<Vec<u8>> {
    blueprint::check_document_size(what, file.size)?;
    fs::read(&file.path).cannot(format_args!("read {what}"))
}

pub fn compression_of(file: &Written) -> Result<Compression> {
    let start = File::open(&file.path).and_then(|mut file| stream::read_start(&mut file));
    Ok(Compression::of(&start.cannot("read a layer")?))
}
