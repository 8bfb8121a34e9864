//! The command line. Wherever a command can work without a gateway, it is tested without one.

mod artifacts;
mod images;
mod keeping;
mod run;
mod sessions;
mod terminals;
mod tools;

use std::path::PathBuf;
use std::process::{Command, Output};

use isoexec_integration::process::Signal;
use isoexec_integration::{Gateway, Value, host, write_file};

use crate::fixtures::{persisted, without_spares};

/// A workspace that holds `old`, on a machine where no gateway has ever run.
struct Project {
    /// Stopped, and kept for its directories.
    gateway: Gateway,
    workspace: PathBuf,
}

impl Project {
    fn new() -> Self {
        let mut gateway = without_spares().start();
        gateway.stop(Signal::TERM);
        host::sh(gateway.root(), "rm -rf run upper");
        let workspace = gateway.workspace();
        write_file(workspace.join("old"), "old\n");
        Self { gateway, workspace }
    }

    fn run(&self, args: &[&str]) -> Command {
        let mut command = self.gateway.command();
        command.current_dir(&self.workspace).arg("run").args(args);
        command
    }
}

/// A persisted session over a workspace that holds `old`, left by a gateway that has since been killed.
struct Orphan {
    gateway: Gateway,
    id: String,
    workspace: PathBuf,
}

impl Orphan {
    fn after(code: &str) -> Self {
        let mut gateway = without_spares().start();
        let workspace = gateway.workspace();
        write_file(workspace.join("old"), "old\n");
        let session = gateway.session_over(&workspace, persisted());
        session.sh(code);
        gateway.kill();
        Self { gateway, id: session.id, workspace }
    }

    /// `isoexec SUBCOMMAND ID ARGS...`
    fn command(&self, subcommand: &str, args: &[&str]) -> Command {
        let mut command = self.gateway.command();
        command.args([subcommand, &self.id]).args(args);
        command
    }

    /// The output of a subcommand that must succeed.
    #[track_caller]
    fn ok(&self, subcommand: &str, args: &[&str]) -> String {
        host::output(&mut self.command(subcommand, args))
    }

    #[track_caller]
    fn sh(&self, code: &str) -> String {
        self.ok("exec", &["--", code])
    }
}

#[track_caller]
pub fn json_of(command: &mut Command) -> Value {
    let output = host::output(command.arg("--json"));
    serde_json::from_str(&output).unwrap_or_else(|error| panic!("{error}: {output}"))
}

#[track_caller]
pub fn ls(gateway: &Gateway) -> Vec<Value> {
    serde_json::from_value(json_of(gateway.command().arg("ls"))).expect("an array")
}

/// The exit code, standard output and standard error.
pub fn outcome(command: &mut Command) -> (Option<i32>, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code(), String::from_utf8_lossy(&stdout).into(), String::from_utf8_lossy(&stderr).into())
}

/// Asserts status 1 and one line on standard error that names `culprit`.
#[track_caller]
pub fn assert_fails(command: &mut Command, culprit: &str) {
    let (code, stdout, stderr) = outcome(command);
    assert_eq!((code, &*stdout, stderr.lines().count()), (Some(1), "", 1), "{command:?}: {stderr}");
    assert!(stderr.contains(culprit), "{culprit:?} is not named: {stderr}");
}
