//! Telling a variable that holds a secret by the words of its name, or by what its value has in it.

/// Names with these ends are removed whatever else they say, as OSEP-0013 has it.
const SUFFIXES: [&str; 4] = ["_API_KEY", "_TOKEN", "_SECRET", "_PASSWORD"];
const PREFIXES: [&str; 5] = ["AWS_", "ALI_", "ALIYUN_", "K8S_", "KUBE_"];

/// These mark a secret anywhere in a word.
#[rustfmt::skip]
const PARTS: &[&str] = &[
    "PASSWORD", "PASSWD", "PASSPHRASE", "PASSCODE", "APIKEY", "SECRET", "ACCESSKEY", "PRIVATEKEY", "APITOKEN",
    "AUTHTOKEN", "ACCESSTOKEN",
];
/// These do at the end of a word.
const ENDINGS: &[&str] = &["TOKEN", "CREDENTIAL", "CREDENTIALS", "CREDS", "KEY", "KEYS", "PASS", "PWD"];
/// These do as a whole word.
const WORDS: &[&str] = &["PAT", "GITHUBPAT", "GITLABPAT", "GHPAT", "PW", "PSW", "PSK", "CRED", "MNEMONIC"];
/// These do as the last word, unless the value is a switch. Elsewhere they name a subject, as in `AUTH_PROVIDER`.
const LAST_WORDS: &[&str] = &["AUTH", "AUTHORIZATION", "BEARER", "JWT", "COOKIE", "SALT", "PEPPER", "SAS"];
/// `TOKENS` are a model's, unless one of these comes before.
const GRANTS: &[&str] = &["API", "AUTH", "ACCESS", "BEARER", "REFRESH", "ADMIN", "GITHUB", "BOT"];
/// Words that only look like the above.
#[rustfmt::skip]
const ORDINARY: &[&str] = &[
    "MONKEY", "DONKEY", "TURKEY", "HOCKEY", "JOCKEY", "WHISKEY", "VALKEY", "BYPASS", "COMPASS", "ASKPASS", "MULTIPASS",
    "OVERPASS", "LOWPASS", "HIGHPASS", "PASSWORDLESS", "OLDPWD", "SECRETARY", "TIKTOKEN",
];
/// Kinds of key that open nothing.
const OPEN_KEYS: &[&str] = &[
    "PUBLIC",
    "PUB",
    "PUBLISHABLE",
    "SORT",
    "PARTITION",
    "FOREIGN",
    "CACHE",
    "ROUTING",
    "IDEMPOTENCY",
    "HOT",
];
/// A name that ends in one of these says something about a secret, and does not hold it.
#[rustfmt::skip]
const ATTRIBUTES: &[&str] = &[
    "FILE", "FILENAME", "PATH", "DIR", "DIRECTORY", "SOCK", "SOCKET", "URL", "URI", "ENDPOINT", "HOST", "PORT", "NAME",
    "PREFIX", "TYPE", "FORMAT", "ALGORITHM", "MODE", "METHOD", "BACKEND", "PROVIDER", "HELPER", "STORE", "POLICY",
    "LENGTH", "LEN", "SIZE", "BITS", "COUNT", "LIMIT", "BUDGET", "MAX", "MIN", "RATE", "THRESHOLD", "TTL", "TIMEOUT",
    "EXPIRY", "EXPIRATION", "LIFETIME", "DELAY", "INTERVAL", "MS", "SECONDS", "MINUTES", "HOURS", "DAYS", "ENABLED",
    "DISABLED", "REQUIRED", "CHECKING", "FINGERPRINT", "BINDINGS", "THROUGH", "VERSION", "ENCODING",
];
const SWITCHES: &[&str] = &["0", "1", "TRUE", "FALSE", "YES", "NO", "ON", "OFF", "NONE"];

/// No name of a user is this long, and no token shorter.
const MIN_TOKEN_BYTES: usize = 20;
const MAX_FINGERPRINT_BYTES: usize = 64;
/// Of the name of a field in a value, only the end is read.
const MAX_FIELD_BYTES: usize = 64;

pub fn is_secret(name: &str, value: &str) -> bool {
    let upper = name.to_ascii_uppercase();
    // bash exports a function under its own name, which says what it does and not what it holds.
    let words = if name.starts_with("BASH_FUNC_") { Vec::new() } else { words(name) };
    SUFFIXES.iter().any(|suffix| upper.ends_with(suffix))
        || PREFIXES.iter().any(|prefix| upper.starts_with(prefix))
        || names_a_secret(&words, value)
        || (value.contains("://") && words.iter().any(|word| word == "WEBHOOK"))
        || value.contains("PRIVATE KEY")
        || has_login(&upper, value)
        || has_secret_field(value)
}

/// In upper case. A word ends at whatever is not a letter, and where a capital follows a small letter.
fn words(name: &str) -> Vec<String> {
    let is_one_word = |a: &u8, b: &u8| {
        a.is_ascii_alphabetic()
            && b.is_ascii_alphabetic()
            && !(a.is_ascii_lowercase() && b.is_ascii_uppercase())
    };
    let runs = name.as_bytes().chunk_by(is_one_word).filter(|run| run[0].is_ascii_alphabetic());
    let mut words: Vec<_> = runs.map(|run| String::from_utf8_lossy(run).to_ascii_uppercase()).collect();
    // Capitals may also fall anywhere, as in `PaSsWoRd`.
    if name.bytes().any(|byte| byte.is_ascii_lowercase()) && words.iter().any(|word| word.len() < 3) {
        words = name
            .split(|c: char| !c.is_ascii_alphabetic())
            .map(str::to_ascii_uppercase)
            .chain(words)
            .collect();
    }
    words
}

fn names_a_secret(words: &[String], value: &str) -> bool {
    let Some(last) = words.last().map(String::as_str) else { return false };
    let before = |index: usize| index.checked_sub(1).map_or("", |index| words[index].as_str());
    // The id of a key or of a model's token is no secret, but Vault's `SECRET_ID` is.
    let is_id = last == "ID" && ["KEY", "TOKEN"].contains(&before(words.len() - 1));
    if is_id || ATTRIBUTES.contains(&last) || last.ends_with("FILE") {
        return false;
    }
    (LAST_WORDS.contains(&last) && !SWITCHES.iter().any(|switch| value.eq_ignore_ascii_case(switch)))
        || words.iter().enumerate().any(|(index, word)| marks_a_secret(before(index), word, value))
}

fn marks_a_secret(before: &str, word: &str, value: &str) -> bool {
    let kind_of = |noun| word.strip_suffix(noun).map(|stem| if stem.is_empty() { before } else { stem });
    let is_open_key = match kind_of("KEY").or_else(|| kind_of("KEYS")) {
        // Many images name the keys that signed their sources.
        Some("GPG" | "PGP") => value.split_whitespace().all(|key| key.len() <= MAX_FINGERPRINT_BYTES),
        kind => kind.is_some_and(|kind| OPEN_KEYS.contains(&kind)),
    };
    !is_open_key
        && !ORDINARY.contains(&word)
        && (WORDS.contains(&word)
            || PARTS.iter().any(|part| word.contains(part))
            || ENDINGS.iter().any(|ending| word.ends_with(ending))
            || kind_of("TOKENS").is_some_and(|kind| GRANTS.contains(&kind)))
}

/// Whether an address in `value` has a password before its `@`, or a token in place of the user.
fn has_login(name: &str, value: &str) -> bool {
    let is_address = ["PROXY", "DSN", "URL", "URI"].iter().any(|ending| name.ends_with(ending));
    value.split_whitespace().filter(|text| text.contains('@')).any(|text| {
        if let Some((_, oracle)) = text.split_once("jdbc:oracle:") {
            return oracle.split('@').next().is_some_and(|login| login.contains('/'));
        }
        if !text.contains("://") {
            let is_address = is_address || text.contains("@tcp(") || text.contains("@unix(");
            return is_address && !text.starts_with("mailto:") && has_password(text);
        }
        text.split("://").zip(text.split("://").skip(1)).any(|(scheme, rest)| {
            let is_token = |user: &str| user.len() >= MIN_TOKEN_BYTES && !user.contains(['/', '?', '#', ',']);
            let is_web = scheme.ends_with("http") || scheme.ends_with("https");
            has_password(rest) || (is_web && rest.split_once('@').is_some_and(|(user, _)| is_token(user)))
        })
    })
}

/// `address` has no scheme. It is not parsed as a URL, since passwords often hold a bare `/`, `#` or `@`.
fn has_password(address: &str) -> bool {
    let Some((user, password)) = address.rsplit_once('@').and_then(|(login, _)| login.split_once(':')) else {
        return false;
    };
    let after_digits = password.trim_start_matches(|c: char| c.is_ascii_digit());
    let is_port = after_digits.len() < password.len() && after_digits.starts_with(['/', '?', ',']);
    !password.is_empty() && !is_port && !user.contains(['/', '?', '['])
}

/// Whether `value` sets a secret, as a connection string, a query, a list of options or headers, or JSON can.
fn has_secret_field(value: &str) -> bool {
    let is_filler = |c: char| matches!(c, ' ' | '"' | '\'' | '\\');
    value.match_indices(['=', ':']).any(|(at, sign)| {
        let (head, tail) = (&value[..at], &value[at + 1..]);
        // Otherwise a colon parts the directories of a search path, or a host from its port.
        let is_assignment = sign == "=" || head.ends_with(['"', '\'']) || tail.starts_with(' ');
        let head = head.trim_end_matches(is_filler);
        let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
        let length = head.bytes().rev().take(MAX_FIELD_BYTES).take_while(is_in_name).count();
        let (lead, field) = head.split_at(head.len() - length);
        let content = tail.trim_start_matches(is_filler);
        let content = &content[..content.find([';', '&', ',', '"', ' ', '=', ':']).unwrap_or(content.len())];
        // `LS_COLORS` has fields such as `*.key`, and a function's text refers to its variables.
        if !is_assignment || content.is_empty() || content.starts_with('$') || lead.ends_with('*') {
            return false;
        }
        match field.to_ascii_lowercase().as_str() {
            "key" | "sig" | "signature" => lead.ends_with(['?', '&']),
            "keys" => false,
            _ => {
                !SWITCHES[2..].iter().any(|switch| content.eq_ignore_ascii_case(switch))
                    && names_a_secret(&words(field), content)
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::is_secret;

    #[test]
    fn names_are_judged_by_their_words_in_any_case() {
        let secret = "API_KEY TOKEN SECRET_KEY AZURE_OPENAI_KEY PGPASSWORD GITHUB_PAT APIKEY MYSQL_PWD SSHPASS DB_PASS
            SECRET_KEY_BASE OPENAI_KEY_2 TOKEN2 GITHUBTOKEN VAULT_SECRET_ID API_TOKENS API_KEYS REDISCLI_AUTH
            npm_config__authToken db.password clientSecret PaSsWoRd GOOGLE_CREDENTIALS GPG_PASSPHRASE GPG_PRIVATE_KEY
            COSMOS_PRIMARY_KEY AWS_REGION EOS_TOKEN GITHUBPAT CLIENTSECRETVALUE";
        let harmless =
            "TOKENIZERS_PARALLELISM MAX_TOKENS PATH KEYBOARD GPG_KEY GPG_KEYS PYTHONPATH SSH_AUTH_SOCK
            GIT_AUTHOR_NAME GIT_ASKPASS XAUTHORITY MONKEY VALKEY_VERSION PROXY_BYPASS EOS_TOKEN_ID TOKEN_LIMIT
            DB_PASSWORD_FILE PGPASSFILE SSH_PUBLIC_KEY SORT_KEY AUTH_PROVIDER COMPAT SECRETARY KEYCLOAK_REALM
            PYTHON_KEYRING_BACKEND TIKTOKEN_CACHE_DIR PASSENGER_ENV KEYTIMEOUT";
        for (names, expected) in [(secret, true), (harmless, false)] {
            for name in names.split_whitespace() {
                for name in [name.to_owned(), name.to_lowercase(), name.to_uppercase()] {
                    assert_eq!(
                        is_secret(&name, "7169605F62C751356D054A26A821E680E5FA6305"),
                        expected,
                        "{name}"
                    );
                }
            }
        }
        assert!(is_secret("GPG_KEY", &"A".repeat(900)));
        assert!(!is_secret("USE_AUTH", "true"));
        assert!(!is_secret("BASH_FUNC_get_token%%", "() { local key=a token=\"$1\"\n}"));
    }

    #[test]
    fn values_are_judged_by_their_logins_and_fields() {
        let secret = [
            "postgres://me:pw@db/app",
            "redis://:pw@cache:6379",
            "postgres://me@server:p/w#@db:5432/app",
            "amqp://me:1234@queue",
            "https://a.test/simple https://me:pw@b.test/simple",
            "https://0123456789abcdef0123456789abcdef@errors.test/1",
            "me:pw@proxy:3128",
            "me:pw@tcp(db:3306)/app",
            "jdbc:oracle:thin:me/pw@db:1521/app",
            "jdbc:postgresql://db/app?user=me&password=pw",
            "host=db password = 'pw'",
            "Server=db;Uid=me;Pwd=pw;",
            "AccountName=me;AccountKey=abc==",
            "https://blob.test/c?sv=1&sig=abc",
            "-Xmx1g -Djavax.net.ssl.keyStorePassword=pw",
            "Authorization=Bearer abc",
            r#"{"auths": {"registry.test": {"auth": "abc"}}}"#,
            "-----BEGIN OPENSSH PRIVATE KEY-----\nabc",
        ];
        let harmless = [
            "postgres://me@db:5432/app",
            "postgres://me:@db/app",
            "ssh://git@host.test:22/repo",
            "git@host.test:me/repo.git",
            "https://registry.test:8443/@scope/package",
            "http://[::1]:80/@scope",
            "https://host.test/a:b@c?to=me@host.test",
            "mailto:me@host.test",
            "Server=db;Password=;Uid=me",
            "/opt/secret:/opt/token:/bin",
            "di=01;34:*.key=00;35:*.pass=01",
            "-Dauth=false --max-tokens=5",
            "é=é:é",
        ];
        for (values, expected) in [(&secret[..], true), (&harmless[..], false)] {
            for value in values {
                assert_eq!(is_secret("SERVICE_URL", value), expected, "{value}");
            }
        }
        assert!(!is_secret("IMAGE", "python:3@sha256:abc"));
    }
}
