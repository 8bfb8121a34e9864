//! Sessions that go on under their released supervisors.

use std::path::PathBuf;

use isoexec_integration::{Gateway, Session, Value, eventually, json, merged, new_id};

use super::{EDITS, PROJECT, assert_all_can_be_purged, released_gateway, upgrade};
use crate::checkpoints::{assert_marked, mark};
use crate::cli::{json_of, ls};
use crate::fixtures::{
    AWAIT_GATE, STRANGER, assert_has, cli_output, interrupt, listed, open_gate, owned_by, persisted,
};
use crate::trees::{Calls, Place, layer, on_disk, workspace_with};

/// What [`EDITS`] and [`mark`] change in [`PROJECT`].
const CHANGES: [&str; 10] = [
    "added mark",
    "added moved",
    "added moved/one",
    "added moved/sub",
    "added moved/sub/two",
    "added new",
    "added new/file",
    "deleted dir",
    "deleted removed",
    "modified edited",
];

/// The account, the home and the variables, which a fork must keep.
const IDENTITY: &str = "id; whoami; echo ~; ls -A ~; env | sort";

/// A session that made [`EDITS`], was marked `then`, took a checkpoint, and was marked `now`.
struct OldSession {
    session: Session,
    workspace: PathBuf,
    checkpoint: String,
}

impl OldSession {
    fn begin(session: Session) -> Self {
        session.edit(EDITS);
        mark(&session, "then");
        let checkpoint = session.checkpoint();
        mark(&session, "now");
        Self { workspace: session.workspace(), session, checkpoint }
    }
}

/// One session of each kind: on disk, in memory, persisted, of another uid, and a fork that outlived its parent.
fn old_sessions(gateway: &Gateway) -> Vec<OldSession> {
    let over_project = |fields: Value| gateway.session_over(&workspace_with(gateway, PROJECT), fields);
    let in_memory = json!({"workspace": {"persist": false}});
    let mut sessions = Vec::from([on_disk(), in_memory.clone(), persisted()].map(over_project));

    let workspace = workspace_with(gateway, PROJECT);
    sessions.push(gateway.session_over(&workspace, merged(on_disk(), owned_by(STRANGER, &workspace))));

    let parent = over_project(in_memory);
    mark(&parent, "parent");
    sessions.push(parent.fork());
    parent.end();

    sessions.into_iter().map(OldSession::begin).collect()
}

/// Runs a test on each kind of session after the upgrade, and then purges all.
fn on_each_old_session(test: impl Fn(&Gateway, &OldSession)) {
    let mut gateway = released_gateway();
    let old_sessions = old_sessions(&gateway);
    let states: Vec<_> = old_sessions.iter().map(|old| old.session.state()).collect();
    let ids = listed(&gateway);

    upgrade(&mut gateway);

    assert_eq!(listed(&gateway), ids);
    for (old, state) in old_sessions.into_iter().zip(states) {
        println!("-- {state}");
        let session = gateway.attach(&old.session.id);
        // A later release may add fields.
        assert_has(&session.state(), state);
        test(&gateway, &OldSession { session, ..old });
    }
    assert_all_can_be_purged(gateway);
}

#[test]
#[ignore = "needs a released executable, so only `make test-upgrade` runs it"]
fn sessions_keep_their_state_run_and_move_files() {
    on_each_old_session(|_, OldSession { session, .. }| {
        assert_marked(session, "now");
        let run = session.run_with(
            json!({"code": "cat; echo $GIVEN >&2; exit 3", "stdin": "in", "envs": {"GIVEN": "err"}}),
        );
        assert_eq!((run.ending(), &*run.stdout, &*run.stderr), ((3, "exited"), "in", "err\n"));
        assert_eq!(session.download("/tmp/mark").expect(200).text(), "now\n");

        let content: Vec<u8> = (0..=u8::MAX).cycle().take(1 << 20).collect();
        session.upload("uploaded", &content).expect(200);
        session.post("/files/mv", json!([{"src": "uploaded", "dest": "sub/renamed"}])).expect(200);
        assert_eq!(session.sh("cp sub/renamed /tmp/copy; wc -c < /tmp/copy"), format!("{}\n", content.len()));
        assert!(session.download("/tmp/copy").expect(200).bytes == content);
        assert_eq!(session.get("/directories/list?path=sub").expect(200).json()[0]["size"], content.len());
        session.delete("/files?path=sub/renamed").expect(200);
        session.download("sub/renamed").expect_error(404, "FILE_NOT_FOUND");
    });
}

#[test]
#[ignore = "needs a released executable, so only `make test-upgrade` runs it"]
fn background_and_durable_runs_go_on_and_replay() {
    let mut gateway = released_gateway();
    let session = gateway.session();
    let finished = json!({"run_id": new_id(), "code": "echo finished >> count; echo replayed"});
    session.run_with(finished.clone()).success();
    let job = session.background(json!({"code": format!("echo before; {AWAIT_GATE}; echo after; exit 4")}));
    let running_id = new_id();
    let code = format!("echo running >> count; echo before; {AWAIT_GATE}; echo after");
    let running = json!({"run_id": running_id, "code": code});
    let last_seen = session.stream(running.clone()).until_output("before").id.unwrap();

    upgrade(&mut gateway);

    let session = gateway.attach(&session.id);
    assert_eq!(session.run_status(&job)["running"], true);
    let resumed = session.request("POST", "/run").header("Last-Event-ID", &last_seen.to_string());
    let resumed = resumed.json(&running).events();
    open_gate(&session);
    assert_eq!(resumed.finish().success(), "after\n");
    let replay = session.request("GET", &format!("/runs/{running_id}/events")).events();
    assert_eq!(replay.finish().success(), "before\nafter\n");
    assert_eq!(session.run_with(finished).success(), "replayed\n");
    assert_eq!(session.sh("cat count"), "finished\nrunning\n");

    assert_eq!(session.wait_for(&job)["exit_code"], 4);
    assert_eq!(session.logs(&job), "before\nafter\n");
    assert_eq!(cli_output(&gateway, &["logs", &session.id, &job]), "before\nafter\n");
    let later = session.background(json!({"code": "sleep 1000"}));
    interrupt(&session, &later, json!({})).expect(200);
    assert_eq!(session.wait_for(&later)["reason"], "interrupted");
    assert_all_can_be_purged(gateway);
}

#[test]
#[ignore = "needs a released executable, so only `make test-upgrade` runs it"]
fn sessions_fork_from_now_and_from_an_old_checkpoint() {
    on_each_old_session(|gateway, OldSession { session, workspace, checkpoint }| {
        let by_command = |options: &[&str]| {
            gateway.attach(cli_output(gateway, &[&["fork", &session.id], options].concat()).trim_end())
        };
        let identity = session.sh(IDENTITY);
        let forks = [
            (session.fork(), "now"),
            (session.forks(json!({"checkpoint_id": checkpoint})).remove(0), "then"),
            (by_command(&[]), "now"),
            (by_command(&["--checkpoint", checkpoint]), "then"),
        ];
        assert_marked(session, "now");
        session.end();

        for (fork, word) in &forks {
            assert_marked(fork, word);
            assert_eq!(fork.sh(IDENTITY), identity.replace("exported=now", &format!("exported={word}")));
            mark(fork, "fork");
            let grandchild = fork.fork();
            assert_marked(&grandchild, "fork");
            assert_eq!(grandchild.changes(), CHANGES);
            fork.rollback(None);
            assert_marked(fork, word);
        }
        let winner = forks[0].0.fork();
        let view = winner.tree();
        layer::applied(gateway, workspace, &winner.diff()).tree().assert_is(&view, "the diff");
        winner.commit(json!({}));
        workspace.tree().assert_is(&view, "the workspace");
        winner.assert_unchanged();
    });
}

#[test]
#[ignore = "needs a released executable, so only `make test-upgrade` runs it"]
fn sessions_roll_back_to_old_and_new_checkpoints() {
    on_each_old_session(|gateway, OldSession { session, checkpoint, .. }| {
        let newer = session.checkpoint();
        assert_eq!(session.checkpoints(), [checkpoint.as_str(), &newer]);
        session.rollback(Some(checkpoint));
        assert_marked(session, "then");
        cli_output(gateway, &["rollback", &session.id, &newer]);
        assert_marked(session, "now");
        session.delete(&format!("/checkpoints/{checkpoint}")).expect(200);
        assert_eq!(session.checkpoints(), [newer]);
        session.rollback(None);
        assert_eq!(session.sh("cat edited removed"), "editedremoved");
    });
}

#[test]
#[ignore = "needs a released executable, so only `make test-upgrade` runs it"]
fn sessions_list_changes_diff_and_commit() {
    on_each_old_session(|gateway, OldSession { session, workspace, .. }| {
        assert_eq!(session.changes(), CHANGES);
        let view = session.tree();
        layer::applied(gateway, workspace, &session.diff()).tree().assert_is(&view, "the diff");
        session.commit(json!({}));
        workspace.tree().assert_is(&view, "the workspace");
        assert_marked(session, "now");
        // The released supervisor tells changes against the original, whatever it has committed.
        assert_eq!(session.changes(), CHANGES);
        session.end();
        session.get("").expect_error(404, "SESSION_NOT_FOUND");
    });
}

#[test]
#[ignore = "needs a released executable, so only `make test-upgrade` runs it"]
fn a_default_commit_spares_the_host_s_edit() {
    on_each_old_session(|_, OldSession { session, workspace, .. }| {
        let fork = session.fork();
        workspace.edit("put edited theirs");
        for session in [session, &fork] {
            assert_eq!(session.post("/commit", json!({})).expect(409).json()["paths"], json!(["edited"]));
        }
        assert_eq!(workspace.edit("cat edited removed"), "theirsremoved");
    });
}

#[test]
#[ignore = "needs a released executable, so only `make test-upgrade` runs it"]
fn runs_are_served_as_before_and_new_fields_are_a_conflict() {
    on_each_old_session(|gateway, OldSession { session, .. }| {
        assert_eq!(session.run_with(json!({"code": "say", "timeout_seconds": 60.0})).success(), "now\n");
        let input = gateway.root().join("input");
        std::fs::write(&input, "piped").unwrap();
        let mut exec = gateway.command();
        exec.args(["exec", &session.id, "cat"]).stdin(std::fs::File::open(input).unwrap());
        assert_eq!(isoexec_integration::host::output(&mut exec), "piped");
        let fields = json!({"fresh": true, "user": "root", "stdin_open": true, "max_output_bytes": 0, "timeout_seconds": 0.5});
        for (name, value) in fields.as_object().unwrap() {
            let refused = session.post("/run", json!({"code": "say", name: value}));
            refused.expect_error_naming(409, "CONFLICT", "earlier release");
        }
        for route in ["/changes?since=fork", "/diff?since=fork", "/diff?format=patch"] {
            session.get(route).expect_error_naming(409, "CONFLICT", "earlier release");
        }
    });
}

#[test]
#[ignore = "needs a released executable, so only `make test-upgrade` runs it"]
fn the_command_line_sees_and_ends_sessions() {
    on_each_old_session(|gateway, OldSession { session, workspace, checkpoint }| {
        let supervisor = session.supervisor_pid();
        let row = ls(gateway).into_iter().find(|row| row["session_id"] == session.id).expect("a row");
        assert_has(&row, json!({"status": "active", "workspace": workspace, "supervisor_pid": supervisor}));
        let report = json_of(gateway.command().args(["inspect", &session.id]));
        assert_has(&report, json!({"status": "active", "supervisor_pid": supervisor}));
        assert!(cli_output(gateway, &["logs", &session.id]).contains(checkpoint));
        assert_eq!(cli_output(gateway, &["exec", &session.id, "--", "say"]), "now\n");
        assert!(cli_output(gateway, &["changes", &session.id]).contains("new/file"));

        cli_output(gateway, &["rm", &session.id]);
        eventually("the session is unknown", || session.get("").status == 404);
    });
}
