//! Sessions that are saved as images, and resumed here or elsewhere.

mod container;
mod ended;
mod keeping;
mod moving;
mod refusals;
mod secrets;
mod state;

use isoexec_integration::{Client, Gateway, Image, Reply, Session, Value, json, merged};

use crate::fixtures::without_spares;

/// A gateway with an image `base`, which has bash and two files in `/opt/old`.
fn gateway_with_base() -> Gateway {
    let gateway = without_spares().allow_writable().start();
    gateway.import("base", base().archive());
    gateway
}

fn base() -> Image {
    let files = "mkdir -p opt/old/deep; echo one > opt/old/one; echo two > opt/old/deep/two";
    Image::busybox().with_bash().layer(files)
}

#[track_caller]
fn on_base(gateway: &Gateway, fields: Value) -> Session {
    gateway.create(merged(json!({"image": "base"}), fields))
}

#[track_caller]
fn try_save(session: &Session, name: &str) -> Reply {
    session.post("/snapshot", json!({"name": name}))
}

#[track_caller]
fn save(session: &Session, name: &str) -> Value {
    try_save(session, name).expect(201).json()
}

#[track_caller]
fn resume(client: &Client, name: &str) -> Session {
    client.create(json!({"image": name}))
}

/// The same for a snapshot over the container's root that came from elsewhere.
#[track_caller]
fn resume_over_container(client: &Client, name: &str) -> Session {
    client.create(json!({"image": name, "overlays": [{"path": "/"}]}))
}

/// A new gateway that has the image `name` of `from`, by export and import.
#[track_caller]
fn elsewhere(from: &Gateway, name: &str) -> Gateway {
    let other = without_spares().start();
    other.import(name, from.export(name));
    other
}
