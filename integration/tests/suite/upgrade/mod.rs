//! The executable under test takes over the sessions and uppers that a released one made.
//!
//! `make test-upgrade` builds each commit of `releases.txt` and runs these tests with it.

mod live;
mod retained;

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, eventually, host, text};

use crate::cli::ls;
use crate::fixtures::{await_no_state, listed, with_media};

const PROJECT: &str = "put kept; put edited; put removed; put dir/one; put dir/sub/two";
const EDITS: &str = "put edited changed; rm removed; mv dir moved; put new/file";

/// A gateway of the released executable, with a home that root's sessions get a private layer over.
fn released_gateway() -> Gateway {
    let builder = with_media("mkdir home; echo settings > home/.profile").env("HOME", "/media/home");
    builder.executable(host::released_executable()).start()
}

/// Replaces the gateway with the executable under test, which then serves the command line too.
fn upgrade(gateway: &mut Gateway) {
    assert!(gateway.stop(Signal::TERM).success());
    gateway.set_executable(host::executable());
    gateway.restart();
}

/// Purges every session and retained upper, and asserts that no process or state is left.
#[track_caller]
fn assert_all_can_be_purged(mut gateway: Gateway) {
    for row in ls(&gateway) {
        gateway.attach(text(&row["session_id"])).delete("?purge=true").expect(200);
    }
    assert!(listed(&gateway).is_empty());
    assert!(ls(&gateway).is_empty());
    // The gateway may be the one to remove a layer, so it runs until only its spares have any.
    eventually("only spares have layers", || {
        let spares: Vec<_> =
            gateway.supervisors().into_iter().filter_map(process::supervised_session).collect();
        let layers = host::entries(gateway.upper_root().join("layers"));
        layers.iter().all(|layer| spares.iter().any(|spare| layer.starts_with(spare)))
    });
    assert!(gateway.stop(Signal::TERM).success());
    eventually("no supervisor is left", || gateway.supervisors().is_empty());
    await_no_state(&gateway);
}
