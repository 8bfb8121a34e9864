//! Random edits with diffs and commits at random points.

use isoexec_integration::{Gateway, host, json};

use super::{Trial, for_each_seed};
use crate::trees::{Calls, Gate, Place, copy_of, layer};

const ROUNDS: usize = 12;

fn edit_diff_and_commit(gateway: &Gateway, trial: &mut Trial) {
    let workspace = trial.random_workspace(gateway);
    let plain = copy_of(gateway, &workspace);
    let session = gateway.session_over(&workspace, trial.create_fields());
    let mut holder = None;

    for round in 1..=ROUNDS {
        for _ in 0..trial.rng.usize(1..8) {
            trial.edit(&plain, Some(&session));
        }
        let expected = plain.tree();
        let reset = trial.rng.u8(..3) == 0;
        let mut options = json!({"reset_upper_after": reset, "keep_special_bits": true});
        match if round == ROUNDS { 0 } else { trial.rng.u8(..9) } {
            0 | 1 => {}
            2 => options["strategy"] = json!("overwrite"),
            3 => options["strategy"] = json!("skip-existing"),
            4 => {
                let known = [host::entries(&plain), host::entries(&workspace), vec![".".into()]].concat();
                options["paths"] = json!([trial.pick(&known)]);
            }
            5 => {
                trial.note("start a process that holds the mount");
                holder = Some(Gate::process(&session, ":"));
                continue;
            }
            _ => options = json!(null),
        }
        if !options.is_null() {
            trial.note(format!("commit {options}"));
            session.commit(options.clone());
            if options["paths"].is_null() && options["strategy"] != "skip-existing" {
                workspace.tree().assert_is(&expected, "the committed workspace");
                session.assert_unchanged();
            }
            if reset {
                holder.take().into_iter().for_each(Gate::assert_killed);
            }
        }
        trial.note("diff");
        layer::applied(gateway, &workspace, &session.diff()).tree().assert_is(&expected, "the diff");
        session.tree().assert_is(&expected, "the session's view");
    }
}

#[test]
fn commit_diff_and_view_all_equal_a_plain_directory() {
    for_each_seed(6, edit_diff_and_commit);
}
