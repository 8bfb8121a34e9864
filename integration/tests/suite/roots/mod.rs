//! Sessions whose root is writable: an image, or the container's own.

mod both;
mod container;
mod debian;
mod mounts;
mod odd;
mod settings;

use isoexec_integration::{Gateway, Image, Session, Value, json, merged};

/// A gateway that has `image` as `test`.
pub fn gateway_with(image: &Image) -> Gateway {
    let gateway = Gateway::builder().allow_writable().start();
    gateway.import("test", image.archive());
    gateway
}

/// A session on the image `test`, with more fields.
#[track_caller]
pub fn on_image(gateway: &Gateway, fields: Value) -> Session {
    gateway.create(merged(json!({"image": "test"}), fields))
}

/// The create fields for the container's root, copy-on-write.
pub fn container_root() -> Value {
    json!({"workspace": {"path": "/"}})
}
