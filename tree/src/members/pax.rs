//! The records of a PAX header.
//!
//! The library splits them at line breaks, which file capabilities, access lists and names may hold.

use std::io;
use std::str::FromStr;

use rustix::fs::Timespec;
use tar::Header;

use super::BLOCK_BYTES;

/// A run of `LENGTH KEY=VALUE` and a line break, where the length counts all of it.
pub struct Records<'a>(&'a [u8]);

impl<'a> Records<'a> {
    /// Finds them among the `headers` that come before a member's own.
    pub fn among(mut headers: &'a [u8]) -> io::Result<Self> {
        let malformed = || io::Error::other("malformed pax extension");
        while let Some((header, rest)) = headers.split_at_checked(BLOCK_BYTES) {
            let header = Header::from_byte_slice(header);
            let size = header.entry_size()?.try_into().map_err(|_| malformed())?;
            let text = rest.get(..size).ok_or_else(malformed)?;
            if header.entry_type().is_pax_local_extensions() {
                let mut unread = text;
                while take_record(&mut unread).is_some() {}
                return if unread.is_empty() { Ok(Self(text)) } else { Err(malformed()) };
            }
            headers = rest.get(size.next_multiple_of(BLOCK_BYTES)..).ok_or_else(malformed)?;
        }
        Ok(Self(&[]))
    }

    /// Each key with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let mut unread = self.0;
        std::iter::from_fn(move || take_record(&mut unread))
    }

    /// The last record of a key counts, and an empty one takes back those before it.
    pub fn get(&self, key: &str) -> Option<&'a [u8]> {
        let (_, value) = self.iter().filter(|(name, _)| *name == key.as_bytes()).last()?;
        Some(value).filter(|value| !value.is_empty())
    }

    pub fn number<T: FromStr>(&self, key: &str) -> Option<T> {
        str::from_utf8(self.get(key)?).ok()?.parse().ok()
    }

    pub fn time(&self, key: &str) -> Option<Timespec> {
        let text = str::from_utf8(self.get(key)?).ok()?;
        let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
        Some(Timespec {
            tv_sec: seconds.parse().ok()?,
            tv_nsec: format!("{fraction:0<9.9}").parse::<u32>().ok()?.into(),
        })
    }
}

fn take_record<'a>(unread: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let space = unread.iter().position(|&byte| byte == b' ')?;
    let (record, rest) = unread.split_at_checked(str::from_utf8(&unread[..space]).ok()?.parse().ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|&byte| byte == b'=')?;
    *unread = rest;
    Some((&pair[..equals], &pair[equals + 1..]))
}
