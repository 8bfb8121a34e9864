//! Building images from Dockerfiles. Every base is in the store or on a registry of the test's own.

mod cache;
mod cli;
mod contexts;
mod copies;
mod failures;
mod oracle;
mod runs;
mod together;

use isoexec_integration::{
    Client, Event, EventStream, Gateway, GatewayBuilder, Image, Request, Value, context, eventually, host,
    json, text,
};

use crate::fixtures::without_spares;

/// BusyBox, with a link to a directory, as `/bin` is in many images.
fn base() -> Image {
    let files = "mkdir -p usr/lib; ln -s usr/lib lib; echo old > usr/lib/old; ln -s /usr/lib/old etc-link";
    Image::busybox()
        .layer(files)
        .config(json!({"Env": ["PATH=/bin", "KEPT=1"], "Cmd": ["sh"], "Labels": {"of": "base"}}))
}

/// Its upper root is in memory, where a sync does not wait for what other tests have written.
fn builder() -> GatewayBuilder {
    without_spares().mounts("mkdir upper; mount -t tmpfs tmpfs upper")
}

fn with_base(builder: GatewayBuilder) -> Gateway {
    let gateway = builder.start();
    gateway.import("base", base().archive());
    gateway
}

fn gateway() -> Gateway {
    with_base(builder())
}

fn request(client: &Client, name: &str, context: Vec<u8>) -> Request {
    client.request("POST", "/images/build").query("name", name).body(context)
}

/// The events of a build that has ended.
#[derive(Debug)]
struct Built(Vec<Event>);

impl Built {
    fn of(events: EventStream) -> Self {
        Self(events.collect())
    }

    fn last(&self) -> &Value {
        &self.0.last().expect("an event").data
    }

    #[track_caller]
    fn success(self) -> Self {
        assert_eq!(self.last()["type"], "complete", "{}", self.last());
        self
    }

    /// Asserts that it failed at `line` for a reason that holds `cause`.
    #[track_caller]
    fn failure(self, line: u64, cause: &str) -> Self {
        let last = self.last();
        assert!(last["line"] == line && text(&last["message"]).contains(cause), "{last}");
        self
    }

    fn texts(&self, kind: &str, field: &str) -> Vec<&str> {
        self.0.iter().filter(|event| event.kind == kind).map(|event| text(&event.data[field])).collect()
    }

    fn output(&self) -> String {
        self.texts("output", "text").concat()
    }

    /// The first letter of each step's status: `c` is cached, `r` running and `w` waiting.
    fn statuses(&self) -> String {
        self.texts("step", "status").iter().map(|status| &status[..1]).collect()
    }
}

/// `script` makes the rest of the context.
#[track_caller]
fn try_build(client: &Client, name: &str, dockerfile: &str, script: &str) -> Built {
    Built::of(request(client, name, context(dockerfile, script)).events())
}

#[track_caller]
fn build(client: &Client, name: &str, dockerfile: &str, script: &str) -> Built {
    try_build(client, name, dockerfile, script).success()
}

/// What `code` prints in a session on `image`.
#[track_caller]
fn sh(client: &Client, image: &str, code: &str) -> String {
    let session = client.create(json!({"image": image}));
    let printed = session.sh(code);
    session.end();
    printed
}

fn names(client: &Client) -> Vec<String> {
    let listed = client.get("/images").expect(200).json();
    listed["images"].as_array().unwrap().iter().map(|image| text(&image["name"]).into()).collect()
}

/// How many entries a directory of the upper root has.
fn count(gateway: &Gateway, directory: &str) -> usize {
    host::entries(gateway.reach(gateway.upper_root()).join(directory)).len()
}

/// Waits until no session, worker or draft is left, and sessions' layers only for so many RUNs.
#[track_caller]
fn await_nothing_but(gateway: &Gateway, runs: usize) {
    eventually("the build has left nothing", || {
        gateway.supervisors().is_empty()
            && isoexec_integration::process::has_nothing_running(gateway.pid())
            && (count(gateway, "images/work"), count(gateway, "layers")) == (0, runs)
    });
}
