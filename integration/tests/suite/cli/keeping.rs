//! Looking at changes and then keeping them: the summary, `--keep`, `create`, `apply` and `cp`.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Image, host, json, snapshot, text};

use super::{Project, assert_fails, ls, outcome};
use crate::fixtures::{await_no_state, read};

impl Project {
    fn command(&self, args: &[&str]) -> Command {
        let mut command = self.gateway.command();
        command.current_dir(&self.workspace).args(args);
        command
    }

    #[track_caller]
    fn ok(&self, args: &[&str]) -> String {
        host::output(&mut self.command(args))
    }

    #[track_caller]
    fn create(&self, args: &[&str]) -> String {
        self.ok(&[&["create"], args].concat()).trim().into()
    }
}

#[test]
fn run_ends_with_what_changed_and_what_became_of_it() {
    let project = Project::new();
    let summary = |args: &[&str]| outcome(&mut project.run(args)).2;
    let work = "rm old; mkdir -p tree/sub; touch tree/sub/{a,b} $'red\\e[31m'";
    let expected = "isoexec: 5 added, 1 deleted (discarded; --keep would have kept them)\n  \
        deleted  old\n  added    red\\u{1b}[31m\n  added    tree/ and 3 in it\n";
    assert_eq!(summary(&["--", work]), expected);
    assert!(summary(&["--", "touch {1..25}"]).ends_with("\n  and 15 more\n"));
    assert!(
        summary(&["--commit", "--", "touch new; false"]).contains("(discarded, since the command failed)")
    );
    assert_eq!(
        summary(&["--commit", "--", "echo >> old"]),
        "isoexec: 1 modified (committed)\n  modified  old\n"
    );
    for silent in [&["--", "cat old"][..], &["--quiet", "--", work], &["--mode", "rw", "--", "touch new"]] {
        assert_eq!(summary(silent), "");
    }
}

#[test]
fn a_kept_session_is_looked_at_and_committed_in_part() {
    let project = Project::new();
    let (code, _, told) =
        outcome(&mut project.run(&["--keep", "-l", "try=1", "--", "echo a > a; echo b > b; exit 3"]));
    let [row] = &ls(&project.gateway)[..] else { panic!("expected one session") };
    let id = text(&row["session_id"]);
    assert!(code == Some(3) && told.contains("2 added (not committed)") && told.contains(id), "{told}");
    assert_eq!(row["labels"], json!({"try": "1"}));

    assert!(project.ok(&["diff", id, "--patch"]).contains("+++ b/b\n"));
    project.ok(&["commit", id, "--path", "a"]);
    assert_eq!(
        (read(project.workspace.join("a")), project.workspace.join("b").exists()),
        ("a\n".into(), false)
    );
    project.ok(&["rm", id]);
    await_no_state(&project.gateway);
}

#[test]
fn an_interrupt_loses_neither_a_kept_session_nor_a_diff() {
    let project = Project::new();
    let interrupt = |flags: &[&str]| {
        let mut command = project.run(&[flags, &["--", "touch new; echo up; sleep 1000"]].concat());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        process::signal(child.id(), Signal::INT);
        let ended = child.wait_with_output().unwrap();
        assert_eq!(ended.status.code(), Some(130));
        String::from_utf8(ended.stderr).unwrap()
    };
    let told = interrupt(&["--keep"]);
    let id = project.ok(&["ls", "-q"]);
    assert!(told.contains(&id) && project.ok(&["changes", id.trim()]).contains("new"), "{told}");
    project.ok(&["rm", id.trim()]);

    interrupt(&["--commit", "--diff", "saved.tar.gz"]);
    assert_eq!(
        host::sh(&project.workspace, "tar -tzf saved.tar.gz | grep -c new; ls"),
        "1\nold\nsaved.tar.gz\n"
    );
    await_no_state(&project.gateway);
}

#[test]
fn another_user_may_be_given_the_workspace() {
    let project = Project::new();
    let args = ["--user", "nobody", "--own"];
    host::output(&mut project.run(&[&args[..], &["--commit", "--", "id -un >> old"]].concat()));
    assert_eq!(host::sh(&project.workspace, "cat old; stat -c %U old"), "old\nnobody\nroot\n");
    assert_fails(&mut project.run(&[&args[..], &["--mode", "rw", "--", "true"]].concat()), "--own");
}

#[test]
fn create_makes_a_session_that_takes_anothers_diff() {
    let project = Project::new();
    let [first, second, third] = [(); 3].map(|()| project.create(&["--label", "job=a"]));
    project.ok(&["exec", &first, "--", "rm old; echo new > new"]);
    let diff = project.gateway.root().join("diff.tar.gz");
    project.ok(&["diff", &first, "-o", diff.to_str().unwrap()]);
    project.ok(&["apply", &second, diff.to_str().unwrap()]);
    host::output(project.command(&["apply", &third]).stdin(std::fs::File::open(&diff).unwrap()));
    for id in [&second, &third] {
        assert_eq!(project.ok(&["exec", id, "--", "ls; cat new"]), "new\nnew\n");
    }
    assert_fails(&mut project.command(&["apply", &second, "absent.tar"]), "absent.tar");
    assert_fails(&mut project.command(&["apply", &second, "old"]), "tar");

    let (_, _, warning) = outcome(&mut project.command(&["create", "-w", "tpyo", "-l", "job=a"]));
    assert!(warning.contains("tpyo\" did not exist"), "{warning}");
    assert_fails(&mut project.command(&["create", "-w", "absent/../up"]), "climbs");
    project.ok(&["rm", "--label", "job=a"]);
    await_no_state(&project.gateway);
}

#[test]
fn cp_puts_things_where_cp_does() {
    let project = Project::new();
    let make = "mkdir -p tree/sub into/tree; echo 1 > tree/sub/a; ln -s sub/a tree/link; echo 2 > into/tree/kept; \
        echo 3 > tool; chmod 755 tool old; ln -s into way; chmod 700 tree into/tree; ln tree/sub/a tree/hard; \
        truncate -s 300K tree/sparse; echo end >> tree/sparse; mkfifo tree/fifo";
    let cases = [
        "tool new",
        "tool into",
        "tool way",
        "tool old",
        "tree new",
        "tree into",
        "tree/. into",
        "tree/ way/",
    ];
    let listing =
        |top: &Path| host::sh(top, r"find . -printf '%p %M %l\n' -type f -exec sha1sum {} \; | sort");
    host::sh(&project.workspace, make);
    let id = project.create(&[]);
    for (number, case) in cases.into_iter().enumerate() {
        let (source, dest) = case.split_once(' ').unwrap();
        let [oracle, inward, outward] = ["oracle", "in", "out"].map(|name| {
            let copy = project.gateway.directory(&format!("{name}-{number}"));
            host::sh(&project.workspace, &format!("cp -a . {copy:?}"));
            copy
        });
        host::sh(&oracle, &format!("cp -R {case}"));

        host::output(project.command(&["cp", &format!("{id}:{source}"), dest]).current_dir(&outward));
        assert_eq!(listing(&outward), listing(&oracle), "out: {case}");
        if dest.starts_with("into") {
            host::output(project.command(&["cp", &format!("{id}:{source}"), dest]).current_dir(&outward));
            assert_eq!(listing(&outward), listing(&oracle), "again: {case}");
        }
        let direct = project.create(&["-w", inward.to_str().unwrap(), "--mode", "rw"]);
        project.ok(&["cp", source, &format!("{direct}:{dest}")]);
        project.ok(&["rm", &direct]);
        assert_eq!(listing(&inward), listing(&oracle), "in: {case}");
    }
    assert_eq!(project.ok(&["cp", &format!("{id}:tool"), "-"]), "3\n");
    assert_fails(&mut project.command(&["cp", &format!("{id}:absent"), "."]), "absent");
    assert_fails(&mut project.command(&["cp", &format!("{id}:tree"), "tool"]), "not a directory");
    assert_fails(&mut project.command(&["cp", "absent", &format!("{id}:")]), "absent");
    assert_fails(&mut project.command(&["cp", "tool", &format!("{id}:absent/")]), "no directory");
    assert_fails(&mut project.command(&["cp", "tool", "other"]), "ID:PATH");
    project.ok(&["rm", &id]);
}

#[test]
fn what_cp_brings_out_has_no_special_bits_and_is_written_through_no_link() {
    let project = Project::new();
    let archive = project.gateway.root().join("image.tar");
    std::fs::write(&archive, Image::busybox().archive()).unwrap();
    project.ok(&["image", "import", archive.to_str().unwrap(), "image"]);
    let (id, outside) = (project.create(&["--image", "image"]), project.gateway.directory("outside"));
    let before = snapshot(&outside);
    let plant = format!(
        "mkdir /out; cd /out; ln -s {outside:?} dir; ln -s {outside:?}/new file; touch suid; chmod 4777 suid"
    );
    project.ok(&["exec", &id, "--", &plant]);
    project.ok(&["cp", &format!("{id}:/out"), "."]);
    assert_eq!(host::sh(&project.workspace, "stat -c %a out/suid").trim(), "755");

    project.ok(&["exec", &id, "--", "rm dir file; mkdir -m 777 dir; touch dir/new file"]);
    for (source, dest) in [("/out/dir", "out/"), ("/out/file", "out"), ("/out", ".")] {
        project.ok(&["cp", &format!("{id}:{source}"), dest]);
        assert_eq!(snapshot(&outside), before, "{source}");
    }
    project.ok(&["rm", &id]);
}
