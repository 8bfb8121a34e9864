//! The routes and commands of the store of images.

mod archives;
mod cli;
mod credentials;
mod names;
mod pulls;
mod refusals;
mod relay;
mod sessions;
mod workers;

use isoexec_integration::{
    Client, Event, EventStream, Gateway, Image, Reply, Value, eventually, eventually_some, host, json,
    process, text,
};

/// An image of one layer, which holds the file `name` of `kibibytes` that do not compress.
fn image_of(name: &str, kibibytes: u32) -> Image {
    Image::default().layer(&format!("head -c {kibibytes}K /dev/urandom > {name}"))
}

#[track_caller]
fn start(client: &Client, route: &str, body: Value) -> EventStream {
    client.request("POST", &format!("/images/{route}")).json(&body).events()
}

#[track_caller]
fn last_of(events: impl IntoIterator<Item = Event>) -> Value {
    events.into_iter().last().expect("an event").data
}

/// Pulls an image, which must succeed, and returns its digest.
#[track_caller]
fn pull(client: &Client, name: &str) -> String {
    let last = last_of(start(client, "pull", json!({"name": name})));
    assert_eq!(last["type"], "complete", "{last}");
    text(&last["digest"]).into()
}

/// A request whose query is `name`.
#[track_caller]
fn by_name(client: &Client, method: &str, route: &str, name: &str) -> Reply {
    client.request(method, &format!("/images{route}")).query("name", name).send()
}

#[track_caller]
fn entry(client: &Client, name: &str) -> Value {
    by_name(client, "GET", "", name).expect(200).json()["images"][0].take()
}

#[track_caller]
fn names(client: &Client) -> Vec<String> {
    let listed = client.get("/images").expect(200).json();
    listed["images"].as_array().unwrap().iter().map(|image| text(&image["name"]).into()).collect()
}

/// The workers beneath `parent` that are doing `job`, such as `pull`.
fn workers(parent: u32, job: &str) -> Vec<u32> {
    let mut found = process::descendants(parent);
    found.retain(|&pid| process::command_line(pid).starts_with(&format!("isoexec image-worker {job}")));
    found
}

#[track_caller]
fn await_worker(gateway: &Gateway, job: &str) -> u32 {
    eventually_some("the worker starts", || workers(gateway.pid(), job).pop())
}

/// How many files of 100 KiB or more lie in the store, by a look at the disk.
fn large_files(gateway: &Gateway) -> usize {
    host::sh(gateway.upper_root(), "find images -type f -size +99k 2>/dev/null || true").lines().count()
}

#[track_caller]
fn await_empty_store(gateway: &Gateway) {
    eventually("the store is empty", || large_files(gateway) == 0);
}
