//! Leaving changes out by `path` and `exclude`, and paths too long to be served.

use isoexec_integration::{Gateway, Session, json, snapshot, text};

use super::{contents, edited_session};
use crate::fixtures::{await_no_state, without_spares};
use crate::trees::{Calls, Place, git, layer, on_each_upper, workspace_with};

const FILES: [&str; 6] = ["a.log", "build/out", "src/b.log", "src/build/out", "src/main.c", "top"];

/// Asserts which files `changes` lists and the diff holds.
#[track_caller]
fn assert_selects(session: &Session, query: &[(&str, &str)], expected: &[&str]) {
    let reply = session.ask("/changes", query).expect(200).json();
    let files = reply["changes"].as_array().unwrap().iter().filter(|entry| entry["type"] == "file");
    let mut listed: Vec<_> = files.map(|entry| text(&entry["path"])).collect();
    listed.sort_unstable();
    assert_eq!(listed, expected, "changes with {query:?}");
    assert_eq!(layer::file_names(&session.ask("/diff", query).expect(200).bytes), expected, "{query:?}");
}

fn session_with_files(gateway: &Gateway) -> Session {
    let session = gateway.session();
    session.edit(&format!("for file in {}; do put $file x; done", FILES.join(" ")));
    session
}

#[test]
fn exclude_leaves_the_same_out_of_changes_diff_and_commit() {
    let gateway = Gateway::start();
    for (globs, left_out) in [
        (vec!["*.log"], vec!["a.log", "src/b.log"]),
        (vec!["build"], vec!["build/out", "src/build/out"]),
        (vec!["src/build"], vec!["src/build/out"]),
        (vec!["src/*.log", "top"], vec!["src/b.log", "top"]),
        (vec!["build/out"], vec!["build/out"]),
        (vec!["nothing"], vec![]),
    ] {
        let session = session_with_files(&gateway);
        let rest: Vec<_> = FILES.into_iter().filter(|file| !left_out.contains(file)).collect();
        let query: Vec<_> = globs.iter().map(|glob| ("exclude", *glob)).collect();
        assert_selects(&session, &query, &rest);
        session.commit(json!({"exclude": globs}));
        assert_eq!(contents(&session.workspace()), format!("{}=x", rest.join("=x ")));
        assert_selects(&session, &[], &left_out);
    }
}

#[test]
fn path_selects_files_and_directories() {
    let gateway = Gateway::start();
    let session = session_with_files(&gateway);
    assert_selects(&session, &[("path", "src/build"), ("path", "top")], &["src/build/out", "top"]);
    assert_selects(&session, &[("path", "src"), ("exclude", "*.log")], &["src/build/out", "src/main.c"]);
}

#[test]
fn a_glob_spares_the_directories_that_hold_every_path() {
    let gateway = Gateway::start();
    let session = session_with_files(&gateway);
    assert_selects(
        &session,
        &[("path", "src/build"), ("exclude", "s*"), ("exclude", "b*")],
        &["src/build/out"],
    );
    assert_selects(
        &session,
        &[("path", "src/b.log"), ("path", "src/main.c"), ("exclude", "[sb]*")],
        &["src/main.c"],
    );
    assert_selects(&session, &[("path", "src"), ("path", "top"), ("exclude", "src")], &["top"]);
    assert_selects(&session, &[("path", "top"), ("exclude", "top")], &[]);
}

#[test]
fn what_replaces_a_directory_shows_though_some_of_that_is_excluded() {
    let gateway = Gateway::start();
    let session = gateway.session_over(&workspace_with(&gateway, "put lib/a.py; put lib/a.pyc"), json!({}));
    session.edit("rm -r lib; put lib");
    assert_selects(&session, &[("exclude", "*.pyc")], &["lib"]);
    assert!(git::paths(&gateway, &session.patch(&[("exclude", "*.pyc")])).contains(&"lib".into()));
}

#[test]
fn a_path_that_needs_an_unchanged_link_is_refused() {
    let gateway = Gateway::start();
    let parent = session_with_files(&gateway);
    parent.edit("ln -s src link");
    let fork = parent.fork();
    fork.edit("put link/build/out changed");
    for (route, path) in
        ["/changes", "/diff", "/diff?format=patch"].into_iter().zip(["link", "link/build", "link"])
    {
        let reply = fork.ask(route, &[("since", "fork"), ("path", path)]);
        reply.expect_error_naming(400, "INVALID_REQUEST_BODY", "links are not followed");
    }
    assert_selects(&fork, &[("since", "fork"), ("path", "link"), ("path", "src")], &["src/build/out"]);
}

#[test]
fn an_absolute_path_counts_in_either_spelling_and_picks_its_overlay() {
    let gateway = Gateway::start();
    let [first, second] = [gateway.workspace(), gateway.workspace()];
    let link = gateway.workspace().join("link");
    std::os::unix::fs::symlink(&second, &link).unwrap();
    let session = gateway.create(json!({"overlays": [{"path": first}, {"path": link}]}));
    session.edit(&format!("put src/first; cd {second:?}; put src/second; put src/left.log; put top"));
    for top in [&second, &link] {
        let [path, glob] = ["src", "src/*.log"].map(|inside| top.join(inside).display().to_string());
        assert_selects(&session, &[("path", &path), ("exclude", &glob)], &["src/second"]);
    }
    let [one, other] = [&first, &second].map(|top| top.join("src").display().to_string());
    session.ask("/changes", &[("path", &one), ("path", &other)]).expect(400);
}

#[test]
fn what_is_excluded_neither_conflicts_nor_is_deleted() {
    let gateway = Gateway::start();
    let (session, workspace) = edited_session(&gateway, json!({}));
    workspace.edit("put edited theirs");
    session.commit(json!({"exclude": ["edited", "old"], "reset_upper_after": true}));
    assert_eq!(workspace.edit("cat edited old/three new/file"), "theirsold/threenew/file");
    assert_eq!(session.changes(), ["deleted old", "modified edited"]);
    session.post("/commit", json!({})).expect_error(409, "CONFLICT");
}

/// Makes `levels` directories called `name` beneath `deep`, with a file at the bottom.
fn nest(name: &str, levels: usize) -> String {
    format!(
        r#"mkdir deep; py '
os.chdir("deep")
for _ in range({levels}): os.mkdir("{name}"); os.chdir("{name}")
open("bottom", "w")'"#
    )
}

#[test]
fn a_path_that_is_too_long_is_named_and_can_be_left_out() {
    for (name, levels) in [("n".repeat(250), 17), ("d".into(), 2100)] {
        on_each_upper(|gateway, fields| {
            let workspace = workspace_with(gateway, "put kept");
            let session = gateway.session_over(&workspace, fields);
            session.edit(&format!("put first; put second; {}", nest(&name, levels)));
            let changes = session.changes();
            assert!(changes.contains(&"added first".into()) && changes.contains(&"added deep".into()));
            assert!(!changes.iter().any(|line| line.ends_with("bottom")));

            let before = snapshot(&workspace);
            let diffs = ["/diff", "/diff?since=fork", "/diff?format=patch"].map(|route| session.get(route));
            for reply in diffs.into_iter().chain([session.post("/commit", json!({}))]) {
                let refusal = reply.expect(409).json();
                assert!(text(&refusal["message"]).contains(&format!("deep/{}", &name[..1])), "{refusal}");
            }
            assert_eq!(snapshot(&workspace), before);

            assert_selects(&session, &[("exclude", "deep")], &["first", "second"]);
            assert_selects(&session, &[("path", "first")], &["first"]);
            session.commit(json!({"paths": ["first"]}));
            session.commit(json!({"exclude": ["deep"]}));
            assert_eq!(workspace.edit("echo *"), "first kept second\n");
            assert_eq!(session.sh("rm -r deep; echo *"), "first kept second\n");
            session.assert_unchanged();
        });
    }
}

#[test]
fn a_very_deep_tree_is_checkpointed_and_removed() {
    let gateway = without_spares().start();
    let session = gateway.session_with(crate::trees::on_disk());
    session.edit(&nest("d", 2100));
    let checkpoint = session.checkpoint();
    session.sh("rm -r deep");
    session.rollback(Some(&checkpoint));
    assert_eq!(session.sh("find deep -name bottom -printf %d"), "2101");
    session.end();
    await_no_state(&gateway);
}
