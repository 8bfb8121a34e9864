//! Seeded property tests: sessions against plain directories. [`host::seeds`] says how to pick other seeds.

mod artifacts;
mod edits;
mod families;
mod rivals;

use fastrand::Rng;
use isoexec_integration::{Gateway, Value, host, json};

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
                "-- operations\n{}\n-- repeat with ISOEXEC_TEST_SEED={} ISOEXEC_TEST_CASES=1",
                self.operations.join("\n"),
                self.seed
            );
        }
    }
}

fn for_each_seed(cases: u64, property: impl Fn(&Gateway, &mut Trial)) {
    for seed in host::seeds(cases) {
        // An image gets its tools from there.
        let gateway = Gateway::builder().args(["--isolation-allowed-writable", "/usr"]).start();
        property(&gateway, &mut Trial { seed, rng: Rng::with_seed(seed), operations: Vec::new() });
    }
}
