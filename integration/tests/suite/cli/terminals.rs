//! `run` and `exec` at a terminal.

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, Image, Session, Terminal, eventually, host, json};

use super::{Orphan, Project};
use crate::fixtures::{AWAIT_GATE, await_no_state, await_process, one_session, open_gate, read};

fn exec(gateway: &Gateway, session: &Session, args: &[&str]) -> Terminal {
    let mut command = gateway.command();
    command.args(["exec", &session.id]).args(args);
    Terminal::start(command)
}

#[test]
fn a_shell_has_job_control_ctrl_c_and_the_windows_size() {
    let (project, orphan) = (Project::new(), Orphan::after("true"));
    let shell = ["--", "PS1='ready> ' bash --norc"];
    for command in [project.run(&shell), orphan.command("exec", &shell)] {
        let mut terminal = Terminal::start(command);
        terminal.expect("ready> ").press("stty size; echo $TERM\r").expect("24 80\r\nxterm\r\n");
        let sleeper = "sh -c 'echo $((6*7)); exec sleep 1000'\r";
        terminal.press(sleeper).expect("42").press("\x03").expect("ready> ");
        terminal.press("echo code $?\r").expect("code 130");
        terminal
            .press(sleeper)
            .expect("42")
            .press("\x1a")
            .expect("Stopped")
            .press("kill -9 %1; wait -f %1\r");
        terminal.resize(50, 132).press("until [ \"$(stty size)\" = '50 132' ]; do :; done; echo $((7*8))\r");
        terminal.expect("56").press("exit 7\r");
        assert_eq!(terminal.finish().0, Some(7));
    }
}

#[test]
fn python_an_editor_git_and_a_password_prompt_work() {
    let project = Project::new();
    let mut python = Terminal::start(project.run(&["--", "python3", "-q"]));
    python.expect(">>> ").press("6 * 7\r").expect("42").expect(">>> ").press("\x04");
    assert_eq!(python.finish().0, Some(0));

    let mut vim = Terminal::start(project.run(&["--commit", "--", "vim", "-u", "NONE", "-n", "old"]));
    vim.expect("old").press("Aer\x1b:wq\r");
    assert_eq!((vim.finish().0, &*read(project.workspace.join("old"))), (Some(0), "older\n"));

    host::sh(&project.workspace, "git init -q; git add old; echo newer > old");
    let mut git = Terminal::start(project.run(&["-q", "--", "git add -p; git --no-pager diff --cached"]));
    git.expect("Stage this hunk").press("y\r").expect("newer");
    assert_eq!(git.finish().0, Some(0));

    let ask = "import getpass; print(len(getpass.getpass()))";
    let mut prompt = Terminal::start(project.run(&["--user", "nobody", "--", "python3", "-c", ask]));
    let (code, shown) = prompt.expect("Password: ").press("sesame\r").finish();
    assert!(code == Some(0) && shown.ends_with("Password: \n6\n"), "{shown:?}");
}

#[test]
fn ctrl_c_reaches_the_command_and_a_signal_restores_the_terminal() {
    let project = Project::new();
    let mut caught =
        Terminal::start(project.run(&["--", "trap 'exit 9' INT; echo up; while :; do sleep 0.1; done"]));
    assert_eq!(caught.expect("up").press("\x03").finish().0, Some(9));

    let mut plain = Terminal::start(project.run(&["--", "touch new; echo up; exec sleep 1000"]));
    let (code, shown) = plain.expect("up").press("\x03").finish();
    assert!(code == Some(130) && shown.contains("1 added"), "{code:?} {shown:?}");

    for signal in [Signal::TERM, Signal::HUP, Signal::QUIT] {
        let mut ended = Terminal::start(project.run(&["--", "echo up; sleep 1000"]));
        process::signal(ended.expect("up").pid(), signal);
        assert_eq!(ended.finish().0, Some(128 + signal.as_raw()));
    }
    await_no_state(&project.gateway);
}

#[test]
fn there_is_no_terminal_unless_all_three_streams_are_one_and_it_is_wanted() {
    let project = Project::new();
    let probe = "'for fd in 0 1 2; do test -t $fd && printf T || printf -; done; echo'";
    let isoexec = host::executable().display().to_string();
    let cases = [
        ("", "", "TTT"),
        ("-T", "", "---"),
        ("", "| cat", "---"),
        ("", "2>/dev/null", "---"),
        ("", "& wait", "---"),
        ("-it", "| cat", "TTT"),
    ];
    for (flag, rest, expected) in cases {
        let script = format!("set -m; {isoexec} run {flag} -- {probe} {rest}");
        let outer = project.run(&[]);
        let mut command = std::process::Command::new("bash");
        command.args(["-c", &script]).current_dir(&project.workspace);
        command.envs(outer.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let (_, shown) = Terminal::start(command).finish();
        assert_eq!(shown.lines().next().map(str::trim), Some(expected), "{script}");
    }
}

#[test]
fn typed_lines_and_variables_reach_a_command_that_has_no_terminal() {
    let project = Project::new();
    let code = "read -r line; echo $GIVEN:$line";
    let mut terminal = Terminal::start(project.run(&["-Ti", "-e", "GIVEN=a=b", "--", code]));
    assert_eq!(terminal.press("typed\r").finish(), (Some(0), "typed\na=b:typed\n".into()));
    assert_eq!(super::outcome(&mut project.run(&["-e", "A;B=1", "--", "true"])).0, Some(2));
}

#[test]
fn exec_at_a_terminal_still_shares_the_shells_state() {
    let gateway = Gateway::start();
    gateway.import("image", Image::busybox().archive());
    for session in [gateway.session(), gateway.create(json!({"image": "image"}))] {
        session.sh("mkdir -p sub/deeper; cd sub; SEEN=yes; exec 7> held; sleep 1000 & JOB=$!");
        let (code, shown) =
            exec(&gateway, &session, &["--", "test -t 0 && echo $SEEN ${PWD##*/}; ls"]).finish();
        assert!(code == Some(0) && shown.starts_with("yes sub\n"), "{shown:?}");
        let change = "cd deeper; export NEW=1; unset SEEN; umask 077; sleep 1001 & exit 3";
        assert_eq!(exec(&gateway, &session, &["--", change]).finish(), (Some(3), String::new()));
        let state = session
            .sh("echo ${PWD##*/} $NEW ${SEEN-gone} $(umask) ${LINES-none}; env | grep -c TERM=xterm; :");
        assert_eq!(state, "deeper 1 gone 0077 none\n0\n");
        await_process(&session, "sleep 1001");
        // It is still the same shell, with its job and its open file.
        assert_eq!(session.sh("echo kept >&7; kill $JOB; wait $JOB; echo $?; cat ../held"), "143\nkept\n");
    }
}

#[test]
fn a_state_that_comes_back_from_a_terminal_is_what_the_shell_itself_would_have() {
    let gateway = Gateway::start();
    let before = "declare -A map=([a]=1); declare -i n=1; readonly FIXED=1; list=(1 2); export OUT=1; \
        old() { :; }; alias ll='ls -l'; mkdir -p a b; pushd a";
    let changes = [
        "map[b]=2; n+=1; list+=(3); export -n OUT; unset -f old; new() { echo new; }; unalias ll; pushd ../b",
        "unset map list HOME; declare -n ref=n; shopt -s nullglob; ulimit -Sn 99; IFS=:; popd; set -e; false",
    ];
    let state = "declare -p map n FIXED list OUT ref IFS HOME PATH; declare -f old new; alias; dirs | wc -w; \
        shopt nullglob; ulimit -Sn; echo ${PWD##*/}";
    let workspace = gateway.workspace();
    let [direct, aside] = [(); 2].map(|()| gateway.session_over(&workspace, json!({})));
    for session in [&direct, &aside] {
        session.sh(before);
    }
    for change in changes {
        direct.run(change);
        exec(&gateway, &aside, &["--", change]).finish();
        assert_eq!(aside.run(state).stdout, direct.run(state).stdout, "{change}");
    }
}

#[test]
fn ctrl_z_does_not_strand_a_command_and_an_open_terminal_holds_up_no_run() {
    let (gateway, session) = one_session();
    let mut terminal = exec(&gateway, &session, &["--", "echo up; cat; cd /"]);
    terminal.expect("up").press("\x1a");
    session.sh("MOVED=on");
    let (code, shown) = terminal.press("one\r").expect("one\r\none").press("\x04").finish();
    assert!(code == Some(0) && shown.contains("were not kept"), "{shown:?}");
    assert_eq!(session.sh("echo $MOVED $PWD"), format!("on {}\n", session.workspace().display()));
}

#[test]
fn exec_does_not_wait_behind_a_busy_shell() {
    let (gateway, session) = one_session();
    session.sh("SEEN=yes; greet() { echo hello; }");
    let mut busy = session.stream(json!({"code": format!("echo up; {AWAIT_GATE}")}));
    busy.until_output("up");
    let exec = |code| super::outcome(gateway.command().args(["exec", &session.id, "--", code]));
    assert_eq!(exec("greet; echo $SEEN >&2; exit 4"), (Some(4), "hello\n".into(), "yes\n".into()));
    let (code, _, warning) = exec("LOST=1");
    assert!(code == Some(0) && warning.contains("were not kept"), "{warning}");

    open_gate(&session);
    busy.finish().success();
    eventually("the control directory is cleared", || !session.sh("ls /dev/shell").contains('-'));
    assert_eq!(session.sh("echo ${LOST-unset}"), "unset\n");
}

#[test]
fn a_patch_is_coloured_on_a_terminal_alone() {
    let orphan = Orphan::after("printf '++ x\\n\\033[2J\\n' > old");
    let (_, shown) = Terminal::start(orphan.command("diff", &["--patch"])).finish();
    for line in ["\x1b[1m+++ b/old\x1b[m", "\x1b[31m-old\x1b[m", "\x1b[32m+++ x\x1b[m", "+\u{fffd}[2J"] {
        assert!(shown.contains(line), "{line:?} is not in {shown:?}");
    }
    let mut declined = orphan.command("diff", &["--patch"]);
    declined.env("NO_COLOR", "1");
    assert!(!Terminal::start(declined).finish().1.contains('\x1b'));
    assert!(orphan.ok("diff", &["--patch"]).contains("\n-old\n+++ x\n+\x1b[2J\n"));
}
