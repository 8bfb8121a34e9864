//! A session with many checkpoints holds little for each, and loses none.

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, Session, eventually, host, json};

use crate::fixtures::{await_nothing_left, without_spares};
use crate::trees::{Calls, layer_files_named};

/// Takes checkpoints that each have a file in the workspace, one in memory, and a variable.
fn take(session: &Session, steps: std::ops::Range<usize>) -> Vec<String> {
    let one = |step| {
        session.sh(&format!("step={step}; touch file-$step; echo $step >/dev/shm/step"));
        session.checkpoint()
    };
    steps.map(one).collect()
}

#[track_caller]
fn assert_at(session: &Session, step: usize) {
    assert_eq!(
        session.sh("echo $step $(</dev/shm/step) $(ls | wc -l)"),
        format!("{step} {step} {}\n", step + 1)
    );
}

/// Has the gateway look for layers that nothing holds, and waits until it has.
fn collect(gateway: &Gateway) {
    let victim = gateway.session();
    victim.sh("touch litter");
    process::signal(victim.supervisor_pid(), Signal::KILL);
    eventually("the collector has come", || layer_files_named(gateway, "litter") == 0);
    victim.end();
}

#[test]
fn more_checkpoints_take_no_more_descriptors_and_no_copy_of_the_state() {
    let gateway = without_spares().start();
    let session = gateway.session();
    let supervisor = session.supervisor_pid();
    let descriptors = || host::entries(format!("/proc/{supervisor}/fd")).len();
    let kilobytes = || -> u64 {
        process::status_field(supervisor, "RssAnon").unwrap().trim_end_matches(" kB").parse().unwrap()
    };
    session.sh("large=$(printf %300000s)");
    take(&session, 0..40);
    let (open, held) = (descriptors(), kilobytes());
    take(&session, 40..100);
    eventually("the descriptors are no more than they were", || descriptors() <= open + 10);
    eventually("the supervisor has grown by less than ten copies", || kilobytes() < held + 3000);
}

#[test]
fn old_checkpoints_outlast_the_collector_and_their_forks_and_go_with_their_last_user() {
    let gateway = without_spares().start();
    let session = gateway.session();
    let checkpoints = take(&session, 0..20);
    let fork_of = |step: usize| session.forks(json!({"checkpoint_id": checkpoints[step]})).remove(0);
    session.rollback(None);
    let passing = fork_of(1);
    let supervisor = passing.supervisor_pid();
    passing.end();
    crate::fixtures::await_exit(&[supervisor]);
    collect(&gateway);
    session.rollback(Some(&checkpoints[2]));
    assert_at(&session, 2);

    let heir = fork_of(1);
    session.end();
    eventually("what only the parent had is removed", || layer_files_named(&gateway, "file-2") == 0);
    assert_at(&heir, 1);
    heir.end();
    await_nothing_left(&gateway);
}

#[test]
fn old_checkpoints_go_with_a_supervisor_that_is_killed() {
    let gateway = without_spares().start();
    let session = gateway.session();
    take(&session, 0..20);
    process::signal(session.supervisor_pid(), Signal::KILL);
    session.end();
    await_nothing_left(&gateway);
}
