//! What a patch leaves out because git ignores it, and what it keeps because git tracks it.

use isoexec_integration::{Gateway, Session, json, text};

use crate::trees::{Calls, Place, copy_of, git, workspace_with};

/// `kept.log` and `build/kept` are tracked, though patterns match them.
const PROJECT: &str = "printf '%s\n' '*.log' build/ > .gitignore; put src/main; put kept.log; put build/kept
    put old.log; put build/old; git init -q; git add -A; git add -f kept.log build/kept; git commit -qm first";
const EDITS: &str =
    "for file in src/main kept.log build/kept old.log build/old new.log; do echo >> $file; done";
const TRACKED: [&str; 3] = ["build/kept", "kept.log", "src/main"];

fn session_after(gateway: &Gateway, project: &str, edits: &str) -> Session {
    let workspace = gateway.workspace();
    git::run(&workspace, project);
    let session = gateway.session_over(&workspace, json!({}));
    git::run(&session, edits);
    session
}

#[track_caller]
fn patched(gateway: &Gateway, session: &Session) -> Vec<String> {
    let patch = session.patch(&[]);
    assert_eq!(session.patch(&[("since", "fork")]), patch);
    git::paths(gateway, &patch)
}

#[test]
fn patterns_mean_what_they_do_to_git() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    let project = r#"git init -q; mkdir -p .git/info top/sub; printf '%s\n' excluded again > .git/info/exclude
        printf '%s\r\n' $'\xef\xbb\xbfbom' '#comment' '\#hash' '\!bang' 'space ' 'kept\ ' '{a,b}' '[[:digit:]]x' '$dollar' \
            $'\xff*' '*.o' '!keep.o' /anchored dir/ 'top/**/deep' 'closed/' '!closed/in' '!again' 'bad[' > .gitignore
        printf '%s\n' '!sub.o' /here > top/.gitignore; echo '*' > rules; ln -s ../../rules top/sub/.gitignore"#;
    git::run(&workspace, project);
    let edits = r#"for top in . top top/sub; do
        for name in bom '#comment' '#hash' '!bang' space 'kept ' kept a '{a,b}' 1x ax '$dollar' $'\xffy' x.o X.O keep.o sub.o \
            anchored dir/x other/dir deep closed/in excluded again here 'bad['; do put "$top/$name" x; done
        done"#;
    let plain = copy_of(&gateway, &workspace);
    let session = gateway.session_over(&workspace, json!({}));
    plain.edit(edits);
    session.edit(edits);
    for path in [".", "top", "top/sub"] {
        git::assert_patch(
            &gateway,
            &workspace.join(path),
            &plain.join(path),
            &session.patch(&[("path", path)]),
        );
    }
}

#[test]
fn a_tracked_file_is_never_left_out_whatever_form_the_index_has() {
    let gateway = Gateway::start();
    let long = "n".repeat(200);
    for form in [
        "git update-index --index-version 2".to_owned(),
        "put intended; git add -N intended".into(),
        format!("put a/{long}; git add a; git update-index --index-version 4"),
        "git update-index --split-index; put later; git add later".into(),
        "rm -rf .git; git init -q --object-format=sha256; git add -A; git add -f kept.log build/kept".into(),
    ] {
        let session = session_after(&gateway, &format!("{PROJECT}; {form}"), EDITS);
        assert_eq!(patched(&gateway, &session), TRACKED, "{form}");
    }
}

#[test]
fn nothing_that_the_session_does_to_the_repository_hides_an_edit() {
    let gateway = Gateway::start();
    for sabotage in [
        "git rm -qr --cached .; echo '*' > .git/exclude; mkdir .git/info; mv .git/exclude .git/info",
        "git commit -qam second",
        "rm -rf .git",
        "echo junk > .git/index",
        "rm .git/index; mkfifo .git/index src/.gitignore",
        "rm -rf .git; ln -s /dev/zero .git",
        "git init -q src; mkdir src/.git/info; echo '*' > src/.git/info/exclude",
    ] {
        let session = session_after(&gateway, PROJECT, &format!("{EDITS}; {sabotage}"));
        assert_eq!(patched(&gateway, &session), TRACKED, "{sabotage}");
    }
}

#[test]
fn files_that_git_is_told_to_add_or_remove_count() {
    let gateway = Gateway::start();
    let edits = "put forced.log; git add -f forced.log; git rm -q kept.log; rm -r build old.log";
    let session = session_after(&gateway, PROJECT, edits);
    assert_eq!(patched(&gateway, &session), ["build/kept", "forced.log", "kept.log"]);
}

#[test]
fn a_directory_that_ignores_itself_comes_and_goes_unseen() {
    let gateway = Gateway::start();
    let project = format!("{PROJECT}; put .venv/.gitignore '*'; put .venv/lib/x");
    let session = session_after(&gateway, &project, "mv .venv .venv2");
    assert_eq!(patched(&gateway, &session), [""; 0]);
}

#[test]
fn with_no_index_to_read_the_workspace_s_own_files_count_as_tracked() {
    let gateway = Gateway::start();
    for damage in ["rm -rf .git", "truncate -s 90 .git/index", "rm -rf .git; echo 'gitdir: /none' > .git"] {
        let parent = session_after(&gateway, &format!("{PROJECT}; {damage}"), "put build/prepared");
        let fork = parent.fork();
        fork.edit(&format!("{EDITS}; echo >> build/prepared"));
        let paths = git::paths(&gateway, &fork.patch(&[("since", "fork")]));
        assert_eq!(paths, ["build/kept", "build/old", "kept.log", "old.log", "src/main"], "{damage}");
    }
}

#[test]
fn a_submodule_has_its_own_patterns_and_index() {
    let gateway = Gateway::start();
    let library = workspace_with(&gateway, "echo '*.tmp' > .gitignore; put kept.tmp");
    git::run(&library, "git init -q; git add -Af; git commit -qm first");
    let project =
        format!("{PROJECT}; git submodule -q add -f {library:?} build/lib; git init -q build/clone");
    let edits = "cd build; put clone/x; cd lib; put a.log; put new.tmp; echo >> kept.tmp";
    let session = session_after(&gateway, &project, edits);
    assert_eq!(patched(&gateway, &session), ["build/lib/a.log", "build/lib/kept.tmp"]);
}

#[test]
fn the_repository_may_be_hidden_or_lie_outside_the_workspace() {
    let gateway = Gateway::start();
    let main = gateway.workspace();
    let linked = gateway.workspace();
    git::run(&main, &format!("{PROJECT}; git worktree add -q {linked:?}; put src/old.log"));
    linked.edit("put old.log");

    let session = gateway.session_over(&main, json!({"hide": [main.join(".git")]}));
    session.edit(EDITS);
    assert_eq!(patched(&gateway, &session), TRACKED);

    let session = gateway.create(json!({"overlays": [{"path": linked}, {"path": main.join(".git")}]}));
    git::run(&session, &format!("{EDITS}; git add -f new.log"));
    assert_eq!(patched(&gateway, &session), ["build/kept", "kept.log", "new.log", "src/main"]);

    let session = gateway.session_over(&main.join("src"), json!({}));
    session.edit("echo | tee -a main old.log new.log");
    assert_eq!(patched(&gateway, &session), ["main"]);

    let session = gateway.session_over(&main.join("build"), json!({}));
    session.edit("put new");
    assert_eq!(patched(&gateway, &session), ["new"]);
}

#[test]
fn patterns_that_would_take_too_much_are_refused_by_name() {
    let gateway = Gateway::start();
    for rules in ["truncate -s 1T src/.gitignore", "printf '**/%.0s' {1..40} > src/.gitignore"] {
        let session = session_after(&gateway, PROJECT, &format!("{EDITS}; {rules}"));
        let refusal = session.ask("/diff", &[("format", "patch")]).expect(413).json();
        assert!(text(&refusal["message"]).contains("src/.gitignore"), "{refusal}");
        assert_eq!(git::paths(&gateway, &session.patch(&[("exclude", "src")])), TRACKED[..2]);
    }
    let backtracking = "printf '*a%.0s' {1..30} > src/.gitignore; echo '*b' >> src/.gitignore";
    let name = format!("src/{}", "a".repeat(200));
    let session = session_after(&gateway, PROJECT, &format!("{backtracking}; put {name}"));
    assert_eq!(patched(&gateway, &session), ["src/.gitignore", &name]);
}
