//! Pins the released messages.
//!
//! Each line of `v1/messages.txt` is a type, a message in JSON and its frame in hexadecimal. A supervisor that speaks
//! them may meet any later gateway, so lines are never changed or removed.

use isoexec_protocol::{Decoder, Frame, Reply, Request, VERSION, encode};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MESSAGES: &str = include_str!("v1/messages.txt");

fn check<M: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(json: &str, hexadecimal: &str) {
    let message: M = serde_json::from_str(json).unwrap_or_else(|error| panic!("{json}: {error}"));
    let frame = encode(&message).unwrap();
    assert_eq!(frame.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), hexadecimal, "{json}");
    let mut decoder = Decoder::default();
    decoder.extend(&frame);
    assert_eq!(decoder.take().unwrap(), Some(Frame::Message(message)));
}

#[test]
fn every_message_keeps_its_bytes() {
    assert_eq!(VERSION, 1, "a new version needs a fixture of its own, beside this one");
    for line in MESSAGES.lines() {
        match line.split('\t').collect::<Vec<_>>()[..] {
            ["Request", json, bytes] => check::<Request>(json, bytes),
            ["Reply", json, bytes] => check::<Reply>(json, bytes),
            ["Greeting", json, bytes] => check::<([u8; 4], u32)>(json, bytes),
            _ => panic!("{line:?} is not a type, JSON and bytes"),
        }
    }
}
