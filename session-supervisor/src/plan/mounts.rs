//! Resolving the paths of a spec: workspaces, binds, devices and what is hidden.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{Bind, Context, Host, Kind, Mode, Result, Spec, Upper, Workspace};

use super::sources::{NOT_ALLOWED_WORKSPACE, is_allowed_workspace};
use super::{
    Access, BindPlan, BindSource, Plan, Role, ServedMount, ShellPlan, Sources, VolumeId, VolumePlan, is_root,
};
use crate::id_map::IdMap;
use crate::layers::Pool;
use crate::tree::Meta;

pub(super) const NO_UPPER_ROOT: &str =
    "the upper root cannot hold an overlay's upper; mount an emptyDir at --isolation-upper-root";

/// A plan, with what only its making could tell.
pub struct Resolved {
    pub plan: Plan,
    pub sources: Sources,
    pub warnings: Vec<String>,
}

impl Plan {
    /// Checks every path of `spec` against the operator's rules, and opens it. A workspace that is absent is made.
    pub fn resolve(host: &Host, sources: Sources, spec: &Spec, shell: &Arc<ShellPlan>) -> Result<Resolved> {
        let plan = Self {
            spec: spec.clone(),
            shell: Some(shell.clone()),
            volumes: Vec::new(),
            binds: Vec::new(),
            hidden: Vec::new(),
            served: Vec::new(),
        };
        let mut resolved = Resolved { plan, sources, warnings: Vec::new() };
        for (index, workspace) in spec.workspaces.iter().enumerate() {
            resolved.add_workspace(host, index, workspace, shell)?;
        }
        for (index, path) in spec.extra_writable.iter().enumerate() {
            let field = format!("extra_writable[{index}]");
            let in_place = Bind { source: path.clone(), dest: path.clone(), readonly: false };
            resolved.add_bind(host, &field, &field, &in_place)?;
        }
        for (index, bind) in spec.binds.iter().enumerate() {
            resolved.add_bind(
                host,
                &format!("binds[{index}].source"),
                &format!("binds[{index}].dest"),
                bind,
            )?;
        }
        resolved.hide_all(host)?;
        for (index, path) in spec.devices.iter().enumerate() {
            resolved.add_device(host, &format!("devices[{index}]"), path)?;
        }
        resolved.plan.add_private(host, shell);
        resolved.warnings.extend(super::git::warnings(host, &resolved.sources.root, &resolved.plan));
        Ok(resolved)
    }

    /// A record's plan, with the paths of `hide` resolved as a create would resolve them now.
    pub fn with_hidden_paths(&self, host: &Host, sources: Sources) -> Result<Self> {
        let mut resolved = Resolved { plan: self.clone(), sources, warnings: Vec::new() };
        resolved.hide_all(host).map(|()| resolved.plan)
    }

    /// Adds the private directories in whose place the spec has put nothing else, and has the file routes serve them.
    fn add_private(&mut self, host: &Host, shell: &ShellPlan) {
        let kept: Vec<_> = shell
            .volumes
            .iter()
            .filter(|volume| !volume.is_root() && !self.displaces(volume))
            .cloned()
            .collect();
        self.served.extend(kept.iter().map(|volume| ServedMount {
            dest: volume.dest.clone(),
            spelt: volume.dest.clone(),
            is_writable: true,
            is_surrounding: true,
            limit: host.upper_max_bytes,
        }));
        self.volumes.extend(kept);
    }

    /// A private directory with no base stays even beneath a mask, since it shows nothing of the host.
    fn displaces(&self, volume: &VolumePlan) -> bool {
        let covers = |mount: &ServedMount| {
            mount.dest == volume.dest
                || (mount.is_writable && !mount.is_surrounding && volume.dest.starts_with(&*mount.dest))
        };
        self.served.iter().any(covers)
            || (volume.base.is_some() && self.hidden.iter().any(|hidden| volume.dest.starts_with(&**hidden)))
    }

    fn serve(&mut self, field: &str, dest: &Path, spelt: &Path, access: Access, limit: u64) -> Result<()> {
        if self.served.iter().any(|mount| *mount.dest == *dest) {
            return Err(Kind::Invalid.because(format!("{field}: {spelt:?} is the place of another mount")));
        }
        self.served.push(ServedMount {
            dest: dest.into(),
            spelt: spelt.into(),
            is_writable: access == Access::Writable,
            is_surrounding: is_root(dest),
            limit,
        });
        Ok(())
    }

    fn bind(&mut self, dest: PathBuf, source: PathBuf, access: Access) {
        self.binds.push(BindPlan { dest: dest.into(), source: BindSource::Host(source.into()), access });
    }
}

impl Resolved {
    fn add_workspace(
        &mut self,
        host: &Host,
        index: usize,
        asked: &Workspace,
        shell: &ShellPlan,
    ) -> Result<()> {
        let is_on_image = self.sources.image.is_some();
        // The root of an image or a snapshot is listed whether or not the request named it.
        let field = match self.plan.spec.workspaces.len() - usize::from(self.sources.stored().is_some()) {
            ..=1 => "workspace".into(),
            _ => format!("overlays[{index}]"),
        };
        let path_field = format!("{field}.path");
        if let Some(root) = shell.volumes.iter().find(|volume| volume.is_root() && is_root(&asked.path)) {
            // A snapshot that was made here shows no more of the container than its session saw.
            let is_own = self.sources.snapshot.as_ref().is_some_and(|it| it.held.image().is_made_here);
            if !is_on_image && !is_own && !is_allowed_workspace(host, &asked.path) {
                return Err(Kind::Invalid.because(format!("{path_field}: \"/\" {NOT_ALLOWED_WORKSPACE}")));
            }
            self.plan.volumes.push(root.clone());
            return self.plan.serve(
                &path_field,
                &root.dest,
                &asked.path,
                Access::Writable,
                asked.max_size_bytes,
            );
        }
        let ids = shell.rights.real_ids();
        let found = self.sources.find_workspace(host, &path_field, &asked.path)?;
        let dest = match is_on_image {
            true => self.sources.find_dest(host, &path_field, &asked.path)?,
            false => found.real.clone(),
        };
        let pool = match asked.mode {
            Mode::Overlay => Some(pool_for(host, &field, &found.real, asked.upper)?),
            Mode::Rw | Mode::Ro => None,
        };
        let access = if asked.mode == Mode::Ro { Access::ReadOnly } else { Access::Writable };
        let limit = if pool.is_some() { asked.max_size_bytes } else { host.upper_max_bytes };
        self.plan.serve(&path_field, &dest, &asked.path, access, limit)?;
        if !found.exists() {
            self.warnings.push(format!("{path_field}: {:?} did not exist, and was made empty", asked.path));
        }
        let path = self.sources.add_workspace(&path_field, found, ids)?;
        let Some(pool) = pool else {
            self.plan.bind(dest, path, access);
            return Ok(());
        };
        let mut owners = IdMap::default();
        if asked.own {
            let meta = self.sources.open(&path).and_then(Meta::of).cannot(format_args!("read {path:?}"))?;
            owners = IdMap { owner: (meta.uid, meta.gid), session: ids };
        }
        self.plan.volumes.push(VolumePlan {
            id: VolumeId::Workspace(index),
            dest: dest.into(),
            base: Some(path.into()),
            pool,
            role: Role::Workspace { limit, is_durable: asked.upper.retention().is_some(), owners },
            is_resumed: false,
        });
        Ok(())
    }

    fn add_bind(&mut self, host: &Host, source_field: &str, dest_field: &str, bind: &Bind) -> Result<()> {
        let is_elsewhere = bind.dest != bind.source || self.sources.image.is_some();
        let elsewhere =
            is_elsewhere.then(|| self.sources.find_dest(host, dest_field, &bind.dest)).transpose()?;
        let source = self.sources.add_bind(host, source_field, &bind.source)?;
        let dest = elsewhere.unwrap_or_else(|| source.clone());
        let access = if bind.readonly { Access::ReadOnly } else { Access::Writable };
        self.plan.serve(dest_field, &dest, &bind.dest, access, host.upper_max_bytes)?;
        self.plan.bind(dest, source, access);
        Ok(())
    }

    fn add_device(&mut self, host: &Host, field: &str, path: &Path) -> Result<()> {
        let source = self.sources.add_device(host, field, path)?;
        // The links of the container's `/dev` are not in the session's, so the node goes where it was asked for.
        let is_in_dev = path.starts_with("/dev") && !path.starts_with("/dev/shell");
        self.plan.bind(if is_in_dev { path.into() } else { source.clone() }, source, Access::Device);
        Ok(())
    }
}

/// Where the upper of the workspace at `path`, which the request calls `field`, can lie.
fn pool_for(host: &Host, field: &str, path: &Path, upper: Upper) -> Result<Pool> {
    let refusal = match &host.upper_root {
        _ if !host.overlay => {
            return Err(Kind::Unsupported.because(format!("{field}: overlayfs is not available here")));
        }
        None => NO_UPPER_ROOT,
        Some(upper_root) if upper_root.starts_with(path) => "the upper root lies inside this workspace",
        Some(_) => return Ok(if upper == Upper::Memory { Pool::Memory } else { Pool::Disk }),
    };
    match upper {
        Upper::Memory | Upper::PreferDisk => Ok(Pool::Memory),
        Upper::Disk | Upper::Retained(_) => Err(Kind::Invalid.because(format!("{field}.persist: {refusal}"))),
    }
}
