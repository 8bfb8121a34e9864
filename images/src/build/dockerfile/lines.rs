//! Cutting a Dockerfile into instructions, each on one line, with its here-documents apart.
//!
//! The library that parses them finds a here-document only at the start of a RUN, and only one.

use std::borrow::Cow;

use isoexec_protocol::Kind;

use super::words;
use crate::build::{AtLine, Error};

#[derive(Debug)]
pub struct Line {
    /// Where it starts, from 1.
    pub number: usize,
    pub text: String,
    pub documents: Vec<HereDocument>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct HereDocument {
    pub name: String,
    /// As it is written.
    pub body: String,
    pub is_quoted: bool,
    strips_tabs: bool,
}

impl HereDocument {
    /// With `<<-`, without the tabs that its lines start with.
    pub fn content(&self) -> String {
        self.body.split_inclusive('\n').map(|line| self.stripped(line)).collect()
    }

    fn stripped<'a>(&self, line: &'a str) -> &'a str {
        if self.strips_tabs { line.trim_start_matches('\t') } else { line }
    }
}

/// The escape character, and the instructions.
pub fn read(bytes: &[u8]) -> Result<(char, Vec<Line>), Error> {
    let decoded = String::from_utf8_lossy(bytes);
    let text = decoded.trim_start_matches('\u{feff}');
    if text.trim_end().contains('\r') && !text.contains('\n') {
        return Err(Kind::Invalid.because("its lines end with CR alone; save it with LF or CRLF")).at(1);
    }
    let escape = escape_of(text)?;
    let mut rest = text.lines().zip(1..);
    let mut lines = Vec::new();
    let is_code = |(line, _): &(&str, usize)| !matches!(line.trim_start().chars().next(), None | Some('#'));
    while let Some((first, number)) = rest.find(is_code) {
        let mut line = Line { number, text: String::new(), documents: Vec::new() };
        let mut part = first.trim_start();
        while let Some(start) = continued(part, escape) {
            line.text += start;
            part = rest.find(is_code).map_or("", |(next, _)| next);
        }
        line.text = (line.text + part).trim().into();
        for (mut document, is_certain) in announced(&line.text) {
            let mut ahead = rest.clone();
            let mut body = String::new();
            let has_end = ahead.any(|(next, _)| {
                let is_end = document.stripped(next) == document.name;
                body.extend([next, "\n"].into_iter().filter(|_| !is_end));
                is_end
            });
            if has_end {
                document.body = body;
                line.documents.push(document);
                rest = ahead;
            } else if is_certain {
                let why = format!(
                    "the here-document has no line {:?} to end it, with nothing else on it",
                    document.name
                );
                return Err(Kind::Invalid.because(why)).at(number);
            }
        }
        // A comment may be in any encoding.
        let is_garbled = |text: &String| {
            text.contains('\0')
                || matches!(decoded, Cow::Owned(_)) && text.contains(char::REPLACEMENT_CHARACTER)
        };
        if is_garbled(&line.text) || line.documents.iter().any(|document| is_garbled(&document.body)) {
            return Err(Kind::Invalid.because("this is not UTF-8 text; save the Dockerfile as UTF-8"))
                .at(number);
        }
        if !line.text.is_empty() {
            lines.push(line);
        }
    }
    Ok((escape, lines))
}

fn escape_of(text: &str) -> Result<char, Error> {
    let comments = text.lines().take_while(|line| line.starts_with('#'));
    let header: Vec<_> = comments.chain(["FROM scratch"]).collect();
    match parse_dockerfile::parse(&header.join("\n")) {
        Ok(parsed) => Ok(parsed.parser_directives.escape.map_or('\\', |escape| escape.value.value)),
        Err(error) => Err(super::refusal(&error)).at(error.line()),
    }
}

/// `line` without its last character, if that says that it goes on.
fn continued(line: &str, escape: char) -> Option<&str> {
    line.trim_end_matches([' ', '\t']).strip_suffix(escape).filter(|start| !start.ends_with(escape))
}

/// The here-documents that an instruction opens, without their bodies. One with a space after its `<<` is not
/// certain, since that may be a shift.
fn announced(line: &str) -> Vec<(HereDocument, bool)> {
    let all = words::split(line, '\\');
    let mut words = all.into_iter().skip_while(|word| word.eq_ignore_ascii_case("ONBUILD"));
    let mut found = Vec::new();
    if !words.next().is_some_and(|first| ["RUN", "COPY", "ADD"].contains(&&*first.to_ascii_uppercase())) {
        return found;
    }
    while let Some(word) = words.next() {
        let Some(after) = opening(word) else { continue };
        let name = after.strip_prefix('-').unwrap_or(after);
        let is_certain = !name.is_empty();
        let name = if is_certain { name } else { words.next().unwrap_or_default() };
        let document = HereDocument {
            name: name.replace(['"', '\'', '\\'], ""),
            body: String::new(),
            is_quoted: name.contains(['"', '\'']),
            strips_tabs: after.starts_with('-'),
        };
        found.extend((!document.name.is_empty()).then_some((document, is_certain)));
    }
    found
}

/// What follows the `<<` of a word that opens a here-document.
pub fn opening(word: &str) -> Option<&str> {
    let after = word.trim_start_matches(|letter: char| letter.is_ascii_digit()).strip_prefix("<<")?;
    (!after.contains('<')).then_some(after)
}
