//! Keeping this gateway's token and layers from the sessions of the container's other gateways.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use isoexec_protocol::{
    AsyncChannel, Channel, Context, Host, Peers, Reply, Result, RuntimeDir, Uuid, call, new_id,
};

/// A session that takes longer masks our directories before its next run.
const TIMEOUT: Duration = Duration::from_secs(10);
const SESSIONS_AT_ONCE: usize = 16;

/// Lists our directories and files, and waits for the other gateways' sessions to mask them. Unless a gateway `is_starting`,
/// whose directories may have been made anew, they are told only of new paths.
pub async fn register(host: &Host, is_starting: bool) -> Result<()> {
    let own: Vec<_> = [&host.runtime_dir.0]
        .into_iter()
        .chain(&host.upper_root)
        .chain(&host.private_files)
        .cloned()
        .collect();
    announce(host, &own, is_starting).await
}

/// Lists one more file of ours. If it is new, waits for all sessions to mask it, our own too.
pub async fn hide(host: &Host, file: &Path) -> Result<()> {
    announce(host, &[file.into()], false).await
}

async fn announce(host: &Host, own: &[PathBuf], is_starting: bool) -> Result<()> {
    let Some(peers) = &host.peers else { return Ok(()) };
    let to_tell = list(peers, own, is_starting)
        .cannot(format_args!("list our directories in {:?}; see --peers-dir", peers.0))?;
    // Any other path, taken for a runtime directory, has no sessions.
    let directories: Vec<_> = to_tell.into_iter().map(RuntimeDir).collect();
    let sessions = directories
        .iter()
        .flat_map(|directory| directory.ids().unwrap_or_default().into_iter().map(move |id| (directory, id)));
    let told = stream::iter(sessions).for_each_concurrent(SESSIONS_AT_ONCE, async |(directory, id)| {
        // A supervisor that has ended, or is a spare, has nothing to mask.
        tell(directory, id).await.unwrap_or_default();
    });
    tokio::time::timeout(TIMEOUT, told)
        .await
        .cannot("wait for other gateways' sessions to mask our directories")
}

/// Adds those of `own` that are new, and drops what has gone. Returns the others' paths, if they are to be told.
fn list(peers: &Peers, own: &[PathBuf], is_starting: bool) -> io::Result<Vec<PathBuf>> {
    crate::probe::make_private_dir(&peers.0)?;
    let (present, gone): (Vec<_>, Vec<_>) =
        peers.links()?.into_iter().partition(|(_, target)| target.exists());
    for (link, _) in gone {
        // Another gateway may be doing the same.
        std::fs::remove_file(link).unwrap_or_default();
    }
    let new: Vec<_> = own.iter().filter(|own| present.iter().all(|(_, listed)| listed != *own)).collect();
    for directory in &new {
        std::os::unix::fs::symlink(directory, peers.0.join(new_id().to_string()))?;
    }
    let mut others = peers.paths()?;
    others.retain(|directory| (is_starting || !new.is_empty()) && !own.contains(directory));
    Ok(others)
}

async fn tell(directory: &RuntimeDir, id: Uuid) -> Result<()> {
    let mut channel = AsyncChannel::new(Channel::new(directory.connect(id).cannot("connect")?))?;
    channel.greet_supervisor().await?;
    channel.send(&call::mask_peers().request).await?;
    Ok(channel.receive::<Reply>().await.map(drop)?)
}
