//! A spec as a reply shows it.

use std::path::{Path, PathBuf};

use isoexec_protocol::{self as protocol, EnvPolicy, Limits, Mode, Profile, Shape, Status, Upper};

use super::{Bind, EnvMode, EnvPassthrough, Persist, Retention, SessionLimits, SessionSettings, Workspace};

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

impl From<&protocol::Workspace> for Workspace {
    fn from(workspace: &protocol::Workspace) -> Self {
        let persist = match workspace.upper {
            _ if workspace.mode != Mode::Overlay => None,
            Upper::PreferDisk => None,
            Upper::Memory | Upper::Disk => Some(Persist::OnDisk(workspace.upper == Upper::Disk)),
            Upper::Retained(seconds) => Some(Persist::Retention(Retention {
                enabled: Some(true),
                retain_seconds: Some(seconds),
                max_size_bytes: Some(workspace.max_size_bytes),
            })),
        };
        Self {
            path: text(&workspace.path),
            mode: Some(workspace.mode),
            persist,
            own: workspace.own.then_some(true),
        }
    }
}

pub fn profile_name(profile: Profile) -> &'static str {
    match profile {
        Profile::Strict => "strict",
        Profile::Balanced => "balanced",
    }
}

/// A session's spec as the fields of a create, with every default filled in.
impl From<&Status> for SessionSettings {
    fn from(Status { spec, own_uid, own_gid, .. }: &Status) -> Self {
        let Shape { profile, share_net, ref env, uid, gid, uid_mode, limits, .. } = spec.shape;
        let paths =
            |paths: &[PathBuf]| (!paths.is_empty()).then(|| paths.iter().map(|path| text(path)).collect());
        let bind = |bind: &protocol::Bind| Bind {
            source: text(&bind.source),
            dest: Some(text(&bind.dest)),
            readonly: Some(bind.readonly),
        };
        // The SDK reads `persist` in `overlays` as a boolean.
        let in_list = |workspace| match Workspace::from(workspace) {
            shown @ Workspace { persist: Some(Persist::Retention(_)), .. } => {
                Workspace { persist: Some(Persist::OnDisk(true)), ..shown }
            }
            shown => shown,
        };
        let (mode, keys) = match env {
            EnvPolicy::Everything => (EnvMode::Allow, vec!["*".into()]),
            EnvPolicy::Deny(keys) => (EnvMode::Deny, keys.clone()),
            EnvPolicy::Allow(keys) => (EnvMode::Allow, keys.clone()),
        };
        let Limits { memory_bytes, millicpus, pids } = limits;
        Self {
            isolation: None,
            profile: Some(profile_name(profile).into()),
            image: spec.shape.stored().map(|image| image.name.clone()),
            pull: None,
            entrypoint: None,
            workspace: (spec.workspaces.len() == 1).then(|| (&spec.workspaces[0]).into()),
            overlays: Some(spec.workspaces.iter().map(in_list).collect()),
            extra_writable: paths(&spec.extra_writable),
            binds: (!spec.binds.is_empty()).then(|| spec.binds.iter().map(bind).collect()),
            hide: paths(&spec.hide),
            devices: paths(&spec.devices),
            share_net: Some(share_net),
            network: Some((&spec.shape).into()),
            env_passthrough: Some(EnvPassthrough { mode: Some(mode), keys: Some(keys) }),
            envs: (!spec.shape.envs.is_empty()).then(|| spec.shape.envs.iter().cloned().collect()),
            cwd: spec.shape.cwd.as_deref().map(text),
            user: spec.shape.user.clone(),
            uid: Some(own_uid.unwrap_or(uid)),
            gid: Some(own_gid.unwrap_or(gid)),
            uid_mode: Some(uid_mode),
            idle_timeout_seconds: Some(spec.idle_timeout_seconds),
            keepalive: spec.needs_keepalive.then_some(true),
            // The summary has them.
            labels: None,
            limits: limits.any().then(|| SessionLimits {
                memory_bytes,
                cpus: millicpus.map(|millis| millis as f64 / 1000.0),
                pids,
            }),
        }
    }
}
