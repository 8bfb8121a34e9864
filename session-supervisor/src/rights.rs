//! What a session may do: the same for its shells and for the threads that serve its file routes.

use std::io;

use caps::{CapSet, Capability};
use isoexec_protocol::{Shape, UidMode};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

/// What package managers and build tools expect of root.
const ROOT_KEEPS: [Capability; 7] = [
    Capability::CAP_CHOWN,
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_FOWNER,
    Capability::CAP_FSETID,
    Capability::CAP_KILL,
    Capability::CAP_SETGID,
    Capability::CAP_SETUID,
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rights {
    pub uid: u32,
    pub gid: u32,
    /// Whether the ids exist only in a user namespace, where they stand for the daemon's.
    pub mapped: bool,
}

impl Rights {
    pub fn of(shape: &Shape) -> Self {
        Self { uid: shape.uid, gid: shape.gid, mapped: shape.uid_mode == UidMode::Userns }
    }

    /// The uid and gid that the session's files have on disk.
    pub fn real_ids(self) -> (u32, u32) {
        match self.mapped {
            true => (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()),
            false => (self.uid, self.gid),
        }
    }

    /// Whether the session may give files away.
    pub fn may_chown(self) -> bool {
        self.uid == 0 && !self.mapped
    }

    /// Gives the calling thread these rights over files, for good.
    pub fn assume_for_files(self) -> io::Result<()> {
        let (uid, gid) = self.real_ids();
        switch_ids(uid, gid)?;
        keep_only(if self.may_chown() { &ROOT_KEEPS } else { &[] })
    }

    /// Gives a single-threaded process these rights, such that nothing it runs can gain more.
    pub fn assume_for_process(self) -> io::Result<()> {
        let kept: &[Capability] = if self.uid == 0 { &ROOT_KEEPS } else { &[] };
        if self.mapped {
            self.enter_user_namespace()?;
        }
        limit_bounding_set(kept)?;
        if !self.mapped {
            switch_ids(self.uid, self.gid)?;
        }
        caps::clear(None, CapSet::Ambient).map_err(io::Error::other)?;
        keep_only(kept)?;
        Ok(thread::set_no_new_privs(true)?)
    }

    fn enter_user_namespace(self) -> io::Result<()> {
        let (real_uid, real_gid) = self.real_ids();
        thread::set_thread_groups(&[])?;
        crate::mounts::unshare(thread::UnshareFlags::NEWUSER)?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("{} {real_uid} 1", self.uid))?;
        std::fs::write("/proc/self/gid_map", format!("{} {real_gid} 1", self.gid))
    }
}

/// These are the raw calls, which change one thread; libc's would change them all.
fn switch_ids(uid: u32, gid: u32) -> io::Result<()> {
    let uid = Uid::from_raw(uid);
    let gid = Gid::from_raw(gid);
    thread::set_thread_groups(&[])?;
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
