//! `diff?format=patch`, judged by git and GNU patch.

use std::path::PathBuf;

use isoexec_integration::{Gateway, Session, json, text};

use crate::trees::{Calls, Gate, Place, copy_of, git, workspace_with};

/// A session over a repository made by `project`, that repository, and a plain copy. Both it and the copy did `edits`.
#[track_caller]
fn edited(gateway: &Gateway, project: &str, edits: &str) -> (Session, PathBuf, PathBuf) {
    let workspace = workspace_with(gateway, project);
    git::run(&workspace, git::INIT);
    let plain = copy_of(gateway, &workspace);
    let session = gateway.session_over(&workspace, json!({}));
    git::run(&plain, edits);
    git::run(&session, edits);
    (session, workspace, plain)
}

const NAMES: &str = r#"names=('a b' 'end ' ' start' $'tab\there' $'new\nline' 'quo"te' 'back\slash' é $'\xff\x01' -dash 'in dir/a b' .wh.x)"#;
const TEXTS: &str = r"seq 99 > long; printf 'a\r\nb\r\nc\r\n' > crlf; printf 'a\nb' > open; echo a > closed
    echo a > emptied; : > filled; : > empty; put mode; put both; put gone; ln -s long link; printf '\xff\n' > latin";
const TEXT_EDITS: &str = r"sed -i '1d; 20s/$/!/; 27s/$/!/; 35s/$/!/; 60a-- x' long; echo end >> long
    sed -i 2s/b/B/ crlf; echo >> open; printf a > closed; : > emptied; echo a > filled; rm empty gone; : > new-empty
    chmod +x mode both; echo more >> both; put deep/er/new; ln -sfn crlf link; ln -s 'no where' new-link
    printf '\xfe\n' > latin";

#[test]
fn git_and_gnu_patch_take_every_kind_of_text_and_name() {
    let gateway = Gateway::start();
    let each = |script: &str| format!(r#"{NAMES}; for name in "${{names[@]}}"; do {script}; done"#);
    let project = each(r#"for top in edit exec old; do put "$top/$name" x; done"#);
    let edits = each(r#"put "edit/$name" y; chmod +x "exec/$name"; put "new/$name" x; put "blank/$name" ''"#);
    let (session, workspace, plain) =
        edited(&gateway, &format!("{TEXTS}; {project}"), &format!("{TEXT_EDITS}; {edits}; rm -r old"));
    let reply = session.ask("/diff", &[("format", "patch")]).expect(200);
    assert_eq!(reply.header("content-type"), Some("text/x-diff"));
    git::assert_patch(&gateway, &workspace, &plain, &reply.bytes);

    for command in ["git apply --index", "git apply --3way", ">&2 patch -p1 --binary --force -i"] {
        let copy = copy_of(&gateway, &workspace);
        git::run(&copy, "git update-index --refresh");
        git::apply(&copy, command, &reply.bytes);
        assert_eq!(git::blobs(&copy), git::blobs(&plain), "{command}");
    }
}

#[test]
fn the_text_is_git_s_own() {
    let gateway = Gateway::start();
    let (session, _, plain) = edited(&gateway, TEXTS, &format!("{TEXT_EDITS}; put 'a é'; put 'a b'"));
    let expected = git::run(&plain, "git add -A; git diff --cached --full-index --no-renames");
    assert_eq!(String::from_utf8_lossy(&session.patch(&[])), expected);
}

#[test]
fn a_three_way_merge_finds_the_old_version_by_its_id() {
    let gateway = Gateway::start();
    let (session, workspace, _) = edited(&gateway, "seq 5 > file", "sed -i 1s/1/ours/ file");
    let copy = copy_of(&gateway, &workspace);
    git::run(&copy, "sed -i 3s/3/theirs/ file; git commit -qam theirs");
    git::apply(&copy, "git apply --3way", &session.patch(&[]));
    assert_eq!(copy.edit("cat file"), "ours\n2\ntheirs\n4\n5\n");
}

#[test]
fn binary_files_apply_and_reverse_in_either_object_format() {
    let gateway = Gateway::start();
    for format in ["sha1", "sha256"] {
        let project = format!(
            r"export GIT_CONFIG_GLOBAL=/dev/null; git init -q --object-format={format}
            printf 'a\0b' | tee changed gone to-text > to-empty; echo text > to-binary"
        );
        let edits = r#"printf 'a\0c' > changed; rm gone; echo text > to-text; : > to-empty; printf '\0' >> to-binary
            for size in {1..60}; do { printf '\0'; seq 99 | head -c $size; } > new$size; done
            seq 99999 | gzip -n > large; truncate -s 17M sparse"#;
        let (session, workspace, plain) = edited(&gateway, &project, edits);
        let patch = session.patch(&[]);
        let copy = copy_of(&gateway, &workspace);
        git::run(&copy, "git update-index --refresh");
        git::apply(&copy, "git apply --index", &patch);
        assert!(git::blobs(&copy) == git::blobs(&plain));
        git::apply(&copy, "git apply --index --reverse", &patch);
        assert_eq!(git::blobs(&copy), git::blobs(&workspace));
    }
}

#[test]
fn each_type_can_take_the_place_of_each_other() {
    let gateway = Gateway::start();
    let each = |kind: &str| {
        format!(
            "file() {{ put $1; }}; link() {{ ln -s nowhere-$1 $1; }}; dir() {{ put $1/in/side; }}; fifo() {{ mkfifo $1; }}
            for old in file link dir fifo; do for new in file link dir fifo; do
                rm -rf $old-$new; ${kind} $old-$new
            done; done"
        )
    };
    let (session, workspace, plain) =
        edited(&gateway, &each("old"), &format!("{}; mkdir hollow; chown 5:5 file-file", each("new")));
    for since in ["", "fork"] {
        git::assert_patch(&gateway, &workspace, &plain, &session.patch(&[("since", since)]));
    }
}

#[test]
fn what_git_would_refuse_is_left_out() {
    let gateway = Gateway::start();
    let edits = r#"for name in .GIT 'in/.Git. ' git~1 'a\.git' .git:x; do put "deep/$name/x"; put "file/$name"; done
        put .git/hooks/pre-commit; put file/.git; ln -s x .gitmodules; put sub/.gitmodules; put .github/x; put a.git"#;
    let (session, ..) = edited(&gateway, "put kept", edits);
    let patch = session.patch(&[]);
    assert_eq!(git::paths(&gateway, &patch), [".github/x", "a.git", "sub/.gitmodules"]);
    git::apply(&gateway.workspace(), "git apply", &patch);
}

#[test]
fn names_start_at_a_lone_directory_and_otherwise_at_the_repository() {
    let gateway = Gateway::start();
    let workspace = workspace_with(
        &gateway,
        "put repo/src/a; put repo/src/b; put repo/doc/c; put loose/d; ln -s repo link",
    );
    git::run(&workspace.join("repo"), git::INIT);
    let session = gateway.session_over(&workspace, json!({}));
    session.edit("for file in repo/src/? loose/d; do echo >> $file; done; rm -r repo/doc");
    let absolute = workspace.join("repo").display().to_string();
    for (paths, expected) in [
        (&[][..], &["loose/d", "repo/doc/c", "repo/src/a", "repo/src/b"][..]),
        (&[&*absolute], &["doc/c", "src/a", "src/b"]),
        (&["repo/src/"], &["a", "b"]),
        (&["repo/doc"], &["c"]),
        (&["repo/src/a"], &["src/a"]),
        (&["repo/src/a", "repo/src/b", "repo/src/unwritten"], &["src/a", "src/b"]),
        (&["repo/doc", "loose"], &["loose/d", "repo/doc/c"]),
    ] {
        let query: Vec<_> = paths.iter().map(|path| ("path", *path)).collect();
        assert_eq!(git::paths(&gateway, &session.patch(&query)), expected, "{paths:?}");
    }
    for glob in ["src/a", "repo/src/a"] {
        let patch = session.patch(&[("path", "repo"), ("exclude", glob)]);
        assert_eq!(git::paths(&gateway, &patch), ["doc/c", "src/b"]);
    }
    for path in ["rpeo", "link", "link/src", "../up", "/etc"] {
        let refusal = session.ask("/diff", &[("format", "patch"), ("path", path)]).expect(400).json();
        assert!(text(&refusal["message"]).contains(path), "{refusal}");
    }
}

#[test]
fn the_patch_of_a_subdirectory_applies_there_as_the_manual_says() {
    let gateway = Gateway::start();
    let (session, workspace, plain) = edited(&gateway, "put src/old", "put src/old edited; put src/new");
    let copy = copy_of(&gateway, &workspace);
    git::apply(&copy, "git -C src --work-tree=. apply", &session.patch(&[("path", "src")]));
    assert_eq!(git::blobs(&copy), git::blobs(&plain));
}

#[test]
fn a_repository_that_gave_way_to_a_link_has_lost_its_files() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, "put app/file");
    git::run(&workspace.join("app"), git::INIT);
    let session = gateway.session_over(&workspace, json!({}));
    session.edit("mv app moved; ln -s moved app");
    assert_eq!(git::paths(&gateway, &session.patch(&[("path", "app")])), ["file"]);
}

#[test]
fn a_hidden_file_never_shows_as_an_old_version() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, "put dir/key SECRET; put dir/keys/one SECRET; put dir/open");
    let hidden = ["dir/key", "dir/keys", "later/key"].map(|path| workspace.join(path));
    let session = gateway.session_over(&workspace, json!({"hide": hidden}));
    session.sh("mkdir later; mv dir moved; rm -rf dir; true");
    let checkpoint = session.checkpoint();
    workspace.edit("put later/key SECRET");
    session.run("rm -rf later");
    for since in ["", "fork", &checkpoint] {
        let patch = session.patch(&[("since", since)]);
        assert_eq!(git::paths(&gateway, &patch), &["dir/open"][..usize::from(since != checkpoint)]);
    }
    session.ask("/diff", &[("format", "patch"), ("path", "dir/keys")]).expect(400);
}

#[test]
fn the_limit_counts_old_and_new_versions_but_not_what_is_ignored() {
    let gateway = Gateway::builder().args(["--isolation-diff-max-bytes", "1000"]).start();
    let project = "seq 200 > file; echo '*.log' > .gitignore";
    let (session, ..) = edited(&gateway, project, "truncate -s 1T huge.log; put small");
    assert_eq!(git::paths(&gateway, &session.patch(&[])), ["small"]);
    session.sh("echo >> file");
    session.ask("/diff", &[("format", "patch")]).expect(413);
}

#[test]
fn texts_that_are_hard_to_compare_still_give_a_right_patch() {
    let gateway = Gateway::start();
    let lines = |seed, count| {
        format!(
            "py 'import random; random.seed({seed}); print(*random.choices(\"ab\", k={count}), sep=\"\\n\")'"
        )
    };
    let write = |seed| format!("{} > tangled; {} > many", lines(seed, 4000), lines(seed, 300_000));
    let (session, workspace, plain) = edited(&gateway, &write(1), &write(2));
    git::assert_patch(&gateway, &workspace, &plain, &session.patch(&[]));
}

#[test]
fn a_patch_is_of_one_moment_while_a_process_writes() {
    let gateway = Gateway::start();
    let session = gateway.session();
    let _writer =
        Gate::process(&session, "{ while :; do echo $((++n)) >> first; echo $n >> second; done & }");
    for _ in 0..5 {
        let copy = gateway.workspace();
        git::apply(&copy, "git apply --allow-empty", &session.patch(&[]));
        let count = |name| std::fs::read_to_string(copy.join(name)).unwrap_or_default().lines().count();
        assert!((0..=1).contains(&(count("first") - count("second"))));
    }
}
