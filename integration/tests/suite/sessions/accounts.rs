//! A session's account owes nothing to the creates before it, for which the spares were prepared.

use isoexec_integration::{Gateway, Value, json, merged};

use super::spares::await_ready_spare;
use crate::fixtures::{STRANGER, await_exit, with_media};

const USUAL_ID: u32 = 12_345;

/// All that shows of a session's account. `whoami` fails the run if the uid has no name.
const LOOK: &str = "set -e; whoami; id; cat /etc/passwd /etc/group; stat -c '%n %u:%g %a' ~; ls -A /run
    env | sort; cut -d' ' -f5 /proc/self/mountinfo | grep -E '^/(etc|run|media)' | sort";

fn gateway_with(spares: &str) -> Gateway {
    let builder = with_media("mkdir home; mkdir -m 777 work other").env("HOME", "/media/home");
    builder.env("PLAIN", "inherited").args(["--spares", spares]).start()
}

fn usual_body() -> Value {
    json!({"workspace": {"path": "/media/work"}, "uid": USUAL_ID, "gid": USUAL_ID})
}

/// Asserts that each change to the usual create gives the session that a gateway without spares gives.
fn assert_as_without_spares(changes: &[Value]) {
    let oracle = gateway_with("0");
    for change in changes {
        for workspace in ["/media/work", "/media/other"] {
            let gateway = gateway_with("1");
            for _ in 0..8 {
                await_ready_spare(&gateway);
                let session = gateway.create(usual_body());
                let supervisor = session.supervisor_pid();
                session.end();
                await_exit(&[supervisor]);
            }
            await_ready_spare(&gateway);

            let body =
                merged(merged(usual_body(), change.clone()), json!({"workspace": {"path": workspace}}));
            println!("-- {body}");
            let session = gateway.create(body.clone());
            let expected = oracle.create(body).sh(LOOK);
            assert_eq!(session.sh(LOOK), expected);
        }
    }
}

#[test]
fn the_usual_uid_keeps_its_name_in_a_session_that_differs_otherwise() {
    assert_as_without_spares(&[
        json!({"env_passthrough": {"mode": "allow"}}),
        json!({"env_passthrough": {"mode": "deny", "keys": ["PLAIN"]}}),
        json!({"profile": "balanced"}),
        json!({"share_net": false}),
    ]);
}

#[test]
fn another_uid_or_gid_finds_no_trace_of_the_usual_one() {
    assert_as_without_spares(&[
        json!({"uid": STRANGER, "gid": STRANGER}),
        json!({"uid": STRANGER}),
        json!({"gid": STRANGER}),
        json!({"uid": 0, "gid": 0}),
    ]);
}
