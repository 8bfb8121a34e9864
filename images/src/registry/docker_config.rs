//! Logins from Docker's `config.json`, and from the credential helpers that it names.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use isoexec_protocol::{Kind, Result};
use serde_json::Value;

use super::login::Login;
use super::reply::printable;

/// For the file, and for what a helper prints.
const MAX_BYTES: u64 = 4 << 20;
/// A helper may have to ask its cloud for a token.
const HELPER_TIMEOUT: Duration = Duration::from_secs(30);
/// What `docker login` files Docker Hub under.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

/// The login that the file at `path` has for `repository` on `host`.
pub fn find(path: &Path, host: &str, repository: &str) -> Result<Login> {
    let found = match File::open(path).and_then(read_bounded) {
        Ok(text) => find_in(&text, host, repository),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Login::Anonymous),
        Err(error) => Err(error.to_string()),
    };
    found.map_err(|why| {
        Kind::Registry.because(format!("cannot get the login for {host} from {}: {why}", path.display()))
    })
}

fn read_bounded(from: impl Read) -> io::Result<String> {
    io::read_to_string(from.take(MAX_BYTES))
}

/// The text is read as a `Value`, since the errors of a typed reading would quote the secrets in it.
fn find_in(text: &str, host: &str, repository: &str) -> Result<Login, String> {
    let config: Value = match text.trim_start_matches('\u{feff}').trim_end() {
        "" => Value::Null,
        text => serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?,
    };
    let helpers = entries(field(&config, "credHelpers"), host, repository);
    let helper = helpers.first().and_then(|name| name.as_str()).unwrap_or(string(&config, "credsStore"));
    if !helper.is_empty() {
        let login = ask_helper(helper, host)?;
        if login != Login::Anonymous {
            return Ok(login);
        }
    }
    let mut logins = entries(field(&config, "auths"), host, repository).into_iter().map(read_entry);
    logins.find(|login| *login != Ok(Login::Anonymous)).unwrap_or(Ok(Login::Anonymous))
}

/// Go, and so Docker, takes the names of fields in any letter case.
fn field<'a>(object: &'a Value, name: &str) -> &'a Value {
    let mut fields = object.as_object().into_iter().flatten();
    fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or(&Value::Null, |(_, value)| value)
}

fn string<'a>(object: &'a Value, name: &str) -> &'a str {
    field(object, name).as_str().unwrap_or_default()
}

/// The host and the path of a key such as `https://Host:443/v1/`, in one spelling.
fn split_key(key: &str) -> (String, &str) {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    let host = match host.to_ascii_lowercase().trim_end_matches(":443") {
        "index.docker.io" | "registry-1.docker.io" | "registry.hub.docker.com" => "docker.io".into(),
        other => other.into(),
    };
    let path = path.trim_end_matches('/');
    (host, if matches!(path, "v1" | "v2") { "" } else { path })
}

/// The values of `map` that are for `host`, the best first. As in Kubernetes, a key with a path is meant for the
/// repositories beneath that; as in Docker, it serves the rest of its host if nothing else does.
fn entries<'a>(map: &'a Value, host: &str, repository: &str) -> Vec<&'a Value> {
    let (wanted, _) = split_key(host);
    let mut found: Vec<_> =
        map.as_object().into_iter().flatten().filter(|(key, _)| split_key(key).0 == wanted).collect();
    found.sort_by_key(|(key, _)| {
        let (_, path) = split_key(key);
        let covered = Path::new(repository).starts_with(path).then_some(path.len());
        std::cmp::Reverse((covered, *key == host))
    });
    found.into_iter().map(|(_, value)| value).collect()
}

fn read_entry(entry: &Value) -> Result<Login, String> {
    match ["registrytoken", "identitytoken", "auth"].map(|name| string(entry, name)) {
        ["", "", ""] => Ok(Login::of_user(string(entry, "username"), string(entry, "password"))),
        ["", "", auth] => {
            // `echo user:password | base64` breaks long lines, and encodes a newline.
            let encoded: String = auth.split_whitespace().collect();
            let decoded = BASE64_STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).unwrap_or_default();
            let pair =
                str::from_utf8(&decoded).unwrap_or_default().trim_end_matches(['\r', '\n']).split_once(':');
            let (username, password) = pair.ok_or("its `auth` is not USER:PASSWORD in base64")?;
            Ok(Login::of_user(username, password))
        }
        ["", token, _] => Ok(Login::IdentityToken(token.into())),
        [token, ..] => Ok(Login::RegistryToken(token.into())),
    }
}

fn ask_helper(name: &str, host: &str) -> Result<Login, String> {
    let program = format!("docker-credential-{name}");
    let server = if split_key(host).0 == "docker.io" { DOCKER_HUB_KEY } else { host };
    let output = output_of(Command::new(&program).arg("get"), server, HELPER_TIMEOUT)
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    match serde_json::from_str::<Value>(&output) {
        Ok(answer) => Ok(Login::of_user(string(&answer, "Username"), string(&answer, "Secret"))),
        Err(_) if output.contains("credentials not found") => Ok(Login::Anonymous),
        // What begins like an answer may hold a secret.
        Err(_) => match printable(output.split('{').next().unwrap_or_default(), &[]).as_str() {
            "" => Err(format!("{program} gave no answer")),
            complaint => Err(format!("{program} failed: {complaint}")),
        },
    }
}

/// What `command` prints when it is given `input`, which fits in a pipe.
fn output_of(command: &mut Command, input: &str, timeout: Duration) -> io::Result<String> {
    let (stdin, mut feed) = io::pipe()?;
    feed.write_all(input.as_bytes())?;
    drop(feed);
    let mut child = command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let stdout = child.stdout.take().expect("it is piped");
    let (sender, receiver) = mpsc::sync_channel(1);
    std::thread::spawn(move || sender.send(read_bounded(stdout)));
    let output = receiver.recv_timeout(timeout);
    child.kill()?;
    child.wait()?;
    output.unwrap_or_else(|_| Err(io::Error::other(format!("it did not answer within {timeout:?}"))))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn login(auths: &Value, host: &str, repository: &str) -> Login {
        find_in(&json!({"auths": auths}).to_string(), host, repository).unwrap()
    }

    #[test]
    fn a_host_is_found_in_each_of_its_spellings_and_no_other_is() {
        for (key, host, is_found) in [
            (DOCKER_HUB_KEY, "docker.io", true),
            ("docker.io", "docker.io", true),
            ("registry-1.docker.io", "docker.io", true),
            ("https://R.test/v2/", "r.test", true),
            ("http://r.test:5000", "r.test:5000", true),
            ("r.test:443", "r.test", true),
            ("r.test", "r.test:5000", false),
            ("r.test", "a.r.test", false),
            ("r.test.example", "r.test", false),
            (DOCKER_HUB_KEY, "mirror.test", false),
        ] {
            let found = login(&json!({key: {"auth": "YTpi"}}), host, "app");
            assert_eq!(found == Login::of_user("a", "b"), is_found, "{key} for {host}");
        }
    }

    #[test]
    fn the_longest_path_that_covers_the_repository_wins() {
        let keys = ["r.test", "r.test/a", "r.test/a/b", "https://r.test"];
        let mut auths: Value =
            keys.iter().map(|key| (*key, json!({"username": key, "password": "x"}))).collect();
        auths["r.test/empty"] = json!({});
        for (repository, key) in
            [("a/b/c", "r.test/a/b"), ("a/bc", "r.test/a"), ("ab", "r.test"), ("empty", "r.test")]
        {
            assert!(login(&auths, "r.test", repository) == Login::of_user(key, "x"), "{repository}");
        }
    }

    #[test]
    fn each_form_of_an_entry_is_read() {
        for (entry, expected) in [
            (json!({"auth": "YTpi\nOmMK", "username": "old"}), Login::of_user("a", "b:c")),
            (json!({"auth": "YTpiYw=="}), Login::of_user("a", "bc")),
            (json!({"Username": "a", "Password": "b", "auth": null}), Login::of_user("a", "b")),
            (json!({"auth": "YTo=", "identitytoken": "t"}), Login::IdentityToken("t".into())),
            (json!({"registrytoken": "t"}), Login::RegistryToken("t".into())),
            (json!({}), Login::Anonymous),
        ] {
            assert!(login(&json!({"r.test": entry}), "r.test", "app") == expected, "{entry}");
        }
    }

    #[test]
    fn a_file_is_read_as_it_was_saved_or_refused_without_being_quoted() {
        let saved = "\u{feff}{\r\n\"auths\": {\"r.test\": {\"auth\": \"YTpi\"}}\r\n}\r\n";
        assert!(find_in(saved, "r.test", "app") == Ok(Login::of_user("a", "b")));
        assert!(find_in("\n", "r.test", "app") == Ok(Login::Anonymous));
        for text in [r#"{"auths": {"r.test": {"auth": "hunter2!"}}}"#, r#"{"auths": hunter2}"#] {
            assert!(find_in(text, "r.test", "app").is_err_and(|why| !why.contains("hunter2")), "{text}");
        }
    }

    #[test]
    fn a_helper_that_hangs_is_ended() {
        let error = output_of(Command::new("sleep").arg("600"), "", Duration::from_millis(10)).unwrap_err();
        assert!(error.to_string().contains("did not answer"), "{error}");
    }
}
