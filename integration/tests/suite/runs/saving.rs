//! The shell's state reaches every new shell however a run is spelt, or the run's warnings say what did not.

use isoexec_integration::{Gateway, Run, Session, json};

use crate::fixtures::{interrupt, one_session, with_media};
use crate::trees::Calls;

fn warnings(run: &Run) -> String {
    run.completion.get("warnings").map(ToString::to_string).unwrap_or_default()
}

/// Has `code` run and then be killed, as a timeout would.
fn kill_after(session: &Session, code: &str) {
    let mut stream = session.stream(json!({"code": format!("{code}; echo started; kill -STOP $$")}));
    stream.until_output("started");
    interrupt(session, &stream.run_id(), json!({})).expect(200);
    stream.finish();
}

/// Asserts what `look` prints in every shell that starts from the session's state.
#[track_caller]
fn assert_everywhere(session: &Session, look: &str, expected: &str) {
    let background = session.background(json!({"code": look}));
    session.wait_for(&background);
    assert_eq!(session.logs(&background), expected, "in a background run");
    assert_eq!(session.fork().sh(look), expected, "in a fork");
    let checkpoint = session.checkpoint();
    assert_eq!(session.sh(look), expected, "in the live shell");
    kill_after(session, ":");
    assert_eq!(session.sh(look), expected, "after a kill");
    session.rollback(Some(&checkpoint));
    assert_eq!(session.sh(look), expected, "after a rollback");
}

#[test]
fn an_exit_trap_loses_no_state_wherever_it_is_set() {
    let (_gateway, session) = one_session();
    let endings = [
        "exit 1",
        "builtin exit 1",
        "set -e; false",
        "trap : ERR; set -e; false",
        "set -u; : $missing",
        "trap : RETURN; trap 'echo bye $?' EXIT; exit 1",
    ];
    for (number, ending) in endings.into_iter().enumerate() {
        let text = format!("trap 'echo bye $?' EXIT; export READY={number}; {ending}");
        session.upload("/tmp/setup.sh", &text).expect(200);
        for code in [&text, ". /tmp/setup.sh", &format!("f() {{ {text}; }}; f")] {
            session.sh("unset READY");
            let run = session.run(code);
            assert_eq!((run.exit_code, &*run.stdout, &*warnings(&run)), (1, "bye 1\n", ""), "{code}");
            assert_eq!(session.sh("echo $READY"), format!("{number}\n"), "{code}");
        }
    }
}

#[test]
fn a_first_function_or_limit_is_saved_whatever_its_name_and_stays_saved() {
    for (code, look, expected) in [
        ("trap() { echo mine; }", "trap", "mine\n"),
        ("kill() { echo mine; }", "kill", "mine\n"),
        ("ulimit -Sn 77", "ulimit -Sn", "77\n"),
        ("prlimit --pid $$ --nofile=88:99", "ulimit -Sn; ulimit -Hn", "88\n99\n"),
    ] {
        let (_gateway, session) = one_session();
        for run in ["true", code, "true"] {
            session.sh(run);
        }
        assert_everywhere(&session, look, expected);
    }
}

#[test]
fn traps_behave_as_in_a_plain_bash() {
    let (gateway, session) = one_session();
    for code in [
        "trap 'echo err' ERR; f() { false; }; f; trap -p ERR; trap - ERR; false; echo end",
        "f() { trap 'echo back; trap - RETURN' RETURN; echo in; }; f; echo out",
        "trap 'echo $BASH_COMMAND' DEBUG; : one; trap - DEBUG; : two",
        "trap 'echo a' EXIT; old=$(trap -p EXIT); trap 'echo b' EXIT; eval \"$old\"",
        "trap 'echo a' 0 USR2; trap EXIT; (trap 'echo b' exit; echo c); trap -p USR2",
        "trap : NOPE 2>/dev/null || echo refused; trap 'echo got' USR1; kill -USR1 $$; trap -- - USR1",
        "f() { local x=inner; trap 'echo $x $?' EXIT; exit 0; }; f",
    ] {
        let mut bash = std::process::Command::new("bash");
        let expected = isoexec_integration::host::output(bash.current_dir(gateway.root()).args(["-c", code]));
        let run = session.run(code);
        assert_eq!((&*run.stdout, &*run.stderr), (&*expected, ""), "{code}");
    }
}

#[test]
fn what_startup_code_defines_can_change_the_state_and_be_removed() {
    let builder = with_media("echo 'nvm() { export NODE=$2; }; old() { :; }; OLD=1' > startup");
    let gateway = builder.env("BASH_ENV", "/media/startup").start();
    let session = gateway.session();
    session.sh("nvm use 18");
    assert_eq!(session.fork().sh("echo $NODE"), "18\n");
    session.sh("unset OLD old");
    assert_everywhere(&session, "echo $NODE $OLD $(type -t nvm old)", "18 function\n");
}

#[test]
fn a_function_outlives_the_option_that_it_was_read_with() {
    let (_gateway, session) = one_session();
    session
        .sh("shopt -s extglob\nf() { case aa in +(a)) echo f;; esac; }\nshopt -u extglob; g() { echo g; }");
    assert_everywhere(&session, "(shopt -s extglob; f); g; shopt -q extglob || echo off", "f\ng\noff\n");
}

#[test]
fn a_large_variable_is_saved_and_a_huge_one_is_named() {
    let (_gateway, session) = one_session();
    session.sh("printf -v large %9000000s");
    session.sh("mkdir sub; cd sub; export S=2");
    assert_eq!(session.fork().sh("echo ${PWD##*/} $S ${#large}"), "sub 2 9000000\n");
    let run = session.run("unset large; printf -v huge %22000000s; S=3");
    assert!(warnings(&run).contains("huge"), "{run:?}");
    assert_eq!(session.fork().sh("echo $S ${#huge}"), "3 0\n");
}

#[test]
fn a_moved_directory_is_followed() {
    let (_gateway, session) = one_session();
    session.sh("mkdir build; cd build");
    session.sh("mv ../build ../old; mkdir ../build");
    assert_everywhere(&session, "basename $(env pwd -P)", "old\n");
    kill_after(&session, "cd ..; mv old older");
    assert_eq!(session.sh("basename $PWD"), "older\n");
    session.wait_for(&session.background(json!({"code": "mv ../older ../oldest"})));
    assert_everywhere(&session, "basename $(env pwd -P)", "oldest\n");
    session.run_with(json!({"code": "mv oldest last", "cwd": "."})).success();
    assert_eq!(session.sh("basename $PWD"), "last\n");
}

#[test]
fn a_shell_whose_directory_is_gone_says_so_and_harms_no_other() {
    let (_gateway, session) = one_session();
    session.sh("touch precious; mkdir build; cd build");
    assert!(warnings(&session.run("rmdir ../build")).contains("removed"));
    let fork = session.fork();
    kill_after(&session, ":");
    for session in [&session, &fork] {
        let run = session.run("rm -rf ./*");
        assert!(warnings(&run).contains("build"), "{run:?}");
        assert_eq!(session.run_with(json!({"code": "ls", "cwd": "."})).success(), "precious\n");
    }
}

#[test]
fn the_directory_stack_and_limits_are_kept() {
    let (_gateway, session) = one_session();
    session.sh("cd /etc; pushd /bin; pushd /usr; ulimit -v 2000000; ulimit -Sn 200");
    session.run("set -e; false");
    assert_everywhere(&session, "dirs; ulimit -Hv; ulimit -Sn", "/usr /bin /etc\n2000000\n200\n");
}

#[test]
fn a_shell_that_cannot_save_says_so() {
    let (_gateway, session) = one_session();
    session.upload("/tmp/quiet", "set -n\n").expect(200);
    for ending in ["exec true", "kill -9 $$", ". /tmp/quiet", "builtin() { :; }"] {
        let run = session.run(&format!("K=2; {ending}"));
        assert!(warnings(&run).contains("before this run"), "{run:?}");
        let next = session.run("echo ${K-unset}");
        assert_eq!((&*next.stdout, next.completion.get("warnings")), ("unset\n", None));
    }
}

#[test]
fn the_command_line_prints_warnings() {
    let (gateway, session) = one_session();
    let output = gateway.cli(["exec", &session.id, "--", "K=2; exec true"]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("warning: the shell ended"), "{output:?}");
}

#[test]
fn a_function_that_bash_misprints_is_kept_or_named() {
    let (_gateway, session) = one_session();
    for body in ["echo one", "echo one; echo two"] {
        let odd = format!("odd() {{ if ! grep -q y <<E\nx\nE\nthen {body}; fi; }}");
        let run = session.run(&format!("{odd}; plain() {{ echo plain; }}; odd"));
        let expected = if warnings(&run).contains("odd") { "" } else { &run.stdout };
        assert_eq!(session.fork().run("odd; plain").stdout, format!("{expected}plain\n"));
    }
}

#[test]
fn a_limit_on_nested_calls_is_kept() {
    for code in ["FUNCNEST=1", "readonly FUNCNEST=1; exit"] {
        let (_gateway, session) = one_session();
        session.sh(code);
        assert_everywhere(&session, "echo $FUNCNEST", "1\n");
    }
}

#[test]
fn among_thousands_of_names_every_change_is_saved() {
    let (_gateway, session) = one_session();
    session
        .sh("for n in {1..2000}; do eval \"v$n=$n; f$n() { echo $n; }\"; done; readonly v4; readonly -f f4");
    session.sh("unset v1 f1 v3; v2=new; f2() { echo new; }; added=1; added() { :; }; declare -n v3=added");
    let look = "echo ${v1-unset} $v2 $v3 $v4 $v2000 $(type -t f1 added) $(f2) $(f4) $(f2000)";
    assert_everywhere(&session, look, "unset new 1 4 2000 function new 4 2000\n");
}

#[test]
fn a_syntax_error_in_a_sourced_substitution_never_adds_up_to_a_crash() {
    let (_gateway, session) = one_session();
    session.upload("/tmp/open", "echo $(echo open").expect(200);
    for round in 0..40 {
        session.run(". /tmp/open; true");
        assert_eq!(session.sh(&format!("echo \"$(echo \"$(echo {round})\")\"")), format!("{round}\n"));
    }
}

#[test]
fn a_runs_envs_are_in_no_file_after_it() {
    let gateway = Gateway::start();
    let session = gateway.session();
    session.run_with(json!({"code": "true", "envs": {"GIVEN": "hush"}})).success();
    assert_eq!(session.sh("find /dev/shell -type f | xargs grep -l 'hus[h]' || echo none"), "none\n");
}
