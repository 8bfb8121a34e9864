//! A shell's state as a snapshot holds it: only what the session's runs have made of it.
//!
//! The variables, functions and limits that the shell started with are left out. Some came from the daemon, and the session
//! that resumes it starts with its own.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use isoexec_protocol::{BashState, BytePath, Resume, ShellState};
use memchr::memmem;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::script::{declarations, export, value_in};
use crate::plan::{Dialect, ShellPlan};
use crate::shell_text::is_variable_name;

/// The letters of bash's `ulimit`, each with its resource and its unit.
const LIMITS: [(u8, Resource, u64); 15] = [
    (b'R', Resource::Rttime, 1),
    (b'c', Resource::Core, 1024),
    (b'd', Resource::Data, 1024),
    (b'e', Resource::Nice, 1),
    (b'f', Resource::Fsize, 1024),
    (b'i', Resource::Sigpending, 1),
    (b'l', Resource::Memlock, 1024),
    (b'm', Resource::Rss, 1024),
    (b'n', Resource::Nofile, 1),
    (b'q', Resource::Msgqueue, 1),
    (b'r', Resource::Rtprio, 1),
    (b's', Resource::Stack, 1024),
    (b't', Resource::Cpu, 1),
    (b'u', Resource::Nproc, 1),
    (b'v', Resource::As, 1024),
];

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
    let has_other_flags = line.starts_with(b"declare ") && !line.starts_with(b"declare -x ");
    let is_in_image = plan.shape.envs.iter().any(|(other, _)| other.as_bytes() == name);
    // The flags of one of the daemon's are not worth saving its value for.
    value_in(line).is_some_and(|value| value == given.as_bytes()) && !(has_other_flags && is_in_image)
}

/// `functions` without those that are still as the daemon's environment gave them.
fn own_functions(functions: &[u8], plan: &ShellPlan) -> Vec<u8> {
    // bash lays a function out in one way for the environment, and in another for a listing.
    let essence =
        |text: &[u8]| text.iter().filter(|byte| !b" \t\n;".contains(byte)).copied().collect::<Vec<_>>();
    let mut rest = [b"\n", functions].concat();
    for (key, given) in plan.environment.iter() {
        let name = key.as_bytes().strip_prefix(b"BASH_FUNC_").and_then(|rest| rest.strip_suffix(b"%%"));
        let Some(name) = name.filter(|_| plan.shape.envs.iter().all(|(own, _)| **own != **key)) else {
            continue;
        };
        let (heading, ending) =
            ([b"\n", name, b" () \n"].concat(), [b"\n\\builtin declare -fx ", name, b"\n"].concat());
        if let Some((start, end)) = memmem::find(&rest, &heading).zip(memmem::find(&rest, &ending))
            && rest
                .get(start + 1 + name.len()..end)
                .is_some_and(|body| essence(body) == essence(given.as_bytes()))
        {
            rest.drain(start..end + ending.len() - 1);
        }
    }
    rest.split_off(1)
}

/// Whether `limit`, such as `-Sn 1024`, is what a shell starts with here. `open_files` is its soft limit on those.
fn is_inherited(limit: &str, open_files: u64) -> bool {
    let Some((&[b'-', level, letter], value)) = limit.split_once(' ').map(|(flag, it)| (flag.as_bytes(), it))
    else {
        return false;
    };
    let Some((_, resource, unit)) = LIMITS.into_iter().find(|(own, ..)| *own == letter) else { return false };
    let inherited = match (level, resource) {
        (b'S', Resource::Nofile) => Some(open_files),
        (b'S', _) => getrlimit(resource).current,
        _ => getrlimit(resource).maximum,
    };
    value == inherited.map_or("unlimited".into(), |amount| (amount / unit).to_string())
}

impl SavedShell {
    /// `state` is that of a shell that was started from `plan`, with a soft limit of `open_files`.
    pub fn of(state: &ShellState, plan: &ShellPlan, open_files: u64) -> Self {
        // The last match may be of a variable that is left out.
        let all = || declarations(&state.variables).filter(|(name, _)| name != b"BASH_REMATCH");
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
            functions: text(&own_functions(&state.functions, plan)),
            aliases: text(&state.aliases),
            bash: state.bash.as_ref().map(|bash| SavedBash {
                directory_stack: bash.directory_stack.iter().map(|directory| text(directory)).collect(),
                limits: bash
                    .limits
                    .iter()
                    .filter(|limit| !is_inherited(limit, open_files))
                    .cloned()
                    .collect(),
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
