//! Why a request failed, in a form that crosses the socket.

use std::fmt::Display;
use std::io;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::BytePath;

/// The result of anything that a client asked for.
pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// What a caller can do about a failure. The gateway maps each to a status and a code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// The request is malformed or names something unsuitable.
    Invalid,
    /// The operator's allowlists rule it out.
    NotAllowed,
    /// The mount is read-only, or the session lacks the right.
    Denied,
    /// No such session or run.
    NoSession,
    /// No such file.
    NoFile,
    /// No such checkpoint.
    NoCheckpoint,
    /// The present state rules it out.
    Conflict,
    /// The workspace changed so that the result would be incomplete.
    Stale,
    /// The session has no namespace any more.
    Dead,
    /// Over a size limit.
    TooLarge,
    /// A byte range lies outside the file.
    BadRange,
    /// Over a count limit.
    TooMany,
    /// This host lacks the feature.
    Unsupported,
    /// Something ran out or does not answer; a retry may work.
    Unavailable,
    /// A fault of the daemon or the kernel.
    Internal,
    /// No such image, in the store or in its registry.
    NoImage,
    /// A registry cannot be reached, refuses, or sends what it should not.
    Registry,
    /// The path names a directory, where a file is needed.
    IsADirectory,
    /// The path, or a part of it, names something else where a directory is needed.
    NotADirectory,
    /// Nothing answers on a port of the session.
    NoListener,
}

impl Kind {
    /// A failure of this kind.
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { kind: self, message: message.into(), paths: Vec::new() }
    }

    /// The failure of a request that a supervisor of an earlier release did not understand.
    pub fn outdated(what: impl Display) -> Failure {
        Self::Conflict.because(format!(
            "this session's supervisor is from an earlier release and does not know {what}; a fork of the session will"
        ))
    }

    /// The kind of an error that the request itself is not to blame for.
    pub fn of(error: &io::Error) -> Self {
        match Errno::from_io_error(error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::AGAIN | Errno::NOMEM | Errno::NOSPC | Errno::DQUOT) => {
                Self::Unavailable
            }
            _ => Self::Internal,
        }
    }
}

/// A failed request.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// What sort of failure.
    pub kind: Kind,
    /// Names the field, path or step, and the remedy where there is one.
    pub message: String,
    /// The paths in conflict, if any.
    pub paths: Vec<BytePath>,
}

/// Turns an I/O error into a [`Failure`] that names the step.
pub trait Context<T>: Sized {
    /// "cannot `step`: cause", with `step` formatted only on failure.
    fn cannot(self, step: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, step: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            Kind::of(&error).because(format!("cannot {step}: {error}"))
        })
    }
}
