//! Where a file's new content waits until it is whole.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;

use super::Draft;

/// Beyond this, content goes to a draft, of which the directory's watchers hear under a made-up name.
const MAX_MEMORY_BYTES: usize = 1 << 20;

pub(super) struct Stage<'a> {
    /// Where a draft is made.
    directory: &'a OwnedFd,
    in_memory: Vec<u8>,
    draft: Option<Draft<'a>>,
    length: u64,
}

impl<'a> Stage<'a> {
    pub fn new(directory: &'a OwnedFd) -> Self {
        Self { directory, in_memory: Vec::new(), draft: None, length: 0 }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn is_in_memory(&self) -> bool {
        self.draft.is_none()
    }

    pub fn copy_to(&mut self, mut file: &File) -> io::Result<()> {
        match &mut self.draft {
            Some(draft) => draft.file.rewind().and_then(|()| io::copy(&mut draft.file, &mut file)).map(drop),
            None => file.write_all(&self.in_memory),
        }
    }

    /// Gives up the content as a draft.
    pub fn take_draft(&mut self) -> io::Result<Draft<'a>> {
        let mut draft = self.draft.take().map_or_else(|| Draft::new(self.directory), Ok)?;
        draft.file.write_all(&std::mem::take(&mut self.in_memory))?;
        Ok(draft)
    }
}

impl Write for Stage<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.is_in_memory() && self.in_memory.len() + bytes.len() > MAX_MEMORY_BYTES {
            self.draft = Some(self.take_draft()?);
        }
        match &mut self.draft {
            Some(draft) => draft.file.write_all(bytes)?,
            None => self.in_memory.extend_from_slice(bytes),
        }
        self.length += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
