//! Builds at the same time, and builds whose client or gateway goes.

use std::fs;
use std::process::Stdio;

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{EventStream, Gateway, context, eventually_some, json};

use super::{Built, await_nothing_but, build, gateway, names, request, sh};

/// A step that says so when it has begun, and ends once [`open_gate`] is called.
const GATED: &str = "RUN --mount=type=cache,target=/gate echo begun; until [ -e /gate/open ]; do sleep 0.02; done; echo $RANDOM$RANDOM > /once";

fn open_gate(gateway: &Gateway) {
    build(gateway, "gate", "FROM base\nRUN --mount=type=cache,target=/gate touch /gate/open", "");
}

fn start(gateway: &Gateway, name: &str, dockerfile: &str) -> EventStream {
    request(gateway, name, context(dockerfile, "")).events()
}

#[track_caller]
fn begun(mut events: EventStream) -> EventStream {
    events.until(|event| event.kind == "output");
    events
}

#[track_caller]
fn waiting(mut events: EventStream) -> EventStream {
    events.until(|event| event.data["status"] == "waiting");
    events
}

#[test]
fn a_step_that_builds_share_runs_once_also_across_processes() {
    let gateway = gateway();
    let dockerfile = |task: usize| format!("FROM base\n{GATED}\nRUN echo {task} > /task");
    let first = begun(start(&gateway, "task:0", &dockerfile(0)));
    let others: Vec<_> =
        (1..12).map(|task| waiting(start(&gateway, &format!("task:{task}"), &dockerfile(task)))).collect();
    let directory = gateway.directory("context");
    fs::write(directory.join("Dockerfile"), dockerfile(12)).unwrap();
    let mut command = gateway.command();
    command
        .args(["image", "build", "-t", "task:12"])
        .arg(directory)
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let mut command = command.spawn().unwrap();
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(command.stderr.take().unwrap()));
    assert!(lines.next().unwrap().unwrap().ends_with("(another build is running it)"));

    assert_eq!(gateway.get("/sessions").json()["sessions"], json!([]));
    gateway.post("/images/prune", json!({})).expect(200);
    open_gate(&gateway);
    Built::of(first).success();
    others.into_iter().for_each(|events| assert_eq!(Built::of(events).success().statuses(), "cr"));
    assert!(lines.next().unwrap().unwrap().ends_with("(cached)") && command.wait().unwrap().success());
    let once = sh(&gateway, "task:0", "cat /once");
    for task in [5, 12] {
        assert_eq!(sh(&gateway, &format!("task:{task}"), "cat /once /task"), format!("{once}{task}\n"));
    }
}

#[test]
fn a_waiter_takes_over_when_the_builder_hangs_up_or_dies() {
    let gateway = gateway();
    let dockerfile = format!("FROM base\n{GATED}");
    let first = begun(start(&gateway, "first", &dockerfile));
    let second = waiting(start(&gateway, "second", &dockerfile));
    drop(first);
    let second = begun(second);
    let third = waiting(start(&gateway, "third", &dockerfile));
    let is_second = |pid: &u32| process::command_line(*pid).starts_with("isoexec image-worker build second");
    let worker = eventually_some("the worker is found", || {
        process::descendants(gateway.pid()).into_iter().find(is_second)
    });
    process::signal(worker, Signal::KILL);
    assert_eq!(Built::of(second).last()["code"], "RUNTIME_ERROR");
    let third = begun(third);
    open_gate(&gateway);
    Built::of(third).success();
    assert_eq!(names(&gateway), ["base:latest", "gate:latest", "third:latest"]);
    await_nothing_but(&gateway, 2);
    assert!(gateway.get("/metrics").text().contains("image_builds_total{result=\"cancelled\"} 1"));
}

#[test]
fn a_killed_gateway_leaves_only_the_steps_that_were_done() {
    let mut gateway = gateway();
    let dockerfile =
        format!("FROM base\nRUN touch /done\n{}", GATED.replace("RUN", "RUN --mount=target=/context"));
    let _events = begun(start(&gateway, "t", &dockerfile));
    let processes = process::descendants(gateway.pid());
    gateway.kill();
    isoexec_integration::eventually("its processes end", || {
        !processes.iter().any(|&pid| process::is_alive(pid))
    });
    gateway.restart();
    await_nothing_but(&gateway, 1);
    open_gate(&gateway);
    assert_eq!(build(&gateway, "t", &dockerfile, "").statuses(), "cr");
}

#[test]
fn a_locked_cache_has_one_user_at_a_time_and_a_private_one_is_doubled() {
    let gateway = gateway();
    let with = |sharing: &str, code: &str| {
        format!("FROM base\nRUN --mount=type=cache,target=/c,sharing={sharing} {code}")
    };
    let holder = format!(
        "{}; touch /c/late",
        with("locked", &GATED[4..].replace("echo begun", "touch /c/early; echo begun"))
    );
    let first = begun(start(&gateway, "a", &holder));
    let mut second = start(&gateway, "b", &with("locked", "ls /c"));
    second.until(|event| event.kind == "step");
    assert_eq!(build(&gateway, "c", &with("private", "ls /c"), "").output(), "");
    open_gate(&gateway);
    Built::of(first).success();
    assert_eq!(Built::of(second).success().output(), "early\nlate\n");
}
