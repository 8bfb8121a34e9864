//! A shell's report of its state, as `__isoexec_dump` writes it: records of one letter and a text, from `B` to `E`.

use isoexec_protocol::BashState;

use super::functions;
use super::script::{declarations, is_shells_own};
use crate::tag::Carrier;

/// For all of a dump's records together.
const MAX_DUMP_BYTES: usize = 128 << 20;
/// What a record costs beyond its text.
const RECORD_OVERHEAD_BYTES: usize = 64;

/// How much a shell is asked to print.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    /// No limits, and of the functions only their names and `trap`.
    Brief,
    Whole,
}

/// A large state is listed in two parts, and a name may be in both.
#[derive(Default)]
pub struct Dump {
    /// `P`, or `G` for a directory that has been removed.
    pub directory: Vec<u8>,
    pub is_directory_gone: bool,
    /// `U`.
    pub umask: Vec<u8>,
    /// `V`: the output of `declare -p`.
    pub variables: Vec<Vec<u8>>,
    /// `N` and `F`: the output of `declare -F` and of `declare -f`.
    pub function_names: Vec<Vec<u8>>,
    pub functions: Vec<Vec<u8>>,
    /// `T`: the function `trap`.
    trap: Vec<u8>,
    /// `A`.
    pub aliases: Vec<u8>,
    /// `K` for each entry of `DIRSTACK`; `L` and `H` for the output of `ulimit -Sa` and `ulimit -Ha`.
    pub bash: Option<BashState>,
    /// The letters of the records that were too long to keep.
    too_long: Vec<u8>,
    bytes: usize,
}

impl Dump {
    /// Takes in one record. `text` is `None` if it was too long to read.
    pub fn add(&mut self, kind: u8, text: Option<&[u8]>) {
        let cost = |text: &[u8]| text.len() + RECORD_OVERHEAD_BYTES;
        let Some(text) = text.filter(|text| self.bytes + cost(text) <= MAX_DUMP_BYTES) else {
            if !self.lacks(kind) {
                self.too_long.push(kind);
            }
            return;
        };
        self.bytes += cost(text);
        let line = || text.strip_suffix(b"\n").unwrap_or(text).to_vec();
        match kind {
            b'P' | b'G' => {
                self.directory = line();
                self.is_directory_gone = kind == b'G';
            }
            b'U' => self.umask = line(),
            b'V' => self.variables.push(text.to_vec()),
            b'N' => self.function_names.push(text.to_vec()),
            b'F' => self.functions.push(text.to_vec()),
            b'T' => self.trap = text.to_vec(),
            b'A' => self.aliases = text.to_vec(),
            // The first entry of `DIRSTACK` is the directory itself.
            b'K' => match &mut self.bash {
                None => self.bash = Some(BashState::default()),
                Some(bash) => bash.directory_stack.push(text.to_vec()),
            },
            b'L' => self.bash.get_or_insert_default().limits.extend(limits('S', text)),
            b'H' => self.bash.get_or_insert_default().limits.extend(limits('H', text)),
            _ => {}
        }
    }

    pub fn is_brief(&self) -> bool {
        self.bash.as_ref().is_some_and(|bash| bash.limits.is_empty())
    }

    /// Whether it shows that the shell has no function but those that drive it.
    pub fn has_only_our_functions(&self) -> bool {
        let is_ours = |name| functions::is_ours(name, &self.trap);
        self.too_long.is_empty()
            && self.function_names.iter().flat_map(|list| functions::names(list)).all(is_ours)
    }

    /// Whether nothing that is saved has changed since `earlier`, a dump of the same shell.
    pub fn is_same_state(&self, earlier: &Self) -> bool {
        self.saved_variables().eq(earlier.saved_variables())
            && (&self.directory, &self.umask, &self.aliases)
                == (&earlier.directory, &earlier.umask, &earlier.aliases)
            && (&self.functions, &self.bash) == (&earlier.functions, &earlier.bash)
    }

    /// Each name with its declaration, but for those that the shell keeps itself.
    pub fn saved_variables(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let all = self.variables.iter().flat_map(|part| declarations(part));
        all.filter(|(name, _)| name == b"BASHOPTS" || !is_shells_own(name))
    }

    /// Whether a record of this kind was too long to keep.
    pub fn lacks(&self, kind: u8) -> bool {
        self.too_long.contains(&kind)
    }
}

/// Turns each line such as `virtual memory (kbytes, -v) 2000` into the arguments that set that limit.
fn limits(level: char, listing: &[u8]) -> impl Iterator<Item = String> {
    listing.split(|&byte| byte == b'\n').filter_map(move |line| {
        let (label, value) = line.split_at(memchr::memrchr(b')', line)?);
        let value = str::from_utf8(&value[1..]).ok()?.trim();
        match *label {
            // The size of a pipe cannot be set, and the tag is each run's own.
            [.., b'-', letter] if [b'p', b'x', Carrier::here().letter].contains(&letter) => None,
            [.., b'-', letter] => Some(format!("-{level}{} {value}", char::from(letter))),
            _ => None,
        }
    })
}
