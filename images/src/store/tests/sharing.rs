//! Adds that need the same pieces, one after another and at once.

use std::sync::{Barrier, mpsc};
use std::thread;

use isoexec_protocol::Kind;

use super::layout::Area;
use super::*;

fn await_layer(store: &Store, first: &[u8]) {
    while !store.path_of(&Area::Layers.piece(&blueprint::layer_id(None, &Digest::of(first)))).exists() {
        thread::sleep(std::time::Duration::from_millis(5));
    }
}

#[test]
fn a_layer_is_shared_only_over_the_same_parents_and_its_blob_always() {
    let (_scratch, store) = empty_store();
    let [a, b] = ["a", "b"].map(|file| layer(file, 1));
    Sample::of(&[&a]).add(&store, "first").unwrap();
    let sample = Sample::of(&[&a, &b, &a, &b]);
    assert_eq!(files_of(&sample.add(&store, "second").unwrap()), ["a", "b", "a", "b"]);
    assert_eq!((sample.times_opened(&a), sample.times_opened(&b)), (0, 1));
    assert_eq!([Area::Layers, Area::Blobs].map(|area| store.pieces_in(area).unwrap().len()), [4, 2]);
}

#[test]
fn adds_at_once_fetch_what_they_share_once_while_collects_run() {
    let (_scratch, store) = empty_store();
    let base = layer("z", 100_000);
    let samples = ["a", "b", "c", "d", "a", "b"].map(|file| (file, Sample::of(&[&base, &layer(file, 1)])));
    let start = Barrier::new(samples.len());
    thread::scope(|scope| {
        let adds = samples.each_ref().map(|(file, sample)| {
            scope.spawn(|| {
                start.wait();
                assert_eq!(files_of(&sample.add(&store, file).unwrap()), ["z", *file]);
            })
        });
        while !adds.iter().all(thread::ScopedJoinHandle::is_finished) {
            store.collect().unwrap();
        }
    });
    assert_eq!(samples.iter().map(|(_, sample)| sample.times_opened(&base)).sum::<usize>(), 1);
    assert_eq!(names(&store).len(), 4);
}

#[test]
fn an_add_keeps_the_layers_of_one_that_fails_meanwhile() {
    let (_scratch, store) = empty_store();
    let [base, bad, top] = ["a", "b", "c"].map(|file| layer(file, 1));
    let (second_has_begun, failure_is_due) = mpsc::channel();
    let failure_is_due = Mutex::new(failure_is_due);
    let has_failed = Barrier::new(2);
    let mut failing = Sample::of(&[&base, &bad]);
    failing.on_open = Box::new(|blob| match *blob == Digest::of(&bad) {
        true => failure_is_due.lock().unwrap().recv().map(|()| Err(Kind::Registry.because("gone"))).unwrap(),
        false => Ok(()),
    });
    let mut second = Sample::of(&[&base, &top]);
    second.on_open = Box::new(|blob| {
        if *blob == Digest::of(&top) {
            second_has_begun.send(()).unwrap();
            has_failed.wait();
        }
        Ok(())
    });
    thread::scope(|scope| {
        scope.spawn(|| {
            let failure = failing.add(&store, "failing").err();
            has_failed.wait();
            assert_eq!(failure, Some(Kind::Registry.because("gone")));
        });
        await_layer(&store, &base);
        assert_eq!(files_of(&second.add(&store, "second").unwrap()), ["a", "c"]);
    });
    assert_eq!(second.times_opened(&base), 0);
}

#[test]
fn an_image_that_is_found_is_whole_while_its_name_is_moved_about() {
    let (_scratch, store) = empty_store();
    let samples = ["a", "b"].map(|file| Sample::of(&[&layer(file, 1)]));
    samples[0].add(&store, "app").unwrap();
    thread::scope(|scope| {
        let mover = scope
            .spawn(|| samples.iter().cycle().take(50).for_each(|it| drop(it.add(&store, "app").unwrap())));
        while !mover.is_finished() {
            let files = files_of(&store.find(&name("app")).unwrap().unwrap());
            assert!(files == ["a"] || files == ["b"], "{files:?}");
        }
    });
}

#[test]
fn progress_goes_from_nothing_to_all_of_each_blob() {
    let (_scratch, store) = empty_store();
    let blob = layer("a", 3 << 20);
    let sample = Sample::of(&[&blob]);
    let seen = Mutex::new(Vec::new());
    let note = |progress: Progress| seen.lock().unwrap().push(progress.done_bytes);
    store.add((&name("a"), Origin::Pulled), &sample.manifest, &sample, Limits::default(), &note).unwrap();
    let seen = seen.into_inner().unwrap();
    assert!(seen.is_sorted() && seen.len() > 3, "{seen:?}");
    assert_eq!((seen[0], seen[seen.len() - 1]), (0, blob.len() as u64));
}

#[test]
fn no_id_of_a_stored_layer_passes_as_a_diff_id() {
    let (_scratch, store) = empty_store();
    let [a, b, c] = ["a", "b", "c"].map(|file| layer(file, 1));
    Sample::of(&[&a, &b]).add(&store, "honest").unwrap();
    let chain_id = Digest::of(format!("{} {}", Digest::of(&a), Digest::of(&b)));
    for id in store.pieces_in(Area::Layers).unwrap().into_iter().map(|piece| piece.id).chain([chain_id]) {
        for first in [&a, &b] {
            let forged = Sample::claiming(&[first, &c], &[id.clone(), Digest::of(&c)]);
            let refusal = forged.add(&store, "forged").unwrap_err();
            assert!(refusal.message.contains("configuration says"), "{refusal}");
        }
    }
    assert_eq!(files_of(&Sample::of(&[&a, &b, &c]).add(&store, "later").unwrap()), ["a", "b", "c"]);
}

#[test]
fn a_look_that_must_not_wait_takes_no_lock_that_another_has() {
    let (_scratch, store) = empty_store();
    let digest = Sample::of(&[&layer("a", 1)]).add(&store, "a").unwrap().image().digest.clone();
    let _lock = store.lock().unwrap();
    let look = |text| store.try_find(&name(text)).unwrap();
    assert!(matches!([look("a"), look("b")], [Lookup::Found(_), Lookup::Missing]));
    let claim = store.claim_unused(&digest).unwrap().unwrap();
    assert!(matches!(look("a"), Lookup::Busy));
    fs::remove_dir_all(store.path_of(&Area::Images.piece(&digest))).unwrap();
    drop(claim);
    assert!(matches!(look("a"), Lookup::Busy));
}
