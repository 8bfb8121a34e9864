//! The second step toward a session: its network, its root, its private directories, and a shell that has run nothing.

use std::sync::Arc;

use isoexec_protocol::Result;

use super::Supervisor;
use super::namespace::Namespace;
use super::startup::can_wait;
use crate::cgroup::Cgroup;
use crate::layers::LayerStore;
use crate::plan::{BindPlan, Plan, ShellPlan, Sources};
use crate::run::{Launcher, Main, Runner};
use crate::storage::{Manifest, Storage};
use crate::view::{BindMount, Layout};

pub struct PreparedShell {
    pub namespace: Namespace,
    binds: Vec<BindMount>,
    is_started: bool,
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
    /// Has all that a shell needs but its mounts, and does not [start](Self::start) one.
    pub(super) fn new(
        supervisor: &Supervisor,
        mut namespace: Namespace,
        plan: Arc<ShellPlan>,
    ) -> Result<Self> {
        let Supervisor { id, host, .. } = supervisor;
        namespace.choose_network(host, &plan.shape);
        let store = &namespace.storage.store;
        let binds = open(&plan.binds, &namespace.sources(supervisor), store)?;
        let cgroup = Cgroup::create(host, *id, plan.shape.limits, store.memory_pools.clone())?;
        let runner = Runner::new(Launcher::new(host.clone(), namespace.sandbox.clone(), plan, cgroup)?);
        Ok(Self { namespace, binds, is_started: false, main: Main::default(), runner })
    }

    /// Starts the shell on the pristine root, unless it has been started. Does not wait for it to be ready.
    pub(super) async fn start(&mut self, supervisor: &Supervisor) -> Result<()> {
        if !std::mem::replace(&mut self.is_started, true) {
            let Self { namespace, binds, main, runner, .. } = self;
            namespace
                .show_private(&runner.launcher.plan.volumes, binds, &namespace.sources(supervisor))
                .await?;
            runner.start(main).await?;
        }
        Ok(())
    }

    pub async fn ready(&mut self) -> Result<()> {
        self.runner.ready(&mut self.main).await
    }

    /// Mounts the rest of a fork's plan. If no shell is waiting, one is started now unless that [can wait](can_wait).
    pub(super) async fn mount_fork(
        &mut self,
        supervisor: &Supervisor,
        sources: &Sources,
        inherited: &Manifest,
    ) -> Result<Mounted> {
        if !self.is_started && !can_wait(self.plan(), inherited, sources.session_root()) {
            self.start(supervisor).await?;
        }
        let mounted = self.mount(inherited.plan.clone(), sources, Some(inherited))?;
        // The fork's root replaces the one that a shell is starting in, and `/dev` is away meanwhile.
        self.ready().await.map(|()| mounted)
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
