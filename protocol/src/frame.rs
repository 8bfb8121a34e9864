//! Framing: a little-endian word of two flags and a length, then the payload.
//!
//! The top bit marks raw data, so that output and files pass through no encoder. The next marks a message that opens
//! with an [appendix](crate::appended). A stream of data to a supervisor ends with an empty data frame; one from a
//! supervisor ends with its last reply, so that it can fail half-way.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ChannelError;
use crate::appended::{self, Appendix};

/// Above the largest request body, with room for its encoding.
pub const MAX_FRAME_BYTES: usize = 32 << 20;
pub(crate) const HEADER_BYTES: usize = 4;
pub(crate) const DATA_FLAG: u32 = 1 << 31;
const APPENDIX_FLAG: u32 = 1 << 30;

/// What arrives on a connection.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame<M> {
    /// A decoded message.
    Message(M),
    /// A piece of a byte stream; empty at its end.
    Data(Bytes),
}

pub(crate) fn header(length: usize, flags: u32) -> Result<[u8; HEADER_BYTES], ChannelError> {
    match u32::try_from(length) {
        Ok(word) if length <= MAX_FRAME_BYTES => Ok((word | flags).to_le_bytes()),
        _ => Err(ChannelError::TooLarge(length)),
    }
}

/// The whole frame of `message`.
pub fn encode(message: &impl Serialize) -> Result<Vec<u8>, ChannelError> {
    let mut frame = Vec::with_capacity(256);
    frame.extend([0; HEADER_BYTES]);
    let (written, appendix) = appended::with(Appendix::new(), || encode_into(message, &mut frame));
    written?;
    let mut flags = 0;
    if !appendix.is_empty() {
        let body = frame.split_off(HEADER_BYTES);
        encode_into(&appendix, &mut frame)?;
        frame.extend(body);
        flags = APPENDIX_FLAG;
    }
    let header = header(frame.len() - HEADER_BYTES, flags)?;
    frame[..HEADER_BYTES].copy_from_slice(&header);
    Ok(frame)
}

pub(crate) fn encode_into(value: &impl Serialize, bytes: &mut Vec<u8>) -> Result<(), ChannelError> {
    bincode::serde::encode_into_std_write(value, bytes, bincode::config::standard())
        .map(drop)
        .map_err(|error| ChannelError::Malformed(error.to_string()))
}

/// The value that `bytes` start with, and the rest.
pub(crate) fn decode_first<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8]), ChannelError> {
    // The limit keeps a length inside the payload from asking for more memory than a frame can fill.
    let config = bincode::config::standard().with_limit::<{ 4 * MAX_FRAME_BYTES }>();
    match bincode::serde::decode_from_slice(bytes, config) {
        Ok((value, used)) => Ok((value, &bytes[used..])),
        Err(error) => Err(ChannelError::Malformed(error.to_string())),
    }
}

pub(crate) fn decode_exactly<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, ChannelError> {
    match decode_first(bytes)? {
        (value, []) => Ok(value),
        _ => Err(ChannelError::Malformed("bytes follow the message".into())),
    }
}

/// Collects bytes until they make a frame. By default it passes over fields that it does not know.
#[derive(Debug, Default)]
pub struct Decoder {
    /// The frame being received, header included, and perhaps the start of later ones.
    pub(crate) buffer: Vec<u8>,
    pub(crate) refuses_unknown_fields: bool,
}

impl Decoder {
    /// A decoder for requests, which must not be carried out with a field left unread.
    pub fn strict() -> Self {
        Self { refuses_unknown_fields: true, ..Self::default() }
    }

    /// Adds received bytes.
    pub fn extend(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The first frame's size with its header, and its flags. Checked before anything is allocated.
    pub(crate) fn announced(&self) -> Result<Option<(usize, u32)>, ChannelError> {
        let Some(word) = self.buffer.first_chunk().copied().map(u32::from_le_bytes) else { return Ok(None) };
        let flags = word & (DATA_FLAG | APPENDIX_FLAG);
        match (word - flags) as usize {
            length if length > MAX_FRAME_BYTES => Err(ChannelError::TooLarge(length)),
            length => Ok(Some((HEADER_BYTES + length, flags))),
        }
    }

    /// Takes the first frame, if all of it is here.
    pub fn take<M: DeserializeOwned>(&mut self) -> Result<Option<Frame<M>>, ChannelError> {
        let Some((size, flags)) = self.announced()?.filter(|&(size, _)| size <= self.buffer.len()) else {
            return Ok(None);
        };
        let rest = self.buffer.split_off(size);
        let frame = std::mem::replace(&mut self.buffer, rest);
        let (appendix, body) = match flags {
            0 => (Appendix::new(), &frame[HEADER_BYTES..]),
            APPENDIX_FLAG => decode_first(&frame[HEADER_BYTES..])?,
            _ => return Ok(Some(Frame::Data(Bytes::from(frame).slice(HEADER_BYTES..)))),
        };
        let (message, unknown) = appended::with(appendix, || decode_exactly(body));
        match unknown.into_keys().next() {
            Some(name) if self.refuses_unknown_fields => Err(ChannelError::UnknownField(name)),
            _ => Ok(Some(Frame::Message(message?))),
        }
    }
}
