//! The `isoexec` executable: one file, four roles.

use std::process::ExitCode;

fn main() -> ExitCode {
    // The two roles that every session starts are told apart before anything else is set up.
    let mut arguments = std::env::args_os().skip(1);
    let (role, argument) = (arguments.next(), arguments.next());
    let session = argument.as_ref().and_then(|id| id.to_str()?.parse().ok());
    match (role.as_ref().and_then(|role| role.to_str()), session) {
        (Some("supervise"), Some(id)) => isoexec_supervisor::supervise(id),
        (Some("init"), _) => isoexec_supervisor::init(),
        _ => isoexec::main(),
    }
}
