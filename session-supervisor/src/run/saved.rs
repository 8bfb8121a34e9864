//! A shell's state as a snapshot holds it: only what the session's runs have made of it.
//!
//! The variables that the shell started with are left out. Some came from the daemon, and all are given anew to the
//! session that resumes it.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use isoexec_protocol::{BashState, BytePath, Resume, ShellState};
use serde::{Deserialize, Serialize};

use super::script::{declarations, export};
use crate::plan::{Dialect, ShellPlan};
use crate::shell_text::{is_variable_name, unquoted};

/// It is stored as JSON, in which a [`BytePath`] is the one form that any bytes survive. A new field needs a default.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedShell {
    /// Whose syntax the texts have.
    dialect: Dialect,
    directory: BytePath,
    umask: BytePath,
    variables: BytePath,
    /// Those that the shell started with and no longer has.
    unset: Vec<BytePath>,
    functions: BytePath,
    aliases: BytePath,
    /// `None` unless bash reported the whole state.
    bash: Option<SavedBash>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct SavedBash {
    directory_stack: Vec<BytePath>,
    limits: Vec<String>,
}

fn text(bytes: &[u8]) -> BytePath {
    BytePath::from_bytes(bytes.into())
}

/// Whether `line` only says what the shell had for `name` when it started.
fn is_as_given(name: &[u8], line: &[u8], plan: &ShellPlan) -> bool {
    let Some(given) = plan.environment.get(OsStr::from_bytes(name)) else { return false };
    let value = memchr::memchr(b'=', line).and_then(|at| unquoted(line[at + 1..].strip_suffix(b"\n")?));
    let has_other_flags = line.starts_with(b"declare ") && !line.starts_with(b"declare -x ");
    let is_in_image = plan.shape.envs.iter().any(|(other, _)| other.as_bytes() == name);
    // The flags of one of the daemon's are not worth saving its value for.
    value.is_some_and(|value| value == given.as_bytes()) && !(has_other_flags && is_in_image)
}

impl SavedShell {
    /// `state` is that of a shell that was started from `plan`.
    pub fn of(state: &ShellState, plan: &ShellPlan) -> Self {
        let all = || declarations(&state.variables);
        let own: Vec<_> =
            all().filter(|(name, line)| !is_as_given(name, line, plan)).map(|(_, line)| line).collect();
        let present: HashSet<_> = all().map(|(name, _)| name).collect();
        let given = plan.environment.keys().map(|name| name.as_bytes());
        Self {
            dialect: plan.dialect,
            directory: text(&state.directory),
            umask: text(&state.umask),
            variables: text(&own.concat()),
            unset: given.filter(|name| is_variable_name(name) && !present.contains(name)).map(text).collect(),
            functions: text(&state.functions),
            aliases: text(&state.aliases),
            bash: state.bash.as_ref().map(|bash| SavedBash {
                directory_stack: bash.directory_stack.iter().map(|directory| text(directory)).collect(),
                limits: bash.limits.clone(),
            }),
        }
    }

    /// Whether a shell that is started from `plan` can read it.
    pub fn suits(&self, plan: &ShellPlan) -> bool {
        self.dialect == Dialect::Posix || plan.dialect == Dialect::Bash
    }

    /// The state for a shell that is started from `plan`, in `start` unless the saved directory counts.
    pub fn resumed(self, plan: &ShellPlan, resume: &Resume, start: &Path) -> ShellState {
        let is_overridden = |name: &[u8]| resume.overridden.iter().any(|other| other.as_bytes() == name);
        let saved = || declarations(self.variables.as_bytes()).filter(|(name, _)| !is_overridden(name));
        let unset = self.unset.iter().map(BytePath::as_bytes).filter(|name| !is_overridden(name));
        let settled: HashSet<_> = saved().map(|(name, _)| name).chain(unset).collect();
        let given = plan.environment.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes()));
        let given = given.filter(|(name, _)| is_variable_name(name) && !settled.contains(name));
        let given = given.flat_map(|(name, value)| export(name, value));
        let directory = if resume.keeps_directory { &self.directory } else { start };
        ShellState {
            directory: directory.as_os_str().as_bytes().into(),
            umask: self.umask.as_bytes().into(),
            variables: given.chain(saved().flat_map(|(_, line)| line).copied()).collect(),
            functions: self.functions.as_bytes().into(),
            aliases: self.aliases.as_bytes().into(),
            commands: Vec::new(),
            bash: self.bash.map(|bash| BashState {
                directory_stack: bash
                    .directory_stack
                    .iter()
                    .map(|directory| directory.as_bytes().into())
                    .collect(),
                limits: bash.limits,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_of_version_1_keeps_its_text() {
        let json = r#"{"dialect":"bash","directory":"/a\udcff","umask":"0027","variables":"declare -x A=\"b\"\n","unset":["GONE"],"functions":"f () \n{ \n    :\n}\n","aliases":"alias l='ls'\n","bash":{"directory_stack":["/tmp"],"limits":["-Sn 99"]}}"#;
        let saved: SavedShell = serde_json::from_str(json).unwrap();
        assert_eq!(saved.directory.as_bytes(), b"/a\xff");
        assert_eq!(serde_json::to_string(&saved).unwrap(), json);
    }
}
