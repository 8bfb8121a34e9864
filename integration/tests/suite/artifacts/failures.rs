//! A commit that is killed, and disks that fill.

use std::mem::MaybeUninit;
use std::thread;

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, eventually, json};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::{EDITS, PROJECT, edited_session};
use crate::fixtures::{await_exit, persisted};
use crate::trees::{Calls, Place, layer, on_disk, workspace_with};

const MANY_FILES: &str = "mkdir a b gone; for n in {1..60}; do echo old | tee f$n d$n gone/$n >/dev/null
echo a$n > a/$n; echo b$n > b/$n; done; put turns";
const MANY_EDITS: &str = "for n in {1..60}; do echo new$n > f$n; echo new > n$n; done; rm -r d* gone turns
mv a t; mv b a; mv t b; put turns/directory";

/// Kills a commit at the workspace's `count`th event of a kind, then completes it. False if it was too quick.
fn kill_and_complete(gateway: &Gateway, kind: WatchFlags, count: usize) -> bool {
    println!("-- killed at {kind:?} number {count}");
    let workspace = workspace_with(gateway, MANY_FILES);
    let session = gateway.session_over(&workspace, persisted());
    session.edit(MANY_EDITS);
    let (old, new, supervisor) = (workspace.tree(), session.tree(), session.supervisor_pid());

    let watch = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).unwrap();
    inotify::add_watch(&watch, &workspace, kind).unwrap();
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut events = inotify::Reader::new(&watch, &mut buffer);
    let reply = thread::scope(|scope| {
        let commit = scope.spawn(|| session.post("/commit", json!({})));
        let mut seen = 0;
        while seen < count && !commit.is_finished() {
            events.next().map_or_else(|_| thread::yield_now(), |_| seen += 1);
        }
        process::signal(supervisor, Signal::KILL);
        commit.join().unwrap()
    });
    await_exit(&[supervisor]);

    let cut_short = workspace.tree();
    for path in old.0.keys().chain(new.0.keys()).filter(|path| !path.ends_with("turns")) {
        let found = cut_short.0.get(path);
        assert!(found == old.0.get(path) || found == new.0.get(path), "{path:?} is {found:?}");
    }
    session.commit(json!({}));
    workspace.tree().assert_is(&new, "the workspace");
    session.assert_unchanged();
    reply.status != 200
}

#[test]
fn a_commit_killed_part_way_is_completed_by_the_next() {
    let gateway = Gateway::start();
    let points = [
        (WatchFlags::CREATE, 1),
        (WatchFlags::MOVED_TO, 1),
        (WatchFlags::MOVED_TO, 70),
        (WatchFlags::DELETE | WatchFlags::MOVED_FROM, 10),
    ];
    eventually("a kill lands during a commit", || {
        points.map(|(kind, count)| kill_and_complete(&gateway, kind, count)).contains(&true)
    });
}

#[test]
fn a_full_workspace_fails_the_commit_and_loses_nothing() {
    let gateway = Gateway::builder().mounts("mkdir small; mount -t tmpfs -o size=1m tmpfs small").start();
    let inside = gateway.root().join("small");
    let workspace = gateway.reach(&inside);
    workspace.edit(PROJECT);
    let session = gateway.session_over(&inside, on_disk());
    session.edit(&format!("{EDITS}; mv dir moved; head -c 2M /dev/urandom > large"));
    let (before, view) = (workspace.tree(), session.tree());

    let refusal = session.post("/commit", json!({"reset_upper_after": true}));
    refusal.expect_error_naming(503, "SERVICE_UNAVAILABLE", "space");
    workspace.tree().assert_is(&before, "the workspace");
    session.tree().assert_is(&view, "the session's view");

    gateway.namespace().sh(gateway.root(), "mount -o remount,size=8m small");
    session.commit(json!({}));
    workspace.tree().assert_is(&view, "the workspace with room");
}

#[test]
fn a_full_upper_root_fails_writes_and_still_gives_the_diff() {
    let gateway = Gateway::builder().mounts("mkdir upper; mount -t tmpfs -o size=2m tmpfs upper").start();
    let (session, workspace) = edited_session(&gateway, persisted());
    let view = session.tree();
    session.upload("edited", vec![b'x'; 3 << 20]).expect_error_naming(503, "SERVICE_UNAVAILABLE", "space");
    session.tree().assert_is(&view, "the session's view");

    gateway.namespace().sh(gateway.root(), "! head -c 3M /dev/zero > upper/filler 2>/dev/null");
    layer::applied(&gateway, &workspace, &session.diff()).tree().assert_is(&view, "the diff");
    session.end();
    gateway.namespace().sh(gateway.root(), "rm upper/filler");
    session.commit(json!({}));
    workspace.tree().assert_is(&view, "the workspace");
}
