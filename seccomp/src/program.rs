//! Compiles rules to BPF. Every session pays for installing the program, so it is kept short.

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};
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
    let length = u8::try_from(then.len()).expect("a rule is a few instructions");
    [&[instruction(BPF_JMP | test, 0, length, operand)], then].concat()
}

fn when_called(call: Sysno, then: &[Instruction]) -> Vec<Instruction> {
    when(BPF_JEQ, call.id().unsigned_abs(), then)
}

/// Decides a call by `tests` of its first argument, each of which may answer, and else by `otherwise`.
fn by_argument(call: Sysno, tests: &[Instruction], otherwise: u32) -> Vec<Instruction> {
    when_called(call, &[&[load(FIRST_ARGUMENT)], tests, &[answer(otherwise)]].concat())
}

pub fn compile(rules: &[Rule]) -> Vec<u8> {
    // Other ABIs number their calls differently, and would walk past every rule.
    let mut program = vec![
        load(ARCHITECTURE),
        instruction(BPF_JMP | BPF_JEQ, 1, 0, AUDIT_ARCH),
        answer(DENY),
        load(NUMBER),
    ];
    program.extend(when(BPF_JGE, X32_BIT, &[answer(DENY)]));
    for rule in rules {
        program.extend(match *rule {
            Rule::Deny(call) => when_called(call, &[answer(DENY)]),
            Rule::DenyNumber(number) => when(BPF_JEQ, number, &[answer(DENY)]),
            Rule::Missing(call) => when_called(call, &[answer(MISSING)]),
            Rule::DenyFlags(call, flags) => by_argument(call, &when(BPF_JSET, flags, &[answer(DENY)]), ALLOW),
            Rule::DenyUnless(call, values) => {
                let tests: Vec<_> =
                    values.iter().flat_map(|&value| when(BPF_JEQ, value, &[answer(ALLOW)])).collect();
                by_argument(call, &tests, DENY)
            }
        });
    }
    program.push(answer(ALLOW));
    program.concat()
}
