//! Framing: four little-endian bytes of length, then the payload. The top bit of the length marks raw data,
//! so that output and files pass through no encoder. A stream of data to a supervisor ends with an empty data
//! frame; one from a supervisor ends with its last reply, so that it can fail half-way.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ChannelError;

/// Above the largest request body, with room for its encoding.
pub const MAX_FRAME_BYTES: usize = 32 << 20;
pub(crate) const HEADER_BYTES: usize = 4;
const DATA_BIT: u32 = 1 << 31;

/// What arrives on a connection.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame<M> {
    /// A decoded message.
    Message(M),
    /// A piece of a byte stream; empty at its end.
    Data(Bytes),
}

pub(crate) fn header(length: usize, is_data: bool) -> Result<[u8; HEADER_BYTES], ChannelError> {
    match u32::try_from(length) {
        Ok(word) if length <= MAX_FRAME_BYTES => {
            Ok((word | if is_data { DATA_BIT } else { 0 }).to_le_bytes())
        }
        _ => Err(ChannelError::TooLarge(length)),
    }
}

/// The whole frame of `message`.
pub fn encode(message: &impl Serialize) -> Result<Vec<u8>, ChannelError> {
    let mut frame = Vec::with_capacity(256);
    frame.extend([0; HEADER_BYTES]);
    let length = bincode::serde::encode_into_std_write(message, &mut frame, bincode::config::standard())
        .map_err(|error| ChannelError::Malformed(error.to_string()))?;
    frame[..HEADER_BYTES].copy_from_slice(&header(length, false)?);
    Ok(frame)
}

/// Collects bytes until they make a frame.
#[derive(Debug, Default)]
pub struct Decoder {
    /// The frame being received, header included, and perhaps the start of later ones.
    pub(crate) buffer: Vec<u8>,
}

impl Decoder {
    /// Adds received bytes.
    pub fn extend(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The first frame's size with its header, and whether it is data. Checked before anything is allocated.
    pub(crate) fn announced(&self) -> Result<Option<(usize, bool)>, ChannelError> {
        let Some(word) = self.buffer.first_chunk().copied().map(u32::from_le_bytes) else { return Ok(None) };
        match (word & !DATA_BIT) as usize {
            length if length > MAX_FRAME_BYTES => Err(ChannelError::TooLarge(length)),
            length => Ok(Some((HEADER_BYTES + length, word & DATA_BIT != 0))),
        }
    }

    /// Takes the first frame, if all of it is here.
    pub fn take<M: DeserializeOwned>(&mut self) -> Result<Option<Frame<M>>, ChannelError> {
        let Some((size, is_data)) = self.announced()?.filter(|&(size, _)| size <= self.buffer.len()) else {
            return Ok(None);
        };
        let rest = self.buffer.split_off(size);
        let frame = std::mem::replace(&mut self.buffer, rest);
        if is_data {
            return Ok(Some(Frame::Data(Bytes::from(frame).slice(HEADER_BYTES..))));
        }
        // The limit keeps a length inside the payload from asking for more memory than a frame can fill.
        let config = bincode::config::standard().with_limit::<{ 4 * MAX_FRAME_BYTES }>();
        match bincode::serde::decode_from_slice(&frame[HEADER_BYTES..], config) {
            Ok((message, used)) if HEADER_BYTES + used == size => Ok(Some(Frame::Message(message))),
            Ok(_) => Err(ChannelError::Malformed("bytes follow the message".into())),
            Err(error) => Err(ChannelError::Malformed(error.to_string())),
        }
    }
}
