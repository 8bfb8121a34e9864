//! Wildcards, as COPY, `.dockerignore` and `${name#pattern}` have them. Matching never backtracks.

use std::iter::Peekable;
use std::str::Chars;

use isoexec_protocol::{Kind, Result};

#[derive(Debug, Clone, PartialEq)]
enum Token {
    Letter(char),
    Class {
        is_negated: bool,
        ranges: Vec<(char, char)>,
    },
    /// One letter, and any number of them. `across` says whether that may be a slash.
    One {
        across: bool,
    },
    Many {
        across: bool,
    },
    /// The two tokens after it may be passed over.
    Optional,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Syntax {
    /// `*`, `?` and `[a-z]` within a name.
    Name,
    /// Also `**`, for any number of directories.
    Ignore,
    /// `*` and `?` in any text.
    Text,
}

#[derive(Debug)]
pub struct Pattern(Vec<Token>);

impl Pattern {
    pub fn new(text: &str, syntax: Syntax) -> Result<Self> {
        let malformed = || Kind::Invalid.because(format!("{text:?} is a malformed pattern"));
        let across = syntax == Syntax::Text;
        let mut letters = text.chars().peekable();
        let mut tokens = Vec::new();
        while let Some(letter) = letters.next() {
            match letter {
                '*' if syntax == Syntax::Ignore && letters.next_if_eq(&'*').is_some() => {
                    // Docker reads `**.log` as any path that ends so.
                    let is_suffix = tokens.is_empty() && !text[2..].contains(['*', '?', '[', '\\']);
                    let has_slash = letters.next_if_eq(&'/').is_some();
                    let anything = Token::Many { across: true };
                    match letters.peek().is_none() || is_suffix && !has_slash {
                        true => tokens.push(anything),
                        false => tokens.extend([Token::Optional, anything, Token::Letter('/')]),
                    }
                }
                '*' => tokens.push(Token::Many { across }),
                '?' => tokens.push(Token::One { across }),
                '[' if syntax != Syntax::Text => tokens.push(class(&mut letters).ok_or_else(malformed)?),
                '\\' => tokens.push(Token::Letter(letters.next().ok_or_else(malformed)?)),
                _ => tokens.push(Token::Letter(letter)),
            }
        }
        Ok(Self(tokens))
    }

    pub fn matches(&self, text: &str) -> bool {
        self.prefixes(text).last() == Some(&text.len())
    }

    /// The lengths of the starts of `text` that it matches, shortest first.
    pub fn prefixes(&self, text: &str) -> Vec<usize> {
        let mut lengths = Vec::new();
        self.follow(text, |length| lengths.push(length));
        lengths
    }

    /// Whether it could match a text that starts with `start`.
    pub fn may_match_after(&self, start: &str) -> bool {
        self.follow(start, drop)
    }

    /// Keeps the set of tokens that may come next, and says whether any is left at the end of `text`.
    fn follow(&self, text: &str, mut on_match: impl FnMut(usize)) -> bool {
        let mut reached = vec![false; self.0.len() + 1];
        let mut next = reached.clone();
        reached[0] = true;
        for (length, letter) in text.char_indices().map(|(at, it)| (at, Some(it))).chain([(text.len(), None)])
        {
            self.pass_over_empty(&mut reached);
            if reached[self.0.len()] {
                on_match(length);
            }
            let Some(letter) = letter else { break };
            next.fill(false);
            for (index, token) in self.0.iter().enumerate() {
                if reached[index] && token.takes(letter) {
                    next[index + usize::from(!matches!(token, Token::Many { .. }))] = true;
                }
            }
            if !next.contains(&true) {
                return false;
            }
            std::mem::swap(&mut reached, &mut next);
        }
        true
    }

    fn pass_over_empty(&self, reached: &mut [bool]) {
        for (index, token) in self.0.iter().enumerate() {
            if reached[index] && matches!(token, Token::Many { .. } | Token::Optional) {
                reached[index + 1] = true;
            }
            if reached[index] && *token == Token::Optional {
                reached[index + 3] = true;
            }
        }
    }
}

impl Token {
    fn takes(&self, letter: char) -> bool {
        match self {
            Self::Letter(own) => letter == *own,
            Self::Class { is_negated, ranges } => {
                ranges.iter().any(|&(first, last)| (first..=last).contains(&letter)) != *is_negated
            }
            Self::One { across } | Self::Many { across } => *across || letter != '/',
            Self::Optional => false,
        }
    }
}

/// What follows a `[`.
fn class(letters: &mut Peekable<Chars<'_>>) -> Option<Token> {
    let member = |letters: &mut Peekable<Chars<'_>>| match letters.next()? {
        '\\' => letters.next(),
        ']' => None,
        letter => Some(letter),
    };
    let is_negated = letters.next_if_eq(&'^').is_some();
    let mut ranges = Vec::new();
    while ranges.is_empty() || letters.next_if_eq(&']').is_none() {
        let first = member(letters)?;
        ranges.push((first, if letters.next_if_eq(&'-').is_some() { member(letters)? } else { first }));
    }
    Some(Token::Class { is_negated, ranges })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_wildcard_takes_what_it_does_in_go() {
        for (pattern, syntax, yes, no) in [
            ("*.t?t", Syntax::Name, ".a.txt", "a/b.txt"),
            ("[a-cé][^x]", Syntax::Name, "éy", "ax"),
            (r"a[[]0\]\*", Syntax::Name, "a[0]*", "a[0]b"),
            ("a/**/b", Syntax::Ignore, "a/b", "a/xb"),
            ("a/**/b", Syntax::Ignore, "a/x/y/b", "ab"),
            ("**/*.log", Syntax::Ignore, "a.log", "a.log2"),
            ("**.log", Syntax::Ignore, "a/b.log", "a/blog"),
            ("a/**", Syntax::Ignore, "a/b/c", "a"),
            ("[*", Syntax::Text, "[a/b", "a"),
        ] {
            let parsed = Pattern::new(pattern, syntax).unwrap();
            assert!(parsed.matches(yes) && !parsed.matches(no), "{pattern}");
        }
        assert!(["[", "[]", "[a-", "a\\"].iter().all(|text| Pattern::new(text, Syntax::Name).is_err()));
        assert!(!Pattern::new(&"*a".repeat(50), Syntax::Name).unwrap().matches(&("a".repeat(200) + "b")));
    }
}
