//! A supervisor before its session: a namespace, and as far as they can be guessed, a shell and a workspace.
//!
//! Every session starts as a spare. One that is made on demand takes the same steps without the head start.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, Guess, Host, IsolatorKind, Kind, Result, Shape, Uuid};

use super::foreseen::Foreseen;
use crate::cgroup::Cgroup;
use crate::init::messages::Call;
use crate::isolator::{Bwrap, Isolator, Native};
use crate::layers::{Stage, Volume};
use crate::run::{Launcher, Runner};
use crate::sandbox::Sandbox;
use crate::view::account::Account;
use crate::view::private::{self, Furniture};
use crate::view::{Blanks, Layout, MountTable, Originals, View, Window};

pub struct Spare {
    pub(super) id: Uuid,
    pub(super) host: Rc<Host>,
    pub(super) sandbox: Rc<Sandbox>,
    pub(super) stage: Arc<Stage>,
    pub(super) table: MountTable,
    pub(super) originals: Originals,
    pub(super) blanks: Blanks,
    pub(super) view: View,
    has_left_network: bool,
    /// What it has made of the private directories while it knows no shape.
    temporary: Option<Vec<Volume>>,
    pub(super) fitted: Option<Fitted>,
    pub(super) foreseen: Option<Foreseen>,
    /// How long the namespaces took, from nothing until `init` answered.
    pub namespace_time: Duration,
}

/// All that depends on the shape.
pub(super) struct Fitted {
    pub shape: Shape,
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
        let originals = Originals::now(&host.state);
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
            originals,
            blanks,
            view,
            has_left_network: false,
            temporary: None,
            fitted: None,
            foreseen: None,
            namespace_time,
        })
    }

    /// Does beforehand all that `guess` allows.
    pub async fn expect(&mut self, guess: Guess) -> Result<()> {
        match &guess.shape {
            Some(shape) => self.fitted = Some(self.fit(shape).await?),
            None => {
                let volumes = private::temporary(&self.stage)?;
                self.show(&volumes, &[]).await?;
                self.temporary = Some(volumes);
            }
        }
        // Meanwhile the shell starts.
        let mut foreseen = guess.workspace.and_then(|workspace| self.foresee(workspace));
        if foreseen.is_none() {
            self.stage.stock();
        }
        // Before it is shown the workspace, in which a starting shell might look for `BASH_ENV`.
        if let Some(fitted) = &mut self.fitted {
            fitted.runner.ready().await?;
        }
        if let Some(foreseen) = &mut foreseen {
            self.enter(foreseen).await?;
        }
        self.foreseen = foreseen;
        Ok(())
    }

    async fn show(&mut self, volumes: &[Volume], windows: &[Window]) -> Result<()> {
        let layout = Layout::new(volumes, windows, &self.host.state, &self.table, &self.blanks)?;
        self.view = self.view.plan(layout.view(volumes))?.apply(&self.sandbox).await?;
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
        let temporary = self.temporary.take().map_or_else(|| private::temporary(&self.stage), Ok)?;
        let (volumes, windows) = private::make(&self.stage, temporary, shape.profile, &account, &furniture)?;
        self.show(&volumes, &windows).await?;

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
