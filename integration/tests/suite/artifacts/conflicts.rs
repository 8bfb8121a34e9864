//! A commit with no strategy destroys nothing that its session did not find, and refuses nothing else.

use std::mem::MaybeUninit;
use std::path::Path;
use std::thread;

use isoexec_integration::{Gateway, Session, host, json, snapshot};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::{PROJECT, contents, edited_session, sorted};
use crate::fixtures::persisted;
use crate::trees::{Calls, Gate, Place, layer, on_disk, on_each_upper, workspace_with};

/// Where a session's edits lie by the time that the host makes its own.
#[derive(Clone, Copy, Debug)]
enum Holder {
    UpperOnDisk,
    UpperInMemory,
    Checkpoint,
    CheckpointBesideProcess,
    Fork,
    RetainedUpper,
}

/// Has a new session over [`PROJECT`] make `edit`, and runs `test`, for each [`Holder`].
fn on_each_holder(gateway: &Gateway, edit: impl Fn(&Session), test: impl Fn(&Session, &Path)) {
    use Holder::{Checkpoint, CheckpointBesideProcess, Fork, RetainedUpper, UpperInMemory, UpperOnDisk};
    for holder in [UpperOnDisk, UpperInMemory, Checkpoint, CheckpointBesideProcess, Fork, RetainedUpper] {
        println!("-- {holder:?}");
        let fields = match holder {
            UpperInMemory => json!({"workspace": {"persist": false}}),
            RetainedUpper => persisted(),
            _ => on_disk(),
        };
        let workspace = workspace_with(gateway, PROJECT);
        let mut session = gateway.session_over(&workspace, fields);
        edit(&session);
        let _process = matches!(holder, CheckpointBesideProcess).then(|| Gate::process(&session, ":"));
        match holder {
            UpperOnDisk | UpperInMemory => {}
            Checkpoint | CheckpointBesideProcess => {
                session.checkpoint();
            }
            Fork => session = session.fork(),
            RetainedUpper => session.end(),
        }
        test(&session, &workspace);
    }
}

/// The same for an edit that is a script.
fn after_script(gateway: &Gateway, script: &str, test: impl Fn(&Session, &Path)) {
    println!("-- {script}");
    let edit = |session: &Session| {
        session.edit(script);
    };
    on_each_holder(gateway, edit, test);
}

/// Asserts that a commit with no options is refused and writes nothing, and returns the paths that it names.
#[track_caller]
fn conflicts(session: &Session, workspace: &Path) -> Vec<String> {
    let before = snapshot(workspace);
    let reply = session.request("POST", "/commit").send();
    let paths = reply.json()["paths"].take();
    reply.expect_error(409, "CONFLICT");
    assert_eq!(snapshot(workspace), before);
    sorted(&paths)
}

#[test]
fn by_default_a_commit_spares_the_host_s_edits() {
    after_script(&Gateway::start(), "echo ours >> edited; rm -r dir; put own", |session, workspace| {
        workspace.edit("put edited theirs; put dir/mine; put dir/sub/two theirs");
        assert_eq!(conflicts(session, workspace), ["dir/mine", "dir/sub/two", "edited"]);
    });
}

#[test]
fn the_command_line_keeps_the_changes_of_a_run_that_conflicts() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let temporary = gateway.directory("temporary");
    let (gate, child) = Gate::open(|socket| {
        let code = format!("echo ours > edited; rm -r dir; read <{socket}; true");
        let mut command = gateway.command();
        command.current_dir(&workspace).env("TMPDIR", &temporary).args(["run", "--commit", "--", &code]);
        command.stderr(std::process::Stdio::piped()).spawn().unwrap()
    });
    workspace.edit("put edited theirs; put dir/mine");
    let before = snapshot(&workspace);
    drop(gate);
    let output = child.wait_with_output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && complaint.contains("edited"), "{}: {complaint}", output.status);
    assert_eq!(snapshot(&workspace), before);

    let [name] = &host::entries(&temporary)[..] else { panic!("expected one saved diff: {complaint}") };
    assert!(complaint.contains(name), "{complaint}");
    assert_eq!(layer::file_names(&std::fs::read(temporary.join(name)).unwrap()), [".wh.dir", "edited"]);
}

#[test]
fn a_file_that_the_host_deleted_conflicts_however_the_session_changed_it() {
    let gateway = Gateway::start();
    let test = |session: &Session, workspace: &Path| {
        workspace.edit("rm edited");
        assert_eq!(session.changes(), ["modified edited"]);
        assert_eq!(conflicts(session, workspace), ["edited"]);
    };
    for script in ["echo ours >> edited", "sed -i s/e/E/ edited", "rm edited; put edited ours"] {
        after_script(&gateway, script, test);
    }
    let upload = |session: &Session| {
        session.upload("edited", "ours").expect(200);
    };
    on_each_holder(&gateway, upload, test);
}

#[test]
fn an_older_file_that_the_host_moves_into_place_conflicts() {
    let gateway = Gateway::start();
    for theirs in ["mv dir dir.old; mv old dir", "mv old/one dir/one"] {
        on_each_upper(|_, fields| {
            let workspace =
                workspace_with(&gateway, "put dir/one aaa; put old/one bbb; touch -d @1000 */one");
            let session = gateway.session_over(&workspace, fields);
            session.edit("put dir/one ours");
            workspace.edit(theirs);
            assert_eq!(conflicts(&session, &workspace), ["dir/one"]);
        });
    }
}

#[test]
fn what_the_host_adds_to_a_renamed_or_replaced_directory_is_never_lost() {
    let gateway = Gateway::start();
    after_script(&gateway, "mv dir moved", |session, workspace| {
        workspace.edit("put dir/sub/mine");
        session.post("/commit", json!({})).expect(409);
        assert_eq!(workspace.edit("cat dir/sub/mine"), "dir/sub/mine");
    });
    after_script(&gateway, "rm -r dir; put dir/anew", |session, workspace| {
        workspace.edit("put dir/mine");
        let reply = session.post("/commit", json!({}));
        assert!([200, 409].contains(&reply.status), "{reply:?}");
        assert_eq!(workspace.edit("cat dir/mine"), "dir/mine");
    });
}

#[test]
fn a_directory_that_a_session_made_and_removed_is_not_deleted_for_others() {
    for is_beside_process in [false, true] {
        on_each_upper(|gateway, fields| {
            let workspace = workspace_with(gateway, PROJECT);
            let [session, other] = [(); 2].map(|()| gateway.session_over(&workspace, fields.clone()));
            let _process = is_beside_process.then(|| Gate::process(&session, ":"));
            session.edit("put build/scratch; put note");
            session.checkpoint();
            session.edit("rm -r build note; put own");
            other.edit("put build/app");
            other.commit(json!({}));
            workspace.edit("put note theirs");

            assert_eq!(session.changes(), ["added own"]);
            assert_eq!(layer::file_names(&session.diff()), ["own"]);
            session.commit(json!({}));
            assert_eq!(workspace.edit("cat build/app note own"), "build/apptheirsown");
        });
    }
}

#[test]
fn a_save_while_a_commit_is_staging_is_not_lost() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let session = gateway.session_over(&workspace, on_disk());
    session.edit("put edited ours; head -c 32M /dev/urandom > a-large; cp a-large z-large");

    let watch = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).unwrap();
    inotify::add_watch(&watch, &workspace, WatchFlags::CREATE | WatchFlags::MODIFY).unwrap();
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut events = inotify::Reader::new(&watch, &mut buffer);
    let reply = thread::scope(|scope| {
        let commit = scope.spawn(|| session.post("/commit", json!({})));
        while events.next().is_err() && !commit.is_finished() {
            thread::yield_now();
        }
        std::fs::write(workspace.join("edited"), "saved").unwrap();
        commit.join().unwrap()
    });
    assert_eq!(workspace.edit("cat edited"), "saved", "{reply:?}");
    if reply.status != 200 {
        reply.expect_error(409, "CONFLICT");
        assert_eq!(workspace.edit("ls -A | xargs"), "dir edited kept old removed\n");
    }
}

#[test]
fn a_file_that_was_only_opened_for_writing_is_no_change() {
    let open = r#": >> edited; py 'os.open("dir/sub/two", os.O_RDWR)'; chmod 644 kept"#;
    after_script(&Gateway::start(), open, |session, workspace| {
        session.assert_unchanged();
        workspace.edit("echo theirs >> edited; rm dir/sub/two; put saved; mv saved kept");
        let before = snapshot(workspace);
        session.assert_unchanged();
        for strategy in ["fail-on-conflict", "overwrite"] {
            assert_eq!(session.commit(json!({"strategy": strategy}))["committed"], 0);
        }
        assert_eq!(snapshot(workspace), before);
    });
}

#[test]
fn a_query_does_not_undo_the_host_s_inserts() {
    let sql = |statement: &str| {
        format!(
            r#"py 'import sqlite3; print(sqlite3.connect("app.db", isolation_level=None).execute(sys.argv[1]).fetchall())' '{statement}'"#
        )
    };
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, &sql("create table rows (n)"));
        let session = gateway.session_over(&workspace, fields);
        session.edit(&format!("{}; put report", sql("select * from rows")));
        workspace.edit(&sql("insert into rows values (7)"));
        assert_eq!(session.changes(), ["added report"]);
        session.commit(json!({}));
        assert_eq!(workspace.edit(&sql("select * from rows")), "[(7,)]\n");
    });
}

#[test]
fn a_second_commit_writes_only_what_changed_since_the_first() {
    for has_process in [false, true] {
        on_each_upper(|gateway, fields| {
            let (session, workspace) = edited_session(gateway, fields);
            let _process = has_process.then(|| Gate::process(&session, ":"));
            session.commit(json!({}));
            workspace.edit("put edited theirs; put removed back; put old/back; rm new/file");
            session.edit("put second");
            assert_eq!(session.changes(), ["added second"]);
            assert_eq!(session.commit(json!({}))["committed"], 1);
            assert_eq!(
                workspace.edit("cat edited removed old/back second; ls new"),
                "theirsbackold/backsecond"
            );

            session.edit("put second ours");
            workspace.edit("put second theirs");
            assert_eq!(conflicts(&session, &workspace), ["second"]);
        });
    }
}

#[test]
fn the_same_edit_on_both_sides_is_no_conflict() {
    after_script(&Gateway::start(), super::EDITS, |session, workspace| {
        workspace.edit(super::EDITS);
        let expected = contents(&workspace.to_owned());
        session.commit(json!({}));
        assert_eq!(contents(&workspace.to_owned()), expected);
        session.assert_unchanged();
    });
}

#[test]
fn a_directory_that_the_session_only_wrote_in_keeps_the_host_s_attributes() {
    after_script(&Gateway::start(), "put dir/added; put top", |session, workspace| {
        workspace.edit("chmod 700 . dir; chown 7:8 . dir");
        assert_eq!(session.changes(), ["added dir/added", "added top"]);
        session.commit(json!({}));
        assert_eq!(workspace.edit("stat -c '%a %u:%g' . dir; cat dir/added"), "700 7:8\n700 7:8\ndir/added");
    });
}

#[test]
fn different_modes_on_both_sides_conflict() {
    after_script(&Gateway::start(), "chmod 750 . dir kept", |session, workspace| {
        workspace.edit("chmod 700 . dir kept");
        assert_eq!(conflicts(session, workspace), [".", "dir", "kept"]);
    });
}

#[test]
fn of_simultaneous_commits_to_one_file_exactly_one_succeeds() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let sessions = [(); 4].map(|()| gateway.session_over(&workspace, json!({})));
    for session in &sessions {
        session.edit(&format!("put edited {}", session.id));
    }
    let statuses = thread::scope(|scope| {
        let commits = sessions.each_ref().map(|session| scope.spawn(|| session.post("/commit", json!({}))));
        commits.map(|commit| commit.join().unwrap().status)
    });
    let winner = workspace.edit("cat edited");
    assert_eq!(statuses, sessions.map(|session| if session.id == winner { 200 } else { 409 }));
}
