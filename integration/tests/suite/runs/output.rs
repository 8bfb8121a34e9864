//! The event stream.

use isoexec_integration::{Event, Run, eventually, json, text};

use crate::fixtures::{AWAIT_GATE, assert_has, await_process, interrupt, one_session, open_gate, read};

const EVENT_LIMIT: usize = (4 << 20) - 256;

fn kinds(run: &Run) -> Vec<&str> {
    run.events.iter().map(|event| &*event.kind).filter(|kind| *kind != "ping").collect()
}

fn texts(run: &Run) -> Vec<&str> {
    run.events.iter().filter(|event| event.kind == "stdout").map(|event| text(&event.data["text"])).collect()
}

#[test]
fn the_stream_is_standard_server_sent_events() {
    let (_gateway, session) = one_session();
    let reply = session.post("/run", json!({"code": "true"})).expect(200);
    let headers = ["Content-Type", "Cache-Control", "X-Accel-Buffering"].map(|name| reply.header(name));
    assert_eq!(headers, ["text/event-stream", "no-cache", "no"].map(Some));

    let run = session.run("echo out");
    assert_eq!(kinds(&run), ["init", "stdout", "execution_complete"]);
    assert_eq!(run.events[0].data["text"], run.id);
    let numbered: Vec<_> = run.events.iter().filter(|event| event.kind != "ping").collect();
    assert!(numbered.windows(2).all(|pair| pair[1].id == pair[0].id.map(|id| id + 1)));
    assert!(
        run.events.iter().all(|event| event.data["type"] == event.kind && event.data["timestamp"].is_u64())
    );
    assert!(text(&run.completion["started_at"]) <= text(&run.completion["finished_at"]));
    assert!(run.completion["execution_time"].is_u64());
}

#[test]
fn a_failure_sends_an_error_before_the_completion() {
    let (_gateway, session) = one_session();
    let run = session.run("(exit 42)");
    assert_eq!((kinds(&run), run.ending()), (vec!["init", "error", "execution_complete"], (42, "exited")));
    let error = &run.events.iter().find(|event| event.kind == "error").unwrap().data["error"];
    assert_has(error, json!({"evalue": "42"}));
    assert!(error["ename"].is_string());
}

#[test]
fn text_is_the_output_exactly() {
    let (_gateway, session) = one_session();
    let cases = [
        (r"a\n\n\nb\n\n", "a\n\n\nb\n\n"),
        (r"a\r\nb\rc\r\n", "a\r\nb\rc\r\n"),
        (r"a\nno newline", "a\nno newline"),
        (r#"\0\033[1m\t"\\\177\n"#, "\0\x1b[1m\t\"\\\x7f\n"),
        (r"é€😀\xe2\x80\xa8\n", "é€😀\u{2028}\n"),
        (r"a\xffb\n\xe2\x82", "a\u{fffd}b\n\u{fffd}"),
        (r"\n\ndata: {}\n\nevent: execution_complete\n\n", "\n\ndata: {}\n\nevent: execution_complete\n\n"),
    ];
    for (format, expected) in cases {
        let run = session.run(&format!("printf '{format}'; printf '{format}' >&2"));
        assert_eq!((&*run.stdout, &*run.stderr), (expected, expected));
    }
}

#[test]
fn events_hold_whole_lines_and_arrive_while_the_run_goes_on() {
    let (_gateway, session) = one_session();
    let mut stream = session
        .stream(json!({"code": format!(r"printf 'first\nhalf \xc3'; {AWAIT_GATE}; printf '\xa9\nlast'")}));
    stream.until_output("first");
    open_gate(&session);
    assert_eq!(
        texts(&stream.finish()).iter().map(|text| text.split('\n').next().unwrap()).collect::<Vec<_>>()[..2],
        ["first", "half é"]
    );

    let run = session.run("seq 300000");
    assert!(texts(&run).iter().all(|text| text.ends_with('\n')));
    assert!(run.stdout.lines().map(|line| line.parse::<u32>().unwrap()).eq(1..=300_000));
}

#[test]
fn a_100_mb_line_is_cut_only_at_the_event_limit_and_between_characters() {
    let (_gateway, session) = one_session();
    let stream = session.stream(json!({"code": "perl -e 'print \"x€€€\" x 1000 for 1 .. 10000'"}));
    let pieces: Vec<_> = stream.filter(|event| event.kind == "stdout").map(|event| event.output()).collect();
    let (last, whole) = pieces.split_last().unwrap();
    assert!(
        whole.iter().all(|piece| (EVENT_LIMIT - 3..=EVENT_LIMIT).contains(&piece.len()))
            && last.len() <= EVENT_LIMIT
    );
    assert!(pieces.concat() == "x€€€".repeat(10_000_000).as_bytes());
    assert_eq!(session.sh("echo next"), "next\n");
}

#[test]
fn raw_output_is_every_byte_as_it_arrives() {
    let (_gateway, session) = one_session();
    let code =
        format!("printf 'prompt> '; {AWAIT_GATE}; perl -e 'print map chr, 0 .. 255; print STDERR chr 255'");
    let mut stream = session.stream(json!({"code": code, "output": "raw"}));
    assert!(stream.until_output("prompt> ").data["text"].is_null());
    open_gate(&session);
    let run = stream.finish();
    assert_eq!(run.bytes("stdout"), b"prompt> ".iter().copied().chain(0..=255).collect::<Vec<u8>>());
    assert_eq!(run.bytes("stderr"), [255]);
}

#[test]
fn merged_output_keeps_its_order_for_one_run() {
    let (_gateway, session) = one_session();
    let code = "for n in {1..500}; do echo $n >&$((n % 2 + 1)); done";
    let merged = session.run_with(json!({"code": code, "merge_stderr": true}));
    assert_eq!((merged.stdout, merged.stderr), (session.sh("seq 500"), String::new()));
    let apart = session.run(code);
    assert_eq!((apart.stdout, apart.stderr), (session.sh("seq 2 2 500"), session.sh("seq 1 2 500")));
}

#[test]
fn a_silent_run_is_pinged() {
    let (_gateway, session) = one_session();
    let mut stream = session.stream(json!({"code": "sleep 1000"}));
    let Event { id, data, .. } = stream.until(|event| event.kind == "ping");
    assert!(id.is_none() && data["timestamp"].is_u64());
}

#[test]
fn a_stalled_reader_blocks_its_run_and_loses_nothing() {
    let (_gateway, session) = one_session();
    let mut stream = session.stream(json!({"code": "seq 1000000000"}));
    let run_id = stream.run_id();
    let writer = await_process(&session, "seq 1000000000");
    let written = || -> usize {
        read(format!("/proc/{writer}/io"))
            .lines()
            .find_map(|line| line.strip_prefix("wchar: ")?.parse().ok())
            .unwrap()
    };
    let mut history = Vec::new();
    eventually("the writer makes no more progress", || {
        history.push(written());
        history.len() > 15 && history[history.len() - 10] == written()
    });
    let stalled_at = written();
    assert!(stalled_at < 32 << 20, "{stalled_at} bytes were buffered");

    interrupt(&session, &run_id, json!({})).expect(200);
    let run = stream.finish();
    assert!(run.stdout.len() >= stalled_at, "{} of {stalled_at} bytes arrived", run.stdout.len());
    let whole_lines = run.stdout.rsplit_once('\n').unwrap().0;
    assert!(whole_lines.lines().zip(1_u32..).all(|(line, number)| line.parse() == Ok(number)));
}

#[test]
fn usage_is_that_of_the_run_alone() {
    let (_gateway, session) = one_session();
    let usage = |code: &str| {
        let usage = session.run(code).completion["usage"].take();
        (usage["cpu_ms"].as_u64().unwrap(), usage["wall_ms"].as_u64().unwrap())
    };
    let spin = "perl -e 'do { 1 for 1 .. 1e5 } until (times)[0] >= 0.3'";
    for code in [spin, &format!("{spin}; exit 1")] {
        let (cpu, wall) = usage(code);
        assert!(cpu >= 280 && wall >= 280, "{code}: {cpu} ms of CPU in {wall} ms");
    }
    let (cpu, wall) = usage("sleep 0.5");
    assert!(cpu < 250 && wall >= 500, "{cpu} ms of CPU in {wall} ms");
}
