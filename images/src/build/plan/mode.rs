//! The value of `--chmod`: octal, or clauses such as `u=rwX,go+r`.

use std::str::FromStr;

use isoexec_protocol::Failure;
use serde::Serialize;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Mode(Vec<Clause>);

#[derive(Debug, Clone, PartialEq, Serialize)]
struct Clause {
    /// The bits that it is about.
    whose: u32,
    operator: char,
    bits: u32,
    /// `X`: the right to execute, for a directory or what someone may execute already.
    spreads_execute: bool,
}

impl Mode {
    pub fn applied(&self, mode: u32, is_dir: bool) -> u32 {
        self.0.iter().fold(mode, |mode, Clause { whose, operator, bits, spreads_execute }| {
            let execute = if *spreads_execute && (is_dir || mode & 0o111 != 0) { 0o111 } else { 0 };
            let bits = (bits | execute) & whose;
            match operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => mode & !whose | bits,
            }
        })
    }
}

impl FromStr for Mode {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        let clauses = match u32::from_str_radix(text, 8) {
            Ok(bits @ ..=0o7777) => {
                Some(vec![Clause { whose: 0o7777, operator: '=', bits, spreads_execute: false }])
            }
            _ => text.split(',').map(clause).collect(),
        };
        clauses
            .map(Self)
            .ok_or_else(|| super::invalid(format!("{text:.100} is not a mode such as 755 or u+x")))
    }
}

fn clause(text: &str) -> Option<Clause> {
    let (whose, rest) = text.split_at(text.find(['+', '-', '='])?);
    let sum = |letters: &str, values: &[(char, u32)]| {
        letters.chars().try_fold(0, |sum, letter| Some(sum | values.iter().find(|it| it.0 == letter)?.1))
    };
    let whose = if whose.is_empty() { "a" } else { whose };
    Some(Clause {
        whose: sum(whose, &[('u', 0o4700), ('g', 0o2070), ('o', 0o1007), ('a', 0o7777)])?,
        operator: rest.chars().next()?,
        bits: sum(
            &rest[1..],
            &[('r', 0o444), ('w', 0o222), ('x', 0o111), ('X', 0), ('s', 0o6000), ('t', 0o1000)],
        )?,
        spreads_execute: rest.contains('X'),
    })
}
