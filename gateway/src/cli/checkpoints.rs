//! `checkpoint`, `rollback`, `fork` and `snapshot`.

use clap::Args;
use isoexec_protocol::{Result, Uuid, call};
use serde_json::json;

use super::finder::{by_prefix, resolve};
use super::labels::LabelFlags;
use super::network::NetworkFlags;
use super::output::{Output, printable};
use crate::api::{MAX_FORKS, Timestamp};
use crate::images::Images;
use crate::service::Sessions;

pub async fn take(sessions: &Sessions, prefix: &str, output: Output) -> Result<()> {
    let taken = sessions.link(resolve(sessions, prefix).await?).await?.ask(call::take_checkpoint()).await?;
    let json = json!({"checkpoint_id": taken.id, "created_at": Timestamp(taken.created_at)});
    output.show(&json, || format!("{}\n", taken.id))
}

pub async fn find(sessions: &Sessions, session: Uuid, prefix: Option<&str>) -> Result<Option<Uuid>> {
    let Some(prefix) = prefix else { return Ok(None) };
    let all = sessions.link(session).await?.ask(call::list_checkpoints()).await?;
    by_prefix("checkpoint", prefix, all.iter().map(|checkpoint| checkpoint.id)).map(Some)
}

pub async fn rollback(sessions: &Sessions, prefix: &str, checkpoint: Option<&str>) -> Result<()> {
    let session = resolve(sessions, prefix).await?;
    let checkpoint = find(sessions, session, checkpoint).await?;
    sessions.link(session).await?.ask(call::rollback(checkpoint)).await
}

#[derive(Args)]
pub struct ForkFlags {
    id: String,
    /// Fork this checkpoint, not the present state
    #[arg(long)]
    checkpoint: Option<String>,
    /// How many forks
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_FORKS)))]
    count: u32,
    #[command(flatten)]
    network: NetworkFlags,
    #[command(flatten)]
    labels: LabelFlags,
}

pub async fn fork(sessions: &Sessions, flags: ForkFlags, output: Output) -> Result<()> {
    let ForkFlags { id, checkpoint, count, network, labels } = flags;
    let (network, parent) = (network.resolve()?, resolve(sessions, &id).await?);
    let checkpoint = find(sessions, parent, checkpoint.as_deref()).await?;
    let forks = sessions.fork(parent, checkpoint, count, network, labels.into()).await?;
    let warnings = forks.iter().take(1).flat_map(|fork| &fork.warnings);
    warnings.for_each(|warning| eprintln!("isoexec: {}", printable(warning)));
    let ids = || forks.iter().map(|fork| fork.status.id);
    let json: Vec<_> = ids().map(|id| json!({"session_id": id})).collect();
    output.show(&json!({"sessions": json}), || ids().map(|id| format!("{id}\n")).collect())
}

pub async fn snapshot(
    (sessions, images): (&Sessions, &Images),
    prefix: &str,
    checkpoint: Option<&str>,
    name: &str,
    output: Output,
) -> Result<()> {
    let (name, session) = (name.parse()?, resolve(sessions, prefix).await?);
    let saved =
        images.snapshot((sessions, session), find(sessions, session, checkpoint).await?, name).await?;
    saved.warnings.iter().for_each(|warning| eprintln!("isoexec: {}", printable(warning)));
    output.show(&saved, || format!("{} {}\n", saved.name, saved.digest))
}
