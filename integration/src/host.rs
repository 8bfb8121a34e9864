//! What the tests are told about their surroundings, and commands run outside any session.

use std::env;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The executable under test: `ISOEXEC_BIN`, or what `make build` leaves.
pub fn executable() -> PathBuf {
    env::var_os("ISOEXEC_BIN").map_or_else(|| checkout().join("target/isoexec"), PathBuf::from)
}

/// The executable of an earlier release: `ISOEXEC_RELEASED_BIN`.
#[track_caller]
pub fn released_executable() -> PathBuf {
    env::var_os("ISOEXEC_RELEASED_BIN").expect("`make test-upgrade` sets ISOEXEC_RELEASED_BIN").into()
}

/// The root of this project's checkout.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is inside the checkout")
}

/// The isolator of this pass: `ISOEXEC_TEST_ISOLATOR`, or `bwrap`.
pub fn isolator() -> String {
    env::var("ISOEXEC_TEST_ISOLATOR").unwrap_or_else(|_| "bwrap".into())
}

/// Whether the tests run in the emulated machine.
pub fn is_vm() -> bool {
    env::var("ISOEXEC_TEST_HOST").is_ok_and(|host| host == "vm")
}

/// The seeds of a property test: `ISOEXEC_TEST_CASES` of them, or `cases`, from `ISOEXEC_TEST_SEED`, or 0.
pub fn seeds(cases: u64) -> Range<u64> {
    let number = |name| {
        let value = env::var(name).ok()?;
        Some(value.parse().unwrap_or_else(|_| panic!("{name} is not a number: {value}")))
    };
    let first = number("ISOEXEC_TEST_SEED").unwrap_or(0);
    first..first + number("ISOEXEC_TEST_CASES").unwrap_or(cases)
}

/// Runs a command that must succeed and returns its standard output.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout
}

/// Runs a script that must succeed in `directory` and returns its standard output.
#[track_caller]
pub fn sh(directory: impl AsRef<Path>, script: &str) -> String {
    output(Command::new("bash").args(["-ec", script]).current_dir(directory))
}

/// The sorted names in a directory; none if it is absent.
pub fn entries(directory: impl AsRef<Path>) -> Vec<String> {
    let listing = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = listing.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}
