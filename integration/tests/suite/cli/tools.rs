//! `doctor`, the generated documents, and usage errors.

use std::process::Command;

use isoexec_integration::{Gateway, Value, host};

use super::outcome;
use crate::fixtures::{await_no_state, without_spares};

const SUBCOMMANDS: &str = "serve run exec ls inspect logs kill rm changes diff commit checkpoint rollback fork image doctor completions man openapi";

fn isoexec(args: &[&str]) -> Command {
    let mut command = Command::new(host::executable());
    command.args(args);
    command
}

#[test]
fn doctor_passes_where_sessions_run_and_leaves_nothing() {
    let gateway = without_spares().start();
    let report = host::output(gateway.command().arg("doctor"));
    assert!(report.contains("overlay"), "{report}");
    assert!(super::json_of(gateway.command().arg("doctor")).to_string().contains("overlay"));
    await_no_state(&gateway);
}

#[test]
fn doctor_names_the_missing_capability() {
    let gateway = without_spares().start();
    let doctor = gateway.command();
    let mut command = Command::new("setpriv");
    command.args(["--bounding-set", "-sys_admin"]).arg(doctor.get_program()).arg("doctor");
    command.envs(doctor.get_envs().filter_map(|(name, value)| Some((name, value?))));

    let (code, stdout, stderr) = outcome(&mut command);
    assert_eq!(code, Some(1));
    assert!(format!("{stdout}{stderr}").contains("SYS_ADMIN"), "{stdout}{stderr}");
}

#[test]
fn help_completions_and_the_manual_cover_every_subcommand() {
    let documents: [&[&str]; 5] =
        [&["--help"], &["man"], &["completions", "bash"], &["completions", "zsh"], &["completions", "fish"]];
    for args in documents {
        let document = host::output(&mut isoexec(args));
        for subcommand in SUBCOMMANDS.split(' ') {
            assert!(document.contains(subcommand), "{args:?} lacks {subcommand}");
        }
    }
    assert!(host::output(&mut isoexec(&["man"])).contains(".TH"));
    assert!(host::output(&mut isoexec(&["--version"])).contains(env!("CARGO_PKG_VERSION")));
}

#[test]
fn bash_completes_a_subcommand() {
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(isoexec insp) COMP_CWORD=1; _isoexec isoexec insp isoexec; echo "${COMPREPLY[@]}""#;
    assert_eq!(host::output(Command::new("bash").args(["-c", script]).arg(host::executable())), "inspect\n");
}

#[test]
fn openapi_prints_what_the_gateway_serves() {
    let printed: Value = serde_json::from_str(&host::output(&mut isoexec(&["openapi"]))).unwrap();
    assert_eq!(printed, Gateway::start().get("/openapi.json").expect(200).json());
}

#[test]
fn usage_errors_are_status_2() {
    let gateway = without_spares().start();
    let mistakes: [&[&str]; 6] = [
        &["no-such-command"],
        &["ls", "--no-such-flag"],
        &["inspect"],
        &["fork", "id", "--count", "many"],
        &["commit", "id", "--strategy", "merge"],
        &["completions", "no-such-shell"],
    ];
    for args in mistakes {
        let (code, stdout, stderr) = outcome(gateway.command().args(args));
        assert_eq!((code, &*stdout, stderr.is_empty()), (Some(2), "", false), "{args:?}");
    }
}
