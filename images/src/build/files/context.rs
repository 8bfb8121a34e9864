//! A build's context. It is never unpacked: its files lie end to end in one spool, and its tree is in memory.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use isoexec_protocol::{Context as _, Kind, Result};
use isoexec_tree::archive::{Body, Entry, Ranges};
use isoexec_tree::members::{self, Convention, EntryKind, Member};
use isoexec_tree::space::Amount;
use isoexec_tree::{Attributes, Compression, MAX_PATH_BYTES};

use super::{Files, Node, Visit};
use crate::build::destination::new_attributes;
use crate::build::ignore::{self, Ignore};
use crate::store::Disk;
use crate::{Limits, Store, stream};

/// For a Dockerfile, and for its ignore file.
pub const MAX_TEXT_BYTES: u64 = 1 << 20;
/// For the tree in memory, which is then about a million entries.
const MAX_INDEX_BYTES: usize = 256 << 20;

/// What a build may copy from.
pub struct Context {
    spool: File,
    /// Paths sort by their names, so what lies in a directory follows it.
    items: BTreeMap<PathBuf, Item>,
}

#[derive(Clone)]
struct Item {
    kind: ItemKind,
    attributes: Attributes,
}

#[derive(Clone, PartialEq)]
enum ItemKind {
    Directory,
    Symlink(PathBuf),
    Fifo,
    /// Where it lies in the spool. The names of one file have the same start, and no two files do.
    File(Range<u64>),
}

struct Reader {
    context: Context,
    disk: Disk,
    max_bytes: u64,
    spooled_bytes: u64,
    index_bytes: usize,
}

impl Context {
    /// Reads a tar, which may be compressed. It may hold as much as a layer.
    pub fn read(store: &Store, mut archive: impl Read + Send, limits: Limits) -> Result<Self> {
        let start = stream::read_start(&mut archive)
            .map_err(|error| stream::failure_in(&error, Kind::Invalid, "read the context"))?;
        let tar = stream::decompressed(start.as_slice().chain(archive), Compression::of(&start))?;
        let context =
            Self { spool: store.temporary_file()?, items: [(PathBuf::new(), plain_directory())].into() };
        let max_bytes = if limits.layer_bytes == 0 { u64::MAX } else { limits.layer_bytes };
        let mut reader =
            Reader { context, disk: Disk::of(store)?, max_bytes, spooled_bytes: 0, index_bytes: 0 };
        members::for_each_in(tar, Convention::Plain, max_bytes, |member| reader.add(member))
            .map_err(|failure| failure.kind.because(format!("context: {failure}")))?;
        reader.context.spool.set_len(reader.spooled_bytes).cannot("spool the context")?;
        Ok(reader.context)
    }

    /// Reads the Dockerfile, by default `Dockerfile`, and then drops what is ignored, as that file may be.
    pub fn take_dockerfile(&mut self, path: Option<&str>) -> Result<Vec<u8>> {
        let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let spellings = path.map_or(vec!["Dockerfile", "dockerfile"], |path| vec![path]);
        if !Path::new(spellings[0]).components().all(is_inside) {
            return Err(Kind::Invalid.because(format!("dockerfile: {:?} leaves the context", spellings[0])));
        }
        let read = |path: &str| self.read(path.as_ref(), MAX_TEXT_BYTES).transpose();
        let Some((path, text)) = spellings.iter().find_map(|path| Some((path, read(path)?))) else {
            return Err(
                Kind::Invalid.because(format!("dockerfile: the context has no file {:?}", spellings[0]))
            );
        };
        if let Some(rules) = read(&format!("{path}{}", ignore::FILE)).or_else(|| read(ignore::FILE)) {
            self.drop_ignored(&Ignore::parse(&rules?)?);
        }
        text
    }

    /// A directory stays if anything in it does.
    fn drop_ignored(&mut self, ignore: &Ignore) {
        let mut kept: Vec<(PathBuf, Item)> = Vec::new();
        for (path, item) in std::mem::take(&mut self.items).into_iter().rev() {
            if kept.last().is_some_and(|(next, _)| next.starts_with(&path)) || !ignore.covers(&path) {
                kept.push((path, item));
            }
        }
        self.items = kept.into_iter().collect();
    }

    fn beneath<'a>(&'a self, top: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Item)> {
        let from_top = self.items.range(top.to_owned()..);
        from_top.map_while(move |(path, item)| Some((path.strip_prefix(top).ok()?, item)))
    }
}

fn plain_directory() -> Item {
    Item { kind: ItemKind::Directory, attributes: new_attributes(0o755, (0, 0)) }
}

impl Reader {
    fn add(&mut self, mut member: Member<'_>) -> Result<()> {
        let path = member.path.clone();
        let refuse = |why: &str| Kind::Invalid.because(format!("{:.500} {why}", format!("{path:?}")));
        if path.as_os_str().len() >= MAX_PATH_BYTES {
            return Err(refuse("is too long"));
        }
        // Who owned a file on the client means nothing in an image.
        let attributes = Attributes { owner: Some((0, 0)), ..member.attributes.clone() };
        let item = match member.kind.clone() {
            EntryKind::Directory => Item { kind: ItemKind::Directory, attributes },
            EntryKind::Symlink(target) => Item { kind: ItemKind::Symlink(target), attributes },
            EntryKind::Fifo => Item { kind: ItemKind::Fifo, attributes },
            EntryKind::HardLink(target) => {
                let first = self.context.items.get(&target).filter(|first| first.kind != ItemKind::Directory);
                first.ok_or_else(|| refuse("is a hard link to no file before it"))?.clone()
            }
            _ => Item { kind: ItemKind::File(self.spool(&mut member)?), attributes },
        };
        for parent in path.ancestors().skip(1) {
            match self.context.items.get(parent).map(|parent| &parent.kind) {
                Some(ItemKind::Directory) => break,
                Some(_) => return Err(refuse("lies beneath a link or a file")),
                None => _ = self.insert(parent, plain_directory())?,
            }
        }
        let is_dir = item.kind == ItemKind::Directory;
        match self.insert(&path, item)? {
            Some(Item { kind: ItemKind::Directory, .. }) if !is_dir => Err(refuse("replaces a directory")),
            _ => Ok(()),
        }
    }

    /// Returns what was there.
    fn insert(&mut self, path: &Path, item: Item) -> Result<Option<Item>> {
        let xattrs = item.attributes.xattrs.iter().map(|(name, value)| name.len() + value.len());
        let target = if let ItemKind::Symlink(target) = &item.kind { target.as_os_str().len() } else { 0 };
        self.index_bytes += 2 * size_of::<Item>() + path.as_os_str().len() + target + xattrs.sum::<usize>();
        if self.index_bytes > MAX_INDEX_BYTES {
            return Err(Kind::TooLarge.because("it has too many entries; leave some out with .dockerignore"));
        }
        Ok(self.context.items.insert(path.into(), item))
    }

    fn spool(&mut self, member: &mut Member<'_>) -> Result<Range<u64>> {
        let start = self.spooled_bytes;
        // The byte between two files gives an empty one a start of its own.
        let end = start.checked_add(member.size + 1).filter(|&end| end <= self.max_bytes);
        self.spooled_bytes = end.ok_or_else(|| {
            Kind::TooLarge.because(format!(
                "it holds more than the {} bytes of --image-layer-max-bytes",
                self.max_bytes
            ))
        })?;
        self.disk.take(Amount::bytes(member.stored))?;
        let spool = &self.context.spool;
        member
            .for_each_chunk(|offset, chunk| spool.write_all_at(chunk, start + offset))
            .cannot("spool it")?;
        Ok(start..start + member.size)
    }
}

impl Files for Context {
    fn node(&self, path: &Path) -> Result<Option<Node>> {
        Ok(self.items.get(path).map(|item| match &item.kind {
            ItemKind::Directory => Node::Directory,
            ItemKind::Symlink(target) => Node::Symlink(target.clone()),
            ItemKind::Fifo | ItemKind::File(_) => Node::Other,
        }))
    }

    fn names(&self, directory: &Path) -> Result<Vec<OsString>> {
        let children = self.beneath(directory).filter(|(path, _)| path.iter().count() == 1);
        Ok(children.map(|(path, _)| path.into()).collect())
    }

    fn walk(&self, top: &Path, visit: Visit<'_>) -> Result<()> {
        let mut first_names = HashMap::new();
        for (path, Item { kind, attributes }) in self.beneath(top) {
            let (body, stored) = match kind {
                ItemKind::Directory => (Body::Directory, 0..0),
                ItemKind::Symlink(target) => (Body::Symlink(target.clone()), 0..0),
                ItemKind::Fifo => (Body::Fifo, 0..0),
                ItemKind::File(range) => match *first_names.entry(range.start).or_insert(path) {
                    first if first == path => (Body::whole_file(range.end - range.start), range.clone()),
                    first => (Body::HardLink(first.into()), 0..0),
                },
            };
            let entry = Entry {
                path: path.into(),
                attributes: attributes.clone(),
                size: stored.end - stored.start,
                body,
            };
            visit(entry, &mut Ranges::new(&self.spool, &[stored]))?;
        }
        Ok(())
    }
}
