//! The stream as other clients read it.

use isoexec_integration::{Session, Value, json, new_id, text};

use crate::fixtures::{AWAIT_GATE, one_session, open_gate};

const GO: &str = "OpenSandbox-Go-SDK/1.0.0";
/// The Go SDK gives up on a line that does not fit this, with its terminator.
const MAX_LINE_BYTES: usize = 4 << 20;

/// Reads a run line by line, and gives the texts of its `stdout` events.
fn texts(session: &Session, agent: &str, code: &str) -> Vec<String> {
    let request = session.request("POST", "/run").header("User-Agent", agent);
    let body = request.json(&json!({"code": code})).send().expect(200).text();
    assert!(body.split('\n').all(|line| line.len() < MAX_LINE_BYTES), "`{code}` gives too long a line");
    // Readers of lines differ in where else they end one.
    assert!(!body.contains(['\r', '\u{85}', '\u{2028}', '\u{2029}']));
    let data = body.lines().filter_map(|line| line.strip_prefix("data: "));
    let events: Vec<Value> = data.map(|data| serde_json::from_str(data).unwrap()).collect();
    assert_eq!(events.last().unwrap()["exit_code"], 0);
    events.iter().filter(|event| event["type"] == "stdout").map(|event| text(&event["text"]).into()).collect()
}

#[test]
fn joined_by_line_breaks_the_text_is_right_however_it_arrives() {
    let (_gateway, session) = one_session();
    let lines = [r"a\n", r"\n", r"\n", r"b\r\n", r"\xe2\x80\xa8\n", "c"];
    for pause in ["", "sleep 0.02;"] {
        let code: String = lines.iter().map(|line| format!("printf '{line}'; {pause}")).collect();
        assert_eq!(texts(&session, GO, &code).join("\n"), "a\n\n\nb\r\n\u{2028}\nc");
        assert_eq!(texts(&session, "other", &code).concat(), "a\n\n\nb\r\n\u{2028}\nc");
    }
    assert_eq!(texts(&session, GO, "seq 100000").join("\n") + "\n", session.sh("seq 100000"));
}

#[test]
fn no_line_of_the_stream_passes_4_mib_whatever_is_printed() {
    let (_gateway, session) = one_session();
    let cases = [
        (r"\0", "\0", 800_000),
        (r#"\""#, "\"", 2_200_000),
        (r"\xff", "\u{fffd}", 1_500_000),
        (r"\xc2\x85", "\u{85}", 800_000),
        (r"\xe2\x80\xa8\1", "\u{2028}\u{1}", 400_000),
        (r"\0\0\0\0\0\0\0\n", "\0\0\0\0\0\0\0\n", 120_000),
    ];
    for (printed, seen, count) in cases {
        let code = format!("perl -e 'print \"{printed}\" x {count}'");
        assert!(texts(&session, "other", &code).concat() == seen.repeat(count), "{code}");
    }
    let line = "x".repeat(4_000_000);
    assert!(
        texts(&session, GO, "echo a; perl -e 'print \"x\" x 4e6'; echo").join("\n") == format!("a\n{line}")
    );
}

#[test]
fn an_event_source_that_has_the_last_event_is_told_to_stop() {
    let (_gateway, session) = one_session();
    for ending in ["true", "false"] {
        let id = new_id();
        let resume = |after: u64| {
            session.request("GET", &format!("/runs/{id}/events")).header("Last-Event-ID", &after.to_string())
        };
        let body = json!({"code": format!("echo one; {AWAIT_GATE}; rm /tmp/gate; {ending}"), "run_id": id});
        let mut first = session.stream(body.clone());
        // While the run goes on, having every event so far is no reason to stop.
        let follower = resume(first.until_output("one").id.unwrap()).events();
        open_gate(&session);
        let last = follower.finish().events.last().unwrap().id.unwrap();

        assert!(resume(last).send().expect(204).bytes.is_empty());
        assert_eq!(resume(last - 1).events().finish().events.len(), 1);
        let again = session.request("POST", "/run").header("Last-Event-ID", &last.to_string());
        assert_eq!(again.json(&body).events().finish().id, id);
    }
}
