//! Beside a live process, a checkpoint copies only what changed since the last one.

use isoexec_integration::{Gateway, eventually, json};

use super::PROJECT;
use crate::trees::{Calls, Gate, Place, layer, layer_files_named, on_disk, on_each_upper, workspace_with};

#[test]
fn an_unchanged_file_is_copied_once() {
    let gateway = Gateway::builder().args(["--isolation-upper-max-bytes", "8MiB"]).start();
    for fields in [on_disk(), json!({"workspace": {"persist": false}})] {
        println!("-- {fields}");
        let session = gateway.session_with(fields);
        session.sh("head -c 1M /dev/urandom > payload; cp payload /tmp/scratch");
        let sums = session.sh("cksum payload /tmp/scratch");
        let mut process = Gate::process(&session, "exec 3>log 4</tmp/scratch");
        let taken: Vec<_> = (0..12)
            .map(|round| {
                process.tell(&format!("echo {round} >&3"));
                session.checkpoint()
            })
            .collect();
        assert!(layer_files_named(&gateway, "payload") <= 2);
        for round in [11, 0, 5] {
            session.rollback(Some(&taken[round]));
            assert_eq!(session.sh("cksum payload /tmp/scratch; tail -1 log"), format!("{sums}{round}\n"));
        }
        session.end();
        eventually("the layers are removed", || layer_files_named(&gateway, "payload") == 0);
    }
}

#[test]
fn every_kind_of_change_between_checkpoints_comes_out_right() {
    let steps = [
        (
            "put new/a; put new/deep/b; put same aaa; touch -d @1000 same; ln new/a twin",
            "test twin -ef new/a",
        ),
        ("put same bbb; touch -d @1000 same", ":"),
        ("mv new renamed; mv dir moved", "test twin -ef renamed/a"),
        ("echo more >> twin; ln renamed/deep/b link", "test twin -ef renamed/a -a link -ef renamed/deep/b"),
        ("rm doomed twin; rm -r renamed/deep; mv moved/sub renamed/deep", ":"),
        ("mv renamed t; mv moved renamed; mv t moved", ":"),
        ("rm -r renamed; put renamed/fresh; put doomed back; chmod 600 same; chmod 700 moved", ":"),
        ("rm -r moved same; put moved; put same/inside; ln -s file dir", ":"),
        (":", ":"),
        ("rm -r *", ":"),
    ];
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, PROJECT);
        let session = gateway.session_over(&workspace, fields);
        let mut process = Gate::process(&session, ":");
        let taken = steps.map(|(edit, check)| {
            session.edit(edit);
            (session.checkpoint(), session.tree(), edit, check)
        });
        process.tell("true");
        for (checkpoint, view, edit, check) in &taken {
            let fork = session.forks(json!({"checkpoint_id": checkpoint})).remove(0);
            fork.tree().assert_is(view, edit);
            fork.edit(check);
            layer::applied(gateway, &workspace, &fork.diff()).tree().assert_is(view, edit);
            fork.end();
        }
        // Each checkpoint must stand without the earlier ones that it was built on.
        for (checkpoint, view, edit, _) in &taken {
            session.rollback(Some(checkpoint));
            session.tree().assert_is(view, edit);
            session.delete(&format!("/checkpoints/{checkpoint}")).expect(200);
        }
    });
}

/// With this many files, several threads look for the changes.
#[test]
fn a_change_among_many_files_reaches_the_next_checkpoint() {
    let edits = [
        "mkdir a b c; for n in {100..399}; do for d in a b c; do echo $d >$d/$n; done; done; touch -d @1000 */*",
        "for f in a/100 a/355 a/356 c/399; do echo x >$f; touch -d @1000 $f; done",
        "echo new >a/000; echo y >a/101; rm b/100; echo y >b/102; chmod 600 c/200",
        "mv a t; mv b a; mv t b; echo z >a/300; rm c/101; mkdir c/101",
        "mv c d; mkdir c; ln d/300 c/300; echo w >d/301",
    ];
    let gateway = Gateway::start();
    let session = gateway.session_with(on_disk());
    let _process = Gate::process(&session, ":");
    let taken = edits.map(|edit| {
        session.sh(edit);
        (session.checkpoint(), session.tree(), edit)
    });
    // The top and the first copy each have three files of a name that no edit touches.
    assert_eq!(layer_files_named(&gateway, "250"), 6);
    for (checkpoint, view, edit) in &taken {
        session.rollback(Some(checkpoint));
        session.tree().assert_is(view, edit);
    }
}

/// A write to a page that is already dirty moves none of the file's times.
#[test]
fn each_write_through_a_shared_mapping_reaches_the_next_checkpoint() {
    let mapper = "import mmap, os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
memory = mmap.mmap(os.open('mapped', os.O_RDWR), 3)
for word in b'one', b'two', b'six':
    memory[:] = word; print(os.getpid(), flush=True); signal.sigwait([signal.SIGUSR1])
memory[:] = b'end'";
    on_each_upper(|gateway, fields| {
        let session = gateway.session_with(fields);
        session.upload("mapped", "old").expect(200);
        let _process = Gate::process(&session, ":");
        let run = session.background(json!({"code": "PATH=/usr/bin:$PATH exec python3", "stdin": mapper}));
        let mut taken = Vec::new();
        for writes in 1..=3 {
            eventually("the mapping is written", || session.logs(&run).matches('\n').count() == writes);
            taken.push(session.checkpoint());
            session.sh(&format!("kill -USR1 {}", session.logs(&run).lines().next().unwrap()));
        }
        assert_eq!(session.wait_for(&run)["exit_code"], 0);
        taken.push(session.checkpoint());
        for (checkpoint, word) in taken.iter().zip(["one", "two", "six", "end"]) {
            session.rollback(Some(checkpoint));
            assert_eq!(session.sh("cat mapped"), word);
        }
    });
}
