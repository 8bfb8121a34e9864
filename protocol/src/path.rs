//! Paths as the kernel has them: bytes, in no particular encoding.

use std::ffi::OsString;
use std::fmt;
use std::ops::Deref;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;

/// A path that survives both bincode and JSON. In JSON, a byte that is not UTF-8 is a lone surrogate from
/// `\udc80` to `\udcff`, as in Python's `os.fsdecode`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BytePath(pub PathBuf);

impl BytePath {
    /// The path with exactly these bytes.
    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self(OsString::from_vec(bytes).into())
    }

    /// The bytes of the path.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_os_str().as_bytes()
    }

    /// The path as a JSON string, quotes included.
    pub fn to_json(&self) -> String {
        let mut json = String::from('"');
        for chunk in self.as_bytes().utf8_chunks() {
            let quoted = serde_json::Value::from(chunk.valid()).to_string();
            json += &quoted[1..quoted.len() - 1];
            json.extend(chunk.invalid().iter().map(|byte| format!("\\udc{byte:02x}")));
        }
        json + "\""
    }
}

impl<P: Into<PathBuf>> From<P> for BytePath {
    fn from(path: P) -> Self {
        Self(path.into())
    }
}

impl Deref for BytePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl fmt::Debug for BytePath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Serialize for BytePath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable() {
            return serializer.serialize_bytes(self.as_bytes());
        }
        match self.to_str() {
            Some(text) => serializer.serialize_str(text),
            None => RawValue::from_string(self.to_json()).map_err(ser::Error::custom)?.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for BytePath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let from_json = deserializer.is_human_readable();
        deserializer.deserialize_byte_buf(Visitor { from_json })
    }
}

struct Visitor {
    from_json: bool,
}

impl de::Visitor<'_> for Visitor {
    type Value = BytePath;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a path")
    }

    fn visit_str<E>(self, text: &str) -> Result<BytePath, E> {
        Ok(text.into())
    }

    fn visit_bytes<E>(self, mut rest: &[u8]) -> Result<BytePath, E> {
        let mut bytes = Vec::with_capacity(rest.len());
        loop {
            rest = match rest {
                // serde_json hands over a lone surrogate in the three bytes that UTF-8 would give it.
                [0xed, high @ (0xb2 | 0xb3), low, rest @ ..] if self.from_json => {
                    bytes.push(high << 6 | low & 0x3f);
                    rest
                }
                [byte, rest @ ..] => {
                    bytes.push(*byte);
                    rest
                }
                [] => return Ok(BytePath::from_bytes(bytes)),
            }
        }
    }
}
