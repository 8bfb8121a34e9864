//! Passwords and tokens, and where they may go.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use isoexec_integration::{Registry, host};

use super::scripted::{Answer, Request};
use super::*;

/// The header for the user `alice` with the password `hunter2`.
pub const ALICE: &str = "Basic YWxpY2U6aHVudGVyMg==";

pub fn as_alice(name: &str, password: &str) -> Value {
    json!({"name": name, "auth": {"username": "alice", "password": password}})
}

pub fn save_config(gateway: &Gateway, config: Value) {
    let text = format!("\u{feff}{config:#}\n").replace('\n', "\r\n");
    fs::write(gateway.root().join("docker/config.json"), text).unwrap();
}

/// The refusal that sends a client to `/token` of the same server.
fn challenge(request: &Request, more: &str) -> Answer {
    let realm = format!("http://{}/token?tenant=1", request.header("host"));
    let header =
        format!(r#"Bearer realm="{realm}",service="the service",scope="repository:base:pull,list"{more}"#);
    Answer::error(401, "authentication required").header("WWW-Authenticate", header)
}

/// Has `server` want the token `granted`, and answer requests for a token by `service`.
pub fn guard(server: &Scripted, service: impl Fn(&Request) -> Answer + Send + Sync + 'static) {
    server.script(move |request, answer| match request.header("authorization") {
        _ if request.is_for("/token") => service(request),
        "Bearer granted" => answer,
        "Bearer powerless" => challenge(request, r#",error="insufficient_scope""#),
        _ => challenge(request, ""),
    });
}

pub fn grant(token: &str) -> Answer {
    Answer::json(json!({"token": token}))
}

#[test]
fn a_password_comes_from_the_request_the_file_or_a_helper() {
    let registry = Registry::with_login();
    let server = format!("127.0.0.1:{}", registry.port());
    let builder = builder();
    let programs = builder.directory("programs");
    let answer = json!({"Username": Registry::USER, "Secret": Registry::PASSWORD});
    fs::write(
        programs.join("right"),
        format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {server}' ] && echo '{answer}'"),
    )
    .unwrap();
    fs::write(programs.join("empty"), "#!/bin/sh\necho credentials not found in native keychain; exit 1")
        .unwrap();
    fs::write(programs.join("locked"), "#!/bin/sh\necho the keyring is locked; exit 1").unwrap();
    host::sh(&programs, "for name in *; do install $name docker-credential-$name; done");
    let gateway =
        builder.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap())).start();
    let name = registry.name("app:1");
    let expected = gateway.import(&name, image("private").archive());

    push(&gateway, &name).expect_error(DENIED, &[&server, "needs credentials"]);
    pull(&gateway, &name).expect_error(NO_IMAGE, &[&server, "does not exist, or needs credentials"]);
    for route in ["push", "pull"] {
        transfer(&gateway, route, as_alice(&name, "wrong")).expect_error(DENIED, &[&server, "refused"]);
        assert_eq!(transfer(&gateway, route, as_alice(&name, Registry::PASSWORD)).digest(), expected);
    }

    let auth = BASE64_STANDARD.encode(format!("{}:{}", Registry::USER, Registry::PASSWORD));
    let auths = json!({format!("https://{server}/v1/"): {"auth": auth}});
    for config in [
        json!({"auths": auths}),
        json!({"auths": {&server: {}}, "credsStore": "right"}),
        json!({"credHelpers": {&server: "right"}, "credsStore": "locked"}),
        json!({"auths": auths, "credsStore": "empty"}),
    ] {
        save_config(&gateway, config);
        assert_eq!(pull(&gateway, &name).digest(), expected);
    }
    transfer(&gateway, "pull", as_alice(&name, "wrong")).expect_error(DENIED, &[]);
    for (helper, cause) in [("locked", "the keyring is locked"), ("absent", "docker-credential-absent")] {
        save_config(&gateway, json!({"credsStore": helper}));
        pull(&gateway, &name).expect_error(REGISTRY_ERROR, &["config.json", cause]);
    }
}

#[test]
fn one_token_with_the_right_scopes_serves_a_whole_transfer() {
    let (server, expected) = serving("token");
    let gateway = builder().start();
    guard(&server, |_| grant("granted"));
    assert_eq!(pull(&gateway, &server.name()).digest(), expected);
    let [asked] = &server.requests("/token")[..] else { panic!("{:?}", server.requests("/token")) };
    let query = "tenant=1&service=the+service&scope=repository:team/app:pull&scope=repository:base:pull,list";
    assert_eq!((&*asked.target, asked.header("authorization")), (&*format!("/token?{query}"), ""));

    gateway.import(&server.name(), image("pushed").archive());
    guard(&server, |_| Answer::json(json!({"access_token": "granted"})));
    transfer(&gateway, "push", as_alice(&server.name(), "hunter2")).digest();
    let [asked] = &server.requests("/token")[..] else { panic!("{:?}", server.requests("/token")) };
    assert!(asked.is_for("scope=repository:team/app:pull,push&") && asked.header("authorization") == ALICE);
}

#[test]
fn a_token_that_expires_half_way_is_renewed() {
    let image = image("expiring");
    let layer = digest(&image.layers[0]);
    let server = Scripted::with(&image);
    let gateway = builder().start();
    let current = AtomicUsize::new(0);
    server.script(move |request, answer| {
        let token = format!("token-{}", current.load(Ordering::SeqCst));
        if request.is_for("/token") {
            grant(&token)
        } else if request.header("authorization") != format!("Bearer {token}") {
            challenge(request, r#",error="invalid_token""#)
        } else if request.is_for(&layer) && request.header("range").is_empty() {
            current.fetch_add(1, Ordering::SeqCst);
            answer.cut_at(1000)
        } else {
            answer
        }
    });
    assert_eq!(pull(&gateway, &server.name()).digest(), manifest_digest(&image));
    assert_eq!(server.requests("/token").len(), 2);
}

#[test]
fn an_identity_token_is_exchanged_and_a_registry_token_is_sent_as_it_is() {
    let (server, expected) = serving("identity");
    let gateway = builder().start();
    guard(&server, |request| {
        let is_right = request.body.starts_with(b"grant_type=refresh_token&refresh_token=a%26b&");
        if is_right { grant("granted") } else { Answer::new(400, r#"{"error": "invalid_grant"}"#) }
    });
    transfer(&gateway, "pull", json!({"name": server.name(), "auth": {"token": "granted"}})).digest();
    save_config(&gateway, json!({"auths": {server.host(): {"registrytoken": "granted"}}}));
    assert_eq!(pull(&gateway, &server.name()).digest(), expected);
    assert!(server.requests("/token").is_empty());

    save_config(&gateway, json!({"auths": {server.host(): {"identitytoken": "old"}}}));
    pull(&gateway, &server.name()).expect_error(DENIED, &["invalid_grant"]);
    save_config(&gateway, json!({"auths": {server.host(): {"identitytoken": "a&b"}}}));
    assert_eq!(pull(&gateway, &server.name()).digest(), expected);

    let elsewhere = Scripted::empty();
    let location = elsewhere.url();
    guard(&server, move |_| Answer::redirect(&location));
    pull(&gateway, &server.name()).expect_error(REGISTRY_ERROR, &[&elsewhere.host()]);
    assert!(elsewhere.requests("").is_empty());
}

#[test]
fn a_refusal_says_whether_the_image_or_the_login_is_to_blame_and_shows_no_secret() {
    let (server, _) = serving("refused");
    let gateway = builder().start();
    let anonymous = json!({"name": server.name()});
    let alice = as_alice(&server.name(), "hunter2");
    for (body, answer, code, cause) in [
        (&anonymous, grant("powerless"), NO_IMAGE, "does not exist, or needs credentials"),
        (&anonymous, Answer::error(403, "denied"), NO_IMAGE, "does not exist, or needs credentials"),
        (&alice, grant("powerless"), NO_IMAGE, "does not exist, or needs other credentials"),
        (&alice, grant("forged"), DENIED, "authentication required"),
        (&alice, Answer::error(401, &format!("bad hunter2 in {ALICE}")), DENIED, "bad *** in Basic ***"),
        (&alice, Answer::new(200, "hunter2"), REGISTRY_ERROR, "holds none"),
        (&alice, grant("hunter2\r\nInjected: 1"), REGISTRY_ERROR, "header"),
        (&alice, grant(&"long".repeat(1 << 18)), REGISTRY_ERROR, "a token of more than"),
    ] {
        guard(&server, move |_| answer.clone());
        let message = transfer(&gateway, "pull", body.clone()).expect_error(code, &[&server.host(), cause]);
        assert!(!message.contains("hunter2"), "{message}");
        assert_eq!(server.requests("/token").len(), 1);
    }
    assert!(!gateway.log().contains("hunter2"));
}

#[test]
fn a_login_follows_a_redirect_only_within_its_origin() {
    let (server, expected) = serving("redirected");
    let (storage, _) = serving("redirected");
    let gateway = builder().start();
    let storage_url = storage.url();
    server.script(move |request, answer| {
        let last = request.target.rsplit('/').next().unwrap();
        match &*request.method {
            _ if request.header("authorization") != ALICE => {
                Answer::new(401, "").header("WWW-Authenticate", "Basic")
            }
            "GET" if request.is_for("/manifests/") => Answer::redirect(format!("../moved/{last}")),
            "GET" if request.is_for("/blobs/") => {
                Answer::redirect(format!("{storage_url}/{last}?sig=0123456789abcdef"))
            }
            "POST" => Answer::new(202, "").header("Location", format!("{storage_url}/upload")),
            _ => answer,
        }
    });
    let run = |route| transfer(&gateway, route, as_alice(&server.name(), "hunter2"));

    storage.script(|request, _| {
        let text = format!("{} has expired (0123456789abcdef)", request.target);
        Answer { body: text.into(), ..challenge(request, "") }
    });
    let message = run("pull").expect_error(REGISTRY_ERROR, &[&storage.host(), "has expired"]);
    assert!(!message.contains("sig=") && !message.contains("0123456789abcdef"), "{message}");
    assert!(storage.requests("/token").is_empty());

    storage.script(|_, answer| answer);
    assert_eq!(run("pull").digest(), expected);
    gateway.import(&server.name(), image("uploaded").archive());
    run("push").digest();
    assert_eq!((storage.requests("?sig=").len(), storage.requests("/upload").len()), (2, 2));
    assert!(storage.requests("").iter().all(|request| request.header("authorization").is_empty()));

    server.script(|request, _| Answer::redirect(&request.target));
    run("pull").expect_error(REGISTRY_ERROR, &["redirects more than"]);
}
