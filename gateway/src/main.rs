//! The `isoexec` executable: one file, six roles.

use std::process::ExitCode;

fn main() -> ExitCode {
    // The roles that sessions are made by are told apart before anything else is set up.
    let mut arguments = std::env::args_os().skip(1);
    let role = arguments.next();
    let session = arguments.next().and_then(|id| id.to_str()?.parse().ok());
    match (role.as_ref().and_then(|role| role.to_str()), session) {
        // SAFETY: this process has opened no descriptor.
        (Some("supervise"), Some(id)) => unsafe { isoexec_supervisor::supervise(id) },
        // SAFETY: this process has opened no descriptor.
        (Some("init"), _) => unsafe { isoexec_supervisor::init() },
        // SAFETY: this process has opened no descriptor.
        (Some("zygote"), _) => unsafe { isoexec_supervisor::zygote::main() },
        (Some(isoexec::WORKER_ROLE), _) => isoexec::worker_main(),
        _ => isoexec::main(),
    }
}
