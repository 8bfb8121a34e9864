//! Carrying out a COPY or an ADD. It runs no program of the image, so it needs no session.

use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use isoexec_protocol::{Failure, Kind, Result};
use isoexec_tree::archive::{Body, Entry};
use isoexec_tree::members::{self, BLOCK_BYTES, Convention, EntryKind, Member};
use isoexec_tree::{CHUNK_BYTES, Compression, parse_id};

use super::destination::{Destination, new_attributes};
use super::files::{Files, Node, Selected, select};
use super::plan::{Copy, CopySource};
use crate::{NewMembers, stream};

const MAX_DATABASE_BYTES: u64 = 16 << 20;
/// Four times what `xz -9` needs.
const MAX_XZ_KIBIBYTES: u32 = 256 << 10;

/// The ids of `user[:group]` in an image. As in BuildKit, a number with no group is the gid too.
pub fn owner_in(image: &dyn Files, text: &str) -> Result<(u32, u32)> {
    let find = |name: &str, file: &str, gid_field: usize| {
        if let Some(id) = parse_id(name).or(matches!(name, "" | "root").then_some(0)) {
            return Ok((id, id));
        }
        let lines = image.read(file.as_ref(), MAX_DATABASE_BYTES)?.unwrap_or_default();
        let ids = String::from_utf8_lossy(&lines).lines().find_map(|line| {
            let fields: Vec<_> = line.split(':').collect();
            parse_id(fields.get(2)?).zip(parse_id(fields.get(gid_field)?)).filter(|_| fields[0] == name)
        });
        ids.ok_or_else(|| Kind::Invalid.because(format!("{name:?} is not in the image's {file}")))
    };
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    let (uid, own_gid) = find(user, "/etc/passwd", 3)?;
    Ok((uid, if group.is_empty() { own_gid } else { find(group, "/etc/group", 2)?.1 }))
}

/// Writes what `copy` takes from `source` as a layer over `base`.
pub fn write(copy: &Copy, source: &dyn Files, base: &dyn Files, members: &mut NewMembers) -> Result<()> {
    let owner = copy.owner.as_deref().map(|owner| owner_in(base, owner)).transpose()?;
    let to = Destination::new(base, members, owner.unwrap_or_default());
    let mut copier = Copier { copy, owner, to, has_made_destination: false };
    for named in &copy.sources {
        match named {
            CopySource::Path(path) => {
                select(source, path)?.iter().try_for_each(|it| copier.add(source, it))?
            }
            CopySource::Document { name, content } => {
                let (attributes, size) = (new_attributes(0o644, (0, 0)), content.len() as u64);
                let entry = Entry { path: PathBuf::new(), attributes, size, body: Body::whole_file(size) };
                copier.add_file(
                    Path::new(name).file_name().unwrap_or_default().as_ref(),
                    entry,
                    &mut content.as_bytes(),
                )?;
            }
        }
    }
    Ok(())
}

struct Copier<'a> {
    copy: &'a Copy,
    owner: Option<(u32, u32)>,
    to: Destination<'a>,
    /// Whether a file has taken the destination's own name.
    has_made_destination: bool,
}

impl Copier<'_> {
    fn add(&mut self, source: &dyn Files, selected: &Selected) -> Result<()> {
        let Selected { name, real, is_dir } = selected;
        if *is_dir {
            // What a directory holds is copied, and not the directory.
            let top = self.to.make_directories(&self.copy.destination)?;
            return source.walk(real, &mut |entry, content| match entry.path.file_name() {
                Some(_) => self.put(&top, entry, content),
                None => Ok(()),
            });
        }
        let mut is_unpacked = false;
        if self.copy.unpacks {
            source.walk(real, &mut |_, content| {
                let named = |failure: Failure| failure.kind.because(format!("{name:?}: {failure}"));
                let Some(tar) = tar_in(content).map_err(named)? else { return Ok(()) };
                is_unpacked = true;
                self.unpack(tar).map_err(named)
            })?;
        }
        if is_unpacked {
            return Ok(());
        }
        source.walk(real, &mut |entry, content| self.add_file(name.as_ref(), entry, content))
    }

    fn add_file(&mut self, name: &Path, entry: Entry, content: &mut dyn Read) -> Result<()> {
        let (real, found) = self.to.resolve(&self.copy.destination)?;
        if self.copy.is_into || found == Some(Node::Directory) {
            return self.put(&real.join(name), entry, content);
        }
        // BuildKit would keep only the last, in silence, though Docker's reference forbids this.
        if std::mem::replace(&mut self.has_made_destination, true) {
            return Err(Kind::Invalid.because("with several sources, the destination must end with /"));
        }
        self.put(&real, entry, content)
    }

    fn put(&mut self, top: &Path, mut entry: Entry, content: &mut dyn Read) -> Result<()> {
        let attributes = &mut entry.attributes;
        attributes.owner = self.owner.or(attributes.owner);
        if let Some(mode) = &self.copy.mode {
            attributes.mode = mode.applied(attributes.mode, matches!(entry.body, Body::Directory));
        }
        self.to.put(top, entry, content)
    }

    /// The members keep their modes, and without `--chown` their owners.
    fn unpack(&mut self, tar: impl Read) -> Result<()> {
        let top = self.to.make_directories(&self.copy.destination)?;
        members::for_each_in(tar, Convention::Root, u64::MAX, |mut member| {
            let Member { path, kind, attributes, size, .. } = &member;
            let mut entry =
                Entry { path: path.clone(), attributes: attributes.clone(), size: *size, body: Body::Fifo };
            entry.attributes.owner = self.owner.or(attributes.owner);
            entry.body = match kind.clone() {
                EntryKind::Directory if path.file_name().is_none() => return Ok(()),
                EntryKind::Directory => Body::Directory,
                EntryKind::Symlink(target) => Body::Symlink(target),
                EntryKind::HardLink(first) => Body::HardLink(first),
                EntryKind::Fifo => Body::Fifo,
                EntryKind::File => {
                    let (ranges, mut content) = member.data()?;
                    return self.to.replace(&top, Entry { body: Body::File(ranges), ..entry }, &mut content);
                }
                EntryKind::Whiteout | EntryKind::Opaque => {
                    return Err(Kind::Invalid.because(format!("the archive has a whiteout for {path:?}")));
                }
            };
            self.to.replace(&top, entry, &mut io::empty())
        })
    }
}

/// The tar that `file` is or holds. Docker goes by the content and not the name, and copies anything else as it is.
fn tar_in<'a>(mut file: impl Read + Send + 'a) -> Result<Option<impl Read + 'a>> {
    let unreadable = |error| stream::failure_in(&error, Kind::Invalid, "read the archive");
    let start = stream::read_start(&mut file).map_err(unreadable)?;
    let compression = Compression::of(&start);
    let whole = BufReader::with_capacity(CHUNK_BYTES, io::Cursor::new(start).chain(file));
    let mut inner: Box<dyn Read + 'a> = match compression {
        Compression::Other("xz") => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(whole, true, MAX_XZ_KIBIBYTES))
        }
        Compression::Other("bzip2") => Box::new(bzip2::bufread::MultiBzDecoder::new(whole)),
        Compression::Other(_) => Box::new(whole),
        known => stream::decompressed(whole, known)?,
    };
    let header = match stream::read_start(&mut inner) {
        // These may just be damaged, or text. The others also fail at a bound of ours, where Docker would unpack.
        Err(_) if matches!(compression, Compression::Gzip | Compression::Other("bzip2")) => return Ok(None),
        header => header.map_err(unreadable)?,
    };
    Ok(is_tar_header(&header).then(|| io::Cursor::new(header).chain(inner)))
}

fn is_tar_header(block: &[u8]) -> bool {
    if block.len() != BLOCK_BYTES {
        return false;
    }
    let header = tar::Header::from_byte_slice(block);
    let mut summed = header.clone();
    summed.set_cksum();
    header.cksum().is_ok_and(|stated| summed.cksum().is_ok_and(|sum| sum == stated))
}
