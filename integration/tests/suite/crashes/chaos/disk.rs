//! Sessions fill a small disk and its inodes, while bystanders work and check their results.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use isoexec_integration::{Gateway, eventually, host, json, new_id};

use super::setting;
use crate::disk::{FLOOD, LITTER, assert_stopped, on_small_disk};
use crate::fixtures::await_no_state;

const HOGS: u64 = 2;
const BYSTANDERS: u64 = 2;

fn hog(gateway: &Gateway, first: u64, rounds: u64) {
    let ways = [
        format!("{FLOOD} > log"),
        LITTER.into(),
        format!("exec 3>/tmp/log; rm /tmp/log; {FLOOD} >&3"),
        format!("cd /var/tmp; {LITTER}"),
        format!(
            "fallocate -l 1G all 2>&-; n=0; while fallocate -l 2M $((n += 1)) 2>&-; do :; done; {FLOOD} > log"
        ),
        format!("{FLOOD} > ~/log & wait"),
    ];
    for way in ways
        .iter()
        .cycle()
        .skip(usize::try_from(first).unwrap() % ways.len())
        .take(rounds.try_into().unwrap())
    {
        let session = gateway.session();
        assert_stopped(&session, way, "of the upper root");
        session.end();
        // The room that a session keeps until its layers are gone is not the next one's to answer for.
        let layers = gateway.reach(gateway.upper_root().join("layers"));
        eventually("its layers go", || {
            !host::entries(&layers).iter().any(|name| name.starts_with(&session.id))
        });
    }
}

fn stand_by(gateway: &Gateway, is_over: &AtomicBool) {
    let resident = gateway.session();
    for round in 0.. {
        let code = format!(
            "seq {round} 20000 | tee file /tmp/file ~/file | cmp - <(seq {round} 20000) && head -qn1 file /tmp/file ~/file"
        );
        let newcomer = gateway.session();
        for session in [&resident, &newcomer] {
            assert_eq!(session.sh(&code), format!("{round}\n").repeat(3));
            session.upload("sent", round.to_string()).expect(200);
        }
        newcomer.post("/checkpoints", json!({})).expect(201);
        let run = newcomer.run_with(json!({"code": "cat sent", "run_id": new_id()}));
        assert_eq!(run.success(), round.to_string());
        newcomer.end();
        if is_over.load(Ordering::Relaxed) {
            break;
        }
    }
    resident.end();
}

#[test]
fn those_who_fill_the_disk_are_stopped_and_no_one_else_notices() {
    let seed = setting("ISOEXEC_CHAOS_SEED", 1);
    let rounds = setting("ISOEXEC_CHAOS_STEPS", 120).div_ceil(40);
    let gateway = &on_small_disk().start();
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..BYSTANDERS {
            scope.spawn(|| stand_by(gateway, &is_over));
        }
        let hogs: Vec<_> = (0..HOGS)
            .map(|number| scope.spawn(move || hog(gateway, seed + number * rounds, rounds)))
            .collect();
        let ends: Vec<_> = hogs.into_iter().map(|hog| hog.join()).collect();
        is_over.store(true, Ordering::Relaxed);
        assert!(
            ends.iter().all(Result::is_ok),
            "a session that filled the disk was not stopped as it should be"
        );
    });
    await_no_state(gateway);
}
