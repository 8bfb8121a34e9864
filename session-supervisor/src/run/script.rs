//! The text that a shell is given: to start a run, to take back a run's own settings, to restore a state.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use isoexec_protocol::{RunSpec, ShellState};
use memchr::memmem;

use super::effect::Effect;
use crate::plan::Dialect;
use crate::shell_text::{is_variable_name, push_quoted};

/// Starts the name of every variable and function of ours.
pub const OURS: &[u8] = b"__isoexec";
/// Variables that the shell keeps itself, and that would be wrong or refused in another.
const SHELLS_OWN: &str = "BASH BASHOPTS BASHPID BASH_ALIASES BASH_ARGC BASH_ARGV BASH_ARGV0 BASH_CMDS BASH_COMMAND \
    BASH_LINENO BASH_MONOSECONDS BASH_SOURCE BASH_SUBSHELL BASH_TRAPSIG BASH_VERSINFO BASH_VERSION BASH_XTRACEFD DIRSTACK \
    EPOCHREALTIME EPOCHSECONDS EUID FUNCNAME GROUPS HISTCMD LINENO PIPESTATUS PPID PWD RANDOM SECONDS SHELLOPTS \
    SRANDOM UID _";

/// Shell text in the making. Whatever a user wrote goes in through [`Script::word`].
pub struct Script {
    dialect: Dialect,
    pub text: Vec<u8>,
}

impl Script {
    pub fn new(dialect: Dialect) -> Self {
        Self { dialect, text: Vec::new() }
    }

    pub fn raw(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.text.extend(text.as_ref());
        self
    }

    pub fn word(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        push_quoted(&mut self.text, text.as_ref());
        self
    }

    /// Starts a command that no alias or function can take over, and whose failure does not end a POSIX shell.
    pub fn builtin(&mut self, text: &str) -> &mut Self {
        self.raw(if self.dialect == Dialect::Bash { "\\builtin " } else { "\\command " }).raw(text)
    }

    /// The lines that make the main shell carry out a run. It reads them a byte at a time, so they are short.
    pub fn run(&mut self, tag: u64, spec: &RunSpec, has_setup: bool, effect: Effect) -> &mut Self {
        self.raw(format!("__isoexec_begin {tag} {};", if spec.merge_stderr { "out" } else { "err" }));
        if has_setup {
            self.builtin(". /dev/shell/setup&&");
        }
        self.builtin(". /dev/shell/run");
        // Some errors make bash drop the rest of a line, so the end of a run has a line of its own.
        match effect {
            Effect::Nothing => self.raw("\n__isoexec_end $?\n"),
            Effect::Variables => self.raw("\n__isoexec_end $?;__isoexec_dump\n"),
            Effect::Anything => {
                self.raw(";{ __isoexec_ran $?;").builtin("set --;");
                if self.dialect == Dialect::Bash {
                    // Inside a function, these three would come back when it returns.
                    self.builtin("trap - ERR DEBUG RETURN;");
                }
                self.raw("} >/dev/null 2>&1\n__isoexec_end_anything;__isoexec_dump all\n")
            }
        }
    }

    /// Sets a run's `envs` and `cwd`. Fails if the directory cannot be entered.
    pub fn settings(&mut self, spec: &RunSpec, workspace: &Path) -> &mut Self {
        for (name, value) in &spec.envs {
            self.builtin("export ").raw(name).raw("=").word(value).raw("\n");
        }
        match &spec.cwd {
            Some(cwd) => self.builtin("cd -- ").word(workspace.join(cwd).as_os_str().as_bytes()).raw("\n"),
            None => self.raw("\\:\n"),
        }
    }

    /// What the main shell needs before `spec`, if anything: its input, its settings and how to take them back.
    pub fn setup(
        dialect: Dialect,
        spec: &RunSpec,
        may_trap: bool,
        state: &ShellState,
        workspace: &Path,
    ) -> Option<Self> {
        let may_trap = may_trap && dialect == Dialect::Bash;
        if spec.envs.is_empty() && spec.cwd.is_none() && spec.stdin.is_none() && !may_trap {
            return None;
        }
        let mut script = Self::new(dialect);
        script.raw("__isoexec_undo=").word(Self::undo(dialect, spec, state).text).raw("\n");
        if spec.stdin.is_some() {
            script.raw("\\command exec </dev/shell/stdin\n");
        }
        if may_trap && !state.commands.iter().any(|name| name == b"exit") {
            script.raw("__isoexec_guard_exit\n");
        }
        if may_trap && !spec.code.contains("ERR") {
            script.raw("__isoexec_guard_errexit\n");
        }
        script.settings(spec, workspace);
        Some(script)
    }

    fn undo(dialect: Dialect, spec: &RunSpec, state: &ShellState) -> Self {
        let mut script = Self::new(dialect);
        let mut names: Vec<_> = spec.envs.iter().map(|(name, _)| name.as_bytes()).collect();
        if spec.cwd.is_some() {
            script.builtin("cd -- ").word(&state.directory).raw("\n");
            names.push(b"OLDPWD");
        }
        names.retain(|name| !is_shells_own(name));
        script.unset(&names);
        for (_, line) in declarations(&state.variables).filter(|(name, _)| names.contains(name)) {
            // It is evaluated inside a function, where a plain `declare` would be local.
            match line.strip_prefix(b"declare ") {
                Some(rest) => script.raw("\\declare -g ").raw(rest),
                None => script.raw(line),
            };
        }
        script
    }

    /// Brings a new shell, which was started with `environment`, into `state`.
    pub fn restore(&mut self, state: &ShellState, environment: &BTreeMap<OsString, OsString>) -> &mut Self {
        // Setting a variable again is not free: for `LANG`, bash loads the whole locale.
        let (kept, changed): (Vec<_>, Vec<_>) = declarations(&state.variables)
            .partition(|&(name, line)| is_as_inherited(name, line, environment));
        let inherited = environment.keys().map(|name| name.as_bytes()).filter(|name| is_variable_name(name));
        let is_outdated = |name: &&[u8]| !is_shells_own(name) && kept.iter().all(|(other, _)| other != name);
        self.unset(&inherited.filter(is_outdated).collect::<Vec<_>>());
        for (name, line) in changed {
            if name == b"BASHOPTS" {
                // Functions that use `extglob` cannot even be read without it.
                let options = line.split(|&byte| byte == b'"').nth(1).unwrap_or_default();
                self.raw("[[ $BASHOPTS == ")
                    .word(options)
                    .raw(" ]] || { eval \"shopt -u ${BASHOPTS//:/ }\"; shopt -s");
                for option in options.split(|&byte| byte == b':') {
                    self.raw(" ").word(option);
                }
                self.raw("; }\n");
            } else if !is_shells_own(name) {
                self.raw(line);
            }
        }
        self.builtin("umask ")
            .word(&state.umask)
            .raw("\n")
            .raw(&state.functions)
            .raw("\n")
            .raw(&state.aliases)
    }

    fn unset(&mut self, names: &[&[u8]]) {
        self.builtin("unset -v");
        for name in names {
            self.raw(" ").raw(name);
        }
        self.raw("\n");
    }
}

/// The state of a shell that has done nothing yet.
pub fn initial_state(environment: &BTreeMap<OsString, OsString>, directory: &Path) -> ShellState {
    let exported = environment.iter().filter(|(name, _)| is_variable_name(name.as_bytes()));
    let variables = exported.flat_map(|(name, value)| export(name.as_bytes(), value.as_bytes())).collect();
    let directory = directory.as_os_str().as_bytes().to_vec();
    ShellState { directory, umask: b"022".to_vec(), variables, ..ShellState::default() }
}

fn export(name: &[u8], value: &[u8]) -> Vec<u8> {
    let mut script = Script::new(Dialect::Posix);
    script.raw("export ").raw(name).raw("=").word(value).raw("\n");
    script.text
}

/// Whether `line` of a state only repeats what a new shell has from `environment`.
fn is_as_inherited(name: &[u8], line: &[u8], environment: &BTreeMap<OsString, OsString>) -> bool {
    environment.get(OsStr::from_bytes(name)).map(|value| value.as_bytes()).is_some_and(|value| {
        // As it starts, bash resets `IFS`, and runs `BASH_ENV`, which may change anything.
        let is_untouched = name != b"IFS" && !environment.contains_key(OsStr::new("BASH_ENV"));
        let is_declared = || line == [b"declare -x ", name, b"=\"", value, b"\"\n"].concat();
        line == export(name, value) || (is_untouched && !value.contains(&b'\\') && is_declared())
    })
}

fn is_shells_own(name: &[u8]) -> bool {
    name.starts_with(OURS) || SHELLS_OWN.split_whitespace().any(|own| own.as_bytes() == name)
}

/// The output of `declare -f` less our own functions, which would take longer to read again than most states.
/// It is sorted, and each of ours is followed by the line that makes it read-only.
pub fn without_ours(functions: &[u8]) -> Vec<u8> {
    const LAST: &[u8] = b"\ndeclare -fr __isoexec_return\n";
    let first = memmem::find(functions, b"__isoexec_begin () \n");
    match first.and_then(|first| Some((first, first + memmem::find(&functions[first..], LAST)?))) {
        Some((first, last)) => [&functions[..first], &functions[last + LAST.len()..]].concat(),
        None => functions.to_vec(),
    }
}

/// The variables in the output of `declare -p`, `export -p` or `set`, each with its whole line.
fn declarations(dump: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    named_lines(dump).filter(|(name, _)| is_variable_name(name))
}

/// Splits a shell's listing into lines, though quotes may hold line breaks, and finds what each defines.
pub fn named_lines(mut dump: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        let line;
        (line, dump) = dump.split_at(line_length(dump)?);
        let head = &line[..memchr::memchr2(b'=', b'\n', line)?];
        Some((head.rsplit(|&byte| byte == b' ').next()?, line))
    })
}

fn line_length(text: &[u8]) -> Option<usize> {
    // The quote that is open, and whether backslashes count in it.
    let mut open = None;
    let mut at = 0;
    loop {
        match (open, &text[at..]) {
            (_, []) => return None,
            (None, [b'\n', ..]) => return Some(at + 1),
            (None | Some((_, true)), [b'\\', _, ..]) => at += 1,
            (None, [b'$', b'\'', ..]) => (open, at) = (Some((b'\'', true)), at + 1),
            (None, &[quote @ (b'\'' | b'"'), ..]) => open = Some((quote, quote == b'"')),
            (Some((quote, _)), &[byte, ..]) if byte == quote => open = None,
            _ => {}
        }
        at += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_from_the_environment_is_restored() {
        let environment = [("SAME", "1"), ("CHANGED", "1"), ("GONE", "1"), ("LOCAL", "1"), ("QUOTE", "\\\"")];
        let environment = environment.map(|(name, value)| (name.into(), value.into())).into();
        let changed = "declare -x CHANGED=\"2\"\ndeclare -- LOCAL=\"1\"\ndeclare -x QUOTE=\"\\\"\"\n";
        let variables = format!("{changed}declare -x SAME=\"1\"\n").into_bytes();
        let mut script = Script::new(Dialect::Bash);
        script.restore(&ShellState { variables, ..ShellState::default() }, &environment);
        let expected = format!("\\builtin unset -v CHANGED GONE LOCAL QUOTE\n{changed}\\builtin umask");
        assert!(script.text.starts_with(expected.as_bytes()), "{}", script.text.escape_ascii());
    }

    #[test]
    fn a_dump_keeps_the_functions_on_both_sides_of_ours() {
        let script = [
            include_str!("prelude.bash"),
            include_str!("saving.bash"),
            "trap - EXIT; A() { :; }; z() { :; }",
        ];
        let listing = |script: &str| {
            let mut bash = std::process::Command::new("bash");
            bash.env_clear().arg("-c").arg(format!("{script}\ndeclare -f")).output().unwrap().stdout
        };
        assert_eq!(without_ours(&listing(&script.concat())), listing(script[2]));
    }

    #[test]
    fn a_value_cannot_pass_for_another_line() {
        let dump = b"declare -x A=\"1\\\"\ndeclare -x B=2\"\ndeclare -a C=([0]=$'\\'\\n')\nD='x\\'\"'\"'\nE=1'\nexport F\n";
        let names: Vec<_> = declarations(dump).map(|(name, _)| name).collect();
        assert_eq!(names, [b"A", b"C", b"D", b"F"]);
    }
}
