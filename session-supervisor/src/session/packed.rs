//! A shell's state in pieces that checkpoints share, so that each costs only what has changed since the last.

use std::collections::HashSet;
use std::rc::Rc;

use isoexec_protocol::{Decoder, Frame, Kind, Result, ShellState, encode};

/// One in so many lines can end a piece.
const LINES_IN_PIECE: u32 = 8;
/// Each piece costs some 50 bytes more than it holds.
const MIN_PIECE_BYTES: usize = 256;
/// A line this long is a piece by itself, so that a change beside it does not copy it.
const LONG_LINE_BYTES: usize = 1024;

/// The encoded state, cut where its content says. So a line that comes or goes moves few other cuts.
#[derive(Clone, Default)]
pub struct PackedState(Rc<[Rc<[u8]>]>);

impl PackedState {
    /// Takes each piece from `earlier` if that has it.
    pub fn new(state: &ShellState, earlier: &Self) -> Result<Self> {
        let known: HashSet<_> = earlier.0.iter().cloned().collect();
        let encoded = encode(state)?;
        let share = |piece: &[u8]| known.get(piece).cloned().unwrap_or_else(|| piece.into());
        let (mut pieces, mut rest) = (Vec::new(), &encoded[..]);
        while !rest.is_empty() {
            let (piece, after) = rest.split_at(first_piece_length(rest));
            pieces.push(share(piece));
            rest = after;
        }
        Ok(Self(pieces.into()))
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

fn first_piece_length(text: &[u8]) -> usize {
    let mut length = 0;
    for line in text.split_inclusive(|&byte| byte == b'\n') {
        if line.len() >= LONG_LINE_BYTES {
            return if length == 0 { line.len() } else { length };
        }
        length += line.len();
        let sum: u32 = line.iter().copied().map(u32::from).sum();
        if length >= MIN_PIECE_BYTES && sum.is_multiple_of(LINES_IN_PIECE) {
            break;
        }
    }
    length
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

    #[test]
    fn short_lines_do_not_make_short_pieces() {
        for letter in b'a'..=b'h' {
            let state = ShellState { functions: [letter, b'\n'].repeat(50_000), ..ShellState::default() };
            let packed = PackedState::new(&state, &PackedState::default()).unwrap();
            assert!(packed.0.len() <= 100_000 / MIN_PIECE_BYTES + 2, "{}", packed.0.len());
            assert_eq!(packed.unpack().unwrap(), state);
        }
    }
}
