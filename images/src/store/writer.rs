//! Writing a file whose digest is wanted.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Result};
use isoexec_tree::space::Amount;
use sha2::{Digest as _, Sha256};

use super::room::Disk;
use crate::Digest;
use crate::layer::DISK_BLOCK_BYTES;

pub struct BlobWriter<'a> {
    path: PathBuf,
    file: File,
    disk: &'a Disk,
    hasher: Sha256,
    size: u64,
}

#[derive(Debug, Clone)]
pub struct Written {
    pub path: PathBuf,
    pub digest: Digest,
    pub size: u64,
}

impl<'a> BlobWriter<'a> {
    pub fn create(path: &Path, disk: &'a Disk) -> Result<Self> {
        disk.take(Amount { bytes: DISK_BLOCK_BYTES, inodes: 1 })?;
        let file = File::create_new(path).cannot("write to the image store")?;
        Ok(Self { path: path.into(), file, disk, hasher: Sha256::new(), size: 0 })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.disk.take(Amount::bytes(bytes.len() as u64))?;
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
        self.file.write_all(bytes).cannot("write to the image store")
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn finish(self) -> Written {
        Written { path: self.path, digest: self.hasher.into(), size: self.size }
    }
}

impl Write for BlobWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        BlobWriter::write(self, bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
