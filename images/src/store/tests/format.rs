//! A store of each released format must stay readable. A change that breaks this needs a new version and a migration.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use isoexec_protocol::Kind;
use serde_json::Value;

use super::*;

/// Each path of a store with one image: `null` for a directory, and otherwise its text, `{"base64": ...}`
/// or `{"link": ...}`.
const VERSION_1: &str = include_str!("v1.json");
/// A snapshot of a snapshot that has been exported, with the sessions' layers that they have borrowed.
const VERSION_1_SAVED: &str = include_str!("v1-saved.json");

fn restore(fixture: &str) -> (TempDir, Store) {
    let (scratch, store) = empty_store();
    fs::create_dir(&store.path).unwrap();
    for (path, content) in serde_json::from_str::<BTreeMap<PathBuf, Value>>(fixture).unwrap() {
        let path = store.path.join(path);
        match content {
            Value::Null => fs::create_dir(path),
            Value::String(text) => fs::write(path, text),
            link if link["link"].is_string() => {
                std::os::unix::fs::symlink(link["link"].as_str().unwrap(), path)
            }
            binary => fs::write(path, BASE64_STANDARD.decode(binary["base64"].as_str().unwrap()).unwrap()),
        }
        .unwrap();
    }
    (scratch, store)
}

#[test]
fn a_store_of_version_1_is_read_kept_and_exported() {
    let (_scratch, store) = restore(VERSION_1);
    assert_eq!(store.prune(), Ok(Pruned::default()));
    let held = store.find(&name("fixture:1")).unwrap().unwrap();
    assert_eq!(store.list().unwrap(), [(name("fixture:1"), Origin::Kept, held.image().clone())]);
    assert_eq!(files_of(&held), ["lower", "upper"]);
    assert_eq!(held.image().config.env, Some(vec!["A=b".into()]));
    let lower = blueprint::layer_id(None, &held.image().layers[0]);
    let upper = blueprint::layer_id(Some(&lower), &held.image().layers[1]);
    assert_eq!(store.record(&held.image().digest).unwrap().unwrap().layer_ids, [lower, upper]);
    assert!(store.size_bytes().unwrap() > held.image().size_bytes);

    let mut archive = Vec::new();
    held.export(&name("copy"), &mut archive).unwrap();
    let (_, copy) = store.import(None, &mut &archive[..], Limits::default(), &drop).unwrap();
    assert_eq!(copy.image(), held.image());
}

#[test]
fn so_is_a_snapshot_in_one_and_its_sessions_layers_go_with_it() {
    let (scratch, store) = restore(VERSION_1_SAVED);
    let pool = isoexec_tree::pins::pool(scratch.path());
    for layer in fs::read_dir(&pool).unwrap() {
        isoexec_tree::pins::remove_if_unused(&layer.unwrap().path(), |_| false).unwrap();
    }
    assert_eq!(store.prune(), Ok(Pruned::default()));
    let held = store.find(&name("fixture:1")).unwrap().unwrap();
    assert!(crate::Snapshot::of(&held.image().config).unwrap().unwrap().has_shell_state);

    let mut archive = Vec::new();
    held.export(&name("copy"), &mut archive).unwrap();
    let (_, copy) = store.import(None, &mut &archive[..], Limits::default(), &drop).unwrap();
    assert_eq!((&copy.image().config, copy.image().is_made_here), (&held.image().config, false));
    for image in [held, copy] {
        let stack = isoexec_tree::stack::Stack(image.open_layers().unwrap().into_iter().rev().collect());
        for path in ["lower", "borrowed", "later", crate::Snapshot::SHELL_STATE] {
            assert!(stack.look_up(path.as_ref()).unwrap().is_some(), "{path}");
        }
    }
    store.remove(&name("fixture:1")).unwrap();
    assert_eq!(paths(&pool), Vec::<PathBuf>::new());
}

#[test]
fn a_store_of_a_later_version_is_refused_and_left_alone() {
    let (_scratch, store) = restore(VERSION_1);
    fs::write(store.path.join("version"), "2\n").unwrap();
    let before = paths(&store.path);
    let failures = [
        store.find(&name("fixture:1")).err(),
        store.list().err(),
        store.remove(&name("fixture:1")).err(),
        store.collect().err(),
        Sample::of(&[&layer("a", 1)]).add(&store, "a").err(),
    ];
    assert_eq!(failures.map(|failure| failure.unwrap().kind), [Kind::Unsupported; 5]);
    assert_eq!(paths(&store.path), before);
}
