//! How much of the shell's state a run's code can change, judged from its text.
//!
//! Most runs only start programs, and saving the state after them would cost more than running them. This knows
//! a small, plain part of the shell's grammar, and takes everything else to change anything.

use crate::shell_text::is_variable_name;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    Nothing,
    /// Variables, the directory and the umask.
    Variables,
    Anything,
}

/// Words after which a command still follows.
const LEADERS: &str = "! { } if then elif else fi while until do done time";
const CHANGE_VARIABLES: &str = "cd pushd popd dirs umask export for read printf wait let getopts [[";
const CHANGE_ANYTHING: &str = ". source eval exec set shopt trap unset alias unalias declare typeset local readonly \
    builtin command enable function coproc select case return break continue exit logout shift mapfile readarray \
    fc history jobs bind compgen chdir -p --";

fn is_in(list: &str, word: &[u8]) -> bool {
    list.split_whitespace().any(|listed| listed.as_bytes() == word)
}

/// All that is read from a run's text before it starts. Each errs toward "may".
pub struct Forecast {
    pub effect: Effect,
    /// It may put its own traps in the place of ours.
    pub may_trap: bool,
    pub may_stop_executing: bool,
    /// `exec > >(tee log)` leaves the end of the output with a process that no one waits for.
    pub may_leave_output: bool,
    may_substitute: bool,
}

impl Forecast {
    /// `defined` are the names of the shell's functions and aliases, which may do anything.
    pub fn of(code: &str, defined: &[Vec<u8>]) -> Self {
        let mut reader = Reader { rest: code.as_bytes(), defined, effect: Effect::Nothing, command: None };
        let may_trap = code.contains("trap");
        let effect = reader.read().filter(|()| !may_trap).map_or(Effect::Anything, |()| reader.effect);
        let is_open = effect == Effect::Anything;
        Self {
            effect,
            may_trap,
            may_stop_executing: is_open && may_stop_executing(code),
            may_leave_output: is_open && code.contains(">("),
            may_substitute: is_open && ["$(", "<(", ">("].iter().any(|opening| code.contains(opening)),
        }
    }

    /// Whether the run may have ended in a syntax error inside a substitution. That corrupts bash 5.2's parser, and
    /// the shell aborts in some later run.
    pub fn may_have_hurt_parser(&self, exit_code: u8) -> bool {
        self.may_substitute && exit_code == 2
    }
}

/// Whether the code may hold `set -n`, after which a shell reads on but does nothing, not even report.
fn may_stop_executing(code: &str) -> bool {
    let is_noexec = |word: &str| word == "noexec" || (word.starts_with('-') && word.contains('n'));
    code.split(['\n', ';', '&', '|']).any(|command| {
        command
            .split_whitespace()
            .skip_while(|word| *word != "set")
            .take_while(|word| *word != "--")
            .any(is_noexec)
    })
}

/// Its methods give `None` for "anything".
struct Reader<'a> {
    rest: &'a [u8],
    defined: &'a [Vec<u8>],
    effect: Effect,
    /// The name of the command whose arguments are being read.
    command: Option<Vec<u8>>,
}

impl Reader<'_> {
    fn read(&mut self) -> Option<()> {
        loop {
            self.rest = match self.rest {
                [] => return Some(()),
                [b'(' | b')', ..] | [b'<', b'<', ..] => return None,
                [b' ' | b'\t', rest @ ..] | [b'\\', b'\n', rest @ ..] => rest,
                [b'#', rest @ ..] => &rest[memchr::memchr(b'\n', rest).unwrap_or(rest.len())..],
                [b'<' | b'>', b'&' | b'|', rest @ ..]
                | [b'&', b'>', rest @ ..]
                | [b'<' | b'>', rest @ ..] => {
                    // After a leading redirection it takes a parser to tell which word is the command.
                    self.command.as_ref().filter(|name| !name.iter().all(u8::is_ascii_digit))?;
                    rest
                }
                [b';' | b'&' | b'|' | b'\n', rest @ ..] => {
                    self.command = None;
                    rest
                }
                _ => {
                    let (word, expands) = self.word()?;
                    self.take_word(word, expands)?;
                    self.rest
                }
            }
        }
    }

    fn take_word(&mut self, word: Vec<u8>, expands: bool) -> Option<()> {
        let assigned =
            memchr::memchr(b'=', &word).map(|at| word[..at].strip_suffix(b"+").unwrap_or(&word[..at]));
        match self.command.as_deref() {
            // `{name}>file` opens a descriptor for good.
            _ if word.ends_with(b"}") && matches!(self.rest.first(), Some(b'<' | b'>')) => return None,
            // Its options reach functions.
            Some(b"export") if !assigned.is_some_and(is_variable_name) => return None,
            // `for name do ...` needs no separator.
            Some(b"for") if word == b"do" => self.command = None,
            Some(_) => {}
            None if self.defined.contains(&word) || is_in(CHANGE_ANYTHING, &word) => return None,
            None if is_in(LEADERS, &word) => {}
            None if assigned.is_some_and(is_variable_name) => self.effect = Effect::Variables,
            None if is_in(CHANGE_VARIABLES, &word) => {
                (self.effect, self.command) = (Effect::Variables, Some(word))
            }
            None if expands && word != b"[" => return None,
            None => self.command = Some(word),
        }
        Some(())
    }

    /// The next word without its quotes, and whether it may expand to another.
    fn word(&mut self) -> Option<(Vec<u8>, bool)> {
        let mut word = Vec::new();
        let mut expands = false;
        let mut in_quotes = false;
        loop {
            self.rest = match self.rest {
                [] if in_quotes => return None,
                [b'`', ..] | [b'\\', b'\n', ..] | [b'$', b'(' | b'[' | b'\'' | b'\\', ..] => return None,
                [b'$', b'{', rest @ ..] => {
                    let (name, rest) = rest.split_at(memchr::memchr(b'}', rest)?);
                    if !is_variable_name(name) {
                        return None;
                    }
                    expands = true;
                    &rest[1..]
                }
                [b'"', rest @ ..] => {
                    in_quotes = !in_quotes;
                    rest
                }
                [b'\'', rest @ ..] if !in_quotes => {
                    let (quoted, rest) = rest.split_at(memchr::memchr(b'\'', rest)?);
                    word.extend(quoted);
                    &rest[1..]
                }
                [b'\\', byte, rest @ ..] => {
                    word.push(*byte);
                    rest
                }
                [byte, rest @ ..] if in_quotes || !b" \t\n;&|<>()".contains(byte) => {
                    expands |= b"$*?[{~".contains(byte);
                    word.push(*byte);
                    rest
                }
                _ => return Some((word, expands)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_all(expected: Effect, cases: &[&str]) {
        for code in cases {
            assert_eq!(Forecast::of(code, &[b"activate".to_vec()]).effect, expected, "{code:?}");
        }
    }

    #[test]
    fn programs_change_nothing() {
        assert_all(
            Effect::Nothing,
            &[
                "true",
                "git add . && git commit -m 'set (x); cd y' 2>&1 | tail -n 3",
                "if [ -f \"$A/${B}\" ]; then ls *.py &>/dev/null; fi # cd /",
                "echo activate \\\n  a\\;cd",
            ],
        );
    }

    #[test]
    fn some_builtins_change_variables() {
        assert_all(
            Effect::Variables,
            &["cd src && make", "A=1", "export A=\"$B\"", "ls\n'cd' /", "for x in a; do ls; done"],
        );
    }

    #[test]
    fn in_doubt_anything_changes() {
        assert_all(
            Effect::Anything,
            &[
                "activate",
                "A=1 activate",
                "f() { :; }",
                "ls; . ./env",
                "$COMMAND",
                "s?t -e",
                "{set,-e}",
                ">log set -e",
                "2>log set -e",
                "time -p set -e",
                "for x do set -e; done",
                "echo ${A:=1}",
                "echo $((A = 1))",
                "echo {fd}>log",
                "export -f f",
                "se\\\nt -e",
                "cat <<E\n'\nE\nset -e #'",
                "echo 'open",
            ],
        );
    }
}
