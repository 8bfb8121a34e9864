//! What unit tests share. None of it needs root or a namespace.

use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use isoexec_protocol::{EnvPolicy, Host, IsolatorKind, Limits, Profile, RuntimeDir, Shape, UidMode};
use tempfile::TempDir;

use crate::tree::Root;

/// A child has copies of all descriptors until its `exec`, and so holds other tests' layers. A test takes this to start
/// one, and to see a layer go.
pub fn hold_off_children() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    crate::threads::locked(&TURN)
}

/// A temporary directory laid out by `script`, and that directory as a root.
pub fn root_with(script: &str) -> (TempDir, Arc<Root>) {
    let scratch = tempfile::tempdir().unwrap();
    let _turn = hold_off_children();
    assert!(Command::new("sh").args(["-ec", script]).current_dir(&scratch).status().unwrap().success());
    let root = Root::open(scratch.path()).unwrap();
    (scratch, Arc::new(root))
}

pub fn host() -> Host {
    Host {
        runtime_dir: RuntimeDir("/run/isoexec".into()),
        upper_root: Some("/var/lib/upper".into()),
        isolator: IsolatorKind::Native,
        seccomp: Vec::new(),
        overlay: true,
        no_private_network: None,
        allowed_workspaces: Vec::new(),
        allowed_writable: Vec::new(),
        allowed_devices: Vec::new(),
        state: Vec::new(),
        private_files: Vec::new(),
        shown_secrets: Vec::new(),
        peers: None,
        upper_max_bytes: 0,
        diff_max_bytes: 0,
        cgroup: None,
        open_files: 1024,
    }
}

/// With the ids of whoever runs the tests.
pub fn shape() -> Shape {
    Shape {
        profile: Profile::Strict,
        share_net: true,
        is_relayed: false,
        allow: None,
        env: EnvPolicy::Everything,
        uid: rustix::process::geteuid().as_raw(),
        gid: rustix::process::getegid().as_raw(),
        own_groups: false,
        root: None,
        user: None,
        cwd: None,
        envs: Vec::new(),
        uid_mode: UidMode::Setpriv,
        limits: Limits::default(),
    }
}
