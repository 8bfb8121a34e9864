//! A supervisor before its session.
//!
//! Every session is made in the same three steps: a [`Namespace`], then a [`PreparedShell`] in it, then a
//! [`PreparedSession`]. A spare has taken some of them ahead of its request. It only ever goes forward: if what it
//! has does not lead to the plan that is asked for, all of that is thrown away, namespace included.

mod access;
mod namespace;
mod originals;
mod session;
mod shell;
mod startup;

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;

use isoexec_protocol::{Context, Create, Created, Host, Preparation, Result, Shape, Uuid};

use self::namespace::Namespace;
use self::session::PreparedSession;
use self::shell::PreparedShell;
use crate::image::MountedImage;
use crate::isolator::{self, Isolator};
use crate::loan::Loan;
use crate::plan::{Environment, Plan, Resolved, ShellPlan, Sources};
use crate::session::Session;
use crate::tree::Root;
use crate::{log, mounts, threads};

pub struct Spare {
    supervisor: Supervisor,
    prepared: Prepared,
}

/// What stays when a preparation is thrown away.
struct Supervisor {
    id: Uuid,
    host: Rc<Host>,
    /// The daemon's.
    environment: Environment,
    /// The container's, on which nothing of a session is ever mounted.
    root: Arc<Root>,
    isolator: Box<dyn Isolator>,
}

enum Prepared {
    Nothing,
    Namespace(Box<Namespace>),
    Shell(Box<PreparedShell>),
    Session(Box<PreparedSession>),
}

impl Spare {
    /// `bwrap` is the extracted executable, which that isolator needs.
    pub async fn prepare(
        id: Uuid,
        host: Rc<Host>,
        environment: Environment,
        bwrap: Option<OwnedFd>,
        preparation: Preparation,
    ) -> Result<Self> {
        let isolator = isolator::choose(host.isolator, bwrap)?;
        mounts::leave_container()?;
        let root = Arc::new(Root::open("/".as_ref()).cannot("open the root")?);
        let supervisor = Supervisor { id, host, environment, root, isolator };
        let prepared = supervisor.prepare(preparation).await?;
        Ok(Self { supervisor, prepared })
    }

    /// Returns the session, ready for use, and what to tell its creator.
    pub async fn create(self, create: Create) -> Result<(Session, Created)> {
        let Self { supervisor, mut prepared } = self;
        let Supervisor { id, host, .. } = &supervisor;
        let shape = &create.spec.shape;
        let loan = match create.parent {
            Some(offer) => Some(Loan::receive(&host.runtime_dir, offer).await?),
            None => None,
        };
        let is_unfit = |namespace: &Namespace| {
            !namespace.network.mode().leads_to(shape.network()) || !namespace.is_current(&supervisor)
        };
        let is_wrong = |shell: &PreparedShell| shell.plan().shape != *shape;
        if prepared.namespace().is_some_and(is_unfit) || prepared.shell().is_some_and(is_wrong) {
            prepared.discard(host)?;
        }
        let (shell, Resolved { plan, sources, mut warnings }) = loop {
            let image = supervisor.image(shape, &mut prepared).await?;
            let sources = Sources::new(supervisor.root.clone(), image);
            let shell = supervisor.shell_plan(shape, &sources, loan.as_ref(), &prepared)?;
            let resolved = Plan::resolve(host, sources, &create.spec, &shell)?;
            let leads_there = match &mut prepared {
                Prepared::Nothing | Prepared::Namespace(_) => true,
                Prepared::Shell(prepared) => *prepared.plan() == shell,
                Prepared::Session(prepared) => {
                    loan.is_none() && prepared.catch_up(&resolved.plan, &resolved.sources)
                }
            };
            if !leads_there {
                prepared.discard(host)?;
            }
            // An image that was mounted in what has been discarded must be mounted anew.
            if leads_there || shape.stored().is_none() {
                break (shell, resolved);
            }
        };
        let plan = Arc::new(plan);
        let ready = match prepared {
            Prepared::Session(ready) => *ready,
            earlier => {
                let mut shell = supervisor.advance_to_shell(earlier, shell).await?;
                let (mounted, state) = match loan {
                    Some(loan) => {
                        let inherited = loan.accept(plan, shell.store())?;
                        (shell.mount_fork(&supervisor, &sources, &inherited).await?, Some(inherited.shell))
                    }
                    None => {
                        shell.start(&supervisor).await?;
                        (shell.mount(plan, &sources, None)?, None)
                    }
                };
                PreparedSession::enter(shell, mounted, &sources, state).await?
            }
        };
        warnings.extend(ready.warnings(&create).await?);

        let namespace_micros = ready.namespace().time_taken.as_micros().try_into().unwrap_or(u64::MAX);
        let session = Session::begin(*id, host.clone(), create.provenance, ready.into_parts()?)?;
        sources.keep_created();
        log::event(create.parent.map_or("created".into(), |offer| format!("forked from {}", offer.session)));
        let status = session.status();
        Ok((session, Created { status, warnings, namespace_micros }))
    }
}

impl Supervisor {
    async fn prepare(&self, preparation: Preparation) -> Result<Prepared> {
        let (shape, spec) = match &preparation {
            Preparation::Nothing => return Ok(Prepared::Nothing),
            Preparation::Namespace(groundwork) => {
                return Ok(Prepared::Namespace(Namespace::prepare(self, *groundwork).await?.into()));
            }
            Preparation::Shell(shape) => (&**shape, None),
            Preparation::Session(spec) => (&spec.shape, Some(spec)),
        };
        // The plan is resolved after the namespace has noted the files that it is resolved from.
        let mut namespace = Namespace::start(self, shape.network()).await?;
        namespace.mount_image(&self.host, shape)?;
        let plan = self.shell_plan(shape, &namespace.sources(self), None, &Prepared::Nothing)?;
        let mut shell = PreparedShell::new(self, namespace, plan)?;
        shell.start(self).await?;
        // Either of these is done while the shell starts.
        let mounted = spec.and_then(|spec| session::mount_ahead(self, &shell, spec));
        if mounted.is_none() {
            shell.store().stock();
        }
        // A starting shell might look for `BASH_ENV` in the workspace, so it is shown that only afterwards.
        shell.ready().await?;
        Ok(match mounted {
            Some((mounted, parents)) => Prepared::Session(Box::new(
                PreparedSession::enter_ahead(self, shell, mounted, parents).await?,
            )),
            None => Prepared::Shell(Box::new(shell)),
        })
    }

    /// The image of `shape`, which must be that of any shell that is `prepared`. It is mounted in a namespace's store.
    async fn image(&self, shape: &Shape, prepared: &mut Prepared) -> Result<Option<Arc<MountedImage>>> {
        if shape.stored().is_some() && matches!(prepared, Prepared::Nothing) {
            *prepared = Prepared::Namespace(Namespace::start(self, shape.network()).await?.into());
        }
        if let Prepared::Namespace(namespace) = prepared {
            namespace.mount_image(&self.host, shape)?;
        }
        Ok(prepared.namespace().and_then(|namespace| namespace.image.clone()))
    }

    /// A fork has its parent's, but for the network. Any other session has what `shape` resolves to, which a spare may know already.
    fn shell_plan(
        &self,
        shape: &Shape,
        sources: &Sources,
        loan: Option<&Loan>,
        prepared: &Prepared,
    ) -> Result<Arc<ShellPlan>> {
        let known = match loan {
            Some(loan) => loan.shell_plan().map(|plan| Arc::new(plan.on_network_of(shape))),
            None => prepared.shell().map(PreparedShell::plan).cloned(),
        };
        if let Some(plan) = known {
            return Ok(plan);
        }
        let with_home = loan.and_then(Loan::home).map(|home| self.environment.clone().with("HOME", home));
        // Such a parent's private layers are in memory, and the layers of a chain all lie in one kind of pool.
        let diskless = loan.map(|_| Host { upper_root: None, ..(*self.host).clone() });
        let host = diskless.as_ref().unwrap_or(&self.host);
        ShellPlan::resolve(host, sources, with_home.as_ref().unwrap_or(&self.environment), shape)
            .map(Arc::new)
    }

    async fn advance_to_shell(&self, prepared: Prepared, plan: Arc<ShellPlan>) -> Result<PreparedShell> {
        match prepared {
            Prepared::Shell(shell) => Ok(*shell),
            Prepared::Namespace(namespace) => PreparedShell::new(self, *namespace, plan),
            _ => PreparedShell::new(self, Namespace::start(self, plan.shape.network()).await?, plan),
        }
    }
}

impl Prepared {
    fn namespace(&self) -> Option<&Namespace> {
        match self {
            Self::Namespace(namespace) => Some(namespace),
            _ => self.shell().map(|shell| &shell.namespace),
        }
    }

    fn shell(&self) -> Option<&PreparedShell> {
        match self {
            Self::Nothing | Self::Namespace(_) => None,
            Self::Shell(shell) => Some(shell),
            Self::Session(session) => Some(&session.shell),
        }
    }

    /// Leaves the process as it was before it prepared anything: with one thread, and nothing mounted.
    fn discard(&mut self, host: &Host) -> Result<()> {
        threads::with_chores_inline(|| *self = Self::Nothing);
        mounts::detach(host.runtime_dir.store()).cannot("unmount the layer store")
    }
}
