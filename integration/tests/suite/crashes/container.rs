//! `isoexec serve` as PID 1 of a container.

use std::process::Command;

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, GatewayBuilder, eventually, eventually_some, host, json};

use super::on_fixed_port;
use crate::fixtures::{await_exit, await_no_state, persisted, without_spares};

/// Makes the gateway the first process of a PID namespace, which ends with the process that was started.
pub fn in_container(builder: GatewayBuilder) -> GatewayBuilder {
    on_fixed_port(builder).prefix(["unshare", "--pid", "--mount-proc", "--kill-child"])
}

fn first_process(gateway: &Gateway) -> u32 {
    process::descendants(gateway.pid())[0]
}

/// Kills the gateway beneath PID 1 and waits until another answers.
pub fn crash_inner_gateway(gateway: &Gateway) {
    let serves = |pid: &u32| process::command_line(*pid).split(' ').nth(1) == Some("serve");
    let inner = process::descendants(first_process(gateway)).into_iter().find(serves);
    let inner = inner.expect("the gateway is a child of PID 1");
    process::signal(inner, Signal::KILL);
    await_exit(&[inner]);
    eventually("a new gateway answers", || gateway.at("").request("GET", "/ping").try_send().is_ok());
}

#[test]
fn pid_1_reaps_orphans() {
    let gateway = in_container(without_spares()).start();
    let first = first_process(&gateway);
    let enter = format!("--pid=/proc/{first}/ns/pid");
    host::output(Command::new("nsenter").args([&enter, "sh", "-c", "sleep 1000 >/dev/null 2>&1 &"]));
    let orphan = eventually_some("PID 1 inherits the orphan", || {
        process::descendants(first).into_iter().find(|&pid| process::command_line(pid) == "sleep 1000")
    });

    process::signal(orphan, Signal::KILL);

    eventually("no zombie is left", || process::parent(orphan).is_none());
    assert_eq!(gateway.session().sh("echo served"), "served\n");
}

#[test]
fn pid_1_restarts_a_crashed_gateway() {
    let gateway = in_container(Gateway::builder()).start();
    let session = gateway.session();
    for round in 1..=3 {
        session.sh("((++ROUND))");
        crash_inner_gateway(&gateway);
        assert_eq!(session.sh("echo $ROUND"), format!("{round}\n"));
    }
}

#[test]
fn pid_1_gives_up_on_a_gateway_that_cannot_start() {
    let builder = in_container(Gateway::builder());
    let config = builder.root().join("isolation.toml");
    std::fs::write(&config, "no_such_key = 1").unwrap();

    let (code, log) = builder.arg("--isolation-config").arg(config).try_start().err().expect("it ends");

    assert_eq!(code, Some(1));
    assert!(log.contains("no_such_key"), "{log}");
}

#[test]
fn a_restarted_container_retains_persisted_uppers_and_clears_the_rest() {
    for signal in [Signal::TERM, Signal::KILL] {
        let mut gateway = in_container(without_spares()).start();
        let workspace = gateway.workspace();
        let (kept, dropped) = (gateway.session_over(&workspace, persisted()), gateway.session());
        for session in [&kept, &dropped] {
            session.sh("echo data > file; sleep 1000 &");
        }
        let processes = process::descendants(gateway.pid());

        process::signal(first_process(&gateway), signal);
        await_exit(&[processes, vec![gateway.pid()]].concat());
        assert_eq!(gateway.stop(signal).success(), signal == Signal::TERM);
        gateway.restart();

        let kept = gateway.attach(&kept.id);
        kept.post("/commit", json!({})).expect(200);
        assert_eq!(host::sh(&workspace, "cat file"), "data\n");
        gateway.attach(&dropped.id).get("").expect_error(404, "SESSION_NOT_FOUND");
        kept.delete("?purge=true").expect(200);
        await_no_state(&gateway);
    }
}
