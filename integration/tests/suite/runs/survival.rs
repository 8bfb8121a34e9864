//! The session outlives whatever a run does, and keeps its state.

use isoexec_integration::{Gateway, Run, json, progress_timeout, short_timeout};

use crate::fixtures::{assert_fails, one_session};

const SET_UP: &str =
    "mkdir sub; cd sub; plain=1; export EXPORTED=2; f() { echo function; }; alias a='echo alias'; umask 027";
const LOOK: &str = "echo $plain $(/usr/bin/printenv EXPORTED) ${PWD##*/} $(f) $(umask) ${later-unset}\na";

/// Runs `code` twice in a session with state, and checks each time that the next run has that state.
/// `later` is what the variable of that name must then hold.
#[track_caller]
fn survive(code: &str, later: &str) -> Run {
    let (_gateway, session) = one_session();
    session.sh(SET_UP);
    let [first, second] = [(); 2].map(|()| {
        let run = session.run_with(json!({"code": code, "timeout_seconds": progress_timeout().as_secs()}));
        let next = session.run(LOOK);
        assert_eq!(next.stderr, "", "after {run:?}");
        assert_eq!(next.success(), format!("1 2 sub function 0027 {later}\nalias\n"), "after {run:?}");
        run
    });
    assert_eq!((first.ending(), &first.stdout), (second.ending(), &second.stdout));
    first
}

macro_rules! survives {
    ($($name:ident: $code:expr => $exit_code:expr, $stdout:expr, $later:expr;)*) => {$(
        #[test]
        fn $name() {
            let run = survive($code, $later);
            assert_eq!((run.ending(), &*run.stdout), (($exit_code, "exited"), $stdout), "{run:?}");
        }
    )*};
}

survives! {
    exit: "later=set; echo before; exit 3; echo after" => 3, "before\n", "set";
    exit_zero: "later=set; exit" => 0, "", "set";
    exit_in_a_function: "g() { local plain=local; exit 255; }; later=set; g" => 255, "", "set";
    errexit: "later=set; set -euo pipefail; false; echo after" => 1, "", "set";
    pipefail: "set -euo pipefail; (exit 4) | cat; echo after" => 4, "", "unset";
    errexit_without_a_failure: "set -e; false && echo no; false || echo yes" => 0, "yes\n", "unset";
    nounset: "later=set; set -u; echo $missing; echo after" => 1, "", "set";
    return_at_the_top: "later=set; return 5; echo after" => 5, "", "set";
    exec: "later=set; echo before; exec sh -c 'echo replaced; exit 7'" => 7, "before\nreplaced\n", "unset";
    exec_of_nothing: "exec no-such-program" => 127, "", "unset";
    sigkill_of_the_shell: "later=set; printf before; kill -9 $$" => 137, "before", "unset";
    sigterm_of_the_shell: "kill -TERM $$; sleep 1000" => 143, "", "unset";
    // A group that reaches outside the session shows as 0, and is not signalled.
    sigkill_of_the_process_group: "(($(cut -d' ' -f5 /proc/$$/stat) > 0)) && kill -9 0" => 137, "", "unset";
    open_quote: "echo before\necho 'open" => 2, "before\n", "unset";
    open_substitution: "echo $(echo open" => 2, "", "unset";
    open_block: "if true; then echo open" => 2, "", "unset";
    open_heredoc: "cat <<END\nopen\n" => 0, "open\n", "unset";
    stray_token: "later=set\n)" => 2, "", "set";
    last_line_is_a_comment: "echo text # comment" => 0, "text\n", "unset";
    missing_command: "no-such-program" => 127, "", "unset";
    reading_stdin: "cat; read -r line || echo eof" => 0, "eof\n", "unset";
    closing_the_standard_descriptors: "echo before; exec <&- >&- 2>&-" => 0, "before\n", "unset";
    redirecting_the_output: "exec >/dev/null 2>&1 </dev/zero; echo lost" => 0, "", "unset";
    using_descriptors_3_to_9:
        "for n in {3..9}; do eval \"exec $n>fd$n; echo $n >&$n\"; done; cat fd?" => 0, "3\n4\n5\n6\n7\n8\n9\n", "unset";
    closing_descriptors_3_to_9: "exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-; echo closed" => 0, "closed\n", "unset";
    xtrace_and_verbose: "set -xv; echo traced" => 0, "traced\n", "unset";
    noexec: "echo before; set -n\necho after" => 0, "before\n", "unset";
    noclobber_and_posix: "set -C -f -o posix; later=set" => 0, "", "set";
    changing_path: "PATH=/nowhere; later=set; exit 1" => 1, "", "set";
    changing_ifs: "IFS=$'\\n'x; later=set; exit 1" => 1, "", "set";
    debug_and_err_traps: "trap 'echo failed' ERR; trap : DEBUG RETURN; false; true" => 0, "failed\n", "unset";
    exit_trap: "trap 'echo cleanup' EXIT; echo work" => 0, "work\ncleanup\n", "unset";
    exit_trap_with_exit: "trap 'echo cleanup $?' EXIT; later=set; exit 3" => 3, "cleanup 3\n", "set";
    cleared_exit_trap: "trap - EXIT; later=set; exit 3" => 3, "", "set";
    functions_named_like_builtins:
        "printf() { :; }; read() { :; }; source() { :; }; declare() { :; }; set() { :; }; exit 3" => 3, "", "unset";
    a_function_named_command: "command() { builtin command \"$@\"; }; later=set" => 0, "", "set";
    a_dropped_line_with_a_debug_trap: "later=set; trap 'echo x >&2' DEBUG; shift 1 2" => 1, "", "set";
    forbidding_nested_calls: "FUNCNEST=1; later=set" => 0, "", "set";
    waiting_for_nothing: "wait; jobs; echo waited" => 0, "waited\n", "unset";
    break_outside_a_loop: "break; continue; echo after" => 0, "after\n", "unset";
}

#[test]
fn a_stopped_shell_ends_at_the_timeout() {
    let (_gateway, session) = one_session();
    session.sh("kept=yes");
    let run =
        session.run_with(json!({"code": "echo before; kill -STOP $$", "timeout_seconds": short_timeout()}));
    assert_eq!((run.ending(), &*run.stdout), ((137, "timeout"), "before\n"));
    assert_eq!(session.sh("echo $kept"), "yes\n");
}

#[test]
fn a_shell_killed_between_runs_is_replaced() {
    let (_gateway, session) = one_session();
    let shell = session.sh("kept=yes; echo $$");
    let killer = session.background(
        json!({"code": format!("kill -9 {shell}\nwhile kill -0 {} ; do sleep 0.01; done", shell.trim())}),
    );
    session.wait_for(&killer);
    assert_eq!(session.sh("echo $kept"), "yes\n");
}

#[test]
fn no_name_of_a_runs_is_taken_by_the_saving_of_it() {
    let (_gateway, session) = one_session();
    for ending in ["eval :", "trap : EXIT; exit"] {
        session.sh(&format!("status=$((status + 1)) trap=mine; {ending}"));
        session.run("kill -9 $$");
    }
    assert_eq!(session.sh("echo $status $trap"), "2 mine\n");
}

#[test]
fn a_deleted_directory_does_not_stop_the_next_shell() {
    let (_gateway, session) = one_session();
    assert_eq!(session.run("kept=yes; mkdir gone; cd gone; rmdir ../gone; exit 1").exit_code, 1);
    assert_eq!(session.sh("echo $kept"), "yes\n");
}

#[test]
fn errors_name_the_line_of_the_callers_code() {
    let (_gateway, session) = one_session();
    session.sh("true\ntrue\ntrue");
    assert_fails(&session, "true\nno-such-program", "line 2: no-such-program: command not found");
}

#[test]
fn xtrace_shows_only_the_callers_commands() {
    let (_gateway, session) = one_session();
    let run = session.run("set -x; echo one; true two");
    let traced: Vec<_> = run.stderr.lines().map(|line| line.trim_start_matches(['+', ' '])).collect();
    assert_eq!(traced, ["echo one", "true two"]);
}

#[test]
fn emptying_run_does_not_break_the_session() {
    // The gateway's `/run` is the test's own, in case the session's were not private.
    let gateway = Gateway::builder().mounts("mount -t tmpfs tmpfs /run").start();
    let session = gateway.session();
    session.run("kept=yes; rm -rf /run/* /run/.[!.]*; exit 1");
    assert_eq!(session.sh("echo $kept"), "yes\n");
}

#[test]
fn open_substitutions_never_add_up_to_a_crash() {
    let (_gateway, session) = one_session();
    for round in 0..20 {
        assert_eq!(session.run("echo $(echo open").ending(), (2, "exited"));
        assert_eq!(session.sh(&format!("echo \"$(echo {round})\"")), format!("{round}\n"));
    }
}
