//! A supervisor before its session: a namespace, and if the shape can be guessed, a shell waiting in it.
//!
//! Every session starts as a spare. One that is made on demand takes the same steps without the head start.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, Host, IsolatorKind, Kind, Result, Shape, Uuid};

use crate::cgroup::Cgroup;
use crate::init::messages::Call;
use crate::isolator::{Bwrap, Isolator, Native};
use crate::layers::{Pool, Stage, Volume};
use crate::run::{Launcher, Runner};
use crate::sandbox::Sandbox;
use crate::view::account::Account;
use crate::view::private::{self, Furniture};
use crate::view::{Blanks, Layout, MountTable, View, Window};

pub struct Spare {
    pub(super) id: Uuid,
    pub(super) host: Rc<Host>,
    pub(super) sandbox: Rc<Sandbox>,
    pub(super) stage: Arc<Stage>,
    pub(super) table: MountTable,
    pub(super) blanks: Blanks,
    pub(super) view: View,
    has_left_network: bool,
    fitted: Option<Fitted>,
    /// How long the namespaces took, from nothing until `init` answered.
    pub namespace_time: Duration,
}

/// All that depends on the shape.
pub(super) struct Fitted {
    shape: Shape,
    pub volumes: Vec<Volume>,
    pub windows: Vec<Window>,
    pub furniture: Furniture,
    pub runner: Runner,
}

impl Spare {
    /// `bwrap` is the extracted executable, which that isolator needs.
    pub async fn start(id: Uuid, host: Rc<Host>, bwrap: Option<OwnedFd>) -> Result<Self> {
        let isolator: Box<dyn Isolator> = match (host.isolator, bwrap) {
            (IsolatorKind::Native, _) => Box::new(Native),
            (IsolatorKind::Bwrap, Some(executable)) => Box::new(Bwrap(executable)),
            (IsolatorKind::Bwrap, None) => return Err(Kind::Internal.because("bwrap was not passed")),
        };
        Stage::leave_container_mounts()?;
        let table = MountTable::read().cannot("read the mount table")?;
        let started = Instant::now();
        let sandbox = Rc::new(Sandbox::start(&*isolator).await?);
        let namespace_time = started.elapsed();
        // Only now, so that the session's copy of our mounts has nothing of the stage.
        let stage = Arc::new(Stage::mount(&host, id)?);
        let blanks = Blanks::new(&stage).cannot("make masks")?;
        let view = View::default();
        Ok(Self {
            id,
            host,
            sandbox,
            stage,
            table,
            blanks,
            view,
            has_left_network: false,
            fitted: None,
            namespace_time,
        })
    }

    /// Gets ready for a session of this shape.
    pub async fn expect(&mut self, shape: &Shape) -> Result<()> {
        let mut fitted = self.fit(shape).await?;
        fitted.runner.ready().await?;
        self.fitted = Some(fitted);
        // Making directories on disk is a good part of a create. With no room, the create will say so.
        if self.host.upper_root.is_some() {
            let _ = self.stage.stock(Pool::Disk);
        }
        Ok(())
    }

    /// What is ready, if it is for this shape; otherwise that is cleared away, and the namespace serves again.
    pub(super) async fn fit(&mut self, shape: &Shape) -> Result<Fitted> {
        match self.fitted.take() {
            Some(fitted) if fitted.shape == *shape => return Ok(fitted),
            Some(_other) => drop(self.sandbox.call(Call::KillAll).await?),
            None => {}
        }
        match (self.has_left_network, shape.share_net) {
            (true, true) => return Err(Kind::Internal.because("this spare has left the network")),
            (false, false) => {
                self.has_left_network = self.sandbox.call(Call::LeaveNetwork).await.map(|_| true)?
            }
            _ => {}
        }
        let account = Account::new(&self.host, shape, self.sandbox.root());
        let furniture = Furniture::new(&account);
        let (volumes, windows) = private::make(&self.stage, shape.profile, &account, &furniture)?;
        let layout = Layout::new(&volumes, &windows, &self.host.state, &self.table, &self.blanks)?;
        self.view = self.view.plan(layout.view(&volumes))?.apply(&self.sandbox).await?;

        let cgroup =
            shape.limits.any().then(|| Cgroup::create(self.host.cgroup.as_deref(), self.id, shape.limits));
        let launcher = Launcher::new(self.host.clone(), self.sandbox.clone(), account, cgroup.transpose()?)?;
        Ok(Fitted {
            shape: shape.clone(),
            volumes,
            windows,
            furniture,
            runner: Runner::start(launcher).await?,
        })
    }
}
