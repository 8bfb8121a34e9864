//! What is cached, what changes that, and when it goes.

use isoexec_integration::{Gateway, context, eventually, json};

use super::{Built, build, builder, count, gateway, names, request, sh, try_build, with_base};

#[test]
fn a_step_runs_again_only_if_what_it_depends_on_has_changed() {
    let mut gateway = gateway();
    let dockerfile =
        "FROM base\nRUN date\nCOPY d /d\nARG A=1\nRUN --mount=source=m,target=/m true\nLABEL l=1";
    let files = "mkdir d; echo 1 > d/f; echo 1 > d/g; ln -s f d/l; touch m other";
    let first = build(&gateway, "t", dockerfile, files);
    assert_eq!(first.statuses(), "rrr");
    for (change, statuses) in [
        ("touch -d @5 d d/f m; chown 5 d/f; echo > other", "ccc"),
        ("touch d/junk; echo '*/junk' > .dockerignore", "ccc"),
        (r"sed -i 's/$/\r/; 1s/^/\xef\xbb\xbf# a comment\n/; s/^RUN/run/' Dockerfile", "ccc"),
        ("sed -i s/l=1/l=2/ Dockerfile", "ccc"),
        ("echo 2 > d/f", "crr"),
        ("chmod +x d/f", "crr"),
        ("mv d/g d/h", "crr"),
        ("ln -sf g d/l", "crr"),
        ("ln -f d/f d/g", "crr"),
        ("mkdir d/e", "crr"),
        ("echo > m", "ccr"),
        ("sed -i s/A=1/A=2/ Dockerfile", "ccr"),
        ("sed -i '1a USER app' Dockerfile", "rrr"),
    ] {
        assert_eq!(
            build(&gateway, "u", dockerfile, &format!("{files}; {change}")).statuses(),
            statuses,
            "{change}"
        );
    }
    gateway.restart();
    assert_eq!(build(&gateway, "t", dockerfile, files).last()["digest"], first.last()["digest"]);

    let anew = Built::of(request(&gateway, "t", context(dockerfile, files)).query("no_cache", "1").events());
    assert_eq!(anew.statuses(), "rrr");
    assert_ne!(anew.last()["digest"], first.last()["digest"]);
    assert_eq!(build(&gateway, "t", dockerfile, files).last()["digest"], anew.last()["digest"]);
    gateway.import("base", super::base().layer("touch newer").archive());
    assert_eq!(build(&gateway, "t", dockerfile, files).statuses(), "rrr");
    let metrics = gateway.get("/metrics").text();
    for line in ["image_builds_total{result=\"ok\"} 4", "image_build_steps_total{source=\"cached\"} 6"] {
        assert!(metrics.contains(line), "{metrics}");
    }
}

#[test]
fn a_copy_from_a_stage_follows_that_stage() {
    let gateway = gateway();
    for (word, statuses) in [("a", "rr"), ("b", "rr"), ("a", "cc")] {
        let dockerfile = format!("FROM base AS s\nRUN echo {word} > /f\nFROM base\nCOPY --from=s /f /");
        assert_eq!(build(&gateway, "t", &dockerfile, "").statuses(), statuses);
        assert_eq!(sh(&gateway, "t", "cat /f").trim(), word);
    }
}

/// What the cache mount with these `options` holds, before this build adds `word`.
#[track_caller]
fn add_to_cache(gateway: &Gateway, options: &str, word: &str) -> String {
    let dockerfile = format!("FROM base\nRUN --mount=type=cache,{options} ls /c | xargs; touch /c/{word}");
    build(gateway, "t", &dockerfile, "").output().trim().into()
}

#[test]
fn cache_mounts_last_until_a_prune_which_spares_what_has_a_name() {
    let gateway = gateway();
    assert_eq!(add_to_cache(&gateway, "target=/c", "a"), "");
    assert_eq!(add_to_cache(&gateway, "target=/c/,sharing=locked", "b"), "a");
    assert_eq!(add_to_cache(&gateway, "target=/c,id=other", "c"), "");
    let owned = "FROM base\nUSER app\nRUN --mount=type=cache,target=/c,uid=1000,gid=5,mode=700 stat -c %u:%g:%a /c > /tmp/f";
    build(&gateway, "owned", owned, "");
    assert_eq!(names(&gateway), ["base:latest", "owned:latest", "t:latest"]);

    let pruned = gateway.post("/images/prune", json!({})).expect(200).json();
    assert!(pruned["names"] == json!([]) && pruned["freed_bytes"].as_u64() > Some(0), "{pruned}");
    assert_eq!(["images/steps", "images/caches", "layers"].map(|area| count(&gateway, area)), [0, 0, 2]);
    assert_eq!(sh(&gateway, "owned", "cat /tmp/f; test ! -e /c"), "1000:5:700\n");
    assert_eq!(add_to_cache(&gateway, "target=/c", "a"), "");
}

#[test]
fn the_cache_is_evicted_to_keep_the_store_within_its_bound() {
    let gateway =
        with_base(builder().args(["--image-store-max-bytes", "20MiB", "--image-layer-max-bytes", "8MiB"]));
    let large = |word: &str| format!("RUN head -c 6000000 /dev/zero > /{word}");
    let statuses = |word: &str| build(&gateway, "t", &format!("FROM base\n{}", large(word)), "").statuses();
    assert_eq!(["a", "b", "a", "c", "a", "b"].map(statuses), ["r", "r", "c", "r", "c", "r"]);

    // A cache mount goes at once if it is larger than a layer may be, and otherwise in its turn.
    let fill =
        |bytes| format!("FROM base\nRUN --mount=type=cache,target=/c head -c {bytes} /dev/zero > /c/f");
    build(&gateway, "u", &fill(9_000_000), "");
    assert_eq!(count(&gateway, "images/caches"), 0);
    build(&gateway, "u", &fill(6_000_000), "");
    assert_eq!(count(&gateway, "images/caches"), 1);
    // Builds that fail name nothing, and must not pile up either.
    try_build(&gateway, "v", &format!("FROM base\n{}\n{}\nRUN false", large("d"), large("e")), "")
        .failure(4, "exit code");
    eventually("the store is within its bound", || {
        let metrics = gateway.get("/metrics").text();
        let bytes =
            metrics.lines().find_map(|line| line.strip_prefix("isoexec_image_store_bytes ")?.parse().ok());
        bytes.is_some_and(|bytes: u64| bytes <= 20 << 20)
    });
    assert_eq!(count(&gateway, "images/caches"), 0);
    assert_eq!(sh(&gateway, "t", "wc -c < /b"), "6000000\n");
}
