//! Compiles a verdict to BPF.
//!
//! To install a program, the kernel translates it and runs it for every system call number, and each shell waits for
//! that. So every choice is a binary search over ranges, and equal verdicts share their instructions.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

pub const INSTRUCTION_BYTES: usize = size_of::<libc::sock_filter>();
pub const MAX_INSTRUCTIONS: usize = libc::BPF_MAXINSNS as usize;

/// The x32 ABI shares x86-64's architecture value and reaches the same calls by these numbers.
pub const X32_CALLS: RangeInclusive<u32> = 0x4000_0000..=u32::MAX;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Verdict {
    Allow,
    /// With this errno.
    Fail(libc::c_int),
    /// Waits for whoever listens to the filter.
    Ask,
    Depends(Choice),
}

/// Some bits of a word of `struct seccomp_data`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Word {
    offset: u32,
    mask: u32,
}

impl Word {
    pub const NUMBER: Self = Self { offset: 0, mask: u32::MAX };
    pub const ARCHITECTURE: Self = Self { offset: 4, mask: u32::MAX };

    /// Its low half, which is all that the kernel heeds of the arguments that are judged here.
    pub fn argument(index: u32) -> Self {
        Self { offset: 16 + 8 * index, mask: u32::MAX }
    }

    pub fn masked(self, mask: u32) -> Self {
        Self { mask, ..self }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Choice {
    word: Word,
    /// Each is a first value and the verdict up to the next. They start at zero.
    ranges: Vec<(u32, Verdict)>,
}

impl Choice {
    /// A verdict by the value of `word`. Two of the `cases` may be the same, but may not otherwise overlap.
    pub fn of(
        word: Word,
        cases: impl IntoIterator<Item = (RangeInclusive<u32>, Verdict)>,
        otherwise: Verdict,
    ) -> Verdict {
        let mut starts = BTreeMap::from([(0, otherwise.clone())]);
        for (values, verdict) in cases {
            starts.insert(*values.start(), verdict);
            if let Some(next) = values.end().checked_add(1) {
                starts.entry(next).or_insert_with(|| otherwise.clone());
            }
        }
        let mut ranges: Vec<_> = starts.into_iter().collect();
        ranges.dedup_by(|next, range| next.1 == range.1);
        Verdict::Depends(Self { word, ranges })
    }
}

/// An instruction's place, counted from the end.
type Label = usize;

/// Writes a program from its end, since jumps go only forward.
#[derive(Default)]
struct Assembler<'a> {
    reversed: Vec<[u8; INSTRUCTION_BYTES]>,
    written: HashMap<&'a Verdict, Label>,
}

impl<'a> Assembler<'a> {
    fn push(&mut self, code: u32, [if_true, if_false]: [u8; 2], operand: u32) -> Label {
        let ([low, high, ..], [a, b, c, d]) = (code.to_le_bytes(), operand.to_le_bytes());
        self.reversed.push([low, high, if_true, if_false, a, b, c, d]);
        self.reversed.len() - 1
    }

    /// How many instructions the next one must skip to reach `target`.
    fn distance(&self, target: Label) -> usize {
        self.reversed.len() - 1 - target
    }

    /// A label that leads to `target` and is at most `reach` away.
    fn within(&mut self, reach: u8, target: Label) -> Label {
        match u32::try_from(self.distance(target)).expect("there are only so many system calls") {
            distance if distance > reach.into() => self.push(BPF_JMP | BPF_JA, [0, 0], distance),
            _ => target,
        }
    }

    fn verdict(&mut self, verdict: &'a Verdict) -> Label {
        if let Some(&label) = self.written.get(verdict) {
            return label;
        }
        let label = match verdict {
            Verdict::Allow => self.push(BPF_RET, [0, 0], libc::SECCOMP_RET_ALLOW),
            Verdict::Ask => self.push(BPF_RET, [0, 0], libc::SECCOMP_RET_USER_NOTIF),
            Verdict::Fail(errno) => {
                self.push(BPF_RET, [0, 0], libc::SECCOMP_RET_ERRNO | errno.unsigned_abs())
            }
            Verdict::Depends(Choice { word, ranges }) => {
                let search = self.search(ranges);
                self.within(0, search);
                if word.mask != u32::MAX {
                    self.push(BPF_ALU | BPF_AND, [0, 0], word.mask);
                }
                self.push(BPF_LD | BPF_W | BPF_ABS, [0, 0], word.offset)
            }
        };
        self.written.insert(verdict, label);
        label
    }

    fn search(&mut self, ranges: &'a [(u32, Verdict)]) -> Label {
        match ranges.split_at(ranges.len() / 2) {
            ([], only) => self.verdict(&only[0].1),
            (low, high) => {
                let targets = [self.search(high), self.search(low)];
                // A conditional jump has a byte for each distance, and the second target may push the first away.
                let targets = targets.map(|target| self.within(u8::MAX - 1, target));
                let skips =
                    targets.map(|target| self.distance(target).try_into().expect("it is within reach"));
                self.push(BPF_JMP | BPF_JGE, skips, high[0].0)
            }
        }
    }
}

pub fn compile(verdict: &Verdict) -> Vec<u8> {
    let mut assembler = Assembler::default();
    assembler.verdict(verdict);
    assembler.reversed.into_iter().rev().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `program` answers for the call `number`, if it looks at nothing else.
    fn run(program: &[u8], number: u32) -> u32 {
        let mut at = 0;
        loop {
            let step = &program[at * INSTRUCTION_BYTES..][..INSTRUCTION_BYTES];
            let operand = u32::from_le_bytes(step[4..].try_into().unwrap());
            at += 1 + match u32::from(step[0]) {
                BPF_RET => return operand,
                code if code == BPF_JMP | BPF_JA => operand as usize,
                code if code == BPF_JMP | BPF_JGE => step[if number >= operand { 2 } else { 3 }].into(),
                _ => 0,
            };
        }
    }

    #[test]
    fn every_number_gets_its_own_verdict_however_far_the_jumps() {
        for count in [0, 1, 126, 127, 128, 129, 500] {
            let cases = (0..count).rev().map(|half| (half * 2..=half * 2, Verdict::Fail(1)));
            let program = compile(&Choice::of(Word::NUMBER, cases, Verdict::Allow));
            for number in 0..1100 {
                let is_listed = number % 2 == 0 && number / 2 < count;
                let expected = if is_listed { libc::SECCOMP_RET_ERRNO | 1 } else { libc::SECCOMP_RET_ALLOW };
                assert_eq!(run(&program, number), expected, "{number} of {count}");
            }
        }
    }
}
