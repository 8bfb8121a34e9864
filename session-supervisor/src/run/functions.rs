//! Functions as bash prints them, and the check that bash reads back what it printed.
//!
//! It does not always: bash 5.2 prints the here-document of `if ! cmd <<E` after the wrong line.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;

use isoexec_protocol::{Context, Kind, Result};
use tokio::net::unix::pipe::Receiver;
use tokio::time::timeout;

use super::job::open_pipe;
use super::launcher::Launcher;
use super::script::{OURS, Script};
use super::shell::REPORT_TIMEOUT;
use crate::plan::Environment;
use crate::tree;

/// A misprinted function may spill its text into commands, so the shell that reads it can start no program,
/// redirect nothing and signal no one.
const CHECK_PRELUDE: &str = "exec 2>/dev/null; shopt -s extglob; PATH=/dev/null; enable -n kill; set -r\n";

/// The printed text of a function, or of several if it is not certain where one ends.
pub struct Definition<'a> {
    pub names: Vec<&'a [u8]>,
    pub text: &'a [u8],
}

impl Definition<'_> {
    /// Whether it is one of the functions that drive the shell.
    pub fn is_ours(&self) -> bool {
        match self.names[..] {
            [name] => is_ours(name, self.text),
            _ => self.names.iter().all(|name| name.starts_with(OURS)),
        }
    }

    /// Appends the text, in a form that also works after a function named `declare`.
    pub fn push_to(&self, script: &mut Vec<u8>) {
        let last_line = lines(self.text).next_back().unwrap_or_default();
        script.extend(&self.text[..self.text.len() - last_line.len()]);
        if last_line.starts_with(b"declare -f") {
            script.extend(b"\\builtin ");
        }
        script.extend(last_line);
    }
}

/// Whether the function `name` drives the shell. Ours stand in for three builtins, and are told by their `text`.
pub fn is_ours(name: &[u8], text: &[u8]) -> bool {
    let mut heading = text.strip_prefix(b"function ").unwrap_or(text).split(|&byte| byte == b' ');
    match name {
        b"trap" | b"kill" | b"exit" => {
            heading.next() == Some(name) && memchr::memmem::find(text, OURS).is_some()
        }
        _ => name.starts_with(OURS),
    }
}

/// The names in the output of `declare -F`.
pub fn names(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    lines(list).filter_map(|line| line.strip_suffix(b"\n")?.splitn(3, |&byte| byte == b' ').nth(2))
}

fn lines(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

/// Cuts the output of `declare -f` at the headings of the functions that `declare -F` gives in `list`.
pub fn split<'a>(list: &'a [u8], listing: &'a [u8]) -> Vec<Definition<'a>> {
    // A here-document may hold a line like a heading, so a heading that occurs twice marks no cut.
    let mut headings = HashMap::new();
    let mut offset = 0;
    for line in lines(listing) {
        if let Some(name) = line.strip_suffix(b" () \n") {
            let name = name.strip_prefix(b"function ").unwrap_or(name);
            headings.entry(name).and_modify(|start| *start = None).or_insert(Some(offset));
        }
        offset += line.len();
    }
    let mut definitions: Vec<Definition<'a>> = Vec::new();
    let mut start = 0;
    for name in names(list) {
        let cut = headings.get(name).copied().flatten().filter(|&cut| cut > start);
        match (definitions.last_mut(), cut) {
            (Some(last), None) => {
                last.names.push(name);
                continue;
            }
            (Some(last), Some(cut)) => {
                last.text = &listing[start..cut];
                start = cut;
            }
            (None, _) => {}
        }
        definitions.push(Definition { names: vec![name], text: &listing[start..] });
    }
    definitions
}

/// Has a new bash read each definition and print it again, and says of each whether it came back the same.
pub async fn check(launcher: &Launcher, tag: u64, definitions: &[&Definition<'_>]) -> Result<Vec<bool>> {
    let mut script = Script::new(launcher.plan.dialect);
    script.raw(CHECK_PRELUDE);
    for definition in definitions {
        let mut text = Vec::new();
        definition.push_to(&mut text);
        // The plain syntax error resets the parser, as in `__isoexec_ran`.
        script.builtin("eval -- ").word(text).raw(" || ").builtin("eval \\)\n").builtin("declare -pf --");
        for name in &definition.names {
            script.raw(" ").word(name);
        }
        script.raw("\n").builtin("printf '\\0'\n");
    }
    launcher.write("check", &script.text)?;
    let printed = output_of(launcher, "check", tag, 2 * script.text.len()).await;
    launcher.remove("check");
    let printed = printed?;
    let mut texts = printed.split(|&byte| byte == 0);
    Ok(definitions.iter().map(|definition| texts.next() == Some(definition.text)).collect())
}

/// What a shell with no environment prints for `script`, cut off after about `most` bytes.
async fn output_of(launcher: &Launcher, script: &str, tag: u64, most: usize) -> Result<Vec<u8>> {
    let (reader, writer) = open_pipe().cannot("make a pipe")?;
    let reader = Receiver::from_owned_fd(reader).cannot("watch a pipe")?;
    let input = tree::open_file(launcher.sandbox.root(), "dev/null").cannot("open /dev/null")?;
    let request = launcher.shell_job(script, &Environment::default(), tag)?;
    let mut process = launcher.spawn(request, &[input.as_fd(), writer.as_fd(), writer.as_fd()]).await?;
    drop(writer);
    let finish = async {
        let read = read_up_to(reader, most).await;
        process.ended().await;
        read.cannot("read from a shell")
    };
    match timeout(REPORT_TIMEOUT, finish).await {
        Ok(read) => read,
        Err(_) => {
            launcher.kill(process.pid).await;
            Err(Kind::Unavailable.because("the shell does not answer"))
        }
    }
}

async fn read_up_to(pipe: Receiver, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut chunk = vec![0; 16 << 10];
    while bytes.len() < most {
        pipe.readable().await?;
        match pipe.try_read(&mut chunk) {
            Ok(0) => break,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            read => bytes.extend(&chunk[..read?]),
        }
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_here_document_cannot_pass_for_the_next_function() {
        let first = "a () \n{ \n    cat <<E\n}\nb () \nE\n\n}\nb () \n{ \n    :\n}\ndeclare -fx b\n";
        let second = "c () \n{ \n    :\n}\n";
        let listing = [first, second].concat();
        let definitions = split(b"declare -f a\ndeclare -fx b\ndeclare -f c\n", listing.as_bytes());
        let found: Vec<_> = definitions.iter().map(|each| (each.names.concat(), each.text)).collect();
        assert_eq!(found, [(b"ab".to_vec(), first.as_bytes()), (b"c".to_vec(), second.as_bytes())]);
    }
}
