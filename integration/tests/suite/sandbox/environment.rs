//! Which of the gateway's variables a session gets.

use isoexec_integration::{Gateway, Value, json};

use crate::trees::Calls;

const SECRETS: [&str; 11] = [
    "DEMO_API_KEY",
    "DEMO_TOKEN",
    "DEMO_SECRET",
    "DEMO_PASSWORD",
    "AWS_DEMO",
    "ALI_DEMO",
    "ALIYUN_DEMO",
    "K8S_DEMO",
    "KUBE_DEMO",
    "demo_token",
    "Aws_Demo",
];
const PLAIN: [&str; 3] = ["PLAIN", "TOKENIZER", "LAWS_DEMO"];

/// The test's variables that a session with this `env_passthrough` has, in the order above.
fn passed(passthrough: Value) -> Vec<&'static str> {
    let names = || SECRETS.into_iter().chain(PLAIN);
    let gateway = names().fold(Gateway::builder(), |builder, name| builder.env(name, "a 'b'\n$c")).start();
    let session = gateway.session_with(json!({"env_passthrough": passthrough}));
    assert_eq!(session.sh("printenv PATH HOME | grep -c ^/"), "2\n");
    // What the shell was started with counts too, since the session can read it.
    let environment = session.sh("printf '\\0'; env -0; cat /proc/$$/environ");
    names().filter(|name| environment.contains(&format!("\0{name}=a 'b'\n$c\0"))).collect()
}

#[test]
fn deny_removes_the_secret_patterns_in_any_case() {
    assert_eq!(passed(Value::Null), PLAIN);
    assert_eq!(passed(json!({"mode": "deny", "keys": []})), PLAIN);
}

#[test]
fn deny_removes_the_given_keys_as_well() {
    assert_eq!(passed(json!({"mode": "deny", "keys": ["PLAIN", "PATH", "HOME"]})), PLAIN[1..]);
}

#[test]
fn allow_passes_only_the_given_keys() {
    assert_eq!(
        passed(json!({"mode": "allow", "keys": ["DEMO_TOKEN", "PLAIN", "ABSENT"]})),
        ["DEMO_TOKEN", "PLAIN"]
    );
    assert_eq!(passed(json!({"mode": "allow"})), [""; 0]);
}

#[test]
fn the_daemons_token_never_passes() {
    let token = isoexec_integration::TOKEN;
    let gateway = Gateway::builder().env("EXECD_ACCESS_TOKEN", token).start();
    let asking =
        gateway.session_with(json!({"env_passthrough": {"mode": "allow", "keys": ["EXECD_ACCESS_TOKEN"]}}));
    let everything = gateway
        .create(json!({"isolation": {"profile": "balanced", "workspace": {"path": gateway.workspace()}}}));
    for session in [asking, everything] {
        let seen = session.run("set; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline").stdout;
        assert!(seen.contains("PATH=") && !seen.contains(token));
    }
}

#[test]
fn a_gateway_with_no_environment_still_gives_path_and_home() {
    let gateway = Gateway::builder().prefix(["env", "-i"]).start();
    assert_eq!(gateway.session().sh("[ -w \"$HOME\" ] && env ls -d /usr"), "/usr\n");
}

#[test]
fn the_daemons_temporary_directory_passes_only_by_name() {
    let gateway = Gateway::builder().env("TMPDIR", "/usr").start();
    assert!(gateway.session().sh("mktemp").starts_with("/tmp/"));
    let asking = gateway.session_with(json!({"env_passthrough": {"mode": "allow", "keys": ["TMPDIR"]}}));
    assert_eq!(asking.sh("echo $TMPDIR"), "/usr\n");
}

#[test]
fn deny_goes_by_words_and_passwords_and_the_session_lists_what_it_removed() {
    let secret = ["API_KEY", "TOKEN", "SECRET_KEY", "AZURE_OPENAI_KEY", "PGPASSWORD", "GITHUB_PAT", "apikey"]
        .map(|name| (name, "hunter2"));
    let in_values = [("DATABASE_URL", "postgres://me:hunter2@db/app"), ("ODBC", "Server=db;Pwd=hunter2")];
    let harmless = [
        ("TOKENIZERS_PARALLELISM", "false"),
        ("MAX_TOKENS", "4096"),
        ("KEYBOARD", "us"),
        ("GPG_KEY", "7169605F62C751356D054A26A821E680E5FA6305"),
        ("REDIS_URL", "redis://me@cache:6379/0"),
    ];
    let all = secret.iter().chain(&in_values).chain(&harmless).chain(&[("UNWANTED", "hunter2")]);
    let variables = all.map(|(name, value)| format!("{name}={value}"));
    let mut gateway =
        Gateway::builder().prefix(["env".into(), "-i".into()].into_iter().chain(variables)).start();
    let session = gateway.session_with(json!({"env_passthrough": {"keys": ["UNWANTED", "ABSENT", "HOME"]}}));
    let seen = session.sh("env; tr '\\0' '\\n' < /proc/$$/environ");
    assert!(!seen.contains("hunter2"), "{seen}");
    for (name, value) in harmless {
        assert!(seen.contains(&format!("{name}={value}\n")), "{name}");
    }
    let mut removed: Vec<_> =
        secret.iter().chain(&in_values).map(|(name, _)| *name).chain(["UNWANTED"]).collect();
    removed.sort_unstable();
    let fork = session.fork();
    gateway.restart();
    for id in [&session.id, &fork.id] {
        let state = gateway.attach(id).state();
        assert_eq!(state["env_removed"], json!(removed));
        assert!(!state.to_string().contains("hunter2"));
    }
    let allowing = gateway.session_with(json!({"env_passthrough": {"mode": "allow", "keys": ["TOKEN"]}}));
    assert_eq!(allowing.state()["env_removed"], json!([]));
}
