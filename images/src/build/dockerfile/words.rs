//! Quotes, escapes and variables in the arguments of an instruction, as BuildKit reads them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use isoexec_protocol::{Failure, Kind, Result};

use crate::build::pattern::{Pattern, Syntax};

/// What the variables of one Dockerfile may expand to, in all. A few lines that each double one would fill any memory.
const MAX_EXPANDED_BYTES: usize = 64 << 20;
const MAX_NESTING: usize = 32;

pub type Variables = BTreeMap<String, String>;

/// The words of `text`, with their quotes and escapes.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let mut quote = None;
    let mut is_escaped = false;
    let is_between = |letter: char| {
        match quote {
            _ if std::mem::take(&mut is_escaped) => {}
            None | Some('"') if letter == escape => is_escaped = true,
            Some(open) if letter == open => quote = None,
            None if matches!(letter, '"' | '\'') => quote = Some(letter),
            None => return letter.is_whitespace(),
            Some(_) => {}
        }
        false
    };
    text.split(is_between).filter(|word| !word.is_empty()).collect()
}

/// Expands the words of one Dockerfile.
pub struct Expander {
    pub escape: char,
    spent_bytes: Cell<usize>,
}

impl Expander {
    pub fn new(escape: char) -> Self {
        Self { escape, spent_bytes: Cell::new(0) }
    }

    /// `text` without its quotes and escapes, and with the values of its variables.
    pub fn word(&self, text: &str, variables: &Variables) -> Result<String> {
        self.reader(text, variables).until(None, false)
    }

    /// The same for a here-document, where a quote is a letter like any other.
    pub fn document(&self, text: &str, variables: &Variables) -> Result<String> {
        Reader { has_quotes: false, escape: '\\', ..self.reader(text, variables) }.until(None, false)
    }

    fn reader<'a>(&'a self, text: &'a str, variables: &'a Variables) -> Reader<'a> {
        let letters = text.chars().peekable();
        Reader { expander: self, letters, variables, escape: self.escape, has_quotes: true, nesting: 0 }
    }

    fn spend(&self, bytes: usize) -> Result<()> {
        self.spent_bytes.set(self.spent_bytes.get() + bytes);
        match self.spent_bytes.get() {
            ..=MAX_EXPANDED_BYTES => Ok(()),
            _ => Err(invalid(format!("the Dockerfile's variables expand past {MAX_EXPANDED_BYTES} bytes"))),
        }
    }
}

fn invalid(why: impl Into<String>) -> Failure {
    Kind::Invalid.because(why)
}

struct Reader<'a> {
    expander: &'a Expander,
    letters: Peekable<Chars<'a>>,
    variables: &'a Variables,
    escape: char,
    has_quotes: bool,
    nesting: usize,
}

impl Reader<'_> {
    fn next_before(&mut self, closing: char) -> Result<char> {
        self.letters.next().ok_or_else(|| invalid(format!("a closing {closing} is missing")))
    }

    /// Reads up to `end`, or to the end of the text. A pattern keeps its escapes.
    fn until(&mut self, end: Option<char>, is_pattern: bool) -> Result<String> {
        let mut text = String::new();
        loop {
            let letter = match end {
                Some(end) => Some(self.next_before(end)?).filter(|letter| *letter != end),
                None => self.letters.next(),
            };
            match letter {
                None => return Ok(text),
                Some('$') => text += &self.variable()?,
                Some(quote @ ('"' | '\'')) if self.has_quotes => self.quoted(quote, &mut text)?,
                Some(letter) if letter == self.escape => {
                    text.extend(is_pattern.then_some('\\').into_iter().chain(self.letters.next()));
                }
                Some(letter) => text.push(letter),
            }
        }
    }

    fn quoted(&mut self, quote: char, text: &mut String) -> Result<()> {
        loop {
            match self.next_before(quote)? {
                letter if letter == quote => return Ok(()),
                '$' if quote == '"' => *text += &self.variable()?,
                letter if quote == '"' && letter == self.escape => {
                    text.push(
                        self.letters.next_if(|next| ['"', '$', letter].contains(next)).unwrap_or(letter),
                    );
                }
                letter => text.push(letter),
            }
        }
    }

    fn name(&mut self) -> String {
        if let Some(special) = self.letters.next_if(|letter| "@*#?-$!".contains(*letter)) {
            return special.into();
        }
        let is_number = self.letters.peek().is_some_and(char::is_ascii_digit);
        let goes_on = |letter: &char| {
            if is_number { letter.is_ascii_digit() } else { letter.is_alphanumeric() || *letter == '_' }
        };
        std::iter::from_fn(|| self.letters.next_if(goes_on)).collect()
    }

    /// What follows a `$`.
    fn variable(&mut self) -> Result<String> {
        let has_braces = self.letters.next_if_eq(&'{').is_some();
        let name = self.name();
        let value = match (has_braces, name.is_empty()) {
            (false, true) => "$".into(),
            (false, false) => self.variables.get(&name).cloned().unwrap_or_default(),
            (true, true) => return Err(invalid("${ is not followed by a name")),
            (true, false) if self.nesting == MAX_NESTING => {
                return Err(invalid(format!("variables are nested more than {MAX_NESTING} deep")));
            }
            (true, false) => {
                self.nesting += 1;
                let value = self.modified(&name)?;
                self.nesting -= 1;
                value
            }
        };
        self.expander.spend(value.len()).map(|()| value)
    }

    /// What follows `${name`.
    fn modified(&mut self, name: &str) -> Result<String> {
        let has_colon = self.letters.next_if_eq(&':').is_some();
        let set = self.variables.get(name).filter(|value| !(has_colon && value.is_empty())).cloned();
        let value = set.as_deref().unwrap_or_default();
        match (self.next_before('}')?, has_colon) {
            ('}', false) => Ok(value.into()),
            ('-', _) => self.until(Some('}'), false).map(|word| set.unwrap_or(word)),
            ('+', _) => self.until(Some('}'), false).map(|word| set.and(Some(word)).unwrap_or_default()),
            ('?', _) => {
                let why = self.until(Some('}'), false)?;
                set.ok_or_else(|| {
                    invalid(format!("{name}: {}", if why.is_empty() { "is not set" } else { &why }))
                })
            }
            (sign @ ('#' | '%'), false) => {
                let is_greedy = self.letters.next_if_eq(&sign).is_some();
                let pattern = Pattern::new(&self.until(Some('}'), true)?, Syntax::Text)?;
                let rests: Vec<_> = match sign {
                    '#' => pattern.prefixes(value).into_iter().map(|length| &value[length..]).collect(),
                    _ => {
                        let splits = value.char_indices().map(|(at, _)| at).chain([value.len()]).rev();
                        splits.filter(|&at| pattern.matches(&value[at..])).map(|at| &value[..at]).collect()
                    }
                };
                Ok(if is_greedy { rests.last() } else { rests.first() }.copied().unwrap_or(value).into())
            }
            ('/', false) => {
                let is_global = self.letters.next_if_eq(&'/').is_some();
                let pattern = Pattern::new(&self.until(Some('/'), true)?, Syntax::Text)?;
                let replacement = self.until(Some('}'), false)?;
                self.replaced(value, &pattern, &replacement, is_global)
            }
            (other, _) => {
                let colon = if has_colon { ":" } else { "" };
                Err(invalid(format!("${{{name}{colon}{other}...}} is no expansion that a Dockerfile has")))
            }
        }
    }

    fn replaced(
        &self,
        mut rest: &str,
        pattern: &Pattern,
        replacement: &str,
        is_global: bool,
    ) -> Result<String> {
        let mut text = String::new();
        while let Some(letter) = rest.chars().next() {
            let Some(length @ 1..) = pattern.prefixes(rest).pop() else {
                text.push(letter);
                rest = &rest[letter.len_utf8()..];
                continue;
            };
            self.expander.spend(replacement.len())?;
            text += replacement;
            rest = &rest[length..];
            if !is_global {
                break;
            }
        }
        Ok(text + rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables() -> Variables {
        [("a", "foo/bar.baz.qux"), ("empty", ""), ("b_1", "x y")]
            .map(|(name, it)| (name.into(), it.into()))
            .into()
    }

    #[test]
    fn a_word_expands_as_it_does_in_bash() {
        let words = r#"$a ${a}b $b_1.$none "$b_1"'$b_1' \$a "\$a\n\"" a\ b 5$ ${none-d} ${empty-d} ${empty:-"d $b_1"}
            ${none:-${a:+${b_1}}} ${empty+s} ${empty:+s} ${none+s} ${a:?no} ${empty?no} ${a#*.} ${a##*.} ${a%.*}
            ${a%%.*} ${a#x} ${a%?} ${a/ba?/X} ${a//ba?/X} ${a/o*./} ${a/\//-} ${a#\*}"#;
        for word in split(words, '\\') {
            let mut bash = std::process::Command::new("bash");
            let printed =
                bash.args(["-c", &format!("v={word}; printf %s \"$v\"")]).envs(variables()).output();
            let ours = Expander::new('\\').word(word, &variables()).unwrap();
            assert_eq!(ours, String::from_utf8(printed.unwrap().stdout).unwrap(), "{word}");
        }
    }

    #[test]
    fn a_document_keeps_its_quotes_and_another_escape_frees_the_backslash() {
        assert_eq!(Expander::new('`').document(r#"'$b_1' "\$a"#, &variables()).unwrap(), r#"'x y' "$a"#);
        assert_eq!(Expander::new('`').word(r"c:\`$a", &variables()).unwrap(), r"c:\$a");
    }

    #[test]
    fn a_malformed_word_is_refused_with_its_cause() {
        let deep = "${a:-".repeat(100);
        for (word, cause) in [
            ("'a", "closing '"),
            ("${a", "closing }"),
            ("${}", "a name"),
            ("${a:1}", "${a:1...}"),
            ("${empty:?give it}", "empty: give it"),
            (&deep, "nested"),
        ] {
            let failure = Expander::new('\\').word(word, &variables()).unwrap_err();
            assert!(failure.message.contains(cause), "{failure}");
        }
    }
}
