//! Seeded property tests: sessions against plain directories. `ISOEXEC_TEST_SEED` picks another seed.

mod artifacts;
mod edits;
mod families;

use std::ops::Range;

use fastrand::Rng;
use isoexec_integration::{Gateway, Value, json};

/// One seed's random choices, and a record of what was done, which a failure prints.
struct Trial {
    seed: u64,
    rng: Rng,
    operations: Vec<String>,
}

impl Trial {
    fn note(&mut self, operation: impl Into<String>) {
        self.operations.push(operation.into());
    }

    fn is_on_disk(&self) -> bool {
        self.seed.is_multiple_of(2)
    }

    fn create_fields(&self) -> Value {
        json!({"workspace": {"persist": self.is_on_disk()}})
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        self.rng.choice(choices).expect("something to choose").clone()
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "-- operations\n{}\n-- repeat with ISOEXEC_TEST_SEED={}",
                self.operations.join("\n"),
                self.seed
            );
        }
    }
}

fn for_each_seed(seeds: Range<u64>, property: impl Fn(&Gateway, &mut Trial)) {
    let chosen = std::env::var("ISOEXEC_TEST_SEED").ok().map(|seed| seed.parse().expect("a numeric seed"));
    for seed in chosen.map_or_else(|| seeds.collect(), |seed| vec![seed]) {
        property(&Gateway::start(), &mut Trial { seed, rng: Rng::with_seed(seed), operations: Vec::new() });
    }
}
