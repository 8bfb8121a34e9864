//! Sessions fill a Pod's memory in random ways, two at a time, while bystanders check their results.

use std::thread;

use super::setting;
use crate::fixtures::without_spares;
use crate::pod::{Bystander, Container, FILL_SHM, MANY_PROCESSES, ONE_PROCESS, assert_runs_out};

const HOGS: u64 = 2;

#[test]
#[ignore = "makes cgroups, so only `make test-vm` runs it"]
fn bystanders_get_right_results_while_others_fill_the_memory() {
    let (seed, steps) = (setting("ISOEXEC_CHAOS_SEED", 1), setting("ISOEXEC_CHAOS_STEPS", 3));
    let container = Container::start(without_spares(), &[]);
    let bystanders = [(); 2].map(|()| Bystander::new(&container.gateway, 8));
    thread::scope(|scope| {
        let hog = |number| {
            let session = container.gateway.session();
            let mut random = fastrand::Rng::with_seed(seed * HOGS + number);
            scope.spawn(move || {
                for _ in 0..steps {
                    let code = [ONE_PROCESS, MANY_PROCESSES, FILL_SHM][random.usize(..3)];
                    assert_runs_out(&session, code);
                    session.run("rm -f /dev/shm/*");
                }
            })
        };
        let hogs: Vec<_> = (0..HOGS).map(hog).collect();
        for round in (1..).take_while(|_| hogs.iter().any(|hog| !hog.is_finished())) {
            for Bystander { session, .. } in &bystanders {
                let code =
                    "echo $((++ROUND)) | tee -a /dev/shm/log >>log; cmp log /dev/shm/log && wc -l <log";
                assert_eq!(session.sh(code), format!("{round}\n"));
            }
        }
    });
    bystanders.iter().for_each(|bystander| bystander.assert_unharmed("the hogs"));
    container.assert_never_ran_out();
}
