//! Registries that are busy, that break off, and that send the wrong bytes.

use std::net::{Ipv4Addr, SocketAddrV4};

use isoexec_integration::host;
use rustix::net::{AddressFamily, SocketType};

use super::scripted::Answer;
use super::*;

fn busy(status: u16, retry_after: &str) -> Answer {
    Answer::error(status, "slow \u{1b}[31mdown\r\n").header("Retry-After", retry_after)
}

#[test]
fn each_step_of_a_pull_is_tried_again() {
    let (server, expected) = serving("busy");
    let gateway = builder().start();
    server.script(|request, answer| match request.repeats {
        0 if request.is_for("/manifests/") => busy(429, "0"),
        1 if request.is_for("/manifests/") => answer.cut_at(9),
        0 => busy(503, "Thu, 01 Jan 1970 00:00:00 GMT"),
        _ => answer,
    });
    assert_eq!(pull(&gateway, &server.name()).digest(), expected);
}

#[test]
fn each_step_of_a_push_is_tried_again() {
    let server = Scripted::empty();
    let gateway = builder().start();
    let image = image("busy");
    gateway.import(&server.name(), image.archive());
    server.script(|request, answer| if request.repeats == 0 { busy(502, "0") } else { answer });
    push(&gateway, &server.name()).digest();
    let (manifest, blobs) = image.blobs();
    assert_eq!(server.get("1"), Some(manifest));
    assert!(blobs.into_iter().all(|(digest, blob)| server.get(&digest) == Some(blob)));
}

#[test]
fn a_push_whose_blob_is_refused_sends_no_manifest() {
    let server = Scripted::empty();
    let gateway = builder().start();
    gateway.import(&server.name(), image("refused").archive());
    server.script(
        |request, answer| if request.is_for("/upload?") { Answer::error(413, "over quota") } else { answer },
    );
    push(&gateway, &server.name()).expect_error(REGISTRY_ERROR, &[&server.host(), "413", "over quota"]);
    assert!(server.requests("/manifests/").is_empty());
}

#[test]
fn the_attempts_and_the_waits_are_bounded() {
    let server = Scripted::empty();
    let gateway = builder().start();
    for (answer, attempts, ending) in [
        (busy(503, "0"), 6, "503 Service Unavailable: slow [31mdown (tried 6 times)"),
        (busy(429, "21600"), 1, "429 Too Many Requests: slow [31mdown (it asks to wait 21600 s)"),
        (Answer::error(400, &"long".repeat(1 << 20)), 1, "400 Bad Request"),
    ] {
        server.script(move |_, _| answer.clone());
        let message = pull(&gateway, &server.name()).expect_error(REGISTRY_ERROR, &[]);
        assert!(message.ends_with(&format!("{} answered {ending}", server.host())), "{message}");
        assert_eq!(server.requests("").len(), attempts);
    }
}

#[test]
fn a_dropped_download_goes_on_where_it_stopped() {
    let gateway = builder().start();
    for honours_range in [true, false] {
        let image = image(&format!("dropped {honours_range}"));
        let server = Scripted::with(&image);
        let layer = image.layers[0].clone();
        let layer_digest = digest(&layer);
        server.script(move |request, answer| match request.repeats {
            _ if !request.is_for(&digest(&layer)) => answer,
            0 | 1 if honours_range => answer.cut_at(20_000),
            _ if honours_range => answer,
            repeats => Answer::new(200, &*layer).cut_at([20_000, 40_000, usize::MAX][repeats]),
        });
        assert_eq!(pull(&gateway, &server.name()).digest(), manifest_digest(&image));
        let requests = server.requests(&layer_digest);
        let ranges: Vec<_> = requests.iter().map(|request| request.header("range")).collect();
        assert_eq!(ranges, ["", "bytes=20000-", "bytes=40000-"]);
    }
}

#[test]
fn a_failed_pull_leaves_the_store_as_it_was() {
    let gateway = builder().start();
    let (kept, _) = serving("kept");
    pull(&gateway, &kept.name()).digest();
    let state = || {
        let files = host::sh(gateway.upper_root(), "find images -type f -size +0 -printf '%p %s\n' | sort");
        (files, gateway.get("/images").expect(200).json())
    };
    let before = state();

    let image = image("sound").tar(image("damaged").layers.remove(0));
    let damaged = digest(&image.layers[1]);
    let server = Scripted::with(&image);
    let damages: [fn(Answer, usize) -> Answer; 6] = [
        |mut answer, _| {
            answer.body[2000] ^= 1;
            answer
        },
        |answer, _| Answer::new(200, &answer.body[..2000]),
        |answer, _| Answer::new(200, answer.body.repeat(2)),
        |answer, _| Answer::new(206, answer.body).header("Content-Range", "bytes 7-9/*"),
        |answer, repeats| if repeats == 0 { answer.cut_at(2000) } else { Answer::error(404, "gone") },
        |_, _| Answer::error(404, "gone"),
    ];
    for damage in damages {
        let damaged = damaged.clone();
        server.script(
            move |request, answer| {
                if request.is_for(&damaged) { damage(answer, request.repeats) } else { answer }
            },
        );
        let message = pull(&gateway, &server.name()).expect_error(REGISTRY_ERROR, &[&server.host()]);
        assert_eq!(state(), before, "{message}");
    }
}

#[test]
fn a_registry_that_is_not_there_is_not_waited_for() {
    // A socket that is bound keeps its port from other tests, and refuses connections until it listens.
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
    let host = SocketAddrV4::try_from(rustix::net::getsockname(&socket).unwrap()).unwrap().to_string();
    let message =
        pull(&builder().start(), &format!("{host}/app")).expect_error(REGISTRY_ERROR, &[&host, "refused"]);
    assert!(!message.contains("tried"), "{message}");
}
