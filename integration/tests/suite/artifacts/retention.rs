//! How long an upper lasts, and who collects it.

use std::fs;

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{
    Gateway, Session, Value, eventually, host, json, merged, new_id, short_timeout, write_file,
};

use super::edited_session;
use crate::fixtures::{await_exit, persisted, without_spares};
use crate::trees::{Calls, Place, layer, layer_files_named, on_disk};

fn retained_for(seconds: u32) -> Value {
    json!({"workspace": {"persist": {"enabled": true, "retain_seconds": seconds}}})
}

fn assert_collected(gateway: &Gateway, session: &Session) {
    let session = gateway.attach(&session.id);
    eventually("the upper is removed", || layer_files_named(gateway, "added") == 0);
    for reply in [session.get("/changes"), session.get("/diff"), session.post("/commit", json!({}))] {
        reply.expect_error(404, "SESSION_NOT_FOUND");
    }
    let record = gateway.upper_root().join(format!("records/{}.json", session.id));
    eventually("the record is removed", || !record.exists());
}

fn kill_supervisor(pid: u32) {
    process::signal(pid, Signal::KILL);
    await_exit(&[pid]);
}

/// Ends the gateway and every supervisor and empties the runtime directory, as a reboot would.
fn lose_power(gateway: &mut Gateway) {
    gateway.kill();
    gateway.supervisors().into_iter().for_each(kill_supervisor);
    fs::remove_dir_all(gateway.runtime_dir()).unwrap();
}

#[test]
fn an_upper_that_is_not_persisted_goes_with_its_session() {
    let gateway = Gateway::start();
    let (session, _) = edited_session(&gateway, on_disk());
    assert_eq!(layer_files_named(&gateway, "added"), 1);
    session.end();
    assert_collected(&gateway, &session);
}

#[test]
fn a_persisted_upper_outlives_its_session_however_that_ended() {
    let endings: [fn(&mut Gateway, &Session); 4] = [
        |_, session| session.end(),
        |_, session| kill_supervisor(session.supervisor_pid()),
        |_, session| {
            process::signal(session.supervisor_pid(), Signal::TERM);
            eventually("the session is gone", || session.get("").status == 404);
        },
        |gateway, _| {
            lose_power(gateway);
            gateway.restart();
        },
    ];
    let mut gateway = without_spares().start();
    for (number, end) in endings.into_iter().enumerate() {
        println!("-- ending {number}");
        let (session, workspace) = edited_session(&gateway, persisted());
        session.sh("mv dir moved");
        let (view, changes) = (session.tree(), session.changes());
        end(&mut gateway, &session);
        let session = gateway.attach(&session.id);
        assert_eq!(session.changes(), changes);
        layer::applied(&gateway, &workspace, &session.diff()).tree().assert_is(&view, "the diff");
        session.commit(json!({}));
        workspace.tree().assert_is(&view, "the workspace");
    }
}

#[test]
fn an_idle_session_leaves_its_persisted_upper() {
    let gateway = Gateway::start();
    let fields = merged(persisted(), json!({"idle_timeout_seconds": short_timeout()}));
    let session = gateway.session_with(fields);
    session.sh("touch file");
    eventually("the session expires", || session.get("").status == 404);
    assert_eq!(session.changes(), ["added file"]);
}

#[test]
fn a_retained_upper_serves_artifacts_and_nothing_else() {
    let gateway = Gateway::start();
    let (session, _) = edited_session(&gateway, persisted());
    session.end();
    let archive = session.diff();
    let run = session.post("/run", json!({"code": "true"}));
    for reply in
        [session.get(""), run, session.download("edited"), session.apply(&archive), session.delete("")]
    {
        reply.expect_error(404, "SESSION_NOT_FOUND");
    }
    assert_eq!(gateway.get("/sessions").json()["sessions"], json!([]));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(layer::file_names(&session.diff()), layer::file_names(&archive)));
        }
    });
}

#[test]
fn purge_drops_the_upper_of_a_live_or_a_deleted_session() {
    let gateway = Gateway::start();
    for deleted in [false, true] {
        let (session, _) = edited_session(&gateway, persisted());
        if deleted {
            session.end();
        }
        session.delete("?purge=true").expect(200);
        session.get("/diff").expect(404);
        assert_collected(&gateway, &session);
        session.delete("?purge=true").expect(404);
    }
}

#[test]
fn the_upper_of_an_owned_workspace_that_is_gone_still_diffs_and_goes() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    let fields = merged(persisted(), json!({"workspace": {"own": true}, "uid": 1234, "gid": 1234}));
    let session = gateway.session_over(&workspace, fields);
    session.sh("touch added");
    session.end();
    fs::remove_dir(workspace).unwrap();
    assert_eq!(layer::file_names(&session.diff()), ["added"]);
    session.delete("?purge=true").expect(200);
    assert_collected(&gateway, &session);
}

#[test]
fn a_fork_that_the_gateway_never_saw_expires_too() {
    let gateway = Gateway::start();
    let (parent, _) = edited_session(&gateway, retained_for(1));
    let fork = gateway.attach(host::output(gateway.command().args(["fork", &parent.id])).trim_end());
    host::output(gateway.command().args(["kill", &fork.id]));
    parent.end();
    assert_collected(&gateway, &fork);
}

#[test]
fn a_gateway_that_shares_the_upper_root_sees_a_session_only_once_it_is_retained() {
    let owner = Gateway::start();
    let other = Gateway::builder().arg("--isolation-upper-root").arg(owner.upper_root()).start();
    let (session, _) = edited_session(&owner, persisted());
    let foreign = other.attach(&session.id);
    assert_eq!(host::output(other.command().args(["ls", "--json"])).trim_end(), "[]");
    assert_eq!(other.cli(["rm", &session.id]).status.code(), Some(1));
    foreign.delete("?purge=true").expect(404);
    let changes = session.changes();
    session.end();
    assert_eq!(foreign.changes(), changes);
}

#[test]
fn retention_starts_when_the_session_ends() {
    let gateway = Gateway::start();
    let survivor = gateway.session_with(retained_for(1));
    survivor.sh("touch file");
    let (session, _) = edited_session(&gateway, retained_for(1));
    session.end();
    assert_collected(&gateway, &session);
    assert_eq!(survivor.changes(), ["added file"]);
}

#[test]
fn retention_ends_across_a_restart() {
    let mut gateway = Gateway::start();
    let (session, _) = edited_session(&gateway, retained_for(1));
    session.end();
    gateway.restart();
    assert_collected(&gateway, &session);
}

#[test]
fn start_up_collects_orphans_and_nothing_that_is_not_ours() {
    let mut gateway = without_spares().start();
    let (orphan, _) = edited_session(&gateway, on_disk());
    let outside = gateway.directory("outside");
    orphan.sh(&format!("ln -s {} link", outside.display()));
    lose_power(&mut gateway);

    let of_another_daemon = format!("{}/upper/file", new_id());
    let names = ["notes", "lost+found/1", "layers/notes", "layers/backup.1/file", "records/notes.json"];
    let names = names.into_iter().chain(["commits/notes", &of_another_daemon, "../outside/file"]);
    let foreign: Vec<_> = names.map(|name| gateway.upper_root().join(name)).collect();
    foreign.iter().for_each(|path| write_file(path, "foreign"));
    std::os::unix::fs::symlink(&outside, gateway.upper_root().join(format!("layers/{}.0", new_id())))
        .unwrap();

    gateway.restart();
    assert_collected(&gateway, &orphan);
    let (expiring, _) = edited_session(&gateway, retained_for(1));
    expiring.end();
    assert_collected(&gateway, &expiring);
    for path in foreign {
        assert_eq!(fs::read_to_string(&path).ok().as_deref(), Some("foreign"), "{path:?}");
    }
}

#[test]
fn a_size_beyond_the_operator_s_limit_is_refused() {
    let gateway = Gateway::builder().args(["--isolation-upper-max-bytes", "4MiB"]).start();
    let persist = json!({"enabled": true, "max_size_bytes": 5 << 20});
    let reply =
        gateway.post("/session", json!({"workspace": {"path": gateway.workspace(), "persist": persist}}));
    reply.expect_error_naming(400, "INVALID_REQUEST_BODY", "max_size_bytes");
}
