//! `isoexec run`: one command in a session of its own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, eventually, eventually_some, host, write_file};

use super::{Project, assert_fails, outcome};
use crate::fixtures::{await_exit, await_no_state};

impl Project {
    /// Starts endless code, and returns once its first line has arrived.
    fn start(&self, code: &str) -> Child {
        let mut child =
            self.run(&["--commit", "--", code]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "up\n");
        child
    }

    /// Runs a command that appends to `old` and makes `new`, while the host writes `old` too. Returns the exit code
    /// and standard error.
    fn run_in_conflict(&self, flags: &[&str], temporary: &Path) -> (Option<i32>, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let code = format!("echo session >> old; touch new; cat </dev/tcp/127.0.0.1/{port}");
        let mut command = self.run(flags);
        command.args(["--commit", "--", &code]).env("TMPDIR", temporary);
        let child = command.stderr(Stdio::piped()).spawn().unwrap();
        let waiting = eventually_some("the command has written", || listener.accept().ok());
        write_file(self.workspace.join("old"), "host\n");
        drop(waiting);
        let output = child.wait_with_output().unwrap();
        (output.status.code(), String::from_utf8_lossy(&output.stderr).into())
    }

    #[track_caller]
    fn assert_no_trace(&self) {
        assert_eq!(host::entries(&self.workspace), ["old"]);
        eventually("the supervisor ends", || self.gateway.supervisors().is_empty());
        await_no_state(&self.gateway);
    }
}

#[test]
fn gives_the_output_and_exit_code_and_leaves_no_trace() {
    let project = Project::new();
    let found =
        outcome(&mut project.run(&["-q", "--", "cat old; rm old; touch new; echo warning >&2; exit 7"]));
    assert_eq!(found, (Some(7), "old\n".into(), "warning\n".into()));
    project.assert_no_trace();
}

#[test]
fn several_words_are_passed_as_they_are() {
    let project = Project::new();
    let words = ["--", "printf", "[%s]", "a b", "$HOME", "it's", "", "*", "two\nlines", "--commit"];
    assert_eq!(host::output(&mut project.run(&words)), "[a b][$HOME][it's][][*][two\nlines][--commit]");
    assert_eq!(outcome(&mut project.run(&["--", "no-such-program", "argument"])).0, Some(127));
}

#[test]
fn bytes_pass_through_standard_input_and_output() {
    let project = Project::new();
    let bytes: Vec<u8> = (0..=255).cycle().take(300_000).collect();
    let input = project.gateway.root().join("input");
    fs::write(&input, &bytes).unwrap();
    let output = project.run(&["--", "cat"]).stdin(File::open(&input).unwrap()).output().unwrap();
    assert!(output.stdout == bytes, "{}", String::from_utf8_lossy(&output.stderr));

    let mut child =
        project.run(&["--", "wc -c"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"piped").unwrap();
    assert_eq!(child.wait_with_output().unwrap().stdout, b"5\n");

    fs::write(&input, vec![b'x'; 20 << 20]).unwrap();
    assert_eq!(host::output(project.run(&["--", "wc -c"]).stdin(File::open(&input).unwrap())), "20971520\n");
}

#[test]
fn the_command_may_end_before_its_input_does() {
    let project = Project::new();
    let mut endless = Command::new("yes").stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(
        host::output(project.run(&["--", "head -n 2"]).stdin(endless.stdout.take().unwrap())),
        "y\ny\n"
    );
    endless.wait().unwrap();

    let (silent, _writer) = std::io::pipe().unwrap();
    assert_eq!(
        outcome(project.run(&["--", "exit 3"]).stdin(silent)),
        (Some(3), String::new(), String::new())
    );
    project.assert_no_trace();
}

#[test]
fn the_user_can_be_chosen() {
    let project = Project::new();
    assert_eq!(host::output(&mut project.run(&["--user", "nobody", "--", "id", "-un"])), "nobody\n");
    assert_fails(&mut project.run(&["--user", "no-such-user", "--", "true"]), "no-such-user");
}

#[test]
fn the_workspace_and_its_mode_can_be_chosen() {
    let project = Project::new();
    let name = project.workspace.file_name().unwrap().to_str().unwrap();
    let touch = |mode| {
        let mut command = project.run(&["-w", name, "--mode", mode, "--", "touch", mode]);
        outcome(command.current_dir(project.gateway.root())).0
    };
    assert_eq!(["overlay", "ro", "rw"].map(touch), [Some(0), Some(1), Some(0)]);
    assert_eq!(host::entries(&project.workspace), ["old", "rw"]);
}

#[test]
fn the_diff_is_always_written_and_the_commit_only_on_success() {
    let project = Project::new();
    for (code, expected) in [(1, "old"), (0, "new")] {
        let script = format!("echo {code} > new; rm old; exit {code}");
        let found = outcome(&mut project.run(&["--diff", "../diff.tgz", "--commit", "--", &script]));
        assert_eq!(found.0, Some(code), "{found:?}");
        assert_eq!(host::sh(project.gateway.root(), "tar -xOzf diff.tgz new .wh.old"), format!("{code}\n"));
        assert_eq!(host::entries(&project.workspace), [expected]);
    }
}

#[test]
fn the_file_for_the_diff_is_not_there_while_the_command_runs() {
    let project = Project::new();
    let (code, listing, _) = outcome(&mut project.run(&["--diff", "diff.tgz", "--commit", "--", "ls; rm *"]));
    assert_eq!((code, &*listing), (Some(0), "old\n"));
    assert_eq!(host::entries(&project.workspace), ["diff.tgz"]);
}

#[test]
fn changes_are_kept_another_way_when_one_fails() {
    let project = Project::new();
    let temporary = project.gateway.directory("temporary");
    let run = |args: &[&str], fate: &str| assert_fails(project.run(args).env("TMPDIR", &temporary), fate);

    run(&["--diff", "/dev/full", "--commit", "--", "echo first > new"], "were committed");
    assert_eq!(host::sh(&project.workspace, "cat new"), "first\n");

    run(&["--diff", "/dev/full", "--", "echo second > new"], temporary.to_str().unwrap());
    assert_eq!(host::sh(&temporary, "tar -xOzf isoexec-*.tar.gz new; rm isoexec-*"), "second\n");

    // It has too little room for a commit.
    let script = r#"mount -t tmpfs -o size=4k tmpfs "$0"; cd "$0"; exec "$@""#;
    let inner = project.run(&["--commit", "--", "seq 10000 > new"]);
    let mut cramped = Command::new("unshare");
    cramped.args(["--mount", "sh", "-ec", script]).arg(&project.workspace).arg(inner.get_program());
    cramped.args(inner.get_args()).envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    assert_fails(cramped.env("TMPDIR", &temporary).stdin(Stdio::null()), temporary.to_str().unwrap());
    assert_eq!(host::sh(&temporary, "tar -xOzf isoexec-*.tar.gz new | tail -n 1"), "10000\n");
}

#[test]
fn a_conflict_writes_nothing_and_the_changes_are_saved() {
    let project = Project::new();
    let temporary = project.gateway.directory("temporary");
    let (code, said) = project.run_in_conflict(&[], &temporary);
    assert_eq!(code, Some(1));
    assert!(said.contains("\"old\"") && said.contains(temporary.to_str().unwrap()), "{said}");
    assert_eq!(host::sh(&temporary, "tar -xOzf isoexec-*.tar.gz old new"), "old\nsession\n");
    assert_eq!(host::sh(&project.workspace, "cat old"), "host\n");
    project.assert_no_trace();
}

#[test]
fn changes_that_cannot_be_saved_stay_in_the_session() {
    let project = Project::new();
    let (code, said) = project.run_in_conflict(&[], &project.gateway.root().join("absent"));
    assert_eq!(code, Some(1));
    let id = said.split_once("in session ").and_then(|(_, rest)| rest.split(',').next()).expect(&said);
    host::output(project.gateway.command().args(["commit", id, "--strategy", "overwrite"]));
    assert_eq!(host::sh(&project.workspace, "cat old new"), "old\nsession\n");
    host::output(project.gateway.command().args(["rm", id]));
    eventually("the supervisor ends", || project.gateway.supervisors().is_empty());
}

#[test]
fn a_strategy_settles_a_conflict() {
    for (strategy, said, content) in
        [("overwrite", "", "old\nsession\n"), ("skip-existing", "isoexec: skipped old\n", "host\n")]
    {
        let project = Project::new();
        let found = project.run_in_conflict(&["--quiet", "--strategy", strategy], project.gateway.root());
        assert_eq!(found, (Some(0), said.into()));
        assert_eq!(host::sh(&project.workspace, "cat old new"), content);
    }
}

#[test]
fn flags_for_changes_that_nothing_keeps_are_refused() {
    let project = Project::new();
    assert_fails(&mut project.run(&["--strategy", "overwrite", "--", "true"]), "--commit");
    assert_fails(&mut project.run(&["--exclude", "*.pyc", "--", "true"]), "--diff");
}

#[test]
fn ctrl_c_ends_it_with_130() {
    let project = Project::new();
    let mut child = project.start("touch new; trap '' INT; echo up; sleep 1000");
    let processes = process::descendants(project.gateway.supervisors()[0]);

    process::signal(child.id(), Signal::INT);

    await_exit(&[processes, vec![child.id()]].concat());
    assert_eq!(child.wait().unwrap().code(), Some(130));
    project.assert_no_trace();
}

#[test]
fn the_session_ends_when_the_command_is_killed_or_loses_its_reader() {
    let project = Project::new();
    for signal in [Some(Signal::TERM), Some(Signal::KILL), None] {
        let mut child = project.start("touch new; yes up");
        let unread = || rustix::io::ioctl_fionread(child.stdout.as_ref().unwrap()).unwrap();
        eventually("the output backs up", || unread() > 32 << 10);
        match signal {
            Some(signal) => assert!(process::signal(child.id(), signal)),
            None => drop(child.stdout.take()),
        }
        // A write to the full pipe must not keep it from ending.
        await_exit(&[child.id()]);
        assert!(!child.wait().unwrap().success());
        project.assert_no_trace();
    }
}

#[test]
fn bad_arguments_run_nothing() {
    let project = Project::new();
    assert_fails(&mut project.run(&["-w", "old", "--", "echo ran"]), "old");
    assert_fails(&mut project.run(&["--isolation-allowed-workspace", "/usr", "--", "echo ran"]), "workspace");
    for args in [&[][..], &["--mode", "sideways", "--", "echo ran"]] {
        let (code, stdout, _) = outcome(&mut project.run(args));
        assert_eq!((code, &*stdout), (Some(2), ""), "{args:?}");
    }
    project.assert_no_trace();
}

#[test]
fn works_beside_a_running_gateway() {
    let gateway = Gateway::start();
    let session = gateway.session();
    session.sh("echo kept > file");
    let mut command = gateway.command();
    assert_eq!(
        host::output(command.current_dir(gateway.workspace()).args(["run", "--", "echo ran"])),
        "ran\n"
    );
    assert_eq!(session.sh("cat file"), "kept\n");
}
