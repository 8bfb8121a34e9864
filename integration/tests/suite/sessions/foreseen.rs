//! A spare that has mounted a workspace beforehand must give the session that any other would.

use std::path::{Path, PathBuf};

use isoexec_integration::{Gateway, Session, Value, eventually, host, json, merged, process};

use crate::fixtures::{STRANGER, read, with_media};

/// All that could tell one session from another, but for its id and the moment.
const LOOK: &str =
    "echo $$ $PWD ${OLDPWD-}; id -u; stat -c '%a %u %y' .; find . -type f | sort | xargs -r tail -vn+1
    find /tmp /var/tmp /run /dev/shm /media -printf '%p %y\n' | sort
    cut -d' ' -f5,6 /proc/self/mountinfo | sort; touch written; echo $?";

struct Fixture {
    gateway: Gateway,
    /// Holds `task`, which the spare expects, and `other`.
    parent: PathBuf,
}

impl Fixture {
    /// Gives one in the image, one beneath the private `/tmp`, and one in the private home.
    fn each() -> impl Iterator<Item = Self> {
        ["/media/work", "", "/media/home/work"].into_iter().map(|parent| {
            let builder = with_media("mkdir home").env("HOME", "/media/home").args(["--spares", "1"]);
            let parent = builder.root().join(if parent.is_empty() { "work" } else { parent });
            let fixture = Self { gateway: builder.start(), parent };
            fixture.gateway.namespace().sh(Path::new("/"), &format!("mkdir {:?}", fixture.parent));
            fixture
        })
    }

    fn sh(&self, script: &str) {
        self.gateway.namespace().sh(&self.parent, script);
    }

    fn create(&self, name: &str, fields: Value) -> Session {
        self.gateway.session_over(&self.parent.join(name), fields)
    }

    /// Lays the directories out afresh, and asks for `task` until every spare's shell stands in it.
    fn spare_in_task(&self) {
        self.sh(
            "rm -rf ./*; mkdir task other; echo old > task/file; echo gone > task/doomed; touch other/own",
        );
        let task = self.parent.join("task");
        let is_in_task = |pid: u32| {
            let is_in = |child| std::fs::read_link(format!("/proc/{child}/cwd")).is_ok_and(|cwd| cwd == task);
            process::descendants(pid).into_iter().any(is_in)
        };
        // As many as the gateway remembers, so that it expects nothing else.
        (0..8).for_each(|_| self.create("task", json!({})).end());
        eventually("every spare has entered the workspace", || {
            let spares = self.gateway.supervisors();
            !spares.is_empty() && spares.into_iter().all(is_in_task)
        });
    }

    /// After `change`, asks a spare that expects `task` for `name`, and compares with a session that mounts it itself.
    #[track_caller]
    fn assert_as_usual(&self, change: &str, name: &str, fields: Value) {
        self.spare_in_task();
        self.sh(change);
        let spares = self.gateway.supervisors();
        let foreseen = self.create(name, fields.clone());
        assert!(spares.contains(&foreseen.supervisor_pid()), "no spare served after `{change}`");
        // An upper that is retained is never mounted beforehand.
        let unexpected = json!({"workspace": {"persist": {"enabled": true}}});
        let plain = self.create(name, merged(unexpected, fields));
        assert_eq!(foreseen.created["warnings"], plain.created["warnings"]);
        assert_eq!(foreseen.sh(LOOK), plain.sh(LOOK), "in {:?} after `{change}`", self.parent);
        assert_eq!(foreseen.changes(), plain.changes());
        [foreseen, plain].iter().for_each(Session::end);
    }
}

#[test]
fn it_shows_the_workspace_as_it_is_at_create() {
    for fixture in Fixture::each() {
        for change in [
            "cd task; rm doomed; echo new > next; mv next file; mkdir sub; touch sub/added",
            "chmod 700 task; chown 7 task",
            "rm -r task; mkdir task; echo anew > task/file",
            "mv task aside; mv other task",
            "mv task aside; ln -s other task",
        ] {
            fixture.assert_as_usual(change, "task", json!({}));
        }
    }
}

#[test]
fn it_leaves_no_trace_in_another_session() {
    for fixture in Fixture::each() {
        fixture.assert_as_usual(":", "other", json!({}));
        fixture.assert_as_usual("mv task aside", "other", json!({}));
        fixture.assert_as_usual("rm -r task", "other", json!({}));
        fixture.assert_as_usual(":", "task", json!({"uid": STRANGER}));
        fixture.assert_as_usual(":", "task", json!({"hide": [fixture.parent.join("task/doomed")]}));
    }
}

#[test]
fn a_change_before_create_is_no_conflict_and_one_after_is() {
    let fixture = Fixture::each().next().unwrap();
    fixture.spare_in_task();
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
