//! Seeded property tests: sessions against plain directories. [`host::seeds`] says how to pick other seeds.

mod artifacts;
mod edits;
mod families;
mod lineages;
mod patches;
mod rivals;

use std::path::PathBuf;

use fastrand::Rng;
use isoexec_integration::{Gateway, Image, Session, Value, host, json, merged};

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

/// A gateway on which an image can get its tools from `/usr`.
fn with_tools() -> Gateway {
    Gateway::builder().args(["--isolation-allowed-writable", "/usr"]).start()
}

/// A session that stands in an image's random `/project`, and a plain directory with the same files.
fn on_project_image(gateway: &Gateway, trial: &mut Trial) -> (Session, PathBuf) {
    let project = trial.random_workspace(gateway);
    let image = Image::default().with_bash().layer(&format!("mkdir tmp; cp -a {project:?} project"));
    gateway.import("test", image.archive());
    let tools = json!([{"source": "/usr", "readonly": true}]);
    let fields = json!({"image": "test", "workspace": {"path": "/"}, "cwd": "/project", "binds": tools});
    (gateway.create(merged(fields, trial.create_fields())), project)
}

fn for_each_seed(cases: u64, property: impl Fn(&Gateway, &mut Trial)) {
    for seed in host::seeds(cases) {
        property(&with_tools(), &mut Trial { seed, rng: Rng::with_seed(seed), operations: Vec::new() });
    }
}
