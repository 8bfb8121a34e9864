//! Ending at once on a signal, even in a blocked write.

use std::sync::Mutex;

use isoexec_protocol::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::sync::oneshot;

use crate::lock;

type Step = Box<dyn FnOnce() + Send>;

static LAST_STEPS: Mutex<Vec<Step>> = Mutex::new(Vec::new());
static CATCHER: Mutex<Option<oneshot::Sender<i32>>> = Mutex::new(None);

/// Has SIGINT and SIGTERM end this process with the code that a shell would give. A run ends with its connection,
/// and a session of our own does too.
pub fn exit_on_signals() -> Result<()> {
    exit_on([SIGINT, SIGTERM])
}

/// The same for other signals.
pub fn exit_on(signals: [i32; 2]) -> Result<()> {
    let mut signals = Signals::new(signals).cannot("watch signals")?;
    let watch = move || {
        let is_caught = |signal| lock(&CATCHER).take().is_some_and(|catcher| catcher.send(signal).is_ok());
        if let Some(signal) = signals.forever().find(|&signal| !is_caught(signal)) {
            lock(&LAST_STEPS).drain(..).rev().for_each(|step| step());
            signal_hook::low_level::exit(128 + signal);
        }
    };
    std::thread::Builder::new().spawn(watch).map(drop).cannot("start a thread")
}

/// Adds to what is done before such an end, the latest first. It must not block.
pub fn before_exit(step: impl FnOnce() + Send + 'static) {
    lock(&LAST_STEPS).push(Box::new(step));
}

/// Resolves to the next such signal, which then ends nothing.
pub async fn catch_one() -> i32 {
    let (catcher, caught) = oneshot::channel();
    *lock(&CATCHER) = Some(catcher);
    caught.await.expect("the sender goes only by sending")
}
