//! What tells one session from another, and has no effect on it.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Failure, Kind, Result};

const MAX_LABELS: usize = 64;
const MAX_KEY_BYTES: usize = 128;
const MAX_VALUE_BYTES: usize = 1024;

/// Values by their keys.
pub type Labels = BTreeMap<String, String>;

/// Whose a session is, and where it came from.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provenance {
    /// Its creator's, over those of its parent.
    pub labels: Labels,
    /// The session that it was forked from.
    pub parent_id: Option<Uuid>,
}

impl Provenance {
    /// Checks the labels.
    pub fn new(labels: Labels, parent_id: Option<Uuid>) -> Result<Self> {
        let refuse = |fault: String| Err(Kind::Invalid.because(format!("labels: {fault}")));
        if labels.len() > MAX_LABELS {
            return refuse(format!("a session has at most {MAX_LABELS}"));
        }
        for (key, value) in &labels {
            check_key(key)?;
            if value.len() > MAX_VALUE_BYTES {
                return refuse(format!("the value of {key} has over {MAX_VALUE_BYTES} bytes"));
            }
        }
        Ok(Self { labels, parent_id })
    }

    /// Whether there is nothing to tell.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether it has every one of the labels.
    pub fn matches(&self, selectors: &[Selector]) -> bool {
        selectors.iter().all(|Selector { key, value }| {
            self.labels.get(key).is_some_and(|own| value.as_ref().is_none_or(|value| value == own))
        })
    }
}

fn check_key(key: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._/-".contains(&byte);
    if (1..=MAX_KEY_BYTES).contains(&key.len()) && key.bytes().all(is_allowed) {
        return Ok(());
    }
    let shown: String = key.chars().take(MAX_KEY_BYTES).collect();
    Err(Kind::Invalid
        .because(format!("labels: the key {shown:?} is not 1 to {MAX_KEY_BYTES} letters, digits or `._/-`")))
}

/// `KEY=VALUE`, or `KEY` for a label with any value.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Selector {
    pub key: String,
    pub value: Option<String>,
}

impl FromStr for Selector {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self> {
        let (key, value) = text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value)));
        check_key(key).map(|()| Self { key: key.into(), value: value.map(Into::into) })
    }
}
