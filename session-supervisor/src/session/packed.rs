//! A shell's state in pieces that checkpoints share, so that each costs only what has changed since the last.

use std::collections::HashSet;
use std::rc::Rc;

use isoexec_protocol::{Decoder, Frame, Kind, Result, ShellState, encode};

/// How many lines make a piece, on average.
const LINES_IN_PIECE: u32 = 8;
/// A line this long is a piece by itself, so that a change beside it does not copy it.
const LONG_LINE_BYTES: usize = 1024;

/// The encoded state, cut where its content says. So a line that comes or goes moves no other cut.
#[derive(Clone, Default)]
pub struct PackedState(Rc<[Rc<[u8]>]>);

impl PackedState {
    /// Takes each piece from `earlier` if that has it.
    pub fn new(state: &ShellState, earlier: &Self) -> Result<Self> {
        let known: HashSet<_> = earlier.0.iter().cloned().collect();
        let encoded = encode(state)?;
        let lines: Vec<_> = encoded.split_inclusive(|&byte| byte == b'\n').collect();
        let ends_piece = |line: &[u8]| {
            let sum = line.iter().fold(0_u32, |sum, &byte| sum.wrapping_add(byte.into()));
            sum % LINES_IN_PIECE == 0 || line.len() >= LONG_LINE_BYTES
        };
        let pieces = lines.chunk_by(|line, next| !ends_piece(line) && next.len() < LONG_LINE_BYTES);
        let share = |piece: Vec<u8>| known.get(&piece[..]).cloned().unwrap_or_else(|| piece.into());
        Ok(Self(pieces.map(|lines| share(lines.concat())).collect()))
    }

    pub fn unpack(&self) -> Result<ShellState> {
        let mut decoder = Decoder::default();
        self.0.iter().for_each(|piece| decoder.extend(piece));
        match decoder.take()? {
            Some(Frame::Message(state)) => Ok(state),
            _ => Err(Kind::Internal.because("a checkpoint's state is damaged")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_comes_back_whole_and_costs_only_what_changed() {
        let state = |step: usize| {
            let line = |number| format!("declare -- NAME_{number}=\"{}\"\n", number * number);
            let lines = |numbers: std::ops::Range<usize>| numbers.map(line).collect::<String>();
            let variables =
                [lines(0..2000), "x".repeat(100_000), format!("\nSTEP={step}\n"), lines(2000..4000)];
            ShellState { variables: variables.concat().into(), ..ShellState::default() }
        };
        let first = PackedState::new(&state(1), &PackedState::default()).unwrap();
        let second = PackedState::new(&state(1000), &first).unwrap();
        assert_eq!((first.unpack().unwrap(), second.unpack().unwrap()), (state(1), state(1000)));
        let own: usize =
            second.0.iter().filter(|piece| Rc::strong_count(piece) == 1).map(|piece| piece.len()).sum();
        assert!((1..2000).contains(&own), "{own}");
    }
}
