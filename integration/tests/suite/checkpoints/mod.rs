//! Checkpoints, rollback and fork.

mod abandoned;
mod commits;
mod forks;
mod host_edits;
mod increments;
mod inheritance;
mod layers;
mod many;
mod refusals;
mod rollback;
mod shells;
mod writers;

use isoexec_integration::{Gateway, Session, json};

use crate::trees::{Calls, Place, copy_of, layer, workspace_with};

const PROJECT: &str = "put file; put doomed; put dir/one; put dir/sub/two";

/// Writes `word` to every place that a checkpoint holds.
#[track_caller]
pub fn mark(session: &Session, word: &str) {
    session.sh(&format!(
        "for file in mark /tmp/mark /var/tmp/mark ~/.checkpoint-mark; do echo {word} > $file; done
        plain={word}; export exported={word}; say() {{ echo {word}; }}"
    ));
}

/// Asserts what [`mark`] last wrote; `""` for never.
#[track_caller]
pub fn assert_marked(session: &Session, word: &str) {
    let run = session
        .run("cat mark /tmp/mark /var/tmp/mark ~/.checkpoint-mark; echo $plain; printenv exported; say");
    let expected = vec![word; if word.is_empty() { 0 } else { 7 }];
    assert_eq!(run.stdout.split_whitespace().collect::<Vec<_>>(), expected, "{run:?}");
}

#[test]
fn chain_of_a_thousand() {
    // In the emulator a thousand take longer than all its other tests.
    let length = if isoexec_integration::host::is_vm() { 200 } else { 1000 };
    let checked = [length / 2, 1, length - 1, 63, 130, length * 7 / 9, length];
    // Renames follow one another through the layers, and deletions hide files that lie many layers down.
    let step = |n: usize| match n % 10 {
        0 => format!("mv walker-{} walker-{n}; echo {n} > walker-{n}/sub/{n}", n - 10),
        3 if n > 100 => format!("rm {}", n - 102),
        5 if n % 50 == 5 => format!("rm -rf again; mkdir again; echo {n} > again/{n}"),
        7 if n % 100 == 7 => "mv left t; mv right left; mv t right".into(),
        1 => format!("echo {n} > {n}"),
        _ => format!("echo {n} >> file; echo {n} > /tmp/step"),
    };
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, &format!("{PROJECT}; mv dir walker-0; put left/l; put right/r"));
    let original = copy_of(&gateway, &workspace);
    let expected = |last: usize| {
        let plain = copy_of(&gateway, &original);
        let steps: Vec<_> = (1..=last).map(|n| step(n).replace("/tmp/step", "/dev/null")).collect();
        plain.edit(&steps.join("\n"));
        plain.tree().without_times()
    };

    let session = gateway.session_over(&workspace, json!({}));
    let take = |n| {
        session.sh(&format!("set -e; umask 022; step={n}; {}", step(n)));
        session.checkpoint()
    };
    let checkpoints: Vec<_> = (1..=length).map(take).collect();
    assert_eq!(session.checkpoints(), checkpoints);
    let last = session.tree();
    assert_eq!(session.sh("cat /tmp/step"), format!("{}\n", length - 1));

    for n in checked {
        session.rollback(Some(&checkpoints[n - 1]));
        session.tree().without_times().assert_is(&expected(n), &format!("checkpoint {n}"));
        assert_eq!(session.sh("echo $step"), format!("{n}\n"));
    }
    session.tree().assert_is(&last, "the last checkpoint");
    layer::applied(&gateway, &original, &session.diff()).tree().assert_is(&last, "the diff");
    let fork = session.fork();
    session.end();
    fork.commit(json!({}));
    workspace.tree().assert_is(&last, "the workspace");
}
