//! The second step toward a session: its network, its root, its private directories, and a shell that has run nothing.

use std::sync::Arc;

use isoexec_protocol::Result;

use super::Supervisor;
use super::namespace::Namespace;
use crate::cgroup::Cgroup;
use crate::layers::LayerStore;
use crate::network::Network;
use crate::plan::{BindPlan, Plan, ShellPlan, Sources};
use crate::run::{Launcher, Main, Runner};
use crate::storage::{Manifest, Storage};
use crate::view::{BindMount, Layout};

pub struct PreparedShell {
    pub namespace: Namespace,
    pub network: Network,
    binds: Vec<BindMount>,
    pub main: Main,
    pub runner: Runner,
}

/// All that a plan mounts, ready in the layer store and not yet shown to the shell.
pub struct Mounted {
    pub plan: Arc<Plan>,
    pub storage: Storage,
    pub layout: Layout,
}

impl PreparedShell {
    /// Does not wait for the shell to be ready.
    pub(super) async fn start(
        supervisor: &Supervisor,
        mut namespace: Namespace,
        plan: Arc<ShellPlan>,
    ) -> Result<Self> {
        let Supervisor { id, host, .. } = supervisor;
        let network = Network::enter(host, &plan.shape, &namespace.sandbox).await?;
        let sources = namespace.sources(supervisor);
        let binds = open(&plan.binds, &sources, &namespace.storage.store)?;
        namespace.show_private(&plan.volumes, &binds, &sources).await?;

        let cgroup =
            Cgroup::create(host, *id, plan.shape.limits, namespace.storage.store.memory_pools.clone())?;
        let (runner, main) =
            Runner::start(Launcher::new(host.clone(), namespace.sandbox.clone(), plan, cgroup)?).await?;
        Ok(Self { namespace, network, binds, main, runner })
    }

    pub async fn ready(&mut self) -> Result<()> {
        self.runner.ready(&mut self.main).await
    }

    pub fn plan(&self) -> &Arc<ShellPlan> {
        &self.runner.launcher.plan
    }

    pub fn store(&self) -> &LayerStore {
        &self.namespace.storage.store
    }

    /// Mounts the rest of `plan`, over what a fork has `inherited`. Nothing in the namespace changes.
    pub fn mount(&self, plan: Arc<Plan>, sources: &Sources, inherited: Option<&Manifest>) -> Result<Mounted> {
        let chains = inherited.map_or(&[][..], |manifest| &manifest.chains);
        let storage = self.namespace.storage.provide(&plan.volumes, sources, chains)?;
        let storage = if inherited.is_some() { storage.caught_up(&[])? } else { storage }.mounted()?;
        let own = self.plan().binds.iter().zip(&self.binds).filter(|(bind, _)| plan.keeps(bind));
        let binds =
            [own.map(|(_, opened)| opened.clone()).collect(), open(&plan.binds, sources, self.store())?]
                .concat();
        let layout = Layout::new(&self.namespace.container, &storage, &binds, &plan.hidden)?;
        Ok(Mounted { plan, storage, layout })
    }
}

fn open(binds: &[BindPlan], sources: &Sources, store: &LayerStore) -> Result<Vec<BindMount>> {
    binds.iter().map(|bind| BindMount::open(bind, sources, store)).collect()
}
