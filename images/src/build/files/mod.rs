//! Trees that a build reads: its context, and images. No path or link leads out of one.
//!
//! Paths are relative to a tree's root. Only [`resolve`] and [`select`] take one that may hold links.

mod context;
mod directory;
mod layers;

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Context as _, Failure, Kind, Result};
use isoexec_tree::archive::{Body, Entry};
use isoexec_tree::{MAX_LINKS, MAX_PATH_BYTES};

pub use self::context::Context;
pub use self::directory::LocalContext;
pub use self::layers::Layers;
use super::pattern::{Pattern, Syntax};

/// What a path shows, as far as following it goes.
#[derive(Debug, Clone, PartialEq)]
pub enum Node {
    Directory,
    Symlink(PathBuf),
    Other,
}

impl Node {
    pub fn of(body: &Body) -> Self {
        match body {
            Body::Directory => Self::Directory,
            Body::Symlink(target) => Self::Symlink(target.clone()),
            _ => Self::Other,
        }
    }
}

/// Is given an entry, and the stored bytes of one that is a file.
pub type Visit<'a> = &'a mut dyn FnMut(Entry, &mut (dyn Read + Send)) -> Result<()>;

pub trait Files {
    fn node(&self, path: &Path) -> Result<Option<Node>>;

    /// Those in a directory, in order. Anything else has none.
    fn names(&self, directory: &Path) -> Result<Vec<OsString>>;

    /// Visits `top` and all beneath it, in order. The paths of entries and of hard links are relative to `top`.
    fn walk(&self, top: &Path, visit: Visit<'_>) -> Result<()>;

    /// The file that `path` leads to, if there is one.
    fn read(&self, path: &Path, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let (real, Some(Node::Other)) = resolve(path, |path| self.node(path))? else { return Ok(None) };
        let mut bytes = Vec::new();
        self.walk(&real, &mut |entry, content| match entry.size <= max_bytes {
            true => content.read_to_end(&mut bytes).map(drop).cannot(format_args!("read {path:?}")),
            false => Err(Kind::TooLarge.because(format!("{path:?} has over {max_bytes} bytes"))),
        })?;
        Ok(Some(bytes))
    }
}

/// `path` free of links, and what is there. It need not exist, and as in a session `..` stops at the root.
pub fn resolve(
    path: &Path,
    mut node: impl FnMut(&Path) -> Result<Option<Node>>,
) -> Result<(PathBuf, Option<Node>)> {
    let refuse = |why| Err(Kind::Invalid.because(format!("{:.500} {why}", format!("{path:?}"))));
    let mut ahead: Vec<_> = path.iter().rev().map(OsStr::to_owned).collect();
    let mut real = PathBuf::new();
    let mut links = 0;
    while let Some(name) = ahead.pop() {
        match name.as_encoded_bytes() {
            b"." => {}
            b"/" => real.clear(),
            b".." => _ = real.pop(),
            _ if real.as_os_str().len() + name.len() >= MAX_PATH_BYTES => return refuse("is too long"),
            _ => match node(&real.join(&name))? {
                Some(Node::Symlink(_)) if links == MAX_LINKS => return refuse("goes through too many links"),
                Some(Node::Symlink(target)) => {
                    links += 1;
                    ahead.extend(target.iter().rev().map(OsStr::to_owned));
                }
                _ => real.push(name),
            },
        }
    }
    let found = if real.as_os_str().is_empty() { Some(Node::Directory) } else { node(&real)? };
    Ok((real, found))
}

/// Something that a source of a COPY names.
pub struct Selected {
    /// Its last name as it is spelt, though it may be a link to another.
    pub name: OsString,
    pub real: PathBuf,
    pub is_dir: bool,
}

impl Selected {
    /// What `path` names, which must be there.
    pub fn at(files: &dyn Files, path: &Path) -> Result<Self> {
        let (real, node) = resolve(path, |path| files.node(path))?;
        let is_dir = node.ok_or_else(|| not_found(path, &real))? == Node::Directory;
        Ok(Self { name: path.file_name().unwrap_or_default().into(), real, is_dir })
    }
}

fn not_found(path: &Path, real: &Path) -> Failure {
    let [path, real] = [path, real].map(|path| Path::new("/").join(path));
    Kind::Invalid.because(match path == real {
        true => format!("{path:?} is not found"),
        false => format!("{path:?} leads to {real:?}, which is not found"),
    })
}

/// What `source` names. As in BuildKit, one that has wildcards may name nothing.
pub fn select(files: &dyn Files, source: &Path) -> Result<Vec<Selected>> {
    let is_wild = |name: &OsStr| name.to_string_lossy().contains(['*', '?', '[']);
    let Some(first_wild) = source.iter().position(is_wild) else {
        return Ok(vec![Selected::at(files, source)?]);
    };
    let (start, _) = resolve(&source.iter().take(first_wild).collect::<PathBuf>(), |path| files.node(path))?;
    let mut paths = vec![start];
    for part in source.iter().skip(first_wild) {
        let pattern = Pattern::new(&part.to_string_lossy(), Syntax::Name)?;
        // Links are not entered from here on, so no loop of them can multiply the paths.
        for path in std::mem::take(&mut paths) {
            let names =
                files.names(&path)?.into_iter().filter(|name| pattern.matches(&name.to_string_lossy()));
            paths.extend(names.map(|name| path.join(name)));
        }
    }
    paths.iter().map(|path| Selected::at(files, path)).collect()
}
