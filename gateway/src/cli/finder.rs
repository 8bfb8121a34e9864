//! From the prefix that an operator typed to an id.

use std::collections::BTreeSet;

use isoexec_protocol::{Context, Kind, Result, Uuid, call};

use crate::service::Sessions;

fn has_prefix(id: Uuid, prefix: &str) -> bool {
    id.to_string().starts_with(&prefix.to_ascii_lowercase())
}

/// The one of `ids` that starts with `prefix`.
pub fn by_prefix(what: &str, prefix: &str, ids: impl IntoIterator<Item = Uuid>) -> Result<Uuid> {
    let matches: Vec<_> = ids.into_iter().filter(|&id| has_prefix(id, prefix)).collect();
    match matches[..] {
        [id] if !prefix.is_empty() => Ok(id),
        [] => Err(Kind::NoSession.because(format!("no {what} starts with {prefix:?}"))),
        _ => Err(Kind::Invalid
            .because(format!("{prefix:?} is ambiguous: {} {what}s start with it", matches.len()))),
    }
}

/// The ids of all sockets, spares' too, and of the records that are not another gateway's to serve.
pub fn all_ids(sessions: &Sessions) -> Result<BTreeSet<Uuid>> {
    let directory = &sessions.runtime_dir.0;
    let mut ids =
        sessions.runtime_dir.ids().cannot(format_args!("read {directory:?}, which only root may"))?;
    ids.extend(sessions.recorded_ids()?.into_iter().filter(|&id| !matches!(sessions.retained(id), Ok(None))));
    Ok(ids.into_iter().collect())
}

/// The session whose id starts with `prefix`.
pub async fn resolve(sessions: &Sessions, prefix: &str) -> Result<Uuid> {
    let mut candidates = Vec::new();
    for id in all_ids(sessions)?.into_iter().filter(|&id| has_prefix(id, prefix)) {
        // A spare has an id too, and must not make a prefix ambiguous.
        if prefix.parse() == Ok(id) || !is_spare(sessions, id).await {
            candidates.push(id);
        }
    }
    by_prefix("session", prefix, candidates)
}

async fn is_spare(sessions: &Sessions, id: Uuid) -> bool {
    let Ok(link) = sessions.link(id).await else { return false };
    link.ask(call::status()).await.is_err_and(|failure| failure.kind == Kind::NoSession)
}
