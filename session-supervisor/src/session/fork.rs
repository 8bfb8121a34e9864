//! Forks: a new supervisor borrows a snapshot from its parent's, and from then on needs nothing of it.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{
    AsyncChannel, Channel, ChannelError, Checkpoint, CheckpointRequest, Context, Host, Kind, Ledger,
    LentVolume, Reply, Request, Result, ShellState, Time, Uuid,
};

use super::Session;
use crate::client::Client;
use crate::layers::{Layer, Pool, Stage};
use crate::transfer::PATIENCE;
use crate::view::sources::Found;

/// What a fork starts from. Empty for any other session.
#[derive(Default)]
pub struct Inheritance {
    volumes: HashMap<PathBuf, (Vec<Arc<Layer>>, Ledger)>,
    pub shell: Option<ShellState>,
}

impl Inheritance {
    pub async fn borrow(host: &Host, stage: &Stage, parent: Uuid, offer: Uuid) -> Result<Self> {
        let borrow = async {
            let socket = host.runtime_dir.connect(parent).cannot("reach the parent session")?;
            let mut lender = AsyncChannel::new(Channel::new(socket))?;
            lender.greet_supervisor().await?;
            lender.send(&Request::Checkpoint(CheckpointRequest::Borrow(offer))).await?;
            let mut volumes = HashMap::new();
            loop {
                match lender.receive().await? {
                    Reply::LentVolume(LentVolume { dest, layers, on_disk, ledger }) => {
                        let mut chain = Vec::new();
                        for name in layers {
                            let layer = if on_disk {
                                stage.open_layer(&name)
                            } else {
                                stage.borrow_layer(&name, lender.take_fd()?)
                            };
                            chain.push(layer.cannot(format_args!("take the parent's layer {name}"))?);
                        }
                        volumes.insert(dest.0, (chain, ledger));
                    }
                    Reply::LentShell(shell) => return Ok(Self { volumes, shell: Some(shell) }),
                    Reply::Failed(failure) => return Err(failure),
                    _ => {
                        return Err(
                            ChannelError::Unexpected { expected: "a loan", got: "another reply" }.into()
                        );
                    }
                }
            }
        };
        tokio::time::timeout(PATIENCE, borrow).await.unwrap_or_else(|_| Err(ChannelError::TimedOut.into()))
    }

    /// The layers and ledger of the parent's volume at `dest`.
    pub fn take(&mut self, dest: &Path) -> Option<(Vec<Arc<Layer>>, Ledger)> {
        self.volumes.remove(dest)
    }
}

impl Session {
    /// Answers, and then keeps the offer until the connection closes.
    pub(super) async fn offer(&self, checkpoint: Option<Uuid>, client: &Client) -> Result<Reply> {
        self.check_reversible()?;
        self.check_workspaces_in_place()?;
        let snapshot = match checkpoint {
            Some(id) => self.checkpoints.borrow().get(id)?,
            None => self.snapshot(client).await?,
        };
        let id = isoexec_protocol::new_id();
        self.checkpoints.borrow_mut().offers.insert(id, snapshot);
        let told =
            client.channel()?.send(&Reply::Checkpoint(Checkpoint { id, created_at: Time::now() })).await;
        self.closed.run_until_cancelled(client.closed()).await;
        self.checkpoints.borrow_mut().offers.remove(&id);
        Ok(told.map(|()| Reply::Done)?)
    }

    /// A fork looks each path up anew, and must find the directory that the layers were written over.
    fn check_workspaces_in_place(&self) -> Result<()> {
        for (workspace, volume) in self.workspaces.iter().zip(&*self.volumes.borrow()) {
            let path = &self.spec.workspaces[workspace.index].path;
            let leads_there = Found::look_up("workspace", path)?.real == volume.dest;
            if !(leads_there && volume.is_in_place().cannot(format_args!("find {path:?}"))?) {
                return Err(
                    Kind::Stale.because(format!("the workspace {path:?} was removed, moved or replaced"))
                );
            }
        }
        Ok(())
    }

    /// Answers, and then keeps the layers until the borrower has hold of them and closes the connection.
    pub(super) async fn lend(&self, offer: Uuid, client: &Client) -> Result<Reply> {
        let snapshot = self.checkpoints.borrow().offers.get(&offer).cloned();
        let snapshot = snapshot
            .ok_or_else(|| Kind::Conflict.because("the session committed while it was being forked"))?;
        let (channel, volumes) = (client.channel()?, self.volumes.borrow().clone());
        for ((volume, chain), ledger) in volumes.iter().zip(&snapshot.chains).zip(&snapshot.ledgers) {
            let on_disk = volume.pool == Pool::Disk;
            let mounts = chain
                .iter()
                .filter(|_| !on_disk)
                .map(|layer| layer.lend().cannot("lend a layer"))
                .collect::<Result<Vec<_>>>()?;
            let (layers, ledger) = (chain.iter().map(|layer| layer.name()).collect(), (**ledger).clone());
            let lent = Reply::LentVolume(LentVolume { dest: (&volume.dest).into(), layers, on_disk, ledger });
            channel.send_with(&lent, &mounts.iter().map(AsFd::as_fd).collect::<Vec<_>>()).await?;
        }
        drop(volumes);
        channel.send(&Reply::LentShell((*snapshot.shell).clone())).await?;
        let _ = tokio::time::timeout(PATIENCE, client.closed()).await;
        Ok(Reply::Done)
    }
}
