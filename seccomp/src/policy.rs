//! What a session may not ask of the kernel, and why.
//!
//! Nothing passes that Docker's default profile refuses, but for what debuggers and sanitizers need: `ptrace`,
//! `process_vm_*` and fixed addresses. The PID namespace confines those to the session's own processes.

use std::ops::RangeInclusive;

use crate::abi::Abi;
use crate::program::{Choice, Verdict, Word, X32_CALLS};

/// Programs expect this of a missing right. Chromium aborts on any other answer to its probes.
const REFUSED: Verdict = Verdict::Fail(libc::EPERM);
/// Told that a call is missing, libc falls back on an older one.
const MISSING: Verdict = Verdict::Fail(libc::ENOSYS);

/// The calls after Linux 5.16's last have not been judged, so they are missing. Every ABI gives them these numbers.
const TOO_NEW: RangeInclusive<u32> = 450..=0xffff;

#[rustfmt::skip]
pub const REFUSED_CALLS: &[&str] = &[
    // Changing the view of the file system, by the old calls or the new.
    "mount", "umount", "umount2", "pivot_root",
    "open_tree", "open_tree_attr", "move_mount", "fsopen", "fsconfig", "fsmount", "fspick", "mount_setattr",
    // Entering or making namespaces, where capabilities come back.
    "setns", "unshare",
    // File handles reach files without a path, and so past every mask. fanotify hands out handles and open files.
    "name_to_handle_at", "open_by_handle_at", "fanotify_init", "lookup_dcookie",
    // Reaching into another process, beyond what a debugger does. `kcmp` leaks the order of kernel pointers.
    "kcmp", "pidfd_getfd", "process_madvise",
    // Loading code into the kernel, or watching it.
    "init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load", "bpf", "seccomp",
    "perf_event_open", "lsm_get_self_attr", "lsm_set_self_attr", "lsm_list_modules",
    // Keyrings belong to a uid, not to a namespace.
    "add_key", "request_key", "keyctl",
    // The machine is not the session's: its power, log, swap, quotas, names, clock, terminals and ports.
    "reboot", "syslog", "swapon", "swapoff", "acct", "quotactl", "quotactl_fd", "sethostname", "setdomainname",
    "settimeofday", "stime", "clock_settime", "clock_settime64", "vhangup", "iopl", "ioperm",
    "pciconfig_iobase", "pciconfig_read", "pciconfig_write",
    // Nor is the placing of memory on its nodes, or the processor's keys for it.
    "mbind", "get_mempolicy", "set_mempolicy", "set_mempolicy_home_node", "migrate_pages", "move_pages",
    "pkey_alloc", "pkey_free", "pkey_mprotect",
    // Lets an exploit pause the kernel at a moment of its choice.
    "userfaultfd",
    // Its operations do not pass through this filter.
    "io_uring_setup", "io_uring_enter", "io_uring_register",
    // Obsolete, and so little looked after.
    "uselib", "ustat", "sysfs", "_sysctl", "bdflush", "nfsservctl", "create_module", "query_module",
    "get_kernel_syms", "vm86", "vm86old", "idle", "nice", "readdir", "oldstat", "oldfstat", "oldlstat", "olduname",
    "oldolduname", "signal", "sigaction", "sigpending", "sigsuspend", "sgetmask", "ssetmask",
    // Numbers that were set aside and never used.
    "afs_syscall", "break", "ftime", "getpmsg", "putpmsg", "gtty", "stty", "lock", "mpx", "prof", "profil",
    "security", "tuxcall", "ulimit", "vserver",
];

const NAMESPACE_FLAGS: libc::c_int = libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET;

/// `PER_LINUX32`, an old version for `uname`, and the fixed addresses that gdb and ThreadSanitizer ask for.
const HARMLESS_PERSONALITY: libc::c_int = 0x8 | libc::UNAME26 | libc::ADDR_NO_RANDOMIZE;
const PERSONALITY_QUERY: u32 = u32::MAX;

/// The kernel's ciphers, and the way to the hypervisor, which no network namespace closes.
const REFUSED_FAMILIES: [u32; 2] = [libc::AF_ALG as u32, libc::AF_VSOCK as u32];
const NETLINK: u32 = libc::AF_NETLINK as u32;
/// Root may configure a network that a user namespace owns, and nftables is where many kernel exploits have begun.
const NETFILTER: u32 = libc::NETLINK_NETFILTER as u32;
/// The operation of `socketcall` that makes a socket.
const MAKE_SOCKET: u32 = 1;

/// Requests that shut down, freeze, resize or repair a file system, or that swap or snapshot what is in it. Some
/// need no capability. Each is a type and its numbers.
#[rustfmt::skip]
const REFUSED_IOCTLS: &[(u8, &[RangeInclusive<u8>])] = &[
    // XFS: raw allocation; repair; handles, SWAPEXT and growing; reserves; injected errors, FIFREEZE, FITHAW and
    // FITRIM; the shutdown that other file systems share; exchanging ranges.
    (b'X', &[10..=11, 36..=37, 60..=60, 64..=64, 104..=112, 114..=114, 116..=123, 125..=125, 129..=131]),
    // ext4: growing and migrating; MOVE_EXT, RESIZE_FS and SWAP_BOOT; the journal and the superblock.
    (b'f', &[7..=9, 15..=17, 43..=46]),
    // Btrfs: all but what it shares with others, which is FICLONE, FICLONERANGE, reading the label and FIDEDUPERANGE.
    (0x94, &[0..=8, 10..=12, 14..=48, 50..=53, 55..=255]),
    // bcachefs and F2FS.
    (0xbc, &[0..=255]),
    (0xf5, &[0..=255]),
];

/// What becomes of each call of `abi`.
pub fn verdict(abi: &Abi) -> Verdict {
    let calls = abi.calls.iter().map(|&(name, number)| (number..=number, of_call(name, number)));
    Choice::of(Word::NUMBER, calls.chain([(X32_CALLS, REFUSED)]), MISSING)
}

fn of_call(name: &str, number: u32) -> Verdict {
    let refuse = |value| (value..=value, REFUSED);
    let without = |flags: libc::c_int| {
        Choice::of(Word::argument(0).masked(flags.cast_unsigned()), [(0..=0, Verdict::Allow)], REFUSED)
    };
    match name {
        _ if REFUSED_CALLS.contains(&name) => REFUSED,
        _ if TOO_NEW.contains(&number) => MISSING,
        // The flags of `clone3` lie behind a pointer, where BPF cannot look. The other is for the kernel's tracing.
        "clone3" | "uretprobe" => MISSING,
        "clone" => without(NAMESPACE_FLAGS),
        "personality" => {
            let query = (PERSONALITY_QUERY..=PERSONALITY_QUERY, Verdict::Allow);
            Choice::of(Word::argument(0), [query], without(!HARMLESS_PERSONALITY))
        }
        "socket" => {
            let netlink = Choice::of(Word::argument(2), [refuse(NETFILTER)], Verdict::Allow);
            let families = REFUSED_FAMILIES.map(refuse).into_iter().chain([(NETLINK..=NETLINK, netlink)]);
            Choice::of(Word::argument(0), families, Verdict::Allow)
        }
        // Here the family lies behind a pointer, so a 32-bit program gets a socket only from `socket`.
        "socketcall" => Choice::of(Word::argument(0), [refuse(MAKE_SOCKET)], Verdict::Allow),
        "ioctl" => {
            let requests = REFUSED_IOCTLS.iter().flat_map(|&(kind, numbers)| {
                let request = move |number: &u8| u32::from_be_bytes([0, 0, kind, *number]);
                numbers
                    .iter()
                    .map(move |numbers| (request(numbers.start())..=request(numbers.end()), REFUSED))
            });
            // The upper half holds the size of the argument, which differs between ABIs and versions.
            Choice::of(Word::argument(1).masked(0xffff), requests, Verdict::Allow)
        }
        _ => Verdict::Allow,
    }
}
