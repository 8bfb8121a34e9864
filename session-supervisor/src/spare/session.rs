//! The last step toward a session: everything is mounted, and the shell stands in the workspace.
//!
//! A spare can take even this step ahead of its request. An overlay remembers what it has looked up, so nothing may
//! be looked up in that one until the session begins. Then it shows the workspace as it is at that moment, if only
//! its root and the way there are the same.

use std::cell::{Cell, RefCell};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use isoexec_protocol::{Context, Create, Result, ShellState, Spec};
use rustix::fs::OFlags;

use super::namespace::Namespace;
use super::shell::{Mounted, PreparedShell};
use super::{Supervisor, access};
use crate::plan::{Plan, Resolved, ShellPlan, Sources};
use crate::session::{Live, Parts};
use crate::storage::Volume;
use crate::tree::{self, Attributes, Meta, Root};

pub struct PreparedSession {
    pub shell: PreparedShell,
    plan: Arc<Plan>,
    /// Whether the shell can write where it stands.
    can_write: bool,
    /// What its creator is to be told of its snapshot.
    warning: Option<String>,
    /// If it was prepared ahead of its request, the workspace's parents as they were then. They decide whether the
    /// shell could enter, and an overlay on one has looked the others up.
    parents: Option<Vec<Identity>>,
}

/// Which directory it is, and who may use it.
pub struct Identity {
    inode: (u64, u64),
    attributes: Attributes,
}

impl Identity {
    fn of(directory: impl AsFd) -> Option<Self> {
        let meta = Meta::of(&directory).ok()?;
        Some(Self { inode: meta.inode, attributes: Attributes::read(directory, "".as_ref(), &meta).ok()? })
    }

    fn of_parents(root: &Root, path: &Path) -> Option<Vec<Self>> {
        path.ancestors()
            .skip(1)
            .map(|parent| Self::of(root.open_link_free(parent, OFlags::PATH).ok()?))
            .collect()
    }
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.inode == other.inode && self.attributes.same_access(&other.attributes)
    }
}

/// Mounts the workspace of `spec` for a request that is yet to come. `None` if that would not be safe, or fails:
/// whatever is wrong, a create will say.
pub(super) fn mount_ahead(
    supervisor: &Supervisor,
    shell: &PreparedShell,
    spec: &Spec,
) -> Option<(Mounted, Vec<Identity>)> {
    let path = supervisor.root.real(&spec.workspaces.first()?.path)?;
    let parents = Identity::of_parents(&supervisor.root, &path)?;
    let Resolved { plan, sources, .. } =
        Plan::resolve(&supervisor.host, shell.namespace.sources(supervisor), spec, shell.plan()).ok()?;
    if sources.has_created_any() || !spec.can_be_prepared() {
        return None;
    }
    let mounted = shell.mount(Arc::new(plan), &sources, None).ok()?;
    // Until it has a session, no commit need keep anything for it.
    mounted.storage.workspaces().flat_map(|volume| &volume.base).for_each(|base| base.read_since(None));
    // Mounting anything inside the overlay would look up the way there. Only an image is sure to stay as it is.
    let workspace = &*mounted.plan.served.first()?.dest;
    let has_mount_inside =
        mounted.layout.dests().any(|dest| dest != workspace && dest.starts_with(workspace));
    (!has_mount_inside || sources.image.is_some()).then_some((mounted, parents))
}

/// The state that the session's snapshot holds for its shell, if it is to start in one.
fn resumed_state(
    plan: &Plan,
    shell: &ShellPlan,
    sources: &Sources,
    warning: &mut Option<String>,
) -> Result<Option<ShellState>> {
    let resume = plan.spec.shape.root.as_ref().and_then(|root| root.resume.as_ref());
    let Some((resume, stored)) = resume.zip(sources.stored()) else { return Ok(None) };
    let Some(saved) = stored.saved_shell()? else { return Ok(None) };
    if !saved.suits(shell) {
        *warning = Some("the snapshot holds the state of a bash, but has none to take it on".into());
        return Ok(None);
    }
    Ok(Some(saved.resumed(shell, resume, plan.start())))
}

impl PreparedSession {
    /// Shows the shell what is `mounted`, and sends it into the workspace, or into the state that it has `inherited`
    /// or that its snapshot holds.
    pub async fn enter(
        mut shell: PreparedShell,
        mounted: Mounted,
        sources: &Sources,
        inherited: Option<Arc<ShellState>>,
    ) -> Result<Self> {
        let Mounted { plan, storage, layout } = mounted;
        let mut warning = None;
        let state = match inherited {
            None => resumed_state(&plan, shell.plan(), sources, &mut warning)?.map(Arc::new),
            inherited => inherited,
        };
        shell.namespace.show(storage, layout).await?;
        let can_write = shell.runner.begin(&mut shell.main, plan.start(), state).await?;
        Ok(Self { shell, plan, can_write, warning, parents: None })
    }

    pub(super) async fn enter_ahead(
        supervisor: &Supervisor,
        shell: PreparedShell,
        mounted: Mounted,
        parents: Vec<Identity>,
    ) -> Result<Self> {
        let sources = shell.namespace.sources(supervisor);
        Ok(Self { parents: Some(parents), ..Self::enter(shell, mounted, &sources, None).await? })
    }

    pub fn namespace(&self) -> &Namespace {
        &self.shell.namespace
    }

    /// Whether it is just what `plan` would give now. If so, it becomes a session that begins at this moment.
    pub fn catch_up(&mut self, plan: &Plan, sources: &Sources) -> bool {
        if *self.plan != *plan {
            return false;
        }
        let storage = &self.shell.namespace.storage;
        // If its one overlay is no directory of the container, it is an image, which never changes.
        let Some(workspace) = storage.workspaces().next() else { return true };
        let Some(volume) = self.as_of_now(workspace, sources) else { return false };
        self.shell.namespace.storage = storage.clone().with(volume);
        true
    }

    /// `volume` with the times that its base has now, if that is still the same directory and is shown in its place.
    fn as_of_now(&self, volume: &Volume, sources: &Sources) -> Option<Volume> {
        let base = volume.base.as_ref()?;
        let ledger = base.find(self.shell.store()).ok()?;
        let then =
            Identity { inode: Meta::of(&base.directory).ok()?.inode, attributes: (*volume.initial).clone() };
        let now = Identity::of(sources.open(&base.path).ok()?)?;
        // A mount moves or goes with the directory beneath it.
        let shown =
            tree::open(self.namespace().sandbox.root(), tree::relative(&volume.plan.dest), OFlags::PATH)
                .ok()?;
        let is_shown = Meta::of(shown).ok()?.inode == Meta::of(volume.root()?).ok()?.inode;
        if now != then || !is_shown || Identity::of_parents(&sources.root, &base.path) != self.parents {
            return None;
        }
        if now.attributes.times.last_modification != then.attributes.times.last_modification {
            rustix::fs::futimens(volume.root()?, &now.attributes.times).ok()?;
        }
        let mut volume = volume.clone();
        volume.initial = Arc::new(now.attributes);
        Some(volume.with_ledger(ledger.into()))
    }

    /// What its creator should be told. Fails if the session could not even enter its workspace.
    pub async fn warnings(&self, create: &Create) -> Result<Vec<String>> {
        let mut warnings = Vec::from_iter(self.warning.clone());
        if !self.can_write && create.parent.is_none() {
            let rights = self.shell.plan().rights.clone();
            let sandbox = &self.namespace().sandbox;
            warnings.extend(access::explain_no_write(sandbox, rights, &self.plan, create.is_lenient).await?);
        }
        let rights = &self.shell.plan().rights;
        if rights.mapped && self.plan.spec.shape.image().is_some() {
            warnings.push(format!(
                "under uid_mode userns, uid {} owns what root has in the image, and no other user exists",
                rights.uid
            ));
        }
        if rights.may_elevate && rustix::thread::no_new_privs().is_ok_and(|is_set| is_set) {
            warnings.push(
                "the daemon runs with no_new_privs, so setuid programs such as sudo gain nothing; allow its container \
                 privilege escalation"
                    .into(),
            );
        }
        let layout = self.namespace().layout();
        warnings.extend(layout.loose.iter().map(|path| {
            format!(
                "{path:?} is hidden, but in a directory that is writable in place or very large; if something outside \
                 replaces it, a process that is running may see it for a moment"
            )
        }));
        for point in &layout.submounts {
            if self
                .plan
                .volumes
                .iter()
                .any(|volume| volume.is_workspace() && point.starts_with(&*volume.dest))
            {
                // If this mount hangs, the create fails here, and not each later walk of the workspace.
                let _ = tree::open(self.namespace().sandbox.root(), tree::relative(point), OFlags::PATH)
                    .and_then(Meta::of);
                warnings.push(format!(
                    "{point:?} is another mount, and so read-only; list it in overlays to write there"
                ));
            }
        }
        Ok(warnings)
    }

    pub fn into_parts(self) -> Result<Parts> {
        let PreparedShell { namespace, main, runner, .. } = self.shell;
        let (storage, network, shown) = namespace.into_parts();
        // A session that had no use for the stocked layer keeps nothing on disk.
        drop(storage.store.take_stocked());
        let shown_at = Cell::new(storage.store.file_time().cannot("read the clock")?);
        let live = Live { runner, network, shown: RefCell::new(shown), shown_at };
        Ok(Parts { plan: self.plan, storage, live, main })
    }
}
