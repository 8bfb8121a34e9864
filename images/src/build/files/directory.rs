//! A local directory as the tar of a context.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Kind, Result};
use isoexec_tree as tree;
use isoexec_tree::archive::{Archive, Body, Entry};

use super::Layers;
use super::context::MAX_TEXT_BYTES;
use crate::build::destination::new_attributes;
use crate::build::ignore::{self, Ignore};

/// A directory, and a Dockerfile that need not be in it.
pub struct LocalContext {
    directory: PathBuf,
    dockerfile: Vec<u8>,
    ignored: Vec<u8>,
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes)
}

impl LocalContext {
    /// Where the tar has the Dockerfile. The ignore file beside it covers both, so that no COPY takes them.
    pub const DOCKERFILE: &str = ".isoexec-build/Dockerfile";

    /// Without `dockerfile`, that is the directory's own.
    pub fn open(directory: &Path, dockerfile: Option<&Path>) -> Result<Self> {
        if !directory.is_dir() {
            return Err(Kind::Invalid.because(format!("the context {directory:?} is not a directory")));
        }
        let usual = ["Dockerfile", "dockerfile"].map(|name| directory.join(name));
        let path = dockerfile.or(usual.iter().map(|it| &**it).find(|it| it.exists())).unwrap_or(&usual[0]);
        let dockerfile = read(path).cannot(format_args!("read {path:?}"))?;
        let mut beside = path.as_os_str().to_owned();
        beside.push(ignore::FILE);
        let rules = [beside.into(), directory.join(ignore::FILE)].into_iter().find(|path| path.is_file());
        let rules = rules.map(|path| read(&path).cannot(format_args!("read {path:?}"))).transpose()?;
        let ignored = [rules.unwrap_or_default(), b"\n/.isoexec-build\n".into()].concat();
        Ok(Self { directory: directory.into(), dockerfile, ignored })
    }

    /// Writes all that is not ignored. No link is followed.
    pub fn pack(&self, to: impl Write) -> Result<()> {
        const SENDING: &str = "send the context";
        let ignore = Ignore::parse(&self.ignored)?;
        let mut archive = Archive::new(to);
        for (ending, content) in [("", &self.dockerfile), (ignore::FILE, &self.ignored)] {
            let (path, size) = (format!("{}{ending}", Self::DOCKERFILE).into(), content.len() as u64);
            let entry =
                Entry { path, attributes: new_attributes(0o644, (0, 0)), size, body: Body::whole_file(size) };
            archive.add(&entry, &content[..]).cannot(SENDING)?;
        }
        let root =
            tree::open_trusted_dir(&self.directory).cannot(format_args!("open {:?}", self.directory))?;
        let wanted = |path: &Path, is_dir| !ignore.covers(path) || is_dir && ignore.may_spare_beneath(path);
        Layers::new(vec![root]).walk_where(Path::new(""), &wanted, &mut |mut entry, content| {
            entry.path = Path::new(".").join(entry.path);
            archive.add(&entry, content).cannot(SENDING)
        })?;
        archive.finish().and_then(|mut to| to.flush()).cannot(SENDING)
    }
}
