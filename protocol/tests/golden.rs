//! Pins version 1 of the messages and of the record.
//!
//! Each line of `v1/messages.txt` is a type, a message in JSON and its frame in hexadecimal. A supervisor of that
//! version may meet any later gateway, so lines are never changed or removed.

use std::collections::BTreeSet;
use std::path::Path;

use isoexec_protocol::{
    Boot, Decoder, FileKind, Frame, Records, Reply, Request, Time, Uuid, VERSION, encode,
};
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
            ["Boot", json, bytes] => check::<Boot>(json, bytes),
            ["Request", json, bytes] => check::<Request>(json, bytes),
            ["Reply", json, bytes] => check::<Reply>(json, bytes),
            ["Greeting", json, bytes] => check::<([u8; 4], u32)>(json, bytes),
            _ => panic!("{line:?} is not a type, JSON and bytes"),
        }
    }
}

#[test]
fn a_record_of_version_1_opens_whole() {
    let (records, id) =
        (Records::under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/v1")), Uuid::from_u128(1));
    let record = records.load(id).unwrap().unwrap();
    assert_eq!(record.expires_at(), Some(Time(60_000_000_009)));
    let removed =
        BTreeSet::from([(isoexec_protocol::BytePath::from_bytes(b"old\xff".to_vec()), FileKind::Directory)]);
    assert_eq!(record.workspaces[0].ledger.removed, removed);
    assert_eq!(
        serde_json::to_string(&record).unwrap(),
        std::fs::read_to_string(records.path(id)).unwrap().trim_end()
    );
}
