//! Random edits, checkpoints and rollbacks, over generations of snapshots that stay or go to another gateway.

use std::path::PathBuf;

use isoexec_integration::{Gateway, Session, json, merged};

use super::{Trial, for_each_seed, on_project_image, with_tools};
use crate::roots::container_root;
use crate::trees::{Calls, Gate, Place, copy_of};

const GENERATIONS: usize = 4;
const STEPS: usize = 8;

/// Works in `session`, whose files `plain` has too, and saves some state of it. Returns that state's files and step.
fn live_and_save(
    gateway: &Gateway,
    trial: &mut Trial,
    session: &Session,
    mut plain: PathBuf,
) -> (PathBuf, String) {
    let mut checkpoints: Vec<(String, PathBuf, String)> = Vec::new();
    let mut _holder = None;
    for _ in 0..STEPS {
        for _ in 0..trial.rng.usize(1..4) {
            trial.edit(&plain, Some(session));
        }
        session.sh("step=$((step + 1)); printf $step > /tmp/step");
        match trial.rng.u8(..8) {
            0..=2 => {
                trial.note("checkpoint");
                checkpoints.push((
                    session.checkpoint(),
                    copy_of(gateway, &plain),
                    session.sh("printf $step"),
                ));
            }
            3 if !checkpoints.is_empty() => {
                let (id, files, step) = trial.pick(&checkpoints);
                trial.note(format!("rollback to step {step}"));
                session.rollback(Some(&id));
                plain = copy_of(gateway, &files);
            }
            4 => {
                trial.note("start a process that holds the mount");
                _holder = Some(Gate::process(session, ":"));
            }
            _ => {}
        }
    }
    let chosen = checkpoints.get(trial.rng.usize(..=2 * checkpoints.len())).cloned();
    trial.note(format!("snapshot of step {:?}", chosen.as_ref().map(|(.., step)| step)));
    let checkpoint = chosen.as_ref().map(|(id, ..)| id);
    session.post("/snapshot", json!({"name": "saved", "checkpoint_id": checkpoint})).expect(201);
    let saved = chosen.map_or_else(|| (plain, session.sh("printf $step")), |(_, files, step)| (files, step));
    session.sh("rm -rf ./*");
    session.end();
    saved
}

fn descend(first: &Gateway, trial: &mut Trial, mut session: Session, original: PathBuf) {
    let second = with_tools();
    let mut gateways = [first, &second];
    let mut plain = copy_of(first, &original);
    let fields = json!({"image": "saved", "workspace": {"path": "/"}, "binds": session.state()["binds"]});
    for _ in 0..GENERATIONS {
        let step;
        (plain, step) = live_and_save(first, trial, &session, plain);
        original.edit("rm -rf ./*; put a/other");
        if trial.rng.bool() {
            trial.note("export and import");
            gateways[1].import("saved", gateways[0].export("saved"));
            gateways.reverse();
        }
        session = gateways[0].create(merged(fields.clone(), trial.create_fields()));
        session.tree().assert_is(&plain.tree(), "the resumed session");
        assert_eq!(session.sh("printf $step; cat /tmp/step"), step.repeat(2));
        session.assert_unchanged();
    }
}

#[test]
fn every_generation_of_a_workspace_equals_its_plain_copy() {
    for_each_seed(2, |gateway, trial| {
        let workspace = trial.random_workspace(gateway);
        let overlays = json!({"overlays": trial.rng.bool().then(|| [container_root()["workspace"].take()])});
        let session = gateway.session_over(&workspace, merged(trial.create_fields(), overlays));
        descend(gateway, trial, session, workspace);
    });
}

#[test]
fn every_generation_of_an_image_equals_its_plain_copy() {
    for_each_seed(2, |gateway, trial| {
        let (session, project) = on_project_image(gateway, trial);
        descend(gateway, trial, session, project);
    });
}
