//! Creates beside a mount that never answers.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use isoexec_integration::{Gateway, eventually, json};

use crate::fixtures::{await_nothing_left, listed, with_media};

/// Holds a FUSE mount open in the gateway's namespace and reads no request. Dropping it fails those that wait.
struct Silent(Child);

impl Silent {
    fn mount(gateway: &Gateway, point: &str) -> Self {
        let script = format!(
            "exec 3<>/dev/fuse; mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0,allow_other silent {point}
             touch /media/mounted; read _"
        );
        let [program, namespace] = gateway.namespace().prefix();
        let holder =
            Command::new(program).args([&namespace, "sh", "-ec", &script]).stdin(Stdio::piped()).spawn();
        let holder = Self(holder.unwrap());
        eventually("the mount is made", || std::fs::remove_file(gateway.reach("/media/mounted")).is_ok());
        holder
    }
}

impl Drop for Silent {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "needs /dev/fuse, which the Pod stand-in lacks; `make test-suite` runs it"]
fn a_create_over_a_hung_mount_fails_and_leaves_nothing() {
    let gateway = with_media("mkdir -p project/remote").args(["--spares", "0"]).start();
    let _silent = Silent::mount(&gateway, "/media/project/remote");
    std::thread::scope(|scope| {
        for path in ["/media/project", "/media/project/remote", "/media/project/remote/below"] {
            let request = gateway.request("POST", "/session").json(&json!({"workspace": {"path": path}}));
            scope.spawn(|| request.send().expect_error_naming(503, "SERVICE_UNAVAILABLE", "mount"));
        }
    });
    await_nothing_left(&gateway);
}

#[test]
#[ignore = "needs /dev/fuse, which the Pod stand-in lacks; `make test-suite` runs it"]
fn a_hung_mount_holds_up_no_create_that_does_not_use_it() {
    let gateway = with_media("mkdir -p home/remote elsewhere project").env("HOME", "/media/home").start();
    let _silent = ["/media/home/remote", "/media/elsewhere"].map(|point| Silent::mount(&gateway, point));
    for mode in ["overlay", "overlay", "overlay", "rw"] {
        let session = gateway.session_over(Path::new("/media/project"), json!({"workspace": {"mode": mode}}));
        assert_eq!(session.sh("echo served"), "served\n");
        session.end();
    }
    assert_eq!(listed(&gateway), [""; 0]);
}
