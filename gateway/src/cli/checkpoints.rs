//! `checkpoint`, `rollback` and `fork`.

use futures_util::{StreamExt, stream};
use isoexec_protocol::{CheckpointRequest, Create, Reply, Request, Result, Role, Uuid};
use serde_json::json;

use super::finder::{Finder, by_prefix};
use super::output::Output;
use crate::api::Timestamp;
use crate::supervisors::{Link, unexpected};

pub async fn take(finder: &Finder, prefix: &str, output: Output) -> Result<()> {
    match finder.link(prefix).await?.ask(&Request::Checkpoint(CheckpointRequest::Take)).await? {
        Reply::Checkpoint(taken) => output
            .show(&json!({"checkpoint_id": taken.id, "created_at": Timestamp(taken.created_at)}), || {
                format!("{}\n", taken.id)
            }),
        other => Err(unexpected(&other)),
    }
}

async fn find(link: &mut Link, prefix: Option<&str>) -> Result<Option<Uuid>> {
    let Some(prefix) = prefix else { return Ok(None) };
    match link.call(&Request::Checkpoint(CheckpointRequest::List)).await? {
        Reply::Checkpoints(all) => {
            by_prefix("checkpoint", prefix, all.iter().map(|checkpoint| checkpoint.id)).map(Some)
        }
        other => Err(unexpected(&other)),
    }
}

pub async fn rollback(finder: &Finder, prefix: &str, checkpoint: Option<&str>) -> Result<()> {
    let mut link = finder.link(prefix).await?;
    let checkpoint = find(&mut link, checkpoint).await?;
    link.ask(&Request::Checkpoint(CheckpointRequest::Rollback(checkpoint))).await.map(drop)
}

/// Makes all the forks or none. A gateway adopts them when it is next asked for them.
pub async fn fork(
    finder: &Finder,
    prefix: &str,
    checkpoint: Option<&str>,
    count: u32,
    output: Output,
) -> Result<()> {
    let (launcher, mut parent) = (finder.launcher()?, finder.link(prefix).await?);
    let checkpoint = find(&mut parent, checkpoint).await?;
    let (spec, offer) = parent.offer(checkpoint).await?;
    let fork = async |_| {
        let mut spare =
            launcher.launch(isoexec_protocol::new_id(), Role::Spare(spec.shape.clone().into()))?;
        spare.booted().await?;
        spare
            .create(Create { spec: spec.clone(), parent: Some(offer), tethered: false })
            .await
            .map(|_| spare.id)
    };
    let forks: Vec<_> = stream::iter(0..count).map(fork).buffered(4).collect().await;
    if forks.iter().any(Result::is_err) {
        for &id in forks.iter().flatten() {
            Link::connect(&finder.runtime_dir, id).await?.ask(&Request::Delete { purge: true }).await?;
        }
    }
    let ids = forks.into_iter().collect::<Result<Vec<_>>>()?;
    let sessions: Vec<_> = ids.iter().map(|id| json!({"session_id": id})).collect();
    output.show(&json!({"sessions": sessions}), || ids.iter().map(|id| format!("{id}\n")).collect())
}
