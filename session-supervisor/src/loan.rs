//! A manifest on its way from a parent's supervisor to a fork's, which from then on needs nothing of the parent.
//!
//! The plan goes first, then each chain with a mount of every layer that is in memory, then the shell's state. The
//! parent keeps the layers until the fork, having taken hold of them, closes the connection.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use isoexec_protocol::{
    Answer, AsyncChannel, Channel, ChannelError, Context, Kind, Lent, LentChain, Offer, Piece, Reply, Result,
    RuntimeDir, ShellState, call,
};
use tokio::time::timeout;

use crate::layers::{LayerStore, Pool};
use crate::plan::{Plan, RUN, ShellPlan};
use crate::storage::{Chain, Manifest};

/// For the other supervisor to do its part, which takes it milliseconds.
const LOAN_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn lend(manifest: &Manifest, borrower: &AsyncChannel) -> Result<()> {
    let plan = serde_json::to_string(&manifest.plan).cannot("encode the plan")?;
    borrower.send(&Reply::LentPlan(plan)).await?;
    for volume in &manifest.plan.volumes {
        let Some(chain) = manifest.chains.iter().find(|chain| chain.volume == volume.id) else { continue };
        let on_disk = volume.pool == Pool::Disk;
        let in_memory = chain.layers.iter().filter(|_| !on_disk);
        let mounts =
            in_memory.map(|layer| layer.lend().cannot("lend a layer")).collect::<Result<Vec<_>>>()?;
        let Chain { layers, ledger, .. } = chain.by_name();
        let lent = LentChain { dest: volume.dest.clone(), layers, on_disk, ledger: (*ledger).clone() };
        borrower
            .send_with(&Reply::LentVolume(lent), &mounts.iter().map(AsFd::as_fd).collect::<Vec<_>>())
            .await?;
    }
    borrower.send(&Reply::LentShell((*manifest.shell).clone())).await?;
    Ok(timeout(LOAN_TIMEOUT, borrower.closed()).await.map_err(|_| ChannelError::TimedOut)?)
}

pub struct Loan {
    /// Kept open, so that the parent keeps the layers.
    _lender: AsyncChannel,
    plan: Option<Plan>,
    chains: Vec<(LentChain, Vec<OwnedFd>)>,
    shell: ShellState,
}

impl Loan {
    pub async fn receive(runtime_dir: &RuntimeDir, offer: Offer) -> Result<Self> {
        let receive = async {
            let socket = runtime_dir.connect(offer.session).cannot("reach the parent session")?;
            let mut lender = AsyncChannel::new(Channel::new(socket))?;
            lender.greet_supervisor().await?;
            lender.send(&call::borrow(offer.id).request).await?;
            let mut plan = None;
            let mut chains = Vec::new();
            loop {
                match Piece::of(lender.receive().await?)? {
                    Piece::More(Lent::Plan(json)) => {
                        plan = serde_json::from_str(&json).cannot("read the parent's plan")?
                    }
                    Piece::More(Lent::Chain(chain)) => {
                        let in_memory = chain.layers.iter().filter(|_| !chain.on_disk);
                        let mounts = in_memory.map(|_| lender.take_fd()).collect::<Result<_, _>>()?;
                        chains.push((chain, mounts));
                    }
                    Piece::Last(shell) => return Ok(Self { _lender: lender, plan, chains, shell }),
                }
            }
        };
        timeout(LOAN_TIMEOUT, receive).await.unwrap_or_else(|_| Err(ChannelError::TimedOut.into()))
    }

    /// `None` from a supervisor that was started before there were plans.
    pub fn shell_plan(&self) -> Option<Arc<ShellPlan>> {
        self.plan.as_ref()?.shell.clone()
    }

    /// The parent's own home, which is all that such a supervisor's shell state leaves out. Its chain follows `/run`'s.
    pub fn home(&self) -> Option<&Path> {
        let dests = self.chains.iter().map(|(chain, _)| &*chain.dest);
        dests.skip_while(|dest| *dest != Path::new(RUN)).nth(1)
    }

    /// Takes hold of the layers, for the volumes of the fork's own `plan`.
    pub fn accept(self, plan: Arc<Plan>, store: &LayerStore) -> Result<Manifest> {
        let mut chains = Vec::new();
        for (LentChain { dest, layers, ledger, .. }, mounts) in self.chains {
            let Some(volume) = plan.volumes.iter().find(|volume| volume.dest == dest) else {
                if layers.is_empty() {
                    continue;
                }
                return Err(
                    Kind::Stale.because(format!("what the parent wrote in {dest:?} has no place in a fork"))
                );
            };
            let mut mounts = mounts.into_iter();
            let take = |name: &String| {
                let layer = match mounts.next() {
                    Some(mount) => store.borrow_layer(name, mount),
                    None => store.open_layer(name),
                };
                layer.cannot(format_args!("take the parent's layer {name}"))
            };
            let layers = layers.iter().map(take).collect::<Result<_>>()?;
            chains.push(Chain { volume: volume.id, layers, ledger: Arc::new(ledger) });
        }
        Ok(Manifest { plan, chains, shell: Arc::new(self.shell) })
    }
}
