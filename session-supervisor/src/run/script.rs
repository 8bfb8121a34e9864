//! The text that a shell is given: to start a run, to take back a run's own settings, to restore a state.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use isoexec_protocol::{RunSpec, ShellState};

use super::dump::Extent;
use super::launcher::NOWHERE;
use crate::plan::Dialect;
use crate::shell_text::{is_variable_name, push_quoted, unquoted};

/// Starts the name of every variable and function of ours.
pub const OURS: &[u8] = b"__isoexec";
/// Variables that the shell keeps itself, and that would be wrong or refused in another.
const SHELLS_OWN: &str = "BASH BASHOPTS BASHPID BASH_ALIASES BASH_ARGC BASH_ARGV BASH_ARGV0 BASH_CMDS BASH_COMMAND \
    BASH_LINENO BASH_MONOSECONDS BASH_SOURCE BASH_SUBSHELL BASH_TRAPSIG BASH_VERSINFO BASH_VERSION BASH_XTRACEFD DIRSTACK \
    EPOCHREALTIME EPOCHSECONDS EUID FUNCNAME GROUPS HISTCMD LINENO PIPESTATUS PPID PWD RANDOM SECONDS SHELLOPTS \
    SRANDOM UID _";
/// Variables that a new bash sets for itself, and that a run may change or unset like any other.
const BASH_DEFAULTS: &str = "HOSTNAME HOSTTYPE IFS MACHTYPE OLDPWD OPTERR OPTIND OSTYPE PS4 SHELL SHLVL TERM";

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
    /// `has_older` says that earlier runs have left processes in the shell's process group.
    pub fn run(&mut self, tag: u64, spec: &RunSpec, has_setup: bool, has_older: bool) -> &mut Self {
        let is_bash = self.dialect == Dialect::Bash;
        self.raw(format!("__isoexec_begin {tag} {};", if spec.merge_stderr { "out" } else { "err" }));
        if is_bash && has_older {
            self.builtin(". /dev/shell/older;");
        }
        if has_setup {
            self.builtin(". /dev/shell/setup&&");
        }
        self.builtin(". /dev/shell/run;{ __isoexec_ran $?;").builtin("set --;");
        if is_bash {
            // Inside a function, these three would come back when it returns.
            self.builtin("trap - ERR DEBUG RETURN;");
        }
        // Some errors make bash drop the rest of a line, so the end of a run has a line of its own.
        self.raw("}>/dev/null 2>&1\n__isoexec_finish;")
    }

    /// Ends a line by reporting the last `status`, if wanted, and then the state.
    pub fn dump(&mut self, status: bool, extent: Extent) -> &mut Self {
        self.raw(if status { "__isoexec_dump $?" } else { "__isoexec_dump ''" });
        self.raw(if extent == Extent::Whole { " whole\n" } else { "\n" })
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
    pub fn setup(dialect: Dialect, spec: &RunSpec, state: &ShellState, workspace: &Path) -> Option<Self> {
        if spec.envs.is_empty() && spec.cwd.is_none() && !spec.has_input() {
            return None;
        }
        let mut script = Self::new(dialect);
        script.undo_later(spec, state, &[]);
        if spec.has_input() {
            script.raw("\\command exec </dev/shell/stdin\n");
        }
        script.settings(spec, workspace);
        Some(script)
    }

    /// Goes to `directory`, or else to [`NOWHERE`].
    pub fn change_directory(&mut self, directory: &[u8]) -> &mut Self {
        self.builtin("cd -- ").word(directory).raw(" 2>/dev/null || ").builtin("cd ").raw(NOWHERE).raw("\n")
    }

    /// Has the next dump take back a run's settings, and the variables `others`, to what they are in `state`.
    pub fn undo_later(&mut self, spec: &RunSpec, state: &ShellState, others: &[&str]) {
        let undo = Self::undo(self.dialect, spec, state, others);
        self.raw("__isoexec_undo=").word(undo.text).raw("${__isoexec_undo-}\n");
    }

    fn undo(dialect: Dialect, spec: &RunSpec, state: &ShellState, others: &[&str]) -> Self {
        let mut script = Self::new(dialect);
        let names = spec.envs.iter().map(|(name, _)| name.as_str()).chain(others.iter().copied());
        let mut names: Vec<_> = names.map(str::as_bytes).collect();
        if spec.cwd.is_some() {
            script.change_directory(&state.directory);
            names.push(b"OLDPWD");
        }
        names.retain(|name| !is_shells_own(name));
        script.unset(&names);
        for (_, line) in declarations(&state.variables).filter(|(name, _)| names.contains(name)) {
            // It is evaluated inside a function, where a plain `declare` would be local.
            match line.strip_prefix(b"declare ") {
                Some(rest) => script.builtin("declare -g ").raw(rest),
                None => script.raw(line),
            };
        }
        script
    }

    /// Brings a new shell, which was started with `environment`, into `state`, but for its directory. Sets
    /// `__isoexec_unread` if the functions cannot be read.
    pub fn restore(&mut self, state: &ShellState, environment: &BTreeMap<OsString, OsString>) -> &mut Self {
        let is_startup_code =
            |name: &OsString| name == "BASH_ENV" || name.as_bytes().starts_with(b"BASH_FUNC_");
        let starts_blank = state.bash.is_some() && environment.keys().any(is_startup_code);
        if starts_blank {
            self.forget_all();
        }
        // Setting a variable again is not free: for `LANG`, bash loads the whole locale.
        let (kept, changed): (Vec<_>, Vec<_>) = declarations(&state.variables)
            .partition(|&(name, line)| !starts_blank && is_as_inherited(name, line, environment));
        let inherited = environment.keys().map(|name| name.as_bytes()).filter(|name| is_variable_name(name));
        let defaults = BASH_DEFAULTS.split(' ').map(str::as_bytes).filter(|_| state.bash.is_some());
        let is_outdated = |name: &&[u8]| !is_shells_own(name) && kept.iter().all(|(other, _)| other != name);
        self.unset(&inherited.chain(defaults).filter(is_outdated).collect::<Vec<_>>());
        for (_, line) in changed.iter().filter(|(name, _)| !is_shells_own(name)) {
            self.raw(line);
        }
        self.builtin("umask ").word(&state.umask).raw("\n");
        if let Some((_, options)) = changed.iter().find(|(name, _)| name == b"BASHOPTS") {
            self.restore_commands(state).restore_options(options);
        }
        if let Some(bash) = &state.bash {
            for directory in bash.directory_stack.iter().rev() {
                self.builtin("pushd -n -- ").word(directory).raw("\n");
            }
            for limit in &bash.limits {
                self.builtin("ulimit");
                for argument in limit.split(' ') {
                    self.raw(" ").word(argument);
                }
                self.raw("\n");
            }
        }
        self
    }

    /// Brings a shell that is in the state `old` into `new`, but for its directory.
    pub fn replace_state(&mut self, old: &ShellState, new: &ShellState) {
        match self.dialect {
            Dialect::Bash => self.forget_all(),
            Dialect::Posix => {
                let kept: BTreeSet<_> = declarations(&new.variables).collect();
                let outdated = declarations(&old.variables).filter(|declared| !kept.contains(declared));
                self.unset(&outdated.map(|(name, _)| name).collect::<Vec<_>>());
            }
        }
        self.restore(new, &BTreeMap::new());
    }

    /// Removes all that is defined, by `BASH_ENV` and the environment too, since a run may have removed that.
    fn forget_all(&mut self) {
        let own: Vec<_> = SHELLS_OWN.split_whitespace().collect();
        self.raw("IFS=$'\\n'; for __isoexec_name in $(\\builtin compgen -v); do case $__isoexec_name in __isoexec*|");
        self.raw(own.join("|")).raw(") ;; *) ").builtin("unset -n $__isoexec_name; ");
        self.builtin("unset -v $__isoexec_name;; esac; done\n");
        self.builtin("unset -f -- $(\\builtin compgen -A function)\n");
        self.builtin("unalias -a\n").builtin("dirs -c\n").builtin(". /dev/shell/wrap\n");
    }

    fn restore_commands(&mut self, state: &ShellState) -> &mut Self {
        if state.functions.is_empty() && state.aliases.is_empty() {
            return self;
        }
        // A printed function has had its aliases expanded, and may hold patterns that only `extglob` can read.
        self.builtin("shopt -u expand_aliases\n").builtin("shopt -s extglob\n").raw(&state.aliases);
        self.builtin("eval -- ").word(&state.functions).raw("\n(($? != 2)) || __isoexec_unread=1\n")
    }

    /// Sets the `shopt` options that the declaration of `BASHOPTS` lists, and no others.
    fn restore_options(&mut self, declaration: &[u8]) {
        let options = declaration.split(|&byte| byte == b'"').nth(1).unwrap_or_default();
        self.raw("[[ $BASHOPTS == ").word(options).raw(" ]] || { ");
        self.builtin("eval \"\\\\builtin shopt -u ${BASHOPTS//:/ }\"; ").builtin("shopt -s");
        for option in options.split(|&byte| byte == b':') {
            self.raw(" ").word(option);
        }
        self.raw("; }\n");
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

pub fn export(name: &[u8], value: &[u8]) -> Vec<u8> {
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

pub fn is_shells_own(name: &[u8]) -> bool {
    static NAMES: LazyLock<BTreeSet<&[u8]>> =
        LazyLock::new(|| SHELLS_OWN.split_whitespace().map(str::as_bytes).collect());
    name.starts_with(OURS) || NAMES.contains(name)
}

/// The variables in the output of `declare -p`, `export -p` or `set`, each with its whole line.
pub fn declarations(dump: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    named_lines(dump).filter(|(name, _)| is_variable_name(name))
}

/// The value in a line of [`declarations`], unless it has none or is an array's.
pub fn value_in(line: &[u8]) -> Option<Vec<u8>> {
    unquoted(line[memchr::memchr(b'=', line)? + 1..].strip_suffix(b"\n")?)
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
    fn a_value_cannot_pass_for_another_line() {
        let dump = b"declare -x A=\"1\\\"\ndeclare -x B=2\"\ndeclare -a C=([0]=$'\\'\\n')\nD='x\\'\"'\"'\nE=1'\nexport F\n";
        let names: Vec<_> = declarations(dump).map(|(name, _)| name).collect();
        assert_eq!(names, [b"A", b"C", b"D", b"F"]);
    }
}
