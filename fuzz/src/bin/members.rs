//! The reader of tars: a member's path stays beneath its top, and its content within its size.
#![no_main]

use std::path::{Component, Path};

use isoexec_fuzz::{check_refusal, with_checksums};
use isoexec_protocol::Kind;
use isoexec_tree::members::{self, Convention, EntryKind, Member};

fn is_confined(path: &Path) -> bool {
    path.components().all(|component| matches!(component, Component::Normal(_)))
}

fn check(mut member: Member<'_>) -> isoexec_protocol::Result<()> {
    assert!(is_confined(&member.path), "{:?}", member.path);
    assert!(!matches!(&member.kind, EntryKind::HardLink(target) if !is_confined(target)));
    assert!(member.attributes.xattrs.iter().all(|(name, _)| isoexec_tree::is_carried(name)));
    let size = member.size;
    let mut end = 0;
    let read = member.for_each_chunk(|offset, chunk| {
        assert!(offset >= end);
        end = offset + chunk.len() as u64;
        assert!(end <= size);
        Ok(())
    });
    read.map_err(|error| Kind::Invalid.because(error.to_string()))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let tar = with_checksums(input);
    for convention in [Convention::Plain, Convention::Layer, Convention::Root, Convention::Image] {
        if let Err(failure) = members::for_each_in(&tar[..], convention, u64::MAX, check) {
            check_refusal(&failure);
        }
    }
});
