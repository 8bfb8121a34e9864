//! The session that a request with no options gets.

use std::path::PathBuf;

use isoexec_protocol::{EnvPolicy, Limits, Mode, Profile, Shape, Spec, UidMode, Upper, Workspace};

/// The shape of a flat body that names none of it.
pub fn plain_shape(limits: Limits) -> Shape {
    Shape {
        profile: Profile::Strict,
        share_net: true,
        is_relayed: false,
        allow: None,
        env: EnvPolicy::Deny(Vec::new()),
        uid: rustix::process::geteuid().as_raw(),
        gid: rustix::process::getegid().as_raw(),
        uid_mode: UidMode::Setpriv,
        limits,
        own_groups: false,
        root: None,
        user: None,
        cwd: None,
        envs: Vec::new(),
    }
}

/// A writable root about which nothing was said.
pub fn plain_root(max_size_bytes: u64) -> Workspace {
    Workspace { path: "/".into(), mode: Mode::Overlay, upper: Upper::PreferDisk, max_size_bytes, own: false }
}

/// The spec of a flat body that names only its workspace.
pub fn plain_spec(path: PathBuf, mode: Mode, max_size_bytes: u64) -> Spec {
    Spec {
        shape: plain_shape(Limits::default()),
        workspaces: vec![Workspace { path, mode, upper: Upper::PreferDisk, max_size_bytes, own: false }],
        extra_writable: Vec::new(),
        binds: Vec::new(),
        hide: Vec::new(),
        devices: Vec::new(),
        idle_timeout_seconds: 0,
        run_timeout_seconds: 0,
        names_network: false,
        needs_keepalive: false,
    }
}
