//! The size limit of an upper.

use isoexec_integration::{Gateway, Session, json, merged};

use crate::fixtures::{await_death, limited_to_2_mib};
use crate::trees::{Calls, Place, layer_files_named, overwrite, workspace_with};

const OUTGROW: &str = "head -c 6M /dev/zero > large";

fn await_limit(session: &Session) {
    assert_eq!(await_death(session)["reason"], "upper_limit");
}

#[test]
fn a_session_over_its_limit_is_killed_and_its_upper_retained() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    let [session, neighbour] = [(); 2].map(|()| gateway.session_over(&workspace, limited_to_2_mib()));
    let run = session.run(&format!("echo evidence > log; {OUTGROW}; sleep 1000"));
    assert_eq!(run.ending(), (137, "upper_limit"));
    await_limit(&session);
    assert_eq!(session.run("true").reason, "session_ended");
    session.upload("more", "x").expect_error(409, "SESSION_DEAD");
    assert_eq!(neighbour.sh("head -c 1M /dev/zero > own; ls"), "own\n");

    assert_eq!(session.changes(), ["added large", "added log"]);
    session.end();
    session.commit(json!({"paths": ["log"]}));
    assert_eq!(workspace.edit("cat *"), "evidence\n");
}

#[test]
fn the_operator_s_limit_holds_on_disk_and_in_memory() {
    let gateway = Gateway::builder().args(["--isolation-upper-max-bytes", "2MiB"]).start();
    for persist in [true, false] {
        let session = gateway.session_with(json!({"workspace": {"persist": persist}}));
        assert_eq!(session.run(&format!("{OUTGROW}; sleep 1000")).reason, "upper_limit");
        await_limit(&session);
    }
}

#[test]
fn the_limit_catches_a_short_run_and_a_process_left_behind() {
    let gateway = Gateway::start();
    let short = gateway.session_with(limited_to_2_mib());
    short.run(OUTGROW);
    let left_behind = gateway.session_with(limited_to_2_mib());
    // On a slow machine the job is caught before its run has ended, so the run may fail.
    left_behind.run(&format!("(sleep 1; {OUTGROW}) &"));
    await_limit(&short);
    await_limit(&left_behind);
}

#[test]
fn the_workspace_holes_and_second_names_do_not_count() {
    let gateway = Gateway::start();
    let session = gateway.session_over(&workspace_with(&gateway, OUTGROW), limited_to_2_mib());
    session.edit("truncate -s 1G holes; head -c 1M /dev/zero > one; ln one two; ln one three; cksum large");
    // An upload is checked against what the upper holds.
    session.upload("fits", vec![0; 600_000]).expect(200);
    session.upload("too-much", vec![0; 600_000]).expect_error(413, "TOO_LARGE");
    assert_eq!(session.state()["status"], "active");
}

#[test]
fn committing_a_renamed_directory_never_takes_a_session_over_its_limit() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, "mkdir large; head -c 6M /dev/zero > large/payload");
    let session = gateway.session_over(&workspace, limited_to_2_mib());
    session.edit("mv large moved; put both ours");
    workspace.edit("put both theirs");
    session.post("/commit", json!({"strategy": "fail-on-conflict", "reset_upper_after": true})).expect(409);
    for options in [json!({}), json!({"paths": ["both"], "reset_upper_after": true})] {
        session.post("/commit", merged(overwrite(), options)).expect_error_naming(
            413,
            "TOO_LARGE",
            "reset_upper_after",
        );
    }
    assert_eq!(layer_files_named(&gateway, "payload"), 0);
    session.commit(json!({"strategy": "overwrite", "reset_upper_after": true}));
    let look = "cat both; echo *; wc -c < moved/payload";
    assert_eq!([session.edit(look), workspace.edit(look)], ["oursboth moved\n6291456\n"; 2]);
}

#[test]
fn a_full_directory_in_memory_is_enospc_and_the_session_lives() {
    let gateway = Gateway::builder().args(["--isolation-upper-max-bytes", "2MiB"]).start();
    let session = gateway.session();
    let run = session.run(&format!("(cd /dev/shm; LC_ALL=C {OUTGROW})"));
    assert!(run.exit_code == 1 && run.stderr.contains("No space left"), "{run:?}");
    assert_eq!(session.sh("rm /dev/shm/large; echo alive"), "alive\n");
}
