//! A session that ends while it is being measured.

use std::path::PathBuf;
use std::process::Stdio;

use isoexec_integration::{Gateway, eventually, eventually_some, host};
use nix::fcntl::AT_FDCWD;
use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};

use crate::fixtures::{await_exit, await_no_state, without_spares};

/// Returns once a walk has come to the directory `vast` of a layer. It waits there until the result is dropped.
fn hold_up_walk(gateway: &Gateway) -> Fanotify {
    let upper_root = gateway.reach(gateway.upper_root());
    let find = || host::sh(&upper_root, "find . -name vast || true").lines().next().map(PathBuf::from);
    let directory = upper_root.join(eventually_some("the directory is made", find));
    let flags = InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC | InitFlags::FAN_NONBLOCK;
    let group = Fanotify::init(flags, EventFFlags::O_RDONLY | EventFFlags::O_CLOEXEC).unwrap();
    let opens = MaskFlags::FAN_OPEN_PERM | MaskFlags::FAN_ONDIR;
    group.mark(MarkFlags::FAN_MARK_ADD, opens, AT_FDCWD, Some(&directory)).unwrap();
    eventually_some("the directory is opened", || group.read_events().ok());
    group
}

fn assert_layers_go(between: impl Fn(&mut Gateway)) {
    let mut gateway = without_spares().start();
    let id = gateway.session().id;
    gateway.attach(&id).sh("mkdir /tmp/vast; sleep 1000 &");
    between(&mut gateway);
    let session = gateway.attach(&id);
    let supervisor = session.supervisor_pid();

    let held = hold_up_walk(&gateway);
    session.delete("").expect(200);
    await_exit(&[supervisor]);
    drop(held);
    await_no_state(&gateway);
}

#[test]
fn layers_go_though_a_walk_outlasts_their_supervisor() {
    assert_layers_go(|_| {});
}

#[test]
fn so_do_those_of_a_supervisor_that_an_earlier_gateway_started() {
    assert_layers_go(Gateway::restart);
}

#[test]
fn and_those_of_the_command_line_with_no_gateway() {
    let mut gateway = without_spares().start();
    gateway.kill();
    let mut command = gateway.command();
    command.args(["run", "mkdir /tmp/vast; cat"]).current_dir(gateway.workspace());
    let mut command = command.stdin(Stdio::piped()).spawn().unwrap();

    let held = hold_up_walk(&gateway);
    let supervisors = gateway.supervisors();
    drop(command.stdin.take());
    await_exit(&supervisors);
    drop(held);
    eventually("the command ends", || command.try_wait().unwrap().is_some());
    assert!(command.wait().unwrap().success());
    await_no_state(&gateway);
}
