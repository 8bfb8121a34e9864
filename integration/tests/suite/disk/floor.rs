//! A disk that is smaller than the sessions' limits.

use isoexec_integration::{Gateway, Session, json, new_id};

use super::{FLOOD, LITTER, assert_stopped, limited_to, on_small_disk};
use crate::fixtures::{STRANGER, assert_fails, assert_shortage, try_create};
use crate::trees::Calls;

fn host_fills(gateway: &Gateway, script: &str) {
    gateway.namespace().sh(gateway.upper_root().join("ballast"), script);
}

#[track_caller]
fn assert_served(gateway: &Gateway, bystander: &Session) {
    assert_eq!(bystander.sh("head -c 1M /dev/zero > own; touch /tmp/{1..20}; wc -c < own"), "1048576\n");
    try_create(gateway).expect(201);
}

#[test]
fn sessions_that_fill_the_disk_are_stopped_and_leave_room() {
    let gateway = on_small_disk().start();
    let bystander = gateway.session();
    for code in [format!("{FLOOD} > log"), format!("{FLOOD} > /tmp/log"), format!("{FLOOD} > ~/log")] {
        assert_stopped(&gateway.session(), &code, "bytes of the upper root");
        assert_served(&gateway, &bystander);
    }
}

#[test]
fn one_long_write_is_held_against_its_session() {
    let gateway = on_small_disk().start();
    let code = "dd if=/dev/zero of=/tmp/large bs=90M count=1 status=none";
    assert_stopped(&gateway.session(), code, "bytes of the upper root");
}

#[test]
fn a_session_that_takes_only_inodes_is_stopped() {
    let gateway = on_small_disk().start();
    let bystander = gateway.session();
    assert_stopped(&gateway.session(), LITTER, "inodes of the upper root");
    assert_served(&gateway, &bystander);
}

#[test]
fn an_allocation_that_would_take_the_floor_is_refused_and_its_session_lives() {
    let gateway = on_small_disk().start();
    let bystander = gateway.session();
    for uid in [0, STRANGER] {
        let session = gateway.session_with(json!({"uid": uid}));
        for code in ["fallocate -l 90M ~/file", "touch /tmp/file; fallocate -n -l 1T /tmp/file"] {
            assert_fails(&session, code, "No space left");
        }
        // Another file system is not the disk, and a file that grows takes only the difference.
        session.sh("fallocate -l 90M /dev/shm/file; rm /dev/shm/file; cd /tmp");
        session.sh("fallocate -l 20M file && fallocate -l 24M file && fallocate -p -l 90M file");
        let together = "for n in {1..4}; do fallocate -l 22M $n 2>&- && echo granted & done; wait; rm {1..4}";
        assert_eq!(session.sh(together), "granted\n");
        assert_served(&gateway, &bystander);
    }
}

#[test]
fn what_a_stopped_session_allocated_and_never_wrote_is_given_back() {
    let gateway = on_small_disk().start();
    let (bystander, hog) = (gateway.session(), gateway.session_with(limited_to(8)));
    hog.sh("printf head > file; printf tail | dd of=file bs=1M seek=9 status=none");
    let content = hog.download("file").expect(200).text();
    // On Linux 6.1 a pause interrupts the call.
    assert_stopped(
        &hog,
        "for _ in {1..50}; do fallocate -n -l 28M file 2>&- && break; done",
        "over its limit",
    );
    assert_eq!(bystander.sh("head -c 24M /dev/zero > own; wc -c < own"), "25165824\n");
    hog.commit(json!({}));
    assert!(std::fs::read_to_string(gateway.reach(hog.workspace().join("file"))).unwrap() == content);
}

#[test]
fn a_session_that_holds_much_and_writes_little_outlives_a_host_that_fills_the_disk() {
    let gateway = on_small_disk().start();
    let session = gateway.session();
    session.sh("head -c 24M /dev/zero > large; touch file-{1..1000}");
    host_fills(&gateway, "fallocate -l 68M more; touch $(seq -f more-%g 2800)");
    assert_eq!(session.sh("head -c 1M /dev/zero > own; touch /tmp/{1..20}; echo served"), "served\n");
    session.sh("echo line >> large");
    host_fills(&gateway, "! cat /dev/zero > rest");
    assert_eq!(session.run("head -c 1M /dev/zero > other").ending(), (1, "exited"));
    assert_eq!(session.sh("echo alive"), "alive\n");
}

#[test]
fn beneath_the_floor_no_session_is_stopped_for_what_it_was_allowed_or_only_reads() {
    let gateway = on_small_disk().start();
    let (parent, uploader, writer) = (gateway.session(), gateway.session(), gateway.session());
    parent.sh("head -c 24M /dev/zero > large");
    let checkpoint = parent.checkpoint();
    host_fills(&gateway, "fallocate -l 9M more");
    let fork = parent.forks(json!({"checkpoint_id": checkpoint})).remove(0);
    fork.sh("exec 3<large; head -c 1M /dev/zero > small");

    uploader.upload("first", vec![0; 5 << 20]).expect(200);
    assert_shortage(&uploader.upload("second", vec![0; 5 << 20]), &["space"]);
    writer.sh("head -c 5M /dev/zero > own");
    // An upload has its session measured.
    writer.upload("sent", "").expect(200);
    host_fills(&gateway, "fallocate -l 30M yet-more");
    for session in [&fork, &uploader, &writer] {
        session.upload("sent", "line").expect(200);
        assert_eq!(session.sh("cat sent"), "line");
    }
}

#[test]
fn logs_and_uploads_stop_at_the_floor_and_their_session_lives() {
    let gateway = on_small_disk().start();
    let (bystander, session) = (gateway.session(), gateway.session());
    assert_shortage(&session.upload("large", vec![0; 48 << 20]), &["space"]);
    let runs = [(); 4].map(|()| session.background(json!({"code": "head -c 30M /dev/zero"})));
    let ends = runs.map(|run| session.wait_for(&run));
    assert!(ends.iter().all(|end| end["exit_code"] == 0), "{ends:?}");
    assert!(ends.iter().any(|end| end["log_truncated"] == true), "{ends:?}");
    assert_served(&gateway, &bystander);
    assert_eq!(session.sh("echo alive"), "alive\n");
}

#[test]
fn a_diff_too_large_to_copy_above_the_floor_is_sent_from_the_layers() {
    let gateway = on_small_disk().start();
    let session = gateway.session();
    session.sh("head -c 12M /dev/zero | tee a > b");
    let roomy = session.get("/diff").expect(200).bytes;
    host_fills(&gateway, "fallocate -l 4M more");
    assert!(session.get("/diff").expect(200).bytes == roomy);
    session.sh("sleep 1000 &");
    assert_shortage(&session.get("/diff"), &["space"]);
}

#[test]
fn notes_of_long_paths_stay_off_the_floor() {
    let gateway = on_small_disk().start();
    let (bystander, session) = (gateway.session(), gateway.session());
    host_fills(&gateway, "rm [0-9]*; fallocate -l 88M more");
    // Each control character takes six bytes in a note.
    session.run("d=$(printf '\\1%.0s' {1..250}); for _ in {1..14}; do mkdir $d; cd $d; done; touch {1..900}");
    assert_served(&gateway, &bystander);
}

#[test]
fn on_a_full_disk_a_durable_run_s_client_gets_all_its_output() {
    let expected: String = (1..=500_000).map(|number| format!("{number}\n")).collect();
    let durable = |session: &Session| session.run_with(json!({"code": "seq 500000", "run_id": new_id()}));
    for fill in [
        "! cat /dev/zero > rest",
        "! cat /dev/zero > rest; truncate -s -1M rest",
        "! touch $(seq -f x%g 5000) 2>&-",
    ] {
        let gateway = on_small_disk().start();
        let session = gateway.session();
        host_fills(&gateway, fill);
        assert!(durable(&session).success() == expected, "output was lost after `{fill}`");
    }
}
