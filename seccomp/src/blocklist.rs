//! What a session may not ask of the kernel, and why.
//!
//! `ptrace` and `process_vm_*` are absent on purpose: debuggers and sanitizers need them, and the PID
//! namespace already confines them to the session's own processes.

use syscalls::Sysno::{self, *};

use crate::program::Rule;

/// `open_tree_attr` (Linux 6.15) has this number on every architecture.
const OPEN_TREE_ATTR: u32 = 467;

#[rustfmt::skip]
const DENIED: &[Sysno] = &[
    // Changing the view of the file system, by the old calls or the new.
    mount, umount2, chroot, pivot_root,
    open_tree, move_mount, fsopen, fsconfig, fsmount, fspick, mount_setattr,
    // Entering or making namespaces, where capabilities come back.
    setns, unshare,
    // File handles reach files without a path, and so past every mask.
    name_to_handle_at, open_by_handle_at,
    // Leaks the order of kernel pointers.
    kcmp,
    // Loading code into the kernel.
    init_module, finit_module, delete_module, kexec_load, kexec_file_load, bpf, seccomp,
    // Keyrings belong to a uid, not to a namespace.
    add_key, request_key, keyctl,
    // The machine is not the session's.
    reboot, syslog, swapon, swapoff, acct,
    #[cfg(target_arch = "x86_64")] iopl,
    #[cfg(target_arch = "x86_64")] ioperm,
    // Lets an exploit pause the kernel at a moment of its choice.
    userfaultfd,
    // Its operations do not pass through this filter.
    io_uring_setup, io_uring_enter, io_uring_register,
];

const NAMESPACE_FLAGS: libc::c_int = libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET;

/// The default, a query, and the fixed addresses that gdb and ThreadSanitizer ask for.
const HARMLESS_PERSONALITIES: &[u32] = &[0, u32::MAX, libc::ADDR_NO_RANDOMIZE as u32];

pub fn rules() -> Vec<Rule> {
    let mut rules = vec![
        Rule::DenyFlags(clone, NAMESPACE_FLAGS as u32),
        // Its flags lie behind a pointer, where BPF cannot look. Told that it is missing, libc uses `clone`.
        Rule::Missing(clone3),
        Rule::DenyUnless(personality, HARMLESS_PERSONALITIES),
        Rule::DenyNumber(OPEN_TREE_ATTR),
    ];
    rules.extend(DENIED.iter().copied().map(Rule::Deny));
    rules
}
