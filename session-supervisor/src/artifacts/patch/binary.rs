//! The body of a binary patch: each version whole, deflated, in lines of base 85.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;

use super::blob::Blob;

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line starts with the letter for how many bytes it holds.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// The old version follows the new, for `git apply --reverse`.
pub fn write(out: &mut impl Write, old: Option<&Blob>, new: Option<&Blob>) -> io::Result<()> {
    writeln!(out, "GIT binary patch")?;
    for blob in [new, old] {
        writeln!(out, "literal {}", blob.map_or(0, Blob::size))?;
        let mut deflated = ZlibEncoder::new(Lines { out, pending: Vec::new() }, Compression::fast());
        blob.map_or(Ok(()), |blob| blob.copy_to(&mut deflated))?;
        deflated.finish()?.end_line()?;
        writeln!(out)?;
    }
    Ok(())
}

struct Lines<'a, W> {
    out: &'a mut W,
    /// The bytes of the line that is being filled.
    pending: Vec<u8>,
}

impl<W: Write> Lines<'_, W> {
    fn end_line(&mut self) -> io::Result<()> {
        let Some(last) = self.pending.len().checked_sub(1) else { return Ok(()) };
        self.out.write_all(&LENGTHS[last..=last])?;
        for group in self.pending.chunks(4) {
            let mut padded = [0; 4];
            padded[..group.len()].copy_from_slice(group);
            let value = u32::from_be_bytes(padded);
            let digit = |power| DIGITS[(value / 85_u32.pow(power) % 85) as usize];
            self.out.write_all(&[digit(4), digit(3), digit(2), digit(1), digit(0)])?;
        }
        self.pending.clear();
        self.out.write_all(b"\n")
    }
}

impl<W: Write> Write for Lines<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == LENGTHS.len() {
            self.end_line()?;
        }
        let taken = bytes.len().min(LENGTHS.len() - self.pending.len());
        self.pending.extend(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
