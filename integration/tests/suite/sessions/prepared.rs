//! A spare that has mounted a workspace beforehand must give the session that any other would.

use std::path::PathBuf;

use isoexec_integration::{Gateway, Session, Value, eventually, host, json, merged, process};

use crate::fixtures::{STRANGER, persisted, read, with_media};

/// All that could tell one session from another, but for its id and the moment.
const LOOK: &str =
    "echo $$ $PWD ${OLDPWD-}; id -u; stat -c '%a %u %y' .; ls ..; find . -type f | sort | xargs -r tail -vn+1
    find /tmp /var/tmp /run /dev/shm /media -printf '%p %y\n' | sort
    cut -d' ' -f5,6 /proc/self/mountinfo | sort; touch written; echo $?";

/// In the image, beneath the private `/tmp`, and in the private home.
const PLACES: [&str; 3] = ["/media/work", "work", "/media/home/work"];

struct Fixture {
    gateway: Gateway,
    /// Holds `task`, which the spare expects, and `other`.
    parent: PathBuf,
}

impl Fixture {
    fn expecting_task(place: &str) -> Self {
        Self::expecting(place, ":", json!({}))
    }

    /// After `setup`, asks for `task` until every spare has mounted it.
    fn expecting(place: &str, setup: &str, fields: Value) -> Self {
        let builder = with_media("mkdir home").env("HOME", "/media/home").args(["--spares", "1"]);
        let parent = builder.root().join(place);
        let builder = builder.mounts(&format!(
            "mkdir -p {parent:?}; cd {parent:?}; mkdir task other; echo old > task/file; touch task/doomed other/own; {setup}"
        ));
        let fixture = Self { gateway: builder.start(), parent };
        for _ in 0..2 {
            // A create that found no spare ready would make the pool grow.
            eventually("a spare listens", || {
                !host::entries(fixture.gateway.runtime_dir().join("sessions")).is_empty()
            });
            fixture.create("task", fields.clone()).end();
        }
        let has_mounted = |&spare: &u32| {
            let mounts = |pid| std::fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
            process::descendants(spare).into_iter().any(|pid| mounts(pid).contains("work/task "))
        };
        eventually("every spare is ready with the workspace", || {
            let spares = fixture.gateway.supervisors();
            let listening = host::entries(fixture.gateway.runtime_dir().join("sessions")).len();
            listening > 0 && listening == spares.len() && spares.iter().all(has_mounted)
        });
        fixture
    }

    fn sh(&self, script: &str) {
        self.gateway.namespace().sh(&self.parent, script);
    }

    fn create(&self, name: &str, fields: Value) -> Session {
        self.gateway.session_over(&self.parent.join(name), fields)
    }

    /// After `change`, asks the spare for `name`, and compares with a session that mounts it itself.
    #[track_caller]
    fn assert_as_usual(self, change: &str, name: &str, fields: Value) {
        self.sh(change);
        let spares = self.gateway.supervisors();
        let prepared = self.create(name, fields.clone());
        assert!(spares.contains(&prepared.supervisor_pid()), "no spare served after `{change}`");
        // An upper that is retained is never mounted beforehand.
        let plain = self.create(name, merged(persisted(), fields));
        assert_eq!(prepared.created["warnings"], plain.created["warnings"]);
        assert_eq!(prepared.sh(LOOK), plain.sh(LOOK), "in {:?} after `{change}`", self.parent);
        assert_eq!(prepared.changes(), plain.changes());
    }
}

#[test]
fn it_shows_the_workspace_as_it_is_at_create() {
    for place in PLACES {
        for change in [
            "cd task; rm doomed; echo new > next; mv next file; mkdir sub; touch sub/added",
            "chmod 700 task; chown 7 task",
            "rm -r task; mkdir task; echo anew > task/file",
            "mv task aside; mv other task",
            "mv task aside; ln -s other task",
            "cd ..; mv work aside; mkdir work; mv aside/task work; touch work/neighbour",
        ] {
            Fixture::expecting_task(place).assert_as_usual(change, "task", json!({}));
        }
    }
}

#[test]
fn it_leaves_no_trace_in_another_session() {
    for place in PLACES {
        Fixture::expecting_task(place).assert_as_usual(":", "other", json!({}));
        Fixture::expecting_task(place).assert_as_usual("mv task aside", "other", json!({}));
        Fixture::expecting_task(place).assert_as_usual("rm -r task", "other", json!({}));
        Fixture::expecting_task(place).assert_as_usual(":", "task", json!({"uid": STRANGER}));
        let fixture = Fixture::expecting_task(place);
        let hidden = fixture.parent.join("task/doomed");
        fixture.assert_as_usual(":", "task", json!({"hide": [hidden]}));
    }
}

#[test]
fn the_way_to_the_workspace_counts_as_it_is_at_create() {
    let stranger = json!({"uid": STRANGER});
    let fixture = Fixture::expecting(PLACES[0], "chmod 777 task", stranger.clone());
    fixture.sh("chmod 700 .");
    let body = merged(stranger.clone(), json!({"workspace": {"path": "/media/work/task"}}));
    for body in [body.clone(), merged(persisted(), body)] {
        let refusal = fixture.gateway.post("/session", body);
        refusal.expect_error_naming(400, "INVALID_REQUEST_BODY", r#"cannot enter "/media/work" "#);
    }
    let hiding = fixture.create("task", merged(stranger.clone(), json!({"hide": ["/media/work"]})));
    fixture.sh("chmod 755 .");
    for session in [hiding, fixture.create("task", stranger)] {
        assert_eq!(session.sh("pwd"), "/media/work/task\n");
    }
}

#[test]
fn a_change_before_create_is_no_conflict_and_one_after_is() {
    let fixture = Fixture::expecting_task(PLACES[0]);
    // Dated by a clock that moves in ticks, so the next tick is awaited.
    fixture.sh("echo before > task/file; until [ clock -nt task/file ]; do touch clock; done");
    let session = fixture.create("task", json!({}));
    session.sh("echo ours > file; echo ours > doomed");
    fixture.sh("echo after > task/doomed");

    let strict = json!({"strategy": "fail-on-conflict"});
    let refusal = session.post("/commit", strict.clone()).expect_error(409, "CONFLICT");
    assert!(refusal.contains("doomed") && !refusal.contains("file"), "{refusal}");
    session.post("/commit", merged(strict, json!({"paths": ["file"]}))).expect(200);
    let task = fixture.gateway.reach(fixture.parent.join("task"));
    assert_eq!((read(task.join("file")), host::entries(&task).len()), ("ours\n".into(), 2));
}
