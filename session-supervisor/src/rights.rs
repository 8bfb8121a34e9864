//! What a session may do: the same for its shells and for the threads that serve its file routes.

use std::io;

use caps::{CapSet, Capability};
use isoexec_protocol::{Kind, Result, Shape, UidMode};
use nix::unistd::{setfsgid, setfsuid};
use rustix::fs::{self, AtFlags, StatxFlags};
use rustix::process::{self, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

use crate::tree::Meta;
use crate::user::User;

/// What root has in a Docker container, less `MKNOD` and the two that [`Rights::roots_capabilities`] decides on.
const ROOT_KEEPS: [Capability; 11] = [
    Capability::CAP_AUDIT_WRITE,
    Capability::CAP_CHOWN,
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_FOWNER,
    Capability::CAP_FSETID,
    Capability::CAP_KILL,
    Capability::CAP_NET_BIND_SERVICE,
    Capability::CAP_SETFCAP,
    Capability::CAP_SETGID,
    Capability::CAP_SETPCAP,
    Capability::CAP_SETUID,
];

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rights {
    pub uid: u32,
    pub gid: u32,
    /// Whether the ids exist only in a user namespace, where they stand for the daemon's.
    pub mapped: bool,
    /// The supplementary groups. Mapped ids have none.
    #[serde(default)]
    pub groups: Vec<u32>,
    /// Whether no one else's traffic is on the session's network.
    #[serde(default)]
    pub has_own_network: bool,
    /// Whether setuid programs and file capabilities work, within what root may have.
    #[serde(default)]
    pub may_elevate: bool,
}

impl Rights {
    /// With the ids as `shape` gives them, and no supplementary groups.
    pub fn of(shape: &Shape) -> Self {
        let mapped = shape.uid_mode == UidMode::Userns;
        Self {
            uid: shape.uid,
            gid: shape.gid,
            mapped,
            groups: Vec::new(),
            has_own_network: !shape.share_net,
            may_elevate: shape.image().is_some() && !mapped,
        }
    }

    /// The same, with the ids of `user`.
    pub fn for_user(&self, user: &User) -> Self {
        let groups = if self.mapped { Vec::new() } else { user.groups.clone() };
        Self { uid: user.uid, gid: user.gid, groups, ..self.clone() }
    }

    /// The uid and gid that the session's files have on disk.
    pub fn real_ids(&self) -> (u32, u32) {
        match self.mapped {
            true => (process::geteuid().as_raw(), process::getegid().as_raw()),
            false => (self.uid, self.gid),
        }
    }

    /// Whether the session may give files away.
    pub fn may_chown(&self) -> bool {
        self.uid == 0 && !self.mapped
    }

    /// Gives the calling thread these rights over files, for good.
    pub fn assume_for_files(&self) -> io::Result<()> {
        let (uid, gid) = self.real_ids();
        switch_ids(uid, gid, &self.groups)?;
        keep_only(if self.may_chown() { &ROOT_KEEPS } else { &[] })
    }

    /// Gives a single-threaded process these rights, such that nothing it runs can gain more than they allow.
    /// `install_filter` is called once, at a moment when the kernel accepts a seccomp filter.
    pub fn assume_for_process(&self, install_filter: impl FnOnce() -> Result<()>) -> Result<()> {
        let refused = |error: io::Error| {
            Kind::Unsupported.because(format!("cannot become uid {} and gid {}: {error}", self.uid, self.gid))
        };
        let kept = self.switch_process().map_err(refused)?;
        if self.may_elevate {
            // Without `no_new_privs` a filter takes `CAP_SYS_ADMIN`, which is given up only afterwards.
            install_filter()?;
            keep_only(&kept).map_err(refused)
        } else {
            keep_only(&kept).and_then(|()| Ok(thread::set_no_new_privs(true)?)).map_err(refused)?;
            install_filter()
        }
    }

    /// Sets the ids and the bounding set, and returns the capabilities that the process is to keep.
    fn switch_process(&self) -> io::Result<Vec<Capability>> {
        let bound = if self.uid == 0 || self.may_elevate { self.roots_capabilities()? } else { Vec::new() };
        if self.mapped {
            self.enter_user_namespace()?;
        }
        limit_bounding_set(&bound)?;
        if self.may_elevate {
            // The ids change before the filter is there, since an operator's may deny these calls.
            let held = thread::capabilities(None)?;
            thread::set_keep_capabilities(true)?;
            switch_ids(self.uid, self.gid, &self.groups)?;
            thread::set_capabilities(None, held)?;
        } else if !self.mapped {
            switch_ids(self.uid, self.gid, &self.groups)?;
        }
        caps::clear(None, CapSet::Ambient).map_err(io::Error::other)?;
        Ok(if self.uid == 0 { bound } else { Vec::new() })
    }

    fn roots_capabilities(&self) -> io::Result<Vec<Capability>> {
        let raw_sockets = self.has_own_network.then_some(Capability::CAP_NET_RAW);
        let chroot = is_chroot_safe()?.then_some(Capability::CAP_SYS_CHROOT);
        Ok(ROOT_KEEPS.into_iter().chain(raw_sockets).chain(chroot).collect())
    }

    fn enter_user_namespace(&self) -> io::Result<()> {
        let (real_uid, real_gid) = self.real_ids();
        thread::set_thread_groups(&[])?;
        crate::mounts::unshare(thread::UnshareFlags::NEWUSER)?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("{} {real_uid} 1", self.uid))?;
        std::fs::write("/proc/self/gid_map", format!("{} {real_gid} 1", self.gid))
    }
}

/// Whoever can `chroot` can climb past their root to the top of the mount namespace. That is the session's own root,
/// unless the daemon itself was started under `chroot`. This takes the first step of the climb to see, and goes back.
fn is_chroot_safe() -> io::Result<bool> {
    let root = crate::tree::open_trusted_dir("/".as_ref())?;
    let directory = crate::tree::open(fs::CWD, ".", fs::OFlags::PATH)?;
    if process::chroot("/proc").is_err() {
        return Ok(false);
    }
    let [here, above] = [".", ".."].map(|path| {
        let found = fs::statx(&root, path, AtFlags::empty(), StatxFlags::MNT_ID | StatxFlags::INO).ok()?;
        (found.stx_mask & StatxFlags::MNT_ID.bits() != 0).then_some((found.stx_mnt_id, found.stx_ino))
    });
    process::fchdir(&root)?;
    process::chroot(".")?;
    process::fchdir(directory)?;
    Ok(here.is_some() && here == above)
}

/// Does `work` with the file-system ids of the owner of `file`. They are the calling thread's alone.
pub fn as_owner<T>(file: &Meta, work: impl FnOnce() -> T) -> T {
    let own = (setfsuid(file.uid.into()), setfsgid(file.gid.into()));
    let result = work();
    setfsuid(own.0);
    setfsgid(own.1);
    result
}

/// These are the raw calls, which change one thread; libc's would change them all.
fn switch_ids(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    let uid = Uid::from_raw(uid);
    let gid = Gid::from_raw(gid);
    thread::set_thread_groups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}

fn set_of(capabilities: &[Capability]) -> CapabilitySet {
    CapabilitySet::from_bits_retain(capabilities.iter().map(Capability::bitmask).sum())
}

fn keep_only(kept: &[Capability]) -> io::Result<()> {
    let kept = set_of(kept) & thread::capabilities(None)?.permitted;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}

/// Goes by number, so that a capability newer than this program is dropped too.
fn limit_bounding_set(kept: &[Capability]) -> io::Result<()> {
    let dropped = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in dropped.filter(|capability| !set_of(kept).contains(*capability)) {
        match thread::remove_capability_from_bounding_set(capability) {
            Err(rustix::io::Errno::INVAL) => break,
            other => other?,
        }
    }
    Ok(())
}
