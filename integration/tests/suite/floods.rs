//! Input that is huge, deep, endless or malformed, against a gateway whose memory and CPU time are capped.

use std::io::{Read, Write};
use std::process::Command;

use isoexec_integration::{
    Client, Gateway, GatewayBuilder, Multipart, RawConnection, TOKEN, TOKEN_HEADER, host, json, process,
    write_file,
};

use crate::fixtures::without_spares;

const MIB: usize = 1 << 20;

fn capped() -> GatewayBuilder {
    without_spares().prefix(["prlimit", "--data=268435456", "--cpu=120"])
}

#[track_caller]
fn assert_peak_below(gateway: &Gateway, mebibytes: usize) {
    let peak = process::status_field(gateway.pid(), "VmHWM").expect("the gateway lives");
    let kibibytes: usize = peak.trim_end_matches(" kB").parse().unwrap();
    assert!(kibibytes < mebibytes << 10, "the gateway grew to {peak}");
}

/// Sends what the kernel takes at once. The gateway may have stopped reading, or closed the connection.
fn offer(connection: &mut RawConnection, bytes: &[u8]) {
    connection.socket.set_nonblocking(true).unwrap();
    let _ = connection.socket.write_all(bytes);
    connection.socket.set_nonblocking(false).unwrap();
}

/// Sends `start` and then `filler` until the reply comes, 64 MiB at most, and returns that reply.
fn reply_to_endless(gateway: &Gateway, start: &[u8], filler: &[u8]) -> String {
    let mut connection = gateway.connect();
    let mut writer = connection.socket.try_clone().unwrap();
    let block = filler.repeat(65_536 / filler.len().max(1) + 1);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            writer.write_all(start).and_then(|()| (0..1024).try_for_each(|_| writer.write_all(&block)))
        });
        let reply = connection.read_until("\"}");
        let _ = connection.socket.shutdown(std::net::Shutdown::Both);
        reply
    })
}

#[test]
fn unfinished_heads_share_one_bound_and_starve_no_one_with_a_token() {
    let gateway = capped().start();
    let session = gateway.session();
    let head = [&b"GET /ping HTTP/1.1\r\nX-Filler: "[..], &[b'x'; 120_000]].concat();
    let mut strangers: Vec<_> = (0..600).map(|_| gateway.connect()).collect();
    strangers.iter_mut().for_each(|stranger| offer(stranger, &head));

    let newcomer = Client::new(gateway.address(), Some(TOKEN)).attach(&session.id);
    assert_eq!(newcomer.sh(&format!("echo served #{}", "x".repeat(MIB))), "served\n");
    // This one queues behind all the strangers, so by its reply each has had its turn.
    assert_eq!(gateway.raw("GET", "/capabilities", &[("Cookie", &"x".repeat(100_000))], 0).status(), 200);
    assert_peak_below(&gateway, 64);
}

#[test]
fn stalled_bodies_share_one_bound_and_give_way() {
    let gateway = capped().start();
    let session = gateway.session();
    let spaces = vec![b' '; 15 * MIB];
    let stalled: Vec<_> = std::thread::scope(|scope| {
        let stall = || {
            let mut connection = gateway.raw("POST", "/session", &[], spaces.len() + 1);
            connection.send(&spaces);
            connection
        };
        let senders: Vec<_> = (0..12).map(|_| scope.spawn(stall)).collect();
        assert_eq!(session.sh(&format!("echo small #{}", "x".repeat(100_000))), "small\n");
        senders.into_iter().map(|sender| sender.join().unwrap()).collect()
    });
    let large = json!({"code": "wc -c", "stdin": "x".repeat(4 * MIB)});
    assert_eq!(session.run_with(large).success(), format!("{}\n", 4 * MIB));
    assert_peak_below(&gateway, 128);

    let mut replies = stalled.into_iter().map(|mut connection| {
        offer(&mut connection, b" ");
        connection.read_until("\"}")
    });
    assert!(replies.any(|reply| reply.contains(" 408 ") && reply.contains("memory")));
}

#[test]
fn an_upload_of_many_files_is_not_buffered() {
    let gateway = capped().start();
    let session = gateway.session();
    let file = |form: Multipart, number: u32| form.file(json!({"path": number.to_string()}), [b'x'; 40_000]);
    session
        .request("POST", "/files/upload")
        .multipart(&(0..1500).fold(Multipart::default(), file))
        .send()
        .expect(200);
    assert_eq!(session.sh("cat * | wc -c"), "60000000\n");
    assert_peak_below(&gateway, 40);
}

#[test]
fn endless_and_malformed_requests_are_refused_with_their_cause() {
    let gateway = capped().start();
    let session = gateway.session();
    let post = |route: &str, rest: &str| {
        format!(
            "POST /v1/isolated/session/{}/{route} HTTP/1.1\r\n{TOKEN_HEADER}: {TOKEN}\r\n{rest}",
            session.id
        )
    };
    let chunked = post("run", "Transfer-Encoding: chunked\r\n\r\n");
    let form = post(
        "files/upload",
        "Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 30000000\r\n\r\n",
    );
    let metadata = format!("{form}--b\r\nContent-Disposition: form-data; name=metadata\r\n\r\n");
    let chunk = format!("1000\r\n{}\r\n", " ".repeat(4096));
    let cases = [
        ("GET /ping?", "a=b&", 431, "URL"),
        (&format!("GET /ping?{} HTTP/1.1\r\n\r\n", "a".repeat(70_000)), "", 414, "URL"),
        ("GET /ping HTTP/1.1\r\nX: ", "x", 431, "128 KiB"),
        ("GET /ping HTTP/1.1\r\n", "X: y\r\n", 431, "100 headers"),
        ("GET /ping HTTP/1.1\r\nno colon\r\n\r\n", "", 400, "header"),
        ("\x16\x03\x01", "\0", 400, "method"),
        (&post("run", "Content-Length: -1\r\n\r\n"), "", 400, "content-length"),
        (&post("run", "Content-Length: 999999999999999\r\nExpect: 100-continue\r\n\r\n"), "", 413, "16 MiB"),
        (&chunked, &chunk, 413, "16 MiB"),
        (&chunked, "zz\r\n", 400, "malformed"),
        (&form, "x", 400, "boundary"),
        (&format!("{form}--b\r\nX: "), "x", 400, "headers"),
        (&metadata, " ", 400, "64 KiB"),
    ];
    std::thread::scope(|scope| {
        for (start, filler, status, cause) in cases {
            let gateway = &gateway;
            scope.spawn(move || {
                let reply = reply_to_endless(gateway, start.as_bytes(), filler.as_bytes());
                assert!(
                    reply.starts_with(&format!("HTTP/1.1 {status}")) && reply.contains(cause),
                    "{start:.200}: {reply}"
                );
            });
        }
    });

    // A connection that has been used is told as much as a new one.
    let mut used = gateway.at("").raw("GET", "/ping", &[], 0);
    assert_eq!(used.status(), 200);
    used.send("GET /ping HTTP/9\r\n\r\n");
    assert!(used.read_until("\"}").contains("version"));
    assert_eq!(used.socket.read(&mut [0]).unwrap(), 0);
    assert_eq!(session.sh("ls -A"), "");
}

#[test]
fn huge_and_deep_json_is_refused_briefly_and_in_little_memory() {
    let gateway = capped().start();
    let session = gateway.session();
    let run = format!("/session/{}/run", session.id);
    let moves = format!("/session/{}/files/mv", session.id);
    // The debug form of this character is six times as long.
    let long = "\x7f".repeat(15 * MIB);
    let cases = [
        (&*run, format!(r#"{{"code": [{}0]}}"#, "0,".repeat(7 * MIB)), 413, "values"),
        (&run, format!(r#"{{"code": "true", "hooks": {}"#, "[".repeat(15 * MIB)), 413, "values"),
        (&run, format!(r#"{{"code": {}"#, r#"{"a":"#.repeat(3 * MIB)), 413, "objects"),
        (&run, format!(r#"{{"code": "true", "timeout_seconds": "{long}"}}"#), 400, "timeout_seconds"),
        (
            &run,
            format!(r#"{{"code": "true", "timeout_seconds": 1{}}}"#, "0".repeat(MIB)),
            400,
            "timeout_seconds",
        ),
        (&run, format!(r#"{{"{long}": 1}}"#), 400, "unknown field"),
        (&run, format!(r#"{{"code": "true", "envs": {{"{long}": ""}}}}"#), 400, "envs"),
        (&moves, format!(r#"[{{"src": "{long}", "dest": "b"}}]"#), 400, "src"),
        ("/session", format!(r#"{{"overlays": [{}{{}}]}}"#, "{},".repeat(5 * MIB)), 413, "objects"),
        ("/session", format!(r#"{{"workspace": {{"path": "/{long}"}}}}"#), 400, "path"),
        ("/session", format!(r#"{{"workspace": {{"path": "/w"}}, "profile": "{long}"}}"#), 400, "profile"),
    ];
    for (route, body, status, cause) in cases {
        let reply = gateway.request("POST", route).body(body).send().expect(status);
        assert!(reply.text().contains(cause) && reply.bytes.len() < 40_000, "{reply:?}");
    }
    assert_peak_below(&gateway, 128);
    assert_eq!(session.sh("echo served"), "served\n");
}

#[test]
fn a_bad_settings_file_stops_the_gateway_with_its_cause() {
    let scratch = tempfile::tempdir().unwrap();
    let file = |name: &str, content: String| {
        write_file(scratch.path().join(name), content);
        scratch.path().join(name)
    };
    host::output(Command::new("mkfifo").arg(scratch.path().join("fifo")));
    let cases = [
        ("/dev/zero".into(), "over 1 MiB"),
        (scratch.path().join("fifo"), "did not end"),
        (scratch.path().into(), "directory"),
        (file("arrays", format!("a = {}", "[".repeat(500_000))), "line 1"),
        (file("tables", format!("[ebpf]\na = {}", "{a=".repeat(200_000))), "line 2"),
        (file("keys", format!("[ebpf]\n{}a = 1", "a.".repeat(200_000))), "recurs"),
        (file("wide", "s\0p\0a\0r\0e\0s\0".into()), "UTF-8"),
        (file("number", format!("spares = {}", "9".repeat(30))), "spares"),
    ];
    for (path, cause) in cases {
        let (status, log) =
            capped().arg("--isolation-config").arg(&path).try_start().err().expect("it stops");
        assert!(status == Some(1) && log.contains(cause), "{path:?}: {status:?} {log:.500}");
    }
}
