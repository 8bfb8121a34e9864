//! The access token.

use std::os::unix::fs::MetadataExt;

use isoexec_integration::{Gateway, TOKEN, TOKEN_HEADER, json};

use crate::fixtures::{one_session, read};

#[test]
fn every_route_needs_the_exact_token() {
    let (gateway, session) = one_session();
    for token in [None, Some(""), Some("wrong"), Some(&TOKEN[1..]), Some(&format!("{TOKEN}x"))] {
        let (api, target) = (gateway.with_token(token), session.with_token(token));
        let replies = [
            api.at("").get("/ping"),
            api.get("/capabilities"),
            api.get("/sessions"),
            api.get("/metrics"),
            api.get("/nothing"),
            api.post("/session", json!({"workspace": {"path": gateway.root().join("never-made")}})),
            target.post("/run", json!({"code": "touch ran"})),
            target.get("/files/download?path=file"),
            target.delete(""),
        ];
        for reply in replies {
            assert!(reply.expect(401).json()["error"].as_str().unwrap().contains(TOKEN_HEADER));
        }
    }
    assert!(gateway.at("").get("/ping").expect(200).bytes.is_empty());
    assert_eq!(session.sh("ls"), "");
    assert!(!gateway.root().join("never-made").exists());
}

#[test]
fn an_absent_or_empty_token_is_made_once_and_kept_private() {
    let mut tokens = Vec::new();
    for builder in [Gateway::builder(), Gateway::builder().env("EXECD_ACCESS_TOKEN", "")] {
        let mut gateway = builder.without("--access-token").start();
        let file = gateway.runtime_dir().join("token");
        let token = read(&file).trim().to_owned();
        assert!(token.len() >= 32, "the token is short");
        assert_eq!(file.metadata().unwrap().mode() & 0o077, 0);
        gateway.restart();
        gateway.with_token(None).get("/sessions").expect(401);
        gateway.with_token(Some(&token)).get("/sessions").expect(200);
        assert!(!gateway.log().contains(&token));
        tokens.push(token);
    }
    assert_ne!(tokens[0], tokens[1]);
}

#[test]
fn no_auth_opens_the_api() {
    let gateway = Gateway::builder().without("--access-token").arg("--no-auth").start();
    let session = gateway.with_token(None).create(json!({"workspace": {"path": gateway.workspace()}}));
    assert_eq!(session.sh("echo open"), "open\n");
}

#[test]
fn the_token_may_come_as_a_bearer() {
    let gateway = Gateway::start();
    let status = |value: &str| {
        gateway.with_token(None).request("GET", "/sessions").header("Authorization", value).send().status
    };
    let given = [
        format!("Bearer {TOKEN}"),
        format!("bearer  {TOKEN}"),
        format!("Basic {TOKEN}"),
        "Bearer ".into(),
        TOKEN.into(),
    ];
    assert_eq!(given.map(|value| status(&value)), [200, 200, 401, 401, 401]);
    // A proxy's own credentials do not get in the way.
    gateway.request("GET", "/sessions").header("Authorization", "Bearer other").send().expect(200);
}

#[test]
fn the_metrics_token_reads_the_metrics_and_shows_nowhere() {
    const READER: &str = "only-for-scraping";
    let gateway = Gateway::builder().env("ISOEXEC_METRICS_TOKEN", format!("{READER}\n")).start();
    let scraper = gateway.with_token(None).at("");
    let status = |method, path| {
        scraper.request(method, path).header("Authorization", &format!("Bearer {READER}")).send().status
    };
    assert_eq!(status("GET", "/v1/isolated/metrics"), 200);
    for path in ["/ping", "/metrics", "/v1/isolated/sessions", "/v1/isolated/metrics/../sessions"] {
        assert_eq!(status("GET", path), 401, "{path}");
    }
    assert_eq!([status("POST", "/v1/isolated/session"), status("POST", "/v1/isolated/metrics")], [401; 2]);
    gateway.get("/metrics").expect(200);
    gateway.with_token(None).get("/metrics").expect(401);

    for keys in ["*", "ISOEXEC_METRICS_TOKEN"] {
        let session = gateway.session_with(json!({"env_passthrough": {"mode": "allow", "keys": [keys]}}));
        assert!(!session.sh("env; cat /proc/[0-9]*/environ; true").contains(READER));
    }
    assert!(!gateway.log().contains(READER));
    let (_, log) = Gateway::builder().args(["--metrics-token", TOKEN]).try_start().err().unwrap();
    assert!(log.contains("must differ"), "{log}");
}
