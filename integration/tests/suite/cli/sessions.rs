//! Seeing and ending sessions: `ls`, `inspect`, `logs`, `exec`, `kill` and `rm`.

use std::collections::HashSet;

use isoexec_integration::{Gateway, eventually, host, json, process, text};

use super::{Orphan, assert_fails, json_of, ls, outcome};
use crate::fixtures::{await_exit, await_no_state, await_process, listed, processes_of, without_spares};

#[test]
fn ls_and_ps_show_a_session_and_its_supervisor() {
    let orphan = Orphan::after("true");
    let [entry] = &ls(&orphan.gateway)[..] else { panic!("expected one session") };
    assert_eq!((text(&entry["session_id"]), text(&entry["status"])), (&*orphan.id, "active"));
    assert_eq!(entry["workspace"], json!(orphan.workspace));
    let supervisor = serde_json::from_value(entry["supervisor_pid"].clone()).unwrap();
    let line = process::command_line(supervisor);
    assert!(line.contains(&format!("isoexec supervise {}", orphan.id)), "{line}");

    let mut by_flag = orphan.gateway.command();
    by_flag.env_remove("ISOEXEC_RUNTIME_DIR").args(["ls", "--runtime-dir"]).arg(orphan.gateway.runtime_dir());
    let table = host::output(&mut by_flag);
    let row = table.lines().nth(1).unwrap_or_default();
    assert!(
        [&orphan.id[..8], "idle", text(&entry["workspace"])].iter().all(|cell| row.contains(cell)),
        "{table}"
    );
}

#[test]
fn ls_shows_neither_spares_nor_control_characters() {
    let gateway = Gateway::builder().args(["--spares", "2"]).start();
    eventually("the spares are ready", || gateway.supervisors().len() == 2);
    assert!(ls(&gateway).is_empty());

    let session = gateway.session_over(&gateway.directory("red\x1b[31m"), json!({}));
    session.sh("touch $'file\\e[31m'; (exec -a $'job\\e[31m' sleep 1000) &");
    await_process(&session, "job\x1b[31m 1000");
    for (args, name) in
        [(&["ls"][..], "red"), (&["inspect", &session.id], "job"), (&["changes", &session.id], "file")]
    {
        let table = host::output(gateway.command().args(args));
        assert!(table.contains(&format!(r"{name}\u{{1b}}[31m")) && !table.contains('\x1b'), "{table:?}");
    }
}

#[test]
fn inspect_shows_what_a_busy_session_is_doing() {
    let gateway = Gateway::start();
    let session = gateway.session_with(json!({"idle_timeout_seconds": 777}));
    session.sh("head -c 1M /dev/zero > large");
    let mut running = session.stream(json!({"code": "echo up; sleep 1234"}));
    running.until_output("up");
    let mut queued = session.stream(json!({"code": "true"}));
    let queued_id = queued.run_id();
    let inspect = || json_of(gateway.command().args(["inspect", &session.id]));

    eventually("the process shows", || inspect()["processes"].to_string().contains("1234"));
    let report = inspect();
    assert_eq!(report["supervisor_pid"], session.supervisor_pid());
    assert!(report["spec"].to_string().contains(session.workspace().to_str().unwrap()), "{report}");
    assert!(report["queue"].to_string().contains(&queued_id), "{report}");
    assert!(report["upper_bytes"].as_u64().unwrap() >= 1 << 20, "{report}");
    assert!(report["idle_seconds"].is_number() && report["usage"].is_object(), "{report}");
    assert!(host::output(gateway.command().args(["inspect", &session.id])).contains("sleep 1234"));
}

#[test]
fn logs_gives_the_events_or_a_background_runs_output() {
    let mut gateway = without_spares().start();
    let session = gateway.session();
    let run = session.background(json!({"code": "echo out; echo err >&2"}));
    session.wait_for(&run);
    gateway.kill();

    assert!(host::output(gateway.command().args(["logs", &session.id])).contains(&run));
    assert_eq!(host::output(gateway.command().args(["logs", &session.id, &run])), "out\nerr\n");
    let unknown = isoexec_integration::new_id();
    assert_fails(gateway.command().args(["logs", &session.id, &unknown]), &unknown);
}

#[test]
fn exec_shares_the_sessions_shell() {
    let orphan = Orphan::after("KEPT=yes");
    let found =
        outcome(&mut orphan.command("exec", &["--", "echo $KEPT; NEXT=too; echo warning >&2; exit 5"]));
    assert_eq!(found, (Some(5), "yes\n".into(), "warning\n".into()));
    assert_eq!(orphan.sh("echo $NEXT"), "too\n");
    assert_eq!(orphan.ok("exec", &["--", "echo", "$KEPT", "a  b"]), "$KEPT a  b\n");
    assert_eq!(orphan.ok("exec", &["--fresh", "--", "echo ${KEPT-unseen}"]), "unseen\n");
    assert_eq!(orphan.ok("exec", &["--user", "nobody", "id", "-un"]), "nobody\n");
}

#[test]
fn kill_retains_a_persisted_upper_and_rm_drops_it() {
    let orphan = Orphan::after("touch new; sleep 1000 &");
    let supervisor = orphan.gateway.supervisors()[0];
    let processes = [vec![supervisor], process::descendants(supervisor)].concat();

    orphan.ok("kill", &[]);
    await_exit(&processes);
    assert_eq!(ls(&orphan.gateway)[0]["status"], "retained");
    assert!(orphan.ok("changes", &[]).contains("new"));
    assert_fails(&mut orphan.command("exec", &["--", "true"]), &orphan.id);

    orphan.ok("rm", &[]);
    assert!(ls(&orphan.gateway).is_empty());
    await_no_state(&orphan.gateway);
}

#[test]
fn a_running_gateway_notices_kill_and_rm() {
    let gateway = without_spares().start();
    for subcommand in ["kill", "rm"] {
        let session = gateway.session();
        let processes = processes_of(&session);
        host::output(gateway.command().args([subcommand, &session.id]));
        await_exit(&processes);
        eventually("the session is unknown", || session.get("").status == 404);
    }
    assert!(listed(&gateway).is_empty());
    await_no_state(&gateway);
}

#[test]
fn a_unique_prefix_is_enough_and_no_other_ends_anything() {
    let gateway = without_spares().start();
    let mut initials = HashSet::new();
    let mut sessions = std::iter::repeat_with(|| gateway.session());
    let twin = sessions.find(|session| !initials.insert(session.id[..1].to_owned())).unwrap();
    twin.sh("NAME=twin");

    assert_eq!(host::output(gateway.command().args(["exec", &twin.id[..8], "--", "echo $NAME"])), "twin\n");
    assert_fails(gateway.command().args(["kill", &twin.id[..1]]), &twin.id[..1]);
    for subcommand in
        ["inspect", "logs", "kill", "rm", "changes", "diff", "commit", "checkpoint", "rollback", "fork"]
    {
        assert_fails(gateway.command().args([subcommand, "no-such-id"]), "no-such-id");
    }
    assert_eq!(listed(&gateway).len(), initials.len() + 1);
}

#[test]
fn an_empty_id_matches_nothing() {
    let orphan = Orphan::after("true");
    assert!(!orphan.gateway.cli(["rm", ""]).status.success());
    assert_eq!(orphan.sh("echo alive"), "alive\n");
}

#[test]
fn outputs_that_go_to_one_place_keep_their_order() {
    let orphan = Orphan::after("true");
    let code = "for n in {1..200}; do echo $n >&$((n % 2 + 1)); done";
    let mut run = orphan.gateway.command();
    run.args(["run", "-w"]).arg(&orphan.workspace).args(["--", code]);
    for mut command in [run, orphan.command("exec", &["--", code])] {
        let path = orphan.gateway.root().join("both");
        let both = std::fs::File::create(&path).unwrap();
        assert!(command.stdout(both.try_clone().unwrap()).stderr(both).status().unwrap().success());
        assert_eq!(crate::fixtures::read(path), (1..=200).map(|n| format!("{n}\n")).collect::<String>());
    }
}
