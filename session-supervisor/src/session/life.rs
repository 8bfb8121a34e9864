//! The states of a session.

use isoexec_protocol::{Death, DeathReason, Failure, Kind, Reason, Uuid};

/// A session only ever moves down this list, though it may skip states. The one way back is a rollback of a
/// session that died of its size.
#[derive(Debug, Clone, PartialEq)]
pub enum Life {
    /// The only state in which anything runs.
    Active,
    /// Its processes are gone, and its changes can still be read and committed.
    Dead(Death),
    /// Served from its record by a supervisor with no namespace. It holds the death if the record does.
    Retained(Option<Death>),
    /// A delete is under way.
    Closing,
    /// Its processes are gone and its record is final. The supervisor exits.
    Closed,
}

impl Life {
    pub fn death(&self) -> Option<&Death> {
        match self {
            Self::Dead(death) | Self::Retained(Some(death)) => Some(death),
            _ => None,
        }
    }

    /// Whether its namespace is kept, so that it can be rolled back and its checkpoints forked.
    pub fn is_restorable(&self) -> bool {
        matches!(self, Self::Active | Self::Dead(Death { reason: DeathReason::UpperLimit, .. }))
    }

    /// What a run ends with in this state; `None` if it may go on.
    pub fn ends_runs_with(&self) -> Option<Reason> {
        match self {
            Self::Active => None,
            Self::Dead(Death { reason: DeathReason::UpperLimit, .. }) => Some(Reason::UpperLimit),
            _ => Some(Reason::SessionEnded),
        }
    }

    /// The answer to a request that this state rules out.
    pub fn refusal(&self, id: Uuid) -> Failure {
        match self.death() {
            Some(death) => Kind::Dead.because(format!("the session is dead: {}", death.detail)),
            None => Kind::NoSession.because(format!("session {id} has ended")),
        }
    }
}
