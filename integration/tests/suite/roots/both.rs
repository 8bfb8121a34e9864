//! What holds for every writable root.

use std::path::Path;

use isoexec_integration::{Gateway, Image, Session, Value, json, merged};

use super::container_root;
use crate::checkpoints::{assert_marked, mark};
use crate::fixtures::{
    assert_fails, await_death, await_nothing_left, limited_to_2_mib, persisted, processes_of, without_spares,
};
use crate::trees::{Calls, layer};

/// Runs a test with the create fields of an image, and then of the container's root.
fn on_each_root(test: impl Fn(&Gateway, Value)) {
    let gateway = without_spares().start();
    let image = Image::busybox()
        .with_bash()
        .layer("mkdir -p var/tmp run opt etc bin; cp /usr/bin/printenv bin; echo old > etc/issue");
    gateway.import("test", image.archive());
    for fields in [merged(container_root(), json!({"image": "test"})), container_root()] {
        println!("-- {fields}");
        test(&gateway, fields);
    }
}

fn members(session: &Session) -> Vec<String> {
    layer::members(&session.diff()).iter().map(|member| member.path.display().to_string()).collect()
}

#[test]
fn the_whole_root_takes_writes_that_no_one_else_sees() {
    on_each_root(|gateway, fields| {
        let [session, other] = [(); 2].map(|()| gateway.create(fields.clone()));
        assert_eq!(session.created["warnings"], json!([]));
        session.assert_unchanged();
        assert_eq!(session.sh("mkdir /isoexec-app; echo new > /isoexec-app/file; rm /etc/issue; pwd"), "/\n");
        assert_eq!(other.sh("ls -d /isoexec-app /etc/issue 2>/dev/null; :"), "/etc/issue\n");
        assert!(!Path::new("/isoexec-app").exists());
        assert_eq!(session.changes(), ["added isoexec-app", "added isoexec-app/file", "deleted etc/issue"]);
        assert_eq!(members(&session), ["etc", "etc/.wh.issue", "isoexec-app", "isoexec-app/file"]);
        session.post("/commit", json!({})).expect_error_naming(400, "INVALID_REQUEST_BODY", "diff");
        other.apply(&session.diff()).expect(200);
        assert_eq!(other.changes(), session.changes());
    });
}

#[test]
fn temporary_directories_and_the_home_are_parts_of_it() {
    on_each_root(|gateway, fields| {
        let session = gateway.create(fields);
        let moved = "echo x > /tmp/f; first=$(stat -c %i /tmp/f); mv /tmp/f /var/tmp/f; mv /var/tmp/f /run/f; mv /run/f /opt/f
            [ $(stat -c %i /opt/f) = $first ] && stat -c %d / /tmp /var/tmp /run | uniq | wc -l";
        assert_eq!(session.sh(moved), "1\n");
        assert_eq!(session.changes(), ["added opt/f"]);
    });
}

#[test]
fn checkpoints_and_forks_cover_all_of_it() {
    on_each_root(|gateway, fields| {
        let session = gateway.create(fields);
        mark(&session, "first");
        let processes = processes_of(&session);
        let first = session.checkpoint();
        assert_eq!(processes_of(&session), processes, "the shell lives through a checkpoint");
        mark(&session, "second");
        session.sh("sleep 1000 &");
        let (of_now, of_first) = (session.fork(), session.forks(json!({"checkpoint_id": first})).remove(0));
        mark(&session, "third");
        session.rollback(Some(&first));
        for (session, word) in [(&session, "first"), (&of_now, "second"), (&of_first, "first")] {
            assert_marked(session, word);
            assert_eq!(
                session.sh("echo x > /dev/shm/x; cat /dev/shm/x /dev/null /proc/1/comm"),
                "x\nisoexec-init\n"
            );
        }
        assert_eq!(of_first.changes(), session.changes());
        session.rollback(None);
        assert_marked(&session, "");
        session.assert_unchanged();
        [session, of_now, of_first].iter().for_each(Session::end);
        await_nothing_left(gateway);
    });
}

#[test]
fn a_shell_cannot_reach_a_checkpoint_through_its_own_executable() {
    on_each_root(|gateway, fields| {
        let session = gateway.create(fields);
        let mode = session.sh("touch /written; stat -Lc %a /proc/$$/exe");
        let checkpoint = session.checkpoint();
        assert_fails(&session, "chmod 4777 /proc/$$/exe", "Read-only");
        session.rollback(Some(&checkpoint));
        assert_eq!(session.sh("stat -Lc %a /proc/$$/exe"), mode);
    });
}

#[test]
fn the_files_about_its_network_are_its_own_and_never_changes() {
    on_each_root(|gateway, fields| {
        let session = gateway.create(fields);
        let resolver = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        assert_eq!(session.sh("cat /etc/resolv.conf"), resolver);
        assert_eq!(
            session.sh("cat /etc/hostname; hostname; head -1 /etc/hosts"),
            "sandbox\nsandbox\n127.0.1.1\tsandbox\n"
        );
        session.sh("echo 10.0.0.1 db >> /etc/hosts; sed -i s/sandbox/other/ /etc/hostname");
        session.assert_unchanged();
        assert_eq!(session.fork().sh("tail -1 /etc/hosts"), "10.0.0.1 db\n");
    });
}

#[test]
fn its_changes_outlive_a_persisted_session_and_are_held_to_a_limit() {
    on_each_root(|gateway, fields| {
        let session =
            gateway.create(merged(fields.clone(), merged(persisted(), json!({"envs": {"KEY": "hunter2"}}))));
        session.sh("echo new > /opt/file; rm /etc/issue");
        session.end();
        assert_eq!(session.changes(), ["added opt/file", "deleted etc/issue"]);
        let record = crate::fixtures::read(gateway.upper_root().join(format!("records/{}.json", session.id)));
        assert!(!record.contains("hunter2"), "{record}");

        let session = gateway.create(merged(fields, limited_to_2_mib()));
        session.run("head -c 3000000 /dev/zero > /tmp/large");
        assert_eq!(await_death(&session)["reason"], "upper_limit");
    });
}

#[test]
fn what_was_made_for_a_session_is_no_change_in_its_fork() {
    on_each_root(|gateway, fields| {
        for cwd in ["/isoexec-app/inner", "/var/tmp/isoexec/inner", "/run/lock"] {
            let session = gateway.create(merged(fields.clone(), json!({"cwd": cwd})));
            let times = "stat -c %Y /etc/hosts ..";
            let before = session.sh(&format!("echo > file; {times}"));
            let fork = session.fork();
            assert_eq!(fork.sh(times), before);
            assert_eq!(fork.changes(), [format!("added {}/file", &cwd[1..])]);
        }
    });
}

#[test]
fn every_fork_of_a_burst_has_a_working_shell() {
    on_each_root(|gateway, fields| {
        let session = gateway.create(fields);
        session.sh("echo written > /file");
        for fork in session.forks(json!({"count": 40})) {
            assert_eq!(fork.sh("cat /file"), "written\n");
            fork.end();
        }
    });
}
