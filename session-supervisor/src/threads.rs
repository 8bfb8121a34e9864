//! Work that must not hold up the event loop. No thread outlives its work, so an idle session has none.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use isoexec_protocol::{Context, Kind, Result};
use tokio::sync::oneshot;

use crate::log::{self, OrLog};

/// A tenth of a busy CPU: behind every request, but never starved.
const CHORE_NICENESS: i32 = 10;

/// A panic aborts the process, so no lock is ever really poisoned.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    thread::Builder::new().stack_size(crate::tree::WALK_STACK_BYTES).spawn(work).map(drop)
}

static WORKING: Mutex<usize> = Mutex::new(0);
static WORK_ENDED: Condvar = Condvar::new();

/// Counts the thread of a [`Task`] for as long as it holds anything.
struct Working;

impl Working {
    fn begin() -> Self {
        *locked(&WORKING) += 1;
        Self
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        *locked(&WORKING) -= 1;
        WORK_ENDED.notify_all();
    }
}

/// Work on a thread of its own, which goes on whether or not its result is awaited.
pub struct Task<T>(oneshot::Receiver<Result<T>>);

impl<T> Task<T> {
    pub async fn result(self) -> Result<T> {
        self.0.await.map_err(|_| Kind::Internal.because("a thread ended without a result"))?
    }
}

pub fn start<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Task<T>> {
    let (sender, result) = oneshot::channel();
    let working = Working::begin();
    let thread = move || {
        // If no one waits any more, the result is dropped on this thread.
        sender.send(work()).unwrap_or_default();
        drop(working);
    };
    spawn(thread).cannot("start a thread").map(|()| Task(result))
}

/// Runs `work` on a thread of its own, and waits for it.
pub async fn on_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    start(work)?.result().await
}

/// Work that nobody waits for: clearing away mounts and layers, syncing a record, making the next layer.
struct Chores {
    queue: VecDeque<Box<dyn FnOnce() + Send>>,
    attended: bool,
    exiting: bool,
}

static CHORES: Mutex<Chores> = Mutex::new(Chores { queue: VecDeque::new(), attended: false, exiting: false });
static UNATTENDED: Condvar = Condvar::new();

fn chores() -> MutexGuard<'static, Chores> {
    locked(&CHORES)
}

/// Queues `chore` behind earlier ones. If no thread can be had, it waits for the next one or for the exit.
pub fn later(chore: impl FnOnce() + Send + 'static) {
    let mut chores = chores();
    chores.queue.push_back(Box::new(chore));
    if !chores.attended && !chores.exiting {
        let yielding = || {
            // Tearing down a large overlay takes milliseconds, which the request that left it must not lose.
            // A daemon that is nicer than this already may not lower its priority, and need not.
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), CHORE_NICENESS);
            rustix::thread::sched_yield();
            attend();
        };
        chores.attended = spawn(yielding).is_ok();
    }
}

/// Waits for the chores if they have fallen behind, so that whoever keeps making them cannot pile them up.
pub async fn keep_pace() {
    const MOST_WAITING: usize = 64;
    const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(30);
    if chores().queue.len() > MOST_WAITING {
        let (reached, wait) = oneshot::channel::<()>();
        later(move || drop(reached));
        tokio::time::timeout(CATCH_UP_TIMEOUT, wait).await.or_log("keep up with clearing old layers away");
    }
}

/// Does `work`, and then the chores that it has queued, on this thread and without starting another.
pub fn with_chores_inline(work: impl FnOnce()) {
    idle_chores().attended = true;
    work();
    attend();
}

/// Waits until no thread attends to the chores.
fn idle_chores() -> MutexGuard<'static, Chores> {
    UNATTENDED.wait_while(chores(), |chores| chores.attended).unwrap_or_else(PoisonError::into_inner)
}

fn attend() {
    loop {
        let mut chores = chores();
        let Some(chore) = chores.queue.pop_front() else {
            chores.attended = false;
            return UNATTENDED.notify_all();
        };
        drop(chores);
        chore();
    }
}

/// From now on the process is on its way out, and what its exit clears away needs no chore.
pub fn begin_exit() {
    chores().exiting = true;
}

pub fn is_exiting() -> bool {
    chores().exiting
}

/// Returns when every chore is done.
pub fn finish_chores() {
    /// After this, what a thread still holds is left to the collector, which the logged failure calls.
    const WORK_TIMEOUT: Duration = Duration::from_secs(2);
    // A thread that no one waits for any more may be a layer's last user, and then leaves its removal as a chore.
    let waited = WORK_ENDED.wait_timeout_while(locked(&WORKING), WORK_TIMEOUT, |count| *count > 0);
    if !waited.is_ok_and(|(count, _)| *count == 0) {
        log::failure("a thread outlasted its session, so the layers that it holds are left behind".into());
    }
    with_chores_inline(|| {});
}
