//! Turning a spare into a session.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use isoexec_protocol::{Context, Create, Kind, Profile, Result, Time};
use rustix::fs::OFlags;

use super::foreseen::Foreseen;
use super::fork::Inheritance;
use super::record::Recorder;
use super::sources::Sources;
use super::spare::{Fitted, Spare};
use super::workspaces::mount_overlays;
use super::{Live, Parts, Session};
use crate::files::Served;
use crate::layers::usage::Allowance;
use crate::rights::Rights;
use crate::sandbox::Sandbox;
use crate::threads::on_thread;
use crate::tree;
use crate::view::{Layout, Originals};

impl Spare {
    /// Returns the session, ready for use, and what its creator should be warned of.
    pub async fn create(mut self, create: Create) -> Result<(Rc<Session>, Vec<String>)> {
        // If all was foreseen, nothing below would notice.
        if self.sandbox.is_lost() {
            return Err(Kind::Unavailable.because("the spare's init was killed"));
        }
        if self.originals != Originals::now(&self.host.state) {
            return Err(Kind::Unavailable.because("a file that the spare had masked or copied was replaced"));
        }
        let mut sources = Sources::open(&self.host, &create.spec, Rights::of(&create.spec.shape).real_ids())?;
        let foreseen = self.confirm(&create, &sources).await?;
        let Fitted { volumes: private, mut windows, furniture, mut runner, .. } =
            self.fit(&create.spec.shape).await?;
        let Self { id, host, sandbox, stage, table, blanks, view, .. } = self;
        let (spec, parent) = (&create.spec, create.parent);
        let mut inheritance = match parent {
            Some((parent, checkpoint)) => Inheritance::borrow(&host, &stage, parent, checkpoint).await?,
            None => Inheritance::default(),
        };

        let (overlays, entered) =
            (std::mem::take(&mut sources.overlays), foreseen.as_ref().and_then(Foreseen::entered));
        let (workspaces, mut volumes) = match foreseen {
            Some(foreseen) => foreseen.begin(&stage)?,
            None => mount_overlays(&stage, overlays, &mut inheritance)?,
        };
        for volume in private.into_iter().filter(|volume| !sources.displaces(volume)) {
            volumes.push(match inheritance.take(&volume.dest).filter(|(sealed, _)| !sealed.is_empty()) {
                Some((sealed, _)) => {
                    volume.restarted(&stage, sealed).cannot(format_args!("mount {:?}", volume.dest))?
                }
                None => volume,
            });
        }
        let Sources { windows: asked, mut served, mut hidden, mut warnings, made, .. } = sources;
        windows.extend(asked);
        hidden.extend(host.state.iter().cloned());
        let layout = Layout::new(&volumes, &windows, &hidden, &table, &blanks)?;
        let change = view.plan(layout.view(&volumes))?;
        let entered = entered.filter(|_| change.is_empty());
        let view = change.apply(&sandbox).await?;

        let (start, shown_at) = (served[0].clone(), Cell::new(stage.file_time().cannot("read the clock")?));
        let can_write = match entered {
            Some(can_write) => can_write,
            None => runner.begin(&start.dest, inheritance.shell.take()).await?,
        };
        if !can_write && parent.is_none() {
            warnings.extend(explain_no_write(&sandbox, &create, &start).await?);
        }
        let in_workspace = |point: &&PathBuf| {
            volumes[..workspaces.len()].iter().any(|volume| point.starts_with(&volume.dest))
        };
        warnings.extend(layout.submounts.iter().filter(in_workspace).map(|point| {
            format!("{point:?} is another mount, and so read-only; list it in overlays to write there")
        }));
        if spec.shape.profile == Profile::Strict && served.iter().all(|mount| mount.dest != Path::new("/tmp"))
        {
            let allowance = Allowance { limit: host.upper_max_bytes, used: None };
            served.push(Served {
                dest: "/tmp".into(),
                spelt: "/tmp".into(),
                is_writable: true,
                is_surrounding: true,
                allowance,
            });
        }

        let (spec, created_at) = (create.spec, Time::now());
        let recorder = Recorder::open_new(&host, id, &spec, created_at)?;
        let live = Some(Live { runner, layout, view: RefCell::new(view), shown_at, furniture, served });
        let session =
            Session::new(Parts { id, host, spec, created_at, stage, volumes, workspaces, live, recorder });
        session.record(&session.volumes.borrow())?;
        session.remember_origin();
        session.note(parent.map_or("created".into(), |(parent, _)| format!("forked from {parent}")));
        made.keep();
        // A session that had no use for it keeps nothing on disk.
        drop(session.stage.take_stocked());
        tokio::task::spawn_local(session.clone().watch());
        Ok((session, warnings))
    }
}

/// For a session that cannot write where it starts: a warning if one is due, a refusal if it cannot enter.
async fn explain_no_write(sandbox: &Sandbox, create: &Create, start: &Served) -> Result<Option<String>> {
    let (rights, workspace) = (Rights::of(&create.spec.shape), &start.spelt);
    let uid = rights.uid;
    let Ok(Some(barrier)) = barrier(sandbox, rights, &start.dest).await else {
        let warning = || format!("uid {uid} cannot write the workspace {workspace:?}; see workspace.own");
        return Ok(start.is_writable.then(warning));
    };
    let remedy = if barrier == start.dest { "see workspace.own" } else { "open that up, or hide it" };
    let why = format!("uid {uid} cannot enter {barrier:?} to work in {workspace:?}; {remedy}");
    // A probe has no use for its workspace, and `isoexec run` shows the warning.
    if create.tethered { Ok(Some(why)) } else { Err(Kind::Invalid.because(why)) }
}

/// The outermost directory on the way to `workspace`, or that itself, which the session may not enter.
async fn barrier(sandbox: &Sandbox, rights: Rights, workspace: &Path) -> Result<Option<PathBuf>> {
    let (root, workspace) = (sandbox.root(), workspace.to_owned());
    on_thread(move || {
        rights.assume_for_files().cannot("take on the session's rights")?;
        let is_shut = |directory: &&Path| {
            tree::open(&root, tree::relative(directory).join("."), OFlags::PATH)
                .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
        };
        Ok(workspace.ancestors().take_while(is_shut).last().map(Path::to_owned))
    })
    .await
}
