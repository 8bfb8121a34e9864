//! The processes that do the jobs, and their deaths.

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Registry, TOKEN, json, text};

use super::archives::begin_import;
use super::relay::Relay;
use super::{await_empty_store, await_worker, image_of, last_of, names, pull, start};
use crate::fixtures::{assert_has, await_exit, read, without_spares};

#[test]
fn a_worker_is_named_shows_no_secret_and_its_death_fails_only_its_own_request() {
    let registry = Registry::start();
    let gateway = without_spares().env("EXECD_ACCESS_TOKEN", TOKEN).start();
    registry.push("app:1", &image_of("data", 1));
    let [doomed, other] = [Relay::to(&registry), Relay::to(&registry)];
    let name = doomed.name("app:1");
    let failing =
        start(&gateway, "pull", json!({"name": name, "auth": {"username": "a", "password": "hunter2"}}));
    doomed.await_blob_request();
    let worker = await_worker(&gateway, "pull");
    let surviving = start(&gateway, "pull", json!({"name": other.name("app:1")}));

    assert_eq!(process::command_line(worker), format!("isoexec image-worker pull {name}"));
    assert_eq!(process::status_field(worker, "Name").unwrap(), "isoexec-image");
    assert_eq!(read(format!("/proc/{worker}/oom_score_adj")), "1000\n");
    let environment = read(format!("/proc/{worker}/environ"));
    assert!(!environment.contains("hunter2") && !environment.contains(TOKEN));

    process::signal(worker, Signal::KILL);
    let last = last_of(failing);
    assert_has(&last, json!({"type": "error", "code": "RUNTIME_ERROR"}));
    assert!(text(&last["message"]).contains("killed by signal 9"), "{last}");
    other.open();
    assert_eq!(last_of(surviving)["type"], "complete");
    doomed.open();
    pull(&gateway, &name);
    assert!(!gateway.log().contains("hunter2"));
}

#[test]
fn what_a_killed_worker_left_is_collected() {
    let gateway = without_spares().start();
    let mut connection = begin_import(&gateway);
    process::signal(await_worker(&gateway, "import"), Signal::KILL);
    assert_eq!(connection.status(), 500);
    await_empty_store(&gateway);
    assert!(names(&gateway).is_empty());
}

#[test]
fn a_worker_dies_with_its_gateway_and_the_next_collects() {
    let mut gateway = without_spares().start();
    let _connection = begin_import(&gateway);
    let worker = await_worker(&gateway, "import");
    // Stopped, it cannot notice that its connection has closed.
    process::signal(worker, Signal::STOP);
    gateway.kill();
    await_exit(&[worker]);
    gateway.restart();
    await_empty_store(&gateway);
    assert!(names(&gateway).is_empty());
}
