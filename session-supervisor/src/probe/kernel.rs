//! Naming what the kernel lacks or refuses, since a trial session tells only which step failed.

use std::io;

use crate::mount_table::MountTable;
use crate::tag::Carrier;

/// The calls that a session needs, and that a kernel, a sandbox or an old seccomp profile may not know.
const NEEDED: [(&str, libc::c_long); 10] = [
    ("close_range", libc::SYS_close_range),
    ("fsconfig", libc::SYS_fsconfig),
    ("fsmount", libc::SYS_fsmount),
    ("fsopen", libc::SYS_fsopen),
    ("move_mount", libc::SYS_move_mount),
    ("open_tree", libc::SYS_open_tree),
    ("openat2", libc::SYS_openat2),
    ("pidfd_open", libc::SYS_pidfd_open),
    ("pidfd_send_signal", libc::SYS_pidfd_send_signal),
    ("statx", libc::SYS_statx),
];
const MOUNT_SETATTR: (&str, libc::c_long) = ("mount_setattr", libc::SYS_mount_setattr);
/// Those that sessions can do without.
const OPTIONAL: [(&str, libc::c_long); 2] = [MOUNT_SETATTR, ("copy_file_range", libc::SYS_copy_file_range)];

/// The names of those `calls` that fail with `errno`.
fn failing(calls: &[(&'static str, libc::c_long)], errno: libc::c_int) -> Vec<&'static str> {
    let fails = |number| {
        const ALL_ONES: libc::c_long = -1;
        // SAFETY: all ones is no descriptor, no address and no set of flags, so each of these calls does nothing.
        let result =
            unsafe { libc::syscall(number, ALL_ONES, ALL_ONES, ALL_ONES, ALL_ONES, ALL_ONES, ALL_ONES) };
        result < 0 && io::Error::last_os_error().raw_os_error() == Some(errno)
    };
    calls.iter().filter(|(_, number)| fails(*number)).map(|(name, _)| *name).collect()
}

/// Why no session can run on this kernel, if a call is missing.
pub fn lack() -> Option<String> {
    let missing = failing(&NEEDED, libc::ENOSYS);
    (!missing.is_empty()).then(|| {
        format!(
            "missing system calls: {}; use Linux 5.15 or newer, or a sandbox and a seccomp profile that have them",
            missing.join(", ")
        )
    })
}

/// What is missing here and done without.
pub fn done_without() -> Vec<&'static str> {
    let mut missing = failing(&OPTIONAL, libc::ENOSYS);
    missing.extend((Carrier::here().letter != Carrier::LOCKS.letter).then_some("RLIMIT_LOCKS"));
    missing
}

/// The cause of a failed trial session, if it is one that the failure itself would not name.
pub fn obstacle() -> Option<String> {
    let refused = failing(&[&NEEDED[..], &[MOUNT_SETATTR]].concat(), libc::EPERM);
    if !refused.is_empty() {
        return Some(format!(
            "refused system calls: {}; use a seccomp profile that allows them",
            refused.join(", ")
        ));
    }
    (is_in_user_namespace() && MountTable::read().ok()?.covers_part_of_proc()).then(|| {
        "the container's /proc is masked, so in its user namespace the kernel refuses a new one; set procMount: \
         Unmasked, or --security-opt systempaths=unconfined"
            .into()
    })
}

fn is_in_user_namespace() -> bool {
    let all_ids = u32::MAX.to_string();
    std::fs::read_to_string("/proc/self/uid_map")
        .is_ok_and(|map| map.split_whitespace().ne(["0", "0", &all_ids]))
}
