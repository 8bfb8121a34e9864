//! The first step toward a session: namespaces that no process but `init` has been in.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, Groundwork, Host, NetworkMode, Result, Shape};

use super::Supervisor;
use super::originals::Originals;
use crate::image::MountedImage;
use crate::layers::LayerStore;
use crate::mount_table::MountTable;
use crate::network::Network;
use crate::plan::{self, Sources, VolumePlan};
use crate::quota;
use crate::sandbox::Sandbox;
use crate::storage::Storage;
use crate::view::{BindMount, Container, Layout, Shown, View};

pub struct Namespace {
    pub sandbox: Rc<Sandbox>,
    /// It may still be in the making, until something is shown.
    pub network: Network,
    pub container: Container,
    pub image: Option<Arc<MountedImage>>,
    /// The volumes that `view` shows.
    pub storage: Storage,
    view: View,
    /// What `view` was made from.
    layout: Layout,
    originals: Originals,
    /// From starting the isolator until `init` answered.
    pub time_taken: Duration,
}

impl Namespace {
    pub(super) async fn start(supervisor: &Supervisor, network: NetworkMode) -> Result<Self> {
        let Supervisor { id, host, root, isolator, .. } = supervisor;
        let table = MountTable::read().cannot("read the mount table")?;
        let originals = Originals::now(root, &host.state);
        let started = Instant::now();
        let mut sandbox = Sandbox::start(&**isolator, root).await?;
        if let Some(listener) = sandbox.allocations.take() {
            quota::judge_allocations(listener, host.upper_root.clone()).cannot("watch allocations")?;
        }
        let sandbox = Rc::new(sandbox);
        let time_taken = started.elapsed();
        let network = Network::new(host, network);
        network.prepare(&sandbox);
        // The store is mounted only now, so that the session's copy of our mounts does not have it.
        let store = Arc::new(LayerStore::mount(host, *id)?);
        let container = Container::new(host, root.clone(), table, &store).cannot("make masks")?;
        Ok(Self {
            sandbox,
            network,
            storage: Storage::empty(store),
            view: View::default(),
            layout: Layout::empty(&container),
            container,
            image: None,
            originals,
            time_taken,
        })
    }

    /// A namespace with all that is the same for every session on this `groundwork`.
    pub(super) async fn prepare(supervisor: &Supervisor, groundwork: Groundwork) -> Result<Self> {
        let mut namespace = Self::start(supervisor, groundwork.network).await?;
        let sources = namespace.sources(supervisor);
        let volumes = match groundwork.has_writable_root {
            true => vec![plan::shared_memory(&supervisor.host)],
            false => plan::temporary_volumes(&supervisor.host, &supervisor.root),
        };
        namespace.show_private(&volumes, &[], &sources).await?;
        namespace.storage.store.stock();
        Ok(namespace)
    }

    /// Takes on the network of `shape`, to which the present one must [lead](NetworkMode::leads_to).
    pub(super) fn choose_network(&mut self, host: &Host, shape: &Shape) {
        if self.network.mode() != shape.network() {
            self.network = Network::new(host, shape.network());
            self.network.prepare(&self.sandbox);
        }
        self.network.limit_to(shape.allow.clone());
    }

    /// Mounts the image or snapshot of `shape` in the layer store, if it has one. The session sees nothing of it yet.
    pub(super) fn mount_image(&mut self, host: &Host, shape: &Shape) -> Result<()> {
        let mount = |image| MountedImage::mount(host, &self.storage.store, image).map(Arc::new);
        self.image = shape.stored().map(mount).transpose()?;
        Ok(())
    }

    pub(super) fn sources(&self, supervisor: &Supervisor) -> Sources {
        Sources::new(supervisor.root.clone(), self.image.clone())
    }

    /// Whether a session made from it would be the same as one made from nothing.
    pub(super) fn is_current(&self, supervisor: &Supervisor) -> bool {
        // A fully prepared spare makes no call to `init` during create, so check here that it is alive.
        !self.sandbox.is_lost()
            && self.container.is_current()
            && self.layout.is_current(&self.container)
            && self.originals == Originals::now(&supervisor.root, &supervisor.host.state)
    }

    pub async fn show_private(
        &mut self,
        volumes: &[VolumePlan],
        binds: &[BindMount],
        sources: &Sources,
    ) -> Result<()> {
        let storage = self.storage.provide(volumes, sources, &[])?.mounted()?;
        let layout = Layout::new(&self.container, &storage, binds, &[])?;
        self.show(storage, layout).await
    }

    pub async fn show(&mut self, storage: Storage, layout: Layout) -> Result<()> {
        // The network has been in the making while the volumes were mounted.
        self.network.enter(&self.sandbox).await?;
        self.view = self.view.change_to(layout.view(&storage))?.apply(&self.sandbox).await?;
        self.storage = storage;
        self.layout = layout;
        Ok(())
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn into_parts(self) -> (Storage, Network, Shown) {
        (self.storage, self.network, Shown::new(self.container, self.layout, self.view))
    }
}
