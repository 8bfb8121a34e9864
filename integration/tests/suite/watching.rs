//! Logs and metrics.

use std::collections::BTreeMap;
use std::fs;

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, TOKEN, Value, encode, eventually, host, json, new_id};

use crate::fixtures::without_spares;

const SECRET: &str = "value-of-a-variable";
/// Would recolour a terminal, ring it, and start a line of its own.
const HOSTILE: &str = "\x1b[31m\x07\u{9b}\r\nFORGED";

/// Works a gateway with secrets and hostile text, checks that no log repeats them, and returns its log.
fn log_of_awkward_requests(format: &str) -> String {
    let builder = Gateway::builder().args(["--log-format", format, "--log-level", "debug"]);
    let gateway = builder.env("INHERITED", SECRET).start();
    let session = gateway.session_over(&gateway.directory(HOSTILE), json!({}));
    let run = session.run_with(json!({"code": format!("env # {HOSTILE}"), "envs": {"GIVEN": SECRET}}));
    session.post("/run", json!({"code": "true", "envs": {"not a name": SECRET}})).expect(400);
    session.download(HOSTILE).expect(404);
    session.post("/run", json!({HOSTILE: 1})).expect(400);
    gateway.get(&format!("/session/{}", encode(HOSTILE))).expect(404);
    gateway.with_token(Some("mistyped-token")).get("/sessions").expect(401);
    let events = host::output(gateway.command().args(["logs", &session.id]));
    process::signal(session.supervisor_pid(), Signal::KILL);

    assert!(events.contains(&run.id), "{events}");
    let logged =
        |words: [&str; 2]| gateway.log().lines().any(|line| words.iter().all(|word| line.contains(word)));
    eventually("the run is logged with both ids", || logged([&session.id, &run.id]));
    eventually("the crash is logged", || logged([&session.id, "session died"]));
    let log = gateway.log();
    for line in log.lines().chain(events.lines()) {
        assert!(!line.contains(char::is_control) && !line.starts_with("FORGED"), "{line:?}");
        assert!(![TOKEN, SECRET, "mistyped-token"].iter().any(|secret| line.contains(secret)), "{line}");
    }
    log
}

#[test]
fn text_logs_have_ids_and_no_secrets_or_control_characters() {
    assert!(!log_of_awkward_requests("text").starts_with('{'));
}

#[test]
fn json_logs_have_ids_and_no_secrets_or_control_characters() {
    for line in log_of_awkward_requests("json").lines() {
        let entry: Value = serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
        assert!(entry["level"].is_string() && entry["timestamp"].is_string(), "{line}");
    }
}

#[test]
fn a_server_error_is_logged_with_its_session() {
    let gateway = Gateway::builder().mounts("mkdir upper; mount -t tmpfs -o size=1m tmpfs upper").start();
    let session = gateway.session();
    session.upload("large", vec![b'x'; 2 << 20]).expect(503);
    let tells = |line: &str| ["request failed", &session.id, "space"].iter().all(|word| line.contains(word));
    eventually("the failure is logged", || gateway.log().lines().any(tells));
}

#[test]
fn a_generated_token_is_not_logged() {
    let gateway = Gateway::builder().without("--access-token").args(["--log-level", "debug"]).start();
    let token = fs::read_to_string(gateway.runtime_dir().join("token")).unwrap();
    gateway.with_token(Some(token.trim())).get("/sessions").expect(200);
    assert!(!gateway.log().contains(token.trim()));
}

#[test]
fn the_log_goes_to_its_file_at_its_level() {
    for (level, says_listening) in [("info", true), ("error", false)] {
        let builder = without_spares().args(["--log-level", level]);
        let file = builder.root().join("chosen.log");
        let mut gateway = builder.arg("--log-file").arg(&file).start();
        gateway.session().end();
        gateway.stop(Signal::TERM);

        let log = fs::read_to_string(file).unwrap();
        let announces =
            |line: &str| line.contains("listening") && line.contains(&gateway.address().to_string());
        assert_eq!(log.lines().any(announces), says_listening, "{log}");
        assert_eq!(gateway.log(), "");
    }
}

/// The samples by name, summed over their labels.
pub fn metrics(gateway: &Gateway) -> BTreeMap<String, f64> {
    let mut sums = BTreeMap::new();
    for line in gateway.get("/metrics").expect(200).text().lines().filter(|line| !line.starts_with('#')) {
        let name = line.split(['{', ' ']).next().unwrap().strip_prefix("isoexec_").expect(line);
        *sums.entry(name.to_owned()).or_default() +=
            line.rsplit(' ').next().unwrap().parse::<f64>().expect(line);
    }
    sums
}

#[test]
fn metrics_count_sessions_and_runs() {
    let gateway = Gateway::builder().args(["--spares", "2"]).start();
    eventually("the spares are counted", || metrics(&gateway)["spares"] == 2.0);
    let sessions = [(); 3].map(|()| gateway.session());
    for code in ["true", "false", "exit 3", "true"] {
        sessions[0].run(code);
    }
    sessions[1].end();

    let found = metrics(&gateway);
    let expected = [("sessions", 2.0), ("sessions_created_total", 3.0), ("create_seconds_count", 3.0)];
    for (name, value) in expected {
        assert_eq!(found.get(name), Some(&value), "{name} in {found:?}");
    }
    assert!(found["create_seconds_sum"] > 0.0);
    eventually("the runs are counted", || metrics(&gateway)["runs_total"] == 4.0);
}

#[test]
fn a_run_whose_client_leaves_is_logged() {
    let gateway = Gateway::start();
    let session = gateway.session();
    for (run_id, line) in [(Value::Null, "interrupted"), (new_id().into(), "without its client")] {
        let run_id = session.stream(json!({"code": "sleep 600", "run_id": run_id})).run_id().to_owned();
        eventually("the run is logged", || {
            gateway.log().lines().any(|one| one.contains(&run_id) && one.contains(line))
        });
    }
    assert_eq!(metrics(&gateway)["runs_total"], 1.0);
}

#[test]
fn metrics_need_the_token_and_do_not_grow_with_sessions() {
    let mut gateway = without_spares().start();
    let session = gateway.session();
    let run = session.run("true");
    gateway.with_token(None).get("/metrics").expect(401);

    let reply = gateway.get("/metrics").expect(200);
    let kind = reply.header("Content-Type").unwrap();
    assert!(kind.starts_with("text/plain") || kind.starts_with("application/openmetrics-text"), "{kind}");
    assert!(reply.text().contains("# TYPE isoexec_create_seconds histogram"));
    assert!(!reply.text().contains(&session.id) && !reply.text().contains(&run.id));

    gateway.restart();
    eventually("the adopted session is counted", || metrics(&gateway)["sessions"] == 1.0);
}
