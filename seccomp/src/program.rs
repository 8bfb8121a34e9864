//! Compiles rules to BPF.
//!
//! To install a program, the kernel runs it for every system call number, and each shell waits for that. So it
//! is a search over ranges of numbers, six steps deep, and not a list.

use std::collections::BTreeMap;

use libc::{BPF_ABS, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};
use syscalls::Sysno;

pub const INSTRUCTION_BYTES: usize = size_of::<libc::sock_filter>();
pub const MAX_INSTRUCTIONS: usize = libc::BPF_MAXINSNS as usize;

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;
/// The x32 ABI shares x86-64's architecture value and reaches the same calls with this bit set.
const X32_BIT: u32 = 0x4000_0000;

// Offsets into `struct seccomp_data`; the last is the argument's low half.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const FIRST_ARGUMENT: u32 = 16;

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const DENY: u32 = libc::SECCOMP_RET_ERRNO | libc::EACCES as u32;
const MISSING: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

pub enum Rule {
    /// Fails with `EACCES`.
    Deny(Sysno),
    /// The same, for a call too new to have a name here.
    DenyNumber(u32),
    /// Fails with `ENOSYS`.
    Missing(Sysno),
    /// Denied if the first argument has any of these bits.
    DenyFlags(Sysno, u32),
    /// Denied unless the first argument is one of these.
    DenyUnless(Sysno, &'static [u32]),
}

type Instruction = [u8; INSTRUCTION_BYTES];

fn instruction(code: u32, skip_if_true: u8, skip_if_false: u8, operand: u32) -> Instruction {
    let ([low, high, ..], [a, b, c, d]) = (code.to_le_bytes(), operand.to_le_bytes());
    [low, high, skip_if_true, skip_if_false, a, b, c, d]
}

fn load(offset: u32) -> Instruction {
    instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0, offset)
}

fn answer(action: u32) -> Instruction {
    instruction(BPF_RET, 0, 0, action)
}

/// Runs `then` if the loaded word passes `test` against `operand`.
fn when(test: u32, operand: u32, then: &[Instruction]) -> Vec<Instruction> {
    let mut program = match u8::try_from(then.len()) {
        Ok(length) => vec![instruction(BPF_JMP | test, 0, length, operand)],
        // A conditional jump reaches only that far.
        Err(_) => {
            let length = u32::try_from(then.len()).expect("there are only so many system calls");
            vec![instruction(BPF_JMP | test, 1, 0, operand), instruction(BPF_JMP | BPF_JA, 0, 0, length)]
        }
    };
    program.extend(then);
    program
}

/// Decides by `tests` of the first argument, each of which may answer, and else by `otherwise`.
fn by_argument(tests: &[Instruction], otherwise: u32) -> Vec<Instruction> {
    [&[load(FIRST_ARGUMENT)], tests, &[answer(otherwise)]].concat()
}

impl Rule {
    /// The number of its call, and the instructions that decide that call.
    fn verdict(&self) -> (u32, Vec<Instruction>) {
        let number = |call: Sysno| call.id().unsigned_abs();
        match *self {
            Self::Deny(call) => (number(call), vec![answer(DENY)]),
            Self::DenyNumber(number) => (number, vec![answer(DENY)]),
            Self::Missing(call) => (number(call), vec![answer(MISSING)]),
            Self::DenyFlags(call, flags) => {
                (number(call), by_argument(&when(BPF_JSET, flags, &[answer(DENY)]), ALLOW))
            }
            Self::DenyUnless(call, values) => {
                let tests: Vec<_> =
                    values.iter().flat_map(|&value| when(BPF_JEQ, value, &[answer(ALLOW)])).collect();
                (number(call), by_argument(&tests, DENY))
            }
        }
    }
}

/// Each of `ranges` is a first number and the verdict up to the next.
fn search(ranges: &[(u32, Vec<Instruction>)]) -> Vec<Instruction> {
    match ranges.split_at(ranges.len() / 2) {
        ([], only) => only[0].1.clone(),
        (low, high) => [when(BPF_JGE, high[0].0, &search(high)), search(low)].concat(),
    }
}

pub fn compile(rules: &[Rule]) -> Vec<u8> {
    let mut starts = BTreeMap::from([(0, vec![answer(ALLOW)]), (X32_BIT, vec![answer(DENY)])]);
    for (number, verdict) in rules.iter().map(Rule::verdict) {
        starts.insert(number, verdict);
        starts.entry(number + 1).or_insert(vec![answer(ALLOW)]);
    }
    let mut ranges: Vec<_> = starts.into_iter().collect();
    ranges.dedup_by(|next, range| next.1 == range.1);
    // Other ABIs number their calls differently, and would walk past every rule.
    let foreign = [load(ARCHITECTURE), instruction(BPF_JMP | BPF_JEQ, 1, 0, AUDIT_ARCH), answer(DENY)];
    [&foreign[..], &[load(NUMBER)], &search(&ranges)].concat().concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `program` answers for the call `number`, whose first argument is zero.
    fn run(program: &[u8], number: u32) -> u32 {
        let (mut at, mut word) = (0, 0);
        loop {
            let step = &program[at * INSTRUCTION_BYTES..][..INSTRUCTION_BYTES];
            let operand = u32::from_le_bytes(step[4..].try_into().unwrap());
            let skip = |is_true| usize::from(if is_true { step[2] } else { step[3] });
            at += 1;
            match u32::from(step[0]) {
                BPF_RET => return operand,
                code if code == BPF_JMP | BPF_JA => at += operand as usize,
                code if code == BPF_JMP | BPF_JEQ => at += skip(word == operand),
                code if code == BPF_JMP | BPF_JGE => at += skip(word >= operand),
                code if code == BPF_JMP | BPF_JSET => at += skip(word & operand != 0),
                _ => word = [number, AUDIT_ARCH, 0, 0, 0][operand as usize / 4],
            }
        }
    }

    #[test]
    fn every_number_gets_its_own_verdict() {
        let alternate = (0..300).rev().map(|half| Rule::DenyNumber(half * 2)).collect();
        for rules in [crate::blocklist::rules(), alternate, Vec::new()] {
            let program = compile(&rules);
            for number in 0..1000 {
                let rule = rules.iter().find(|rule| rule.verdict().0 == number);
                let expected = match rule {
                    Some(Rule::Deny(_) | Rule::DenyNumber(_)) => DENY,
                    Some(Rule::Missing(_)) => MISSING,
                    _ => ALLOW,
                };
                assert_eq!(run(&program, number), expected, "{number}");
                assert_eq!(run(&program, number | X32_BIT), DENY);
            }
        }
    }
}
