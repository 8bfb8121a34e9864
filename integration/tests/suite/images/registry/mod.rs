//! Pulling and pushing, against Debian's `docker-registry` and against a server that follows a script.

mod faults;
mod logins;
mod manifests;
mod routing;
mod scripted;
mod transfers;

use isoexec_integration::{API, Gateway, GatewayBuilder, Image, Value, digest, json, text};

use self::scripted::Scripted;

/// A small image that no other `mark` gives, so that a store has none of its blobs.
fn image(mark: &str) -> Image {
    let mut layer = tar::Builder::new(Vec::new());
    let content = format!("{mark:.<64}").repeat(1024);
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header.set_size(content.len() as u64);
    layer.append_data(&mut header, "mark", content.as_bytes()).unwrap();
    Image::default().tar(layer.into_inner().unwrap())
}

fn manifest_digest(image: &Image) -> String {
    digest(&image.blobs().0)
}

/// A scripted registry with [`image`] of `mark`, and the digest that a pull from it must give.
fn serving(mark: &str) -> (Scripted, String) {
    let image = image(mark);
    (Scripted::with(&image), manifest_digest(&image))
}

/// A gateway that reads no login of this machine: its `config.json` is in its own directory `docker`.
fn builder() -> GatewayBuilder {
    let builder = Gateway::builder();
    let directory = builder.directory("docker");
    builder.env("DOCKER_CONFIG", directory)
}

/// How a pull or a push ended: with the image's digest, or with an error's code and message.
#[derive(Debug)]
#[must_use]
struct Outcome(Result<String, (String, String)>);

impl Outcome {
    #[track_caller]
    fn digest(self) -> String {
        self.0.unwrap()
    }

    /// Asserts the error's code and that its message has each of `parts`, and returns the message.
    #[track_caller]
    fn expect_error(self, expected: &str, parts: &[&str]) -> String {
        let (code, message) = self.0.unwrap_err();
        assert_eq!(code, expected, "{message}");
        assert!(parts.iter().all(|part| message.contains(part)), "not all of {parts:?} are in: {message}");
        message
    }
}

const NO_IMAGE: &str = "IMAGE_NOT_FOUND";
const DENIED: &str = "PERMISSION_DENIED";
const REGISTRY_ERROR: &str = "REGISTRY_ERROR";

#[track_caller]
fn transfer(gateway: &Gateway, route: &str, body: Value) -> Outcome {
    let error = |body: &Value| Err((text(&body["code"]).into(), text(&body["message"]).into()));
    let request = gateway.at(API).request("POST", &format!("/images/{route}")).json(&body);
    Outcome(match request.try_events().unwrap().map(|events| events.last().unwrap()) {
        Ok(last) if last.kind == "complete" => Ok(text(&last.data["digest"]).into()),
        Ok(last) => error(&last.data),
        Err(reply) => error(&reply.json()),
    })
}

#[track_caller]
fn pull(gateway: &Gateway, name: &str) -> Outcome {
    transfer(gateway, "pull", json!({"name": name}))
}

#[track_caller]
fn push(gateway: &Gateway, name: &str) -> Outcome {
    transfer(gateway, "push", json!({"name": name}))
}
