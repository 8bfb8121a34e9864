//! Cache keys: the image before a step, what the step says, and the content that it takes.

use std::io;
use std::os::unix::ffi::OsStrExt;

use isoexec_protocol::{Context as _, Result};
use isoexec_tree::archive::{Body, Entry};
use sha2::{Digest as _, Sha256};

use super::files::{Context, Files, Selected};
use super::plan::Action;
use crate::Digest;

/// Changes when a step comes to mean something else, so that what was cached before is not used.
const VERSION: &str = "isoexec step 2";

#[derive(Default)]
struct Hasher(Sha256);

impl Hasher {
    /// The length goes first, so that no two lists of parts give the same bytes.
    fn add(&mut self, part: impl AsRef<[u8]>) {
        self.0.update((part.as_ref().len() as u64).to_le_bytes());
        self.0.update(part);
    }
}

/// That of the empty image, with which a stage from `scratch` starts.
pub fn of_scratch() -> Digest {
    Digest::of(VERSION)
}

/// `inputs` are the digests of the images and the parts of the context that it reads.
pub fn of_step(parent: &Digest, action: &Action, inputs: &[Digest]) -> Result<Digest> {
    serde_json::to_vec(&(VERSION, parent, action, inputs)).map(Digest::of).cannot("make a cache key")
}

/// Names, modes and content count. Times do not, so a new checkout finds the cache.
pub fn of_content(context: &Context, selection: &[Selected]) -> Result<Digest> {
    let mut hasher = Hasher::default();
    for Selected { name, real, .. } in selection {
        hasher.add("source");
        hasher.add(name.as_bytes());
        context.walk(real, &mut |Entry { path, attributes, size, body }, content| {
            let (kind, target) = match &body {
                Body::File(_) => ("file", None),
                Body::Directory => ("directory", None),
                Body::Symlink(target) => ("symlink", Some(target)),
                Body::HardLink(first) => ("hard link", Some(first)),
                Body::Fifo => ("fifo", None),
            };
            hasher.add(format!("{kind} {:o} {size} {:?}", attributes.mode, attributes.xattrs));
            [&path].into_iter().chain(target).for_each(|path| hasher.add(path.as_os_str().as_bytes()));
            io::copy(content, &mut hasher.0).map(drop).cannot("read the context")
        })?;
    }
    Ok(hasher.0.into())
}
