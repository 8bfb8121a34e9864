//! What carries over from run to run, and what lasts for one.

use isoexec_integration::{Gateway, json};

use crate::fixtures::one_session;

const AWKWARD: &str = "it's \"quoted\" $(touch ran) `touch ran` $HOME \\ !x *\n\tsecond line é\n\n";

#[test]
fn the_shell_is_pid_2_in_the_workspace_of_a_host_named_sandbox() {
    let (_gateway, session) = one_session();
    assert_eq!(
        session.sh("echo $$ $# $(uname -n) $PWD"),
        format!("2 0 sandbox {}\n", session.workspace().display())
    );
}

#[test]
fn every_kind_of_state_carries_over_also_into_a_new_shell() {
    let gateway = Gateway::builder().env("INHERITED", "yes").start();
    let session = gateway.session();
    let set_up = r#"mkdir -p 'a dir/next'; cd 'a dir'; cd next; umask 077; unset INHERITED; text=$VALUE; bytes=$'\xff\x01'
        list=(one 'two words'); declare -A map=([a key]=value); declare -i number=7; readonly fixed=yes
        shopt -s extglob nullglob; alias greet='echo hello'
        match() { case $1 in +(a)) echo match;; esac; cat <<END
heredoc $1
END
        }; export -f match"#;
    session.run_with(json!({"code": set_up, "envs": {"VALUE": AWKWARD}})).success();
    let look = r#"printf '%s|' "${PWD##*/}" "${OLDPWD##*/}" $(umask) "${INHERITED-unset}" "$text" "${list[1]}" "${map[a key]}"
        printf '%q|' "$bytes" nothing-*; echo ${number@a} ${fixed@a}; greet; match aa; bash -O extglob -c 'type -t match'"#;
    let expected = format!(
        "next|a dir|0077|unset|{AWKWARD}|two words|value|$'\\377\\001'|i r\nhello\nmatch\nheredoc aa\nfunction\n"
    );
    for loss in ["true", "exit 1", "kill -9 $$", "exec true"] {
        session.run(loss);
        let run = session.run(look);
        assert_eq!((&*run.stdout, &*run.stderr), (&*expected, ""), "after `{loss}`");
    }
}

#[test]
fn what_is_removed_or_redefined_stays_so_in_a_new_shell() {
    let (_gateway, session) = one_session();
    session.sh("export gone=1 demoted=2; dropped() { :; }; changed() { echo old; }; alias short=true");
    session.sh("unset gone; export -n demoted; unset -f dropped; changed() { echo new; }; unalias short");
    session.run("kill -9 $$");
    let look = "echo ${gone-unset} $demoted $(printenv demoted) $(type -t dropped short) $(changed)";
    assert_eq!(session.sh(look), "unset 2 new\n");
}

#[test]
fn set_options_and_traps_last_for_their_run() {
    let (_gateway, session) = one_session();
    let look = "echo $-; set +o; trap -p INT TERM USR1 ERR DEBUG RETURN";
    let before = session.sh(look);
    let set = "set -aeufC -o pipefail; trap 'echo signal' INT USR1; trap '' TERM; trap 'echo bye' EXIT; trap : ERR DEBUG";
    assert_eq!(session.sh(set), "bye\n");
    assert_eq!(session.sh(look), before);
    assert_eq!(session.sh("false | true; false; echo $missing on"), "on\n");
}

#[test]
fn envs_arrive_exactly_and_last_for_their_run() {
    let gateway = Gateway::builder().env("INHERITED", "gateway").start();
    let session = gateway.session();
    session.sh("private=shell");
    let envs = json!({"NEW": AWKWARD, "INHERITED": "run", "private": "run", "EMPTY": ""});
    for ending in ["true", "exit 0", "exec true"] {
        let code = format!("printenv NEW INHERITED private EMPTY; {ending}");
        assert_eq!(
            session.run_with(json!({"code": code, "envs": envs})).success(),
            format!("{AWKWARD}\nrun\nrun\n\n")
        );
        let look = "echo ${NEW-unset} $(printenv INHERITED private) $private; ls";
        assert_eq!(session.sh(look), "unset gateway shell\n", "after `{ending}`");
    }
}

#[test]
fn a_run_with_envs_still_changes_the_session() {
    let (_gateway, session) = one_session();
    session
        .run_with(json!({"code": "copy=$GIVEN; cd /usr", "envs": {"GIVEN": "value", "PATH": "/nowhere"}}))
        .success();
    assert_eq!(session.sh("env echo $copy $PWD"), "value /usr\n");
}

#[test]
fn the_largest_variable_reaches_a_program() {
    let (_gateway, session) = one_session();
    let run =
        session.run_with(json!({"code": "printenv BIG | wc -c", "envs": {"BIG": "'".repeat(127 * 1024)}}));
    assert_eq!(run.success(), format!("{}\n", 127 * 1024 + 1));
}

#[test]
fn cwd_lasts_for_its_run_and_starts_at_the_workspace() {
    let (_gateway, session) = one_session();
    session.sh("mkdir -- \"-it's here\" elsewhere; cd elsewhere");
    let workspace = session.workspace();
    for (cwd, expected) in [("-it's here", workspace.join("-it's here")), ("/usr", "/usr".into())] {
        for ending in ["true", "exit 0"] {
            let run = session.run_with(json!({"code": format!("pwd; {ending}"), "cwd": cwd}));
            assert_eq!(run.success(), format!("{}\n", expected.display()));
            assert_eq!(session.sh("basename $PWD"), "elsewhere\n");
        }
    }
}

#[test]
fn a_missing_cwd_fails_the_run() {
    let (_gateway, session) = one_session();
    let run = session.run_with(json!({"code": "echo ran", "cwd": "absent", "envs": {"GIVEN": "value"}}));
    assert!(run.exit_code != 0 && run.stdout.is_empty() && run.stderr.contains("absent"), "{run:?}");
    assert_eq!(session.sh("echo ${GIVEN-unset}"), "unset\n");
}

#[test]
fn a_job_from_an_earlier_run_can_be_waited_for() {
    let (_gateway, session) = one_session();
    session.sh("sleep 1000 & job=$!");
    crate::fixtures::await_process(&session, "sleep 1000");
    assert_eq!(session.sh("kill $job; wait $job; echo $?"), "143\n");
}
