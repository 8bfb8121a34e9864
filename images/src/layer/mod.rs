//! Reading a layer's blob, and unpacking it in overlayfs's form.

mod borrowed;
mod cursor;
mod links;
mod top;
mod unpacker;

use std::fs::File;
use std::io::{Read, Seek};
use std::thread;

use isoexec_protocol::{Context, Kind, Result};
use isoexec_tree::Compression;
use isoexec_tree::members::{self, Convention, Member};
use isoexec_tree::space::Amount;
use sha2::{Digest as _, Sha256};

pub use self::unpacker::{EARLY_WRITE_BYTES, Unpacker};
use crate::Digest;
use crate::stream::{self, ReadAhead};

/// Room is counted in whole blocks of the file system, which are nearly always this large.
pub const DISK_BLOCK_BYTES: u64 = 4096;

/// Is told of room before it is taken, and may refuse it.
pub type Charge<'a> = &'a mut dyn FnMut(Amount) -> Result<()>;

/// Calls `visit` with each member of `blob`, and then checks that its tar has the digest `diff_id`.
///
/// `on_blob` and `on_tar` are told of the bytes that go by, before and after decompression, and may stop the work.
/// Decompressing, hashing and visiting each have a thread.
pub fn read(
    mut blob: &File,
    diff_id: &Digest,
    mut on_blob: impl FnMut(u64) + Send,
    mut on_tar: impl FnMut(u64) -> Result<()> + Send,
    visit: impl FnMut(Member<'_>) -> Result<()>,
) -> Result<()> {
    let compression = Compression::of(&stream::read_start(&mut blob).cannot("read it")?);
    blob.rewind().cannot("read it")?;
    let mut hasher = Sha256::new();
    thread::scope(|scope| {
        let blob = stream::watched(blob, |bytes| {
            on_blob(bytes.len() as u64);
            Ok(())
        });
        let mut tar: Box<dyn Read + Send> = stream::decompressed(blob, compression)?;
        if compression != Compression::None {
            tar = Box::new(ReadAhead::new(scope, tar));
        }
        let hashed = stream::watched(tar, |bytes| {
            hasher.update(bytes);
            on_tar(bytes.len() as u64)
        });
        members::for_each_in(ReadAhead::new(scope, hashed), Convention::Image, u64::MAX, visit)
    })?;
    match Digest::from(hasher) {
        found if found == *diff_id => Ok(()),
        found => Err(Kind::Invalid.because(format!(
            "its tar has the digest {found}, but the image's configuration says {diff_id}"
        ))),
    }
}
