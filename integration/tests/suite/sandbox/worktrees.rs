//! Workspaces whose git data lies elsewhere.

use isoexec_integration::{Gateway, Session, Value, json, text};

use crate::fixtures::with_media;

const REPOSITORIES: &str = "export GIT_CONFIG_GLOBAL=/dev/null
    git() { command git -c user.name=test -c user.email=test@example.com -c protocol.file.allow=always \"$@\"; }
    for name in main library; do git init -q $name; git -C $name commit -q --allow-empty -m First; done
    git -C main worktree add -q ../linked; git -C main worktree add -q ../crlf; sed -i 's/$/\\r/' crlf/.git
    git -C main submodule -q add /media/library module
    mkdir pointing; ln -s ../library/.git pointing/.git";

fn session(gateway: &Gateway, workspace: &str, overlays: Value) -> Session {
    gateway.create(json!({"workspace": {"path": workspace}, "overlays": overlays}))
}

#[test]
fn create_names_the_directory_that_makes_git_add_work() {
    let gateway = with_media(REPOSITORIES).start();
    for (workspace, data) in [
        ("/media/linked", "/media/main/.git"),
        ("/media/crlf", "/media/main/.git"),
        ("/media/main/module", "/media/main/.git/modules/module"),
        ("/media/pointing", "/media/library/.git"),
    ] {
        let warnings = session(&gateway, workspace, json!([])).created["warnings"].clone();
        let [warning] = &warnings.as_array().unwrap()[..] else { panic!("{workspace}: {warnings}") };
        assert!(text(warning).contains(&format!("{data:?}; list that in overlays")), "{warning}");

        let session = session(&gateway, workspace, json!([{"path": data}]));
        assert_eq!(session.created["warnings"], json!([]));
        assert_eq!(session.sh("touch new; git add new; git status --short"), "A  new\n");
    }
    assert_eq!(session(&gateway, "/media/main", json!([])).created["warnings"], json!([]));
    let reading = gateway.create(json!({"workspace": {"path": "/media/linked", "mode": "ro"}}));
    assert_eq!(reading.created["warnings"], json!([]));
}

#[test]
fn a_git_file_that_names_no_repository_is_passed_over() {
    let gateway = with_media("").start();
    let makers = [
        "echo gitdir: /etc > .git",
        "echo gitdir: /nowhere > .git",
        "printf 'gitdir: \\0\\377' > .git",
        "touch .git",
        "truncate -s 1T .git",
        "mkfifo .git",
        "ln -s /dev/zero .git",
        "ln -s .git .git",
    ];
    for (number, maker) in makers.iter().enumerate() {
        gateway.namespace().sh("/media", &format!("mkdir {number}; cd {number}; {maker}"));
        let session = session(&gateway, &format!("/media/{number}"), json!([]));
        assert_eq!(session.created["warnings"], json!([]), "{maker}");
    }
}
