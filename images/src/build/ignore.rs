//! `.dockerignore`. The last pattern that matches a path, or a directory above it, decides.

use std::path::Path;

use isoexec_protocol::{Kind, Result};

use super::pattern::{Pattern, Syntax};
use super::plan::from_root;

/// The name of the file in a context, and the ending of one beside a Dockerfile, which is read in its place.
pub const FILE: &str = ".dockerignore";

pub struct Ignore(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    is_exception: bool,
}

impl Ignore {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.contains(&0) {
            return Err(Kind::Invalid.because(format!("{FILE} is not UTF-8 text; save it as UTF-8")));
        }
        let text = String::from_utf8_lossy(bytes);
        let mut rules = Vec::new();
        for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
            let exception = line.trim().strip_prefix('!');
            let path = from_root("", exception.unwrap_or(line).trim());
            if !line.starts_with('#') && !path.as_os_str().is_empty() {
                let pattern = Pattern::new(&path.to_string_lossy(), Syntax::Ignore)
                    .map_err(|failure| failure.kind.because(format!("{FILE}, line {number}: {failure}")))?;
                rules.push(Rule { pattern, is_exception: exception.is_some() });
            }
        }
        Ok(Self(rules))
    }

    pub fn covers(&self, path: &Path) -> bool {
        let path = path.to_string_lossy();
        let is_whole = |&length: &usize| matches!(path.as_bytes().get(length), None | Some(b'/'));
        let last = self.0.iter().rfind(|rule| rule.pattern.prefixes(&path).iter().any(is_whole));
        !path.is_empty() && last.is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an exception may bring back something beneath a directory that is covered.
    pub fn may_spare_beneath(&self, directory: &Path) -> bool {
        let start = format!("{}/", directory.display());
        self.0.iter().any(|rule| rule.is_exception && rule.pattern.may_match_after(&start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The Python client's matcher is held to the same cases.
    #[test]
    fn the_shared_cases_hold_however_the_file_was_saved() {
        let cases: Vec<(String, Vec<String>, Vec<String>)> =
            serde_json::from_str(include_str!("ignore_cases.json")).unwrap();
        for (text, covered, kept) in cases {
            for saved in [text.clone(), format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))] {
                let ignore = Ignore::parse(saved.as_bytes()).unwrap();
                assert!(covered.iter().all(|path| ignore.covers(path.as_ref())), "{saved:?}");
                assert!(!kept.iter().any(|path| ignore.covers(path.as_ref())), "{saved:?}");
            }
        }
    }

    #[test]
    fn only_a_directory_that_an_exception_reaches_into_is_entered() {
        let ignore = Ignore::parse(b"*\n!a/*/keep").unwrap();
        let entered = ["a", "a/b", "b", "a/b/c"].map(|path| ignore.may_spare_beneath(path.as_ref()));
        assert_eq!(entered, [true, true, false, false]);
    }
}
