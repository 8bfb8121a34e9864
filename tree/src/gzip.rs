//! Reading gzip as `gzip -d` does.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;

/// bsdtar fills its last block with zeros when it writes to a pipe. That is 10 KiB by default.
const MAX_PADDING_BYTES: usize = 4 << 20;

/// Gives the content of every member. Unlike the library's `MultiGzDecoder`, it takes zeros after the last.
pub struct Gunzip<R> {
    member: Option<GzDecoder<R>>,
}

impl<R: BufRead> Gunzip<R> {
    pub fn new(stream: R) -> Self {
        Self { member: Some(GzDecoder::new(stream)) }
    }
}

impl<R: BufRead> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.member {
            let read = member.read(buffer)?;
            if read > 0 || buffer.is_empty() {
                return Ok(read);
            }
            let has_ended = is_only_padding_left(member.get_mut())?;
            self.member = self.member.take().filter(|_| !has_ended).map(|it| GzDecoder::new(it.into_inner()));
        }
        Ok(0)
    }
}

/// Passes over the zeros that come next.
fn is_only_padding_left(stream: &mut impl BufRead) -> io::Result<bool> {
    let mut passed = 0;
    while passed < MAX_PADDING_BYTES {
        let ahead = stream.fill_buf()?;
        let zeros = ahead.iter().take_while(|&&byte| byte == 0).count();
        if zeros == 0 {
            return Ok(ahead.is_empty());
        }
        stream.consume(zeros);
        passed += zeros;
    }
    Err(io::Error::other(format!("{MAX_PADDING_BYTES} zeros or more follow its gzip data")))
}
