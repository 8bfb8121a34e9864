//! Importing an archive: a refused one leaves nothing, and one that is taken can be exported and taken again.
#![no_main]

use isoexec_fuzz::{LIMITS, build_jail, check_refusal, in_jail, survey_store, with_checksums};

libfuzzer_sys::fuzz_target!(init: build_jail(), |input: &[u8]| {
    let archive = with_checksums(input);
    let name = "app:1".parse().unwrap();
    in_jail(|store| match store.import(Some(&name), &mut &archive[..], LIMITS, &drop) {
        Ok((_, held)) => {
            let mut exported = Vec::new();
            held.export(&name, &mut exported).unwrap();
            let (named, again) = store.import(None, &mut &exported[..], LIMITS, &drop).unwrap();
            assert_eq!((named, &again.image().layers), (name, &held.image().layers));
        }
        Err(failure) => {
            check_refusal(&failure);
            assert!(survey_store().is_empty(), "a refused archive left something");
        }
    });
});
