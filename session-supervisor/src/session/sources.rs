//! Checking and opening all that a spec names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{Context, Host, Kind, Mode, Result, Spec};

use super::workspaces::{Opened, pool_for};
use crate::files::Served;
use crate::layers::usage::Allowance;
use crate::layers::{Pool, Volume};
use crate::tree::{self, Meta};
use crate::view::owners::Exchange;
use crate::view::sources::{self, Found, Made};
use crate::view::{Access, Window};

#[derive(Default)]
pub struct Sources<'a> {
    pub overlays: Vec<(Opened<'a>, Pool)>,
    pub windows: Vec<Window>,
    /// The first is the first workspace.
    pub served: Vec<Served>,
    pub hidden: Vec<PathBuf>,
    pub warnings: Vec<String>,
    pub made: Made,
}

impl<'a> Sources<'a> {
    pub fn open(host: &Host, spec: &'a Spec, session_ids: (u32, u32)) -> Result<Self> {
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
    pub fn displaces(&self, volume: &Volume) -> bool {
        let covers = |mount: &Served| {
            mount.dest == volume.dest || (mount.is_writable && volume.dest.starts_with(&mount.dest))
        };
        self.served.iter().any(covers)
            || (volume.base.is_some() && self.hidden.iter().any(|hidden| volume.dest.starts_with(hidden)))
    }
}
