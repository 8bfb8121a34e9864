//! `changes`, `diff`, `commit`, `checkpoint`, `rollback` and `fork`.

use std::fs;

use isoexec_integration::{Gateway, host, json, new_id, write_file};

use super::{Orphan, assert_fails, json_of, outcome};
use crate::fixtures::listed;

#[test]
fn changes_diff_and_commit_serve_live_and_retained_sessions() {
    for retained in [false, true] {
        let orphan = Orphan::after("rm old; echo data > new");
        if retained {
            orphan.ok("kill", &[]);
        }
        let table = orphan.ok("changes", &[]);
        for row in [["added", "new"], ["deleted", "old"]] {
            assert!(table.lines().any(|line| row.iter().all(|cell| line.contains(cell))), "{table}");
        }
        assert!(json_of(&mut orphan.command("changes", &[])).to_string().contains(r#""change":"deleted""#));

        let root = orphan.gateway.root();
        orphan.ok("diff", &["-o", root.join("named.tgz").to_str().unwrap()]);
        fs::write(root.join("piped.tgz"), orphan.command("diff", &[]).output().unwrap().stdout).unwrap();
        for archive in ["named.tgz", "piped.tgz"] {
            assert_eq!(host::sh(root, &format!("tar -xOzf {archive} new .wh.old")), "data\n");
        }

        orphan.ok("commit", &[]);
        assert_eq!(host::sh(&orphan.workspace, "ls -A; cat new"), "new\ndata\n");
    }
}

#[test]
fn since_takes_a_prefix_and_diff_writes_a_patch() {
    let orphan = Orphan::after("mkdir src; echo one > src/a; echo > prepared");
    let checkpoint = orphan.ok("checkpoint", &[]);
    orphan.ok("exec", &["--", r"printf 'two\033[2J\n' > src/a; echo > src/a.log"]);
    let listed = |since| orphan.ok("changes", &["--since", since, "--exclude", "*.log"]).lines().count();
    assert_eq!((listed(&checkpoint[..8]), listed("fork")), (1, 3));
    let selection = ["--since", checkpoint.trim(), "--path", "src", "--exclude", "*.log"];
    for form in ["--patch", "--format=patch"] {
        let patch = orphan.ok("diff", &[&selection[..], &[form]].concat());
        assert!(patch.ends_with("--- a/a\n+++ b/a\n@@ -1 +1 @@\n-one\n+two\x1b[2J\n"), "{patch}");
    }
    assert_fails(&mut orphan.command("changes", &["--since", "frok"]), "frok");

    let (executable, runtime_dir) = (host::executable(), orphan.gateway.runtime_dir());
    let command = format!("{executable:?} --runtime-dir {runtime_dir:?} diff {} --patch", orphan.id);
    let shown = host::sh(orphan.gateway.root(), &format!("script -qec '{command}' /dev/null"));
    assert!(shown.contains("+two\u{fffd}[2J"), "{shown}");
}

#[test]
fn progress_shows_on_a_terminal_only() {
    let orphan = Orphan::after("touch {1..600}");
    let (root, id) = (orphan.gateway.root(), &orphan.id);
    let on_terminal = |words: String| {
        let (executable, runtime_dir) = (host::executable(), orphan.gateway.runtime_dir());
        let command = format!("stty cols 80 rows 24; {executable:?} --runtime-dir {runtime_dir:?} {words}");
        host::sh(root, &format!("TERM=xterm script -qec '{command}' /dev/null"))
    };
    assert!(on_terminal(format!("diff {id} -o changes.tgz")).contains(" diff: "));
    assert_eq!(outcome(&mut orphan.command("diff", &[])).2, "");
    let shown = on_terminal(format!("commit {id}"));
    assert!(shown.contains(" commit: ") && shown.contains("committed 600 change"), "{shown}");
}

#[test]
fn commit_takes_a_strategy_paths_and_reset() {
    let orphan = Orphan::after("echo session > old; touch a b c");
    write_file(orphan.workspace.join("old"), "outside\n");

    assert_fails(&mut orphan.command("commit", &[]), "old");
    assert_eq!(host::entries(&orphan.workspace), ["old"]);

    orphan.ok("commit", &["--path", "a", "--path", "b", "--reset"]);
    assert_eq!(host::entries(&orphan.workspace), ["a", "b", "old"]);
    let left = json_of(&mut orphan.command("changes", &[])).to_string();
    assert!(left.contains(r#""c""#) && !left.contains(r#""a""#), "{left}");

    orphan.ok("commit", &["--strategy", "skip-existing"]);
    assert_eq!(host::sh(&orphan.workspace, "cat c old"), "outside\n");
}

#[test]
fn paths_and_globs_select_the_changes() {
    let orphan = Orphan::after("mkdir src; touch src/a.py src/a.pyc other");
    let chosen = ["--path", "src", "--exclude", "*.pyc"];
    let table = orphan.ok("changes", &chosen);
    let paths: Vec<_> = table.lines().filter_map(|line| line.split(' ').next_back()).collect();
    assert_eq!(paths, ["src/", "src/a.py"]);
    let root = orphan.gateway.root();
    fs::write(root.join("diff.tgz"), orphan.command("diff", &chosen).output().unwrap().stdout).unwrap();
    assert_eq!(host::sh(root, "tar -tzf diff.tgz | grep -v '^src/*$'"), "src/a.py\n");
    orphan.ok("commit", &chosen);
    assert_eq!(host::sh(&orphan.workspace, "echo * src/*"), "old src src/a.py\n");
}

#[test]
fn modes_and_owners_are_shown_and_special_bits_cleared_unless_kept() {
    let orphan = Orphan::after("rm old; touch a b; chown 7:8 a; chmod 4755 a b");
    let table = orphan.ok("changes", &[]);
    assert!(table.lines().any(|line| line.split_whitespace().eq(["added", "4755", "7:8", "a"])), "{table}");
    let listed = |path| json_of(&mut orphan.command("changes", &["--path", path]))["changes"].take();
    let a =
        json!({"path": "a", "change": "added", "type": "file", "size": 0, "mode": 4755, "uid": 7, "gid": 8});
    assert_eq!(listed("a"), json!([a]));
    assert_eq!(listed("old")[0].as_object().unwrap().len(), 4);

    assert!(orphan.ok("commit", &["--path", "a"]).contains("cleared the special bits of a\n"));
    let kept = json_of(&mut orphan.command("commit", &["--path", "b", "--keep-special-bits"]));
    assert_eq!(kept, json!({"committed": 1, "skipped": []}));
    assert_eq!(host::sh(&orphan.workspace, "stat -c %a a b"), "755\n4755\n");
}

#[test]
fn workspace_picks_one_of_several_overlays() {
    let gateway = Gateway::start();
    let second = gateway.workspace();
    let session = gateway.session_with(json!({"overlays": [{"path": second}]}));
    session.sh(&format!("touch in-first {}/in-second", second.display()));
    let on_second = |subcommand: &str| {
        let mut command = gateway.command();
        command.args([subcommand, &session.id, "--workspace"]).arg(&second);
        command
    };

    let table = host::output(&mut on_second("changes"));
    assert!(table.contains("in-second") && !table.contains("in-first"), "{table}");
    host::output(on_second("diff").current_dir(gateway.root()).args(["-o", "diff.tgz"]));
    assert_eq!(host::sh(gateway.root(), "tar -tzf diff.tgz"), "in-second\n");
    host::output(&mut on_second("commit"));
    assert_eq!(host::entries(&second), ["in-second"]);
    assert!(host::entries(session.workspace()).is_empty());
}

#[test]
fn a_commit_marks_the_gateways_other_sessions_stale() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    let [writer, other] = [(); 2].map(|()| gateway.session_over(&workspace, json!({})));
    writer.sh("touch new");
    host::output(gateway.command().args(["commit", &writer.id]));
    assert_eq!(other.state()["stale"], true);
}

#[test]
fn rollback_returns_to_a_checkpoint_or_to_the_start() {
    let orphan = Orphan::after("touch first; STEP=1");
    let checkpoint = orphan.ok("checkpoint", &[]);
    orphan.sh("rm first old; STEP=2");

    orphan.ok("rollback", &[checkpoint.trim_end()]);
    assert_eq!(orphan.sh("echo $STEP *"), "1 first old\n");
    orphan.ok("rollback", &[]);
    assert_eq!(orphan.sh("echo $STEP *"), "old\n");
    let unknown = new_id();
    assert_fails(&mut orphan.command("rollback", &[&unknown]), &unknown);
}

#[test]
fn forks_made_without_a_gateway_are_adopted_by_the_next() {
    let mut orphan = Orphan::after("touch first; STEP=1");
    let checkpoint = orphan.ok("checkpoint", &[]);
    orphan.sh("touch second; STEP=2");
    let earlier = orphan.ok("fork", &["--checkpoint", checkpoint.trim_end(), "--count", "2"]);
    let current = orphan.ok("fork", &[]);
    orphan.ok("rm", &[]);

    orphan.gateway.restart();

    let views = |ids: &str| -> Vec<_> {
        ids.lines().map(|id| orphan.gateway.attach(id).sh("echo $STEP *")).collect()
    };
    assert_eq!(views(&earlier), ["1 first old\n"; 2]);
    assert_eq!(views(&current), ["2 first old second\n"]);
}

#[test]
fn a_running_gateway_serves_a_fork_made_beside_it() {
    let gateway = Gateway::start();
    let session = gateway.session();
    session.sh("KEPT=yes");
    let fork = gateway.attach(host::output(gateway.command().args(["fork", &session.id])).trim_end());
    assert_eq!(fork.sh("echo $KEPT"), "yes\n");
    assert!(listed(&gateway).contains(&fork.id));
    fork.end();
}
