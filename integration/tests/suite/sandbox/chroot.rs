//! Root may `chroot`, which leads neither out of the session nor past a mask.

use std::process::Command;

use isoexec_integration::{host, json};

use crate::fixtures::{STRANGER, assert_fails, with_media};

/// Leaves a new root by `..`, as far as that goes, and runs its arguments with the top as their root.
const CLIMB: &str =
    r#"perl -e 'chdir "/"; chroot "/usr" or die "$!\n"; chdir ".." for 1..64; chroot "."; exec @ARGV'"#;

#[test]
fn climbing_out_of_a_new_root_ends_at_the_sessions_own() {
    let gateway = with_media("mkdir hidden; touch hidden/secret shown").allow_writable().start();
    let look = "sh -c 'ls -A / /media /media/hidden /tmp; cat /proc/self/mountinfo; test -w /media || echo read-only'";
    // A new name under `/` makes `init` move to another root.
    let new_root = json!([{"source": gateway.workspace(), "dest": "/elsewhere"}]);
    for (mode, binds) in [("setpriv", json!([])), ("setpriv", new_root), ("userns", json!([]))] {
        let session =
            gateway.session_with(json!({"hide": ["/media/hidden"], "binds": binds, "uid_mode": mode}));
        let seen = session.sh(&format!("PATH=$PATH:/usr/sbin; chroot / {look}"));
        assert!(seen.contains("shown") && seen.contains("read-only") && !seen.contains("secret"), "{seen}");
        assert_eq!(session.sh(&format!("{CLIMB} {look}")), seen);
    }
    assert_fails(&gateway.session_with(json!({"uid": STRANGER})), CLIMB, "Operation not permitted");
}

#[test]
fn under_a_daemon_that_is_itself_in_a_chroot_root_may_not() {
    let gateway = with_media("mkdir jail; mount --rbind / jail").start();
    let mut command = Command::new("nsenter");
    command.arg(&gateway.namespace().prefix()[1]).args(["unshare", "--root=/media/jail", "--wd"]);
    command.arg(gateway.workspace()).arg(host::executable());
    command.args(["run", "--", &format!("{CLIMB} echo climbed 2>&1; true")]);
    command.envs(gateway.command().get_envs().filter_map(|(name, value)| Some((name, value?))));
    assert_eq!(host::output(&mut command), "Operation not permitted\n");
}
