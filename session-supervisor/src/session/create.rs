//! Turning a spare into a session.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use isoexec_protocol::{Context, Create, Host, Kind, Ledger, Mode, Profile, Result, Spec, Time};

use super::fork::Inheritance;
use super::record::Recorder;
use super::spare::{Fitted, Spare};
use super::workspaces::{Opened, Workspace, pool_for};
use super::{Live, Parts, Session};
use crate::files::Served;
use crate::layers::usage::Allowance;
use crate::layers::{Pool, Stage, Volume};
use crate::tree::{self, Meta};
use crate::view::owners::Exchange;
use crate::view::sources::{self, Found, Made};
use crate::view::{Access, Layout, Window};

/// What a spec names, checked and opened.
#[derive(Default)]
struct Sources<'a> {
    overlays: Vec<(Opened<'a>, Pool)>,
    windows: Vec<Window>,
    /// The first is the first workspace.
    served: Vec<Served>,
    hidden: Vec<PathBuf>,
    warnings: Vec<String>,
    made: Made,
}

impl<'a> Sources<'a> {
    fn open(host: &Host, spec: &'a Spec, session_ids: (u32, u32)) -> Result<Self> {
        let mut sources = Self::default();
        for (index, workspace) in spec.workspaces.iter().enumerate() {
            let field =
                if spec.workspaces.len() == 1 { "workspace".into() } else { format!("overlays[{index}]") };
            let path_field = format!("{field}.path");
            let found = sources::find_workspace(host, &path_field, &workspace.path)?;
            let pool = (workspace.mode == Mode::Overlay)
                .then(|| pool_for(host, &field, &found.real, workspace.upper))
                .transpose()?;
            let limit = if pool.is_some() { workspace.max_size_bytes } else { host.upper_max_bytes };
            sources.serve(&path_field, &found.real, &workspace.path, workspace.mode != Mode::Ro, limit)?;
            let (directory, path) =
                (sources.made.open_workspace(&path_field, &found, session_ids)?, found.real);
            if let Some(pool) = pool {
                let owner = Meta::of(&directory)
                    .map(|meta| (meta.uid, meta.gid))
                    .cannot(format_args!("read {path:?}"))?;
                let owners = if workspace.own {
                    Exchange { owner, session: session_ids }
                } else {
                    Exchange::default()
                };
                sources.overlays.push((Opened { index, spec: workspace, path, directory, owners }, pool));
            } else {
                let access = if workspace.mode == Mode::Ro { Access::ReadOnly } else { Access::Writable };
                sources.windows.push(Window {
                    dest: path.clone(),
                    source: Arc::new(directory),
                    origin: Some(path),
                    access,
                });
            }
        }
        for (index, path) in spec.extra_writable.iter().enumerate() {
            let field = format!("extra_writable[{index}]");
            sources.bind(
                host,
                &field,
                sources::open_bind(host, &field, path, None, Access::Writable)?,
                path,
            )?;
        }
        for (index, bind) in spec.binds.iter().enumerate() {
            let (source_field, dest_field) =
                (format!("binds[{index}].source"), format!("binds[{index}].dest"));
            let access = if bind.readonly { Access::ReadOnly } else { Access::Writable };
            let dest = (bind.dest != bind.source)
                .then(|| sources::find_dest(host, &dest_field, &bind.dest))
                .transpose()?;
            sources.bind(
                host,
                &dest_field,
                sources::open_bind(host, &source_field, &bind.source, dest, access)?,
                &bind.dest,
            )?;
        }
        for (index, path) in spec.hide.iter().enumerate() {
            sources.hide(host, &format!("hide[{index}]"), path)?;
        }
        for (index, path) in spec.devices.iter().enumerate() {
            sources.windows.push(sources::open_device(host, &format!("devices[{index}]"), path)?);
        }
        Ok(sources)
    }

    fn serve(&mut self, field: &str, dest: &Path, spelt: &Path, is_writable: bool, limit: u64) -> Result<()> {
        if self.served.iter().any(|mount| mount.dest == dest) {
            return Err(Kind::Invalid.because(format!("{field}: {spelt:?} is the place of another mount")));
        }
        let allowance = Allowance { limit, used: None };
        self.served.push(Served {
            dest: dest.into(),
            spelt: spelt.into(),
            is_writable,
            is_surrounding: false,
            allowance,
        });
        Ok(())
    }

    fn bind(&mut self, host: &Host, field: &str, window: Window, spelt: &Path) -> Result<()> {
        self.serve(field, &window.dest, spelt, window.access == Access::Writable, host.upper_max_bytes)?;
        self.windows.push(window);
        Ok(())
    }

    fn hide(&mut self, host: &Host, field: &str, path: &Path) -> Result<()> {
        // A path under a bind names what the session would see there.
        let through_bind = self.windows.iter().rev().find_map(|window| {
            Some(tree::join(window.origin.as_ref()?, path.strip_prefix(&window.dest).ok()?))
        });
        let found = Found::look_up(field, through_bind.as_deref().unwrap_or(path))?;
        let is_state = host.state.iter().any(|state| found.real.starts_with(state));
        if found.real == Path::new("/")
            || ["/proc", "/dev"]
                .iter()
                .any(|needed| found.real.starts_with(needed) && !found.real.starts_with("/dev/shm"))
        {
            return Err(Kind::Invalid.because(format!("{field}: {path:?} cannot be hidden")));
        } else if self.served.iter().any(|mount| mount.dest == found.real) {
            return Err(Kind::Invalid.because(format!("{field}: {path:?} is also asked to be mounted")));
        } else if !found.exists() {
            self.warnings.push(format!(
                "{field}: {path:?} does not exist, and will not be hidden if it is made later"
            ));
        } else if !is_state {
            self.hidden.push(found.real);
        }
        Ok(())
    }

    /// Whether the request has put something else in the place of a private directory. What is private by
    /// default stays so where hiding the container's would make no difference.
    fn displaces(&self, volume: &Volume) -> bool {
        let covers = |mount: &Served| {
            mount.dest == volume.dest || (mount.is_writable && volume.dest.starts_with(&mount.dest))
        };
        self.served.iter().any(covers)
            || (volume.base.is_some() && self.hidden.iter().any(|hidden| volume.dest.starts_with(hidden)))
    }
}

fn mount_overlays(
    stage: &Stage,
    overlays: Vec<(Opened<'_>, Pool)>,
    inheritance: &mut Inheritance,
) -> Result<(Vec<Workspace>, Vec<Volume>)> {
    /// Room to go over the limit, so that a session which does is told so, and not that the disk is full.
    const HEADROOM_BYTES: u64 = 64 << 20;
    let in_memory: Vec<_> = overlays
        .iter()
        .filter(|(_, pool)| *pool == Pool::Memory)
        .map(|(opened, _)| opened.spec.max_size_bytes)
        .collect();
    if !in_memory.is_empty() {
        let size =
            in_memory.iter().fold(HEADROOM_BYTES, |size, limit| size.saturating_add(limit.saturating_mul(2)));
        stage
            .mount_memory_pool(if in_memory.contains(&0) { 0 } else { size.min(1 << 60) })
            .cannot("mount a tmpfs")?;
    }
    let began = stage.file_time().cannot("read the clock")?;
    let mount = |(opened, pool): (Opened<'_>, Pool)| {
        let path = opened.path.clone();
        let (sealed, ledger) =
            inheritance.take(&path).unwrap_or_else(|| (Vec::new(), Ledger { began, ..Ledger::default() }));
        let top = stage.new_layer(pool).cannot(format_args!("make an upper for {path:?}"))?;
        let (workspace, volume) = opened.with_top(stage, pool, top, ledger)?;
        Ok((workspace, volume.started(stage, sealed).cannot(format_args!("mount an overlay on {path:?}"))?))
    };
    overlays.into_iter().map(mount).collect()
}

impl Spare {
    /// Returns the session, ready for use, and what its creator should be warned of.
    pub async fn create(mut self, Create { spec, parent, .. }: Create) -> Result<(Rc<Session>, Vec<String>)> {
        let Fitted { volumes: private, mut windows, furniture, mut runner, .. } =
            self.fit(&spec.shape).await?;
        let Self { id, host, sandbox, stage, table, blanks, view, .. } = self;
        let mut sources = Sources::open(&host, &spec, runner.launcher.rights.real_ids())?;
        let mut inheritance = match parent {
            Some((parent, checkpoint)) => Inheritance::borrow(&host, &stage, parent, checkpoint).await?,
            None => Inheritance::default(),
        };

        let (workspaces, mut volumes) =
            mount_overlays(&stage, std::mem::take(&mut sources.overlays), &mut inheritance)?;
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
        let view = view.plan(layout.view(&volumes))?.apply(&sandbox).await?;

        let (start, shown_at) = (served[0].clone(), Cell::new(stage.file_time().cannot("read the clock")?));
        let is_fork = inheritance.shell.is_some();
        if !runner.begin(&start.dest, inheritance.shell.take()).await? && start.is_writable && !is_fork {
            let uid = spec.shape.uid;
            warnings
                .push(format!("uid {uid} cannot write the workspace {:?}; see workspace.own", start.spelt));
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

        let created_at = Time::now();
        let recorder = Recorder::open_new(&host, id, &spec, created_at)?;
        let live = Some(Live { runner, layout, view: RefCell::new(view), shown_at, furniture, served });
        let session =
            Session::new(Parts { id, host, spec, created_at, stage, volumes, workspaces, live, recorder });
        session.record(&session.volumes.borrow())?;
        session.remember_origin();
        session.note(parent.map_or("created".into(), |(parent, _)| format!("forked from {parent}")));
        made.keep();
        // A session that had no use for it keeps nothing on disk.
        drop(session.stage.take_stocked(|_| true));
        tokio::task::spawn_local(session.clone().watch());
        Ok((session, warnings))
    }
}
