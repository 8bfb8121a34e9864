//! What a RUN sees, and what it leaves.

use isoexec_integration::{Registry, context, host, json};

use super::{Built, await_nothing_but, base, build, builder, gateway, request, sh, try_build, with_base};

#[test]
fn a_step_sees_only_its_own_variables_and_no_input() {
    let gateway = with_base(builder().env("OF_THE_DAEMON", "1"));
    let dockerfile =
        format!("FROM base\nARG A=1\nRUN [\"env\"]\nRUN cat; test ! -e {}", gateway.root().display());
    let built = |proxy: &str| {
        let ask = request(&gateway, "t", context(&dockerfile, "")).query("arg", "UNDECLARED=1");
        Built::of(ask.query("arg", format!("no_proxy={proxy}")).events()).success()
    };
    let seen = built("a").output();
    let names: Vec<_> = seen.lines().filter_map(|pair| pair.split('=').next()).collect();
    assert_eq!(names, ["A", "HOME", "KEPT", "NO_PROXY", "PATH", "no_proxy"]);
    assert_eq!(built("b").statuses(), "cc");
    assert_eq!(
        gateway.get("/images?name=t").json()["images"][0]["config"]["Env"],
        json!(["PATH=/bin", "KEPT=1"])
    );
    assert!(!String::from_utf8_lossy(&gateway.export("t")).contains("no_proxy=a"));
}

#[test]
fn a_layer_has_no_mount_point_and_no_network_file() {
    let gateway = gateway();
    let dockerfile = "FROM base
        RUN --mount=type=cache,target=/new/cache --mount=type=tmpfs,target=/mem --mount=source=f,target=/etc/f \
            --mount=target=/src,rw --mount=type=cache,target=/src/in --mount=from=base,source=/lib,target=/l \
            touch /new/cache/a /mem/b /src/c /src/in/d /dev/shm/e && cat /etc/f /l/old && ! touch /l/x 2>/dev/null \
            && echo 1.2.3.4 x >> /etc/hosts && rm /etc/resolv.conf && touch /kept
        RUN --mount=target=/src test ! -e /src/c && ! grep 1.2.3.4 /etc/hosts";
    assert_eq!(build(&gateway, "t", dockerfile, "echo f > f").output(), "f\nold\n");
    let scratch = gateway.directory("export");
    std::fs::write(scratch.join("t.tar"), gateway.export("t")).unwrap();
    let unpack =
        "tar -xf t.tar; umoci raw unpack --image .:$(umoci ls --layout .) root; cd root; echo * etc/*";
    assert_eq!(
        host::sh(&scratch, unpack),
        "bin etc etc-link home kept lib root tmp usr etc/group etc/passwd\n"
    );
    await_nothing_but(&gateway, 2);
}

#[test]
fn what_a_step_leaves_running_is_killed() {
    let gateway = gateway();
    let dockerfile =
        "FROM base\nRUN (while :; do echo >> /log; done) & setsid sleep 1000 & until [ -s /log ]; do :; done";
    build(&gateway, "t", dockerfile, "");
    await_nothing_but(&gateway, 1);
    assert_eq!(sh(&gateway, "t", "wc -c < /log"), sh(&gateway, "t", "wc -c < /log"));
}

#[test]
fn a_socket_is_kept_neither_by_a_step_nor_by_a_snapshot() {
    let gateway = gateway();
    let perl = "cp -L --parents /usr/bin/perl $(ldd /usr/bin/perl | grep -o '/[^ ]*') .";
    gateway.import("perl", isoexec_integration::Image::busybox().layer(perl).archive());
    let bind = |top: &str| {
        format!(
            "mkdir -m 750 /new; /usr/bin/perl -e 'socket S, 1, 1, 0; bind S, pack q(SZ*), 1, q(/new/s) or die'; mv /new {top}"
        )
    };
    build(&gateway, "t", &format!("FROM perl\nRUN {} && test -S /a/s", bind("/a")), "");
    let session = gateway.create(json!({"image": "t"}));
    session.sh(&bind("/b"));
    session.post("/snapshot", json!({"name": "saved"})).expect(201);
    session.sh("test -S /b/s");
    assert_eq!(sh(&gateway, "saved", "find /a /b | xargs stat -c '%n %a'"), "/a 750\n/b 750\n");
}

#[test]
fn a_user_works_in_a_directory_that_only_root_can_reach() {
    let dockerfile = "FROM base\nWORKDIR /shut/in\nRUN chmod 700 /shut; touch f\nUSER app\nRUN ls; id -G";
    assert_eq!(build(&gateway(), "t", dockerfile, "").output(), "f\n1000 50\n");
}

#[test]
fn a_working_directory_that_was_removed_is_made_again_for_the_user_and_kept() {
    let gateway = gateway();
    build(
        &gateway,
        "t",
        "FROM base\nUSER app\nWORKDIR /home/app/w\nRUN rmdir /home/app/w\nRUN true\nWORKDIR /",
        "",
    );
    assert_eq!(sh(&gateway, "t", "stat -c '%u:%g %a' /home/app/w"), "1000:1000 755\n");
}

#[test]
fn a_base_is_pulled_and_a_snapshot_serves_as_one() {
    let (gateway, registry) = (gateway(), Registry::start());
    let archive = gateway.root().join("base.tar");
    std::fs::write(&archive, base().layer("touch pulled").archive()).unwrap();
    let remote = registry.copy(&format!("oci-archive:{}", archive.display()), "remote", &[]);
    build(&gateway, "t", &format!("FROM --platform=$BUILDPLATFORM {remote}\nRUN test -e /pulled"), "");
    let missing = try_build(&gateway, "t", &format!("FROM base\nRUN false\nCOPY --from={remote}x / /"), "")
        .failure(3, "");
    assert_eq!((&missing.last()["code"], &*missing.statuses()), (&json!("IMAGE_NOT_FOUND"), ""));

    let session = gateway.create(json!({"image": "base"}));
    session.sh("touch /saved; export STATE=1");
    session.post("/snapshot", json!({"name": "saved"})).expect(201);
    build(&gateway, "t", "FROM saved\nRUN test -e /saved", "");
    assert_eq!(sh(&gateway, "t", "echo ${STATE-none}"), "none\n");
    gateway.session().post("/snapshot", json!({"name": "over"})).expect(201);
    try_build(&gateway, "t", "FROM over", "").failure(1, "container's root");
    try_build(&gateway, "t", "FROM base\nCOPY --from=over / /", "").failure(2, "container's root");
}

#[test]
fn an_image_may_have_127_layers_that_each_need_a_correction() {
    let gateway = gateway();
    let steps = "RUN echo >> /etc/hosts; echo >> /count\n".repeat(60) + &"COPY f /f\n".repeat(65);
    build(&gateway, "t", &format!("FROM base\n{steps}"), "touch f");
    assert_eq!(sh(&gateway, "t", "wc -l < /count"), "60\n");
    assert_eq!(try_build(&gateway, "u", "FROM t\nRUN true", "").failure(2, "127 layers").statuses(), "");
}
