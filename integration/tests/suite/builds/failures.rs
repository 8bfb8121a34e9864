//! Builds that fail say where and why, and lose nothing.

use isoexec_integration::{context, json, text};

use super::{Built, await_nothing_but, build, builder, gateway, names, request, try_build, with_base};

#[test]
fn a_failing_step_gives_its_line_and_its_output_and_those_before_it_stay_cached() {
    let gateway = gateway();
    let start = "FROM base\n\n# a comment\nRUN echo first \\\n  step\n";
    let built = try_build(&gateway, "t", &format!("{start}RUN seq 30000; echo é >&2; exit 3\nRUN true"), "");
    let built =
        built.failure(6, "Dockerfile line 6: RUN seq 30000; echo é >&2; exit 3 ended with exit code 3");
    let last = built.last();
    assert_eq!([&last["code"], &last["exit_code"]], [&json!("BUILD_FAILED"), &json!(3)]);
    assert!(built.output().starts_with("first step\n1\n") && built.output().ends_with(text(&last["output"])));
    assert!(text(&last["output"]).ends_with("30000\né\n") && text(&last["output"]).len() == 16 << 10);
    assert_eq!(names(&gateway), ["base:latest"]);
    await_nothing_but(&gateway, 1);
    assert_eq!(build(&gateway, "t", &format!("{start}RUN true"), "").statuses(), "cr");
}

#[test]
fn what_can_be_known_beforehand_fails_before_any_step() {
    let gateway = gateway();
    for (instruction, cause) in [
        ("ONBUILD RUN true", "not supported"),
        ("RUNN true", "unknown instruction"),
        ("COPY missing /", "context: \"/missing\" is not found"),
        ("RUN --mount=source=missing,target=/m true", "is not found"),
        ("RUN --mount=type=ssh true", "type ssh"),
    ] {
        let built =
            try_build(&gateway, "t", &format!("FROM base\nRUN true\n{instruction}"), "").failure(3, cause);
        assert_eq!(built.statuses(), "", "{instruction}");
    }
    let aimless =
        Built::of(request(&gateway, "t", context("FROM base", "")).query("target", "none").events());
    assert!(text(&aimless.last()["message"]).contains("no stage called \"none\""), "{aimless:?}");
}

#[test]
fn a_step_that_cannot_start_or_be_kept_says_why() {
    let gateway = with_base(builder().args(["--image-layer-max-bytes", "4MiB"]));
    try_build(&gateway, "t", "FROM base\nUSER nobody\nRUN true", "").failure(3, "\"nobody\" is not in");
    try_build(&gateway, "t", "FROM base\nRUN --mount=type=tmpfs,target=/proc/x true", "")
        .failure(2, "nothing can be mounted");
    let shell_less = try_build(&gateway, "t", "FROM scratch\nRUN true", "").failure(2, "exit code 127");
    assert!(text(&shell_less.last()["output"]).contains("/bin/sh"), "{shell_less:?}");
    let large = try_build(&gateway, "t", "FROM base\nRUN head -c 5000000 /dev/zero > /f", "");
    assert_eq!(large.failure(2, "--image-layer-max-bytes").last()["code"], "TOO_LARGE");
    await_nothing_but(&gateway, 0);
}

#[test]
fn a_cache_mount_that_fills_the_disk_ends_its_step_and_goes() {
    let gateway = with_base(
        crate::fixtures::without_spares().mounts("mkdir upper; mount -t tmpfs -o size=64m tmpfs upper"),
    );
    let built = try_build(
        &gateway,
        "t",
        "FROM base\nRUN --mount=type=cache,target=/c cat /dev/zero > /c/f; sleep 1000",
        "",
    );
    built.failure(2, "");
    await_nothing_but(&gateway, 0);
    build(&gateway, "t", "FROM base\nRUN --mount=type=cache,target=/c test ! -e /c/f", "");
}
