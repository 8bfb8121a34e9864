//! A server's reply, of which nothing is trusted: not its size, and not its text.

use std::io::{self, Read};
use std::time::{Instant, SystemTime};

use isoexec_protocol::{Failure, Kind};
use serde_json::Value;
use ureq::http::Response;
use ureq::{Body, BodyReader};
use url::Url;

use super::challenge::Challenge;
use super::hosts::authority;
use super::network::describe;
use super::retry::{Fault, parse_retry_after};
use crate::{Digest, Pace};

const MAX_ERROR_BYTES: u64 = 64 << 10;
const MAX_MESSAGE_CHARS: usize = 400;

/// A reply whose body is still to be read.
pub struct Reply {
    url: Url,
    response: Response<BodyReader<'static>>,
    pace: Pace,
}

impl Reply {
    pub fn new(url: Url, response: Response<Body>) -> Self {
        Self { url, response: response.map(Body::into_reader), pace: Pace::over_minutes(1) }
    }

    /// Where it came from, after any redirects.
    pub fn url(&self) -> &Url {
        &self.url
    }

    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn is_success(&self) -> bool {
        self.response.status().is_success()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    /// The digest that the registry has for a manifest, if it says so.
    pub fn stated_digest(&self) -> Option<Digest> {
        self.header("docker-content-digest")?.parse().ok()
    }

    pub fn challenges(&self) -> Vec<Challenge> {
        let headers = self.response.headers().get_all("www-authenticate").into_iter();
        headers.flat_map(|header| Challenge::parse(&String::from_utf8_lossy(header.as_bytes()))).collect()
    }

    /// The failure that its host did `what`.
    pub fn failure(&self, what: &str) -> Failure {
        Kind::Registry.because(format!("{} {what}", authority(&self.url)))
    }

    /// The fault of a body that could not be read to its end.
    pub fn broken(&self, what: &str, error: io::Error) -> Fault {
        Fault::Passing(self.failure(&format!("broke off {what}: {}", describe(error.into()))), None)
    }

    /// The whole body, which is `what`.
    pub fn document(&mut self, what: &str, max_bytes: u64) -> Result<Vec<u8>, Fault> {
        let mut body = Vec::new();
        match self.take(max_bytes + 1).read_to_end(&mut body) {
            Ok(length) if length as u64 <= max_bytes => Ok(body),
            Ok(_) => Err(self.failure(&format!("sent {what} of more than {max_bytes} bytes")).into()),
            Err(error) => Err(self.broken(what, error)),
        }
    }

    /// Reads a body that is of no interest, so that the connection can be used again.
    pub fn discard(self) {
        let _ = io::copy(&mut self.take(MAX_ERROR_BYTES), &mut io::sink());
    }

    /// The fault that an unwanted status stands for, with what the server says of it but for any of `secrets`.
    pub fn refusal(mut self, kind: Kind, advice: &str, secrets: &[String]) -> Fault {
        let body = self.document("an error", MAX_ERROR_BYTES).unwrap_or_default();
        let mut secrets = secrets.to_vec();
        // A signature is long. Short values, such as a version, would blot out ordinary text.
        secrets.extend(
            self.url
                .query_pairs()
                .filter(|(name, value)| value.len() >= 16 && !is_public(name))
                .map(|pair| pair.1.into()),
        );
        let said = message(&body).map(|text| format!(": {}", printable(&text, &secrets))).unwrap_or_default();
        let status = self.response.status();
        let reason = status.canonical_reason().map(|reason| format!(" {reason}")).unwrap_or_default();
        let failure = kind.because(format!(
            "{advice}{} answered {}{reason}{said}",
            authority(&self.url),
            self.status()
        ));
        match self.status() {
            408 | 429 | 500 | 502..=504 | 520..=524 => {
                let asked =
                    self.header("retry-after").and_then(|text| parse_retry_after(text, SystemTime::now()));
                Fault::Passing(failure, asked)
            }
            _ => Fault::Lasting(failure),
        }
    }
}

impl Read for Reply {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let asked = Instant::now();
        let length = self.response.body_mut().read(buffer)?;
        self.pace.note(length, asked.elapsed()).map_err(|slow| io::Error::other(slow.message))?;
        Ok(length)
    }
}

/// The parameters that we put in a query ourselves.
fn is_public(parameter: &str) -> bool {
    matches!(parameter, "digest" | "scope" | "service" | "account")
}

/// What an error's body says, in the forms that registries and token services have.
fn message(body: &[u8]) -> Option<String> {
    let Ok(json) = serde_json::from_slice::<Value>(body) else {
        // HTML is of no use in a message, and the XML of an object store repeats the request's signature.
        let text = str::from_utf8(body).ok()?.trim();
        return (!text.is_empty() && !text.contains('<')).then(|| text.into());
    };
    let text = |error: &Value| {
        let fields = ["message", "details", "error_description", "error", "code"];
        fields
            .iter()
            .find_map(|field| error[field].as_str().filter(|text| !text.is_empty()))
            .map(String::from)
    };
    match json["errors"].as_array() {
        Some(errors) => errors.iter().filter_map(text).reduce(|all, next| format!("{all}; {next}")),
        None => text(&json),
    }
}

/// Another's text as one short line that does nothing to a terminal, with no secret and no URL's query.
pub fn printable(text: &str, secrets: &[String]) -> String {
    let secrets = secrets.iter().filter(|secret| !secret.is_empty());
    let text = secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "***"));
    let words = text.split_whitespace().map(|word| match word.split_once('?') {
        Some((start, query)) if query.contains('=') => start,
        _ => word,
    });
    let is_harmless = |letter: &char| letter.is_ascii_graphic() || letter.is_alphanumeric() || *letter == ' ';
    words.collect::<Vec<_>>().join(" ").chars().filter(is_harmless).take(MAX_MESSAGE_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_message_is_found_in_each_form_of_error() {
        for (body, expected) in [
            (
                r#"{"errors": [{"code": "DENIED", "message": "no"}, {"code": "UNKNOWN"}]}"#,
                Some("no; UNKNOWN"),
            ),
            (r#"{"details": "incorrect password"}"#, Some("incorrect password")),
            (r#"{"error": "invalid_grant", "error_description": "expired"}"#, Some("expired")),
            ("Not Authorized\n", Some("Not Authorized")),
            ("<Error><SignatureProvided>abc</SignatureProvided></Error>", None),
            (r#"{"errors": []}"#, None),
            ("", None),
        ] {
            assert_eq!(message(body.as_bytes()).as_deref(), expected, "{body}");
        }
    }

    #[test]
    fn printable_text_has_no_controls_secrets_or_queries() {
        let text = "né\x1b[2J\r\n\u{202e}hunter2 at https://a.test/b?sig=c, why?";
        assert_eq!(printable(text, &["hunter2".into(), String::new()]), "né[2J *** at https://a.test/b why?");
        assert_eq!(printable(&"é".repeat(9999), &[]).chars().count(), MAX_MESSAGE_CHARS);
    }
}
