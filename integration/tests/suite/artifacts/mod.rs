//! Changes, diff, apply and commit, and the uppers that they serve.

mod apply;
mod attributes;
mod commit;
mod conflicts;
mod diff;
mod failures;
mod filters;
mod ignored;
mod kinds;
mod limits;
mod locks;
mod moments;
mod patches;
mod retention;
mod since;
mod stale;
mod transfers;

use std::path::PathBuf;

use isoexec_integration::{Gateway, Session, Value};

use crate::trees::{Place, workspace_with};

const PROJECT: &str = "put kept; put edited; put removed; put dir/one; put dir/sub/two; put old/three";
const EDITS: &str = "put edited changed; rm removed; put dir/added; rm -r old; put new/file";

/// A session over [`PROJECT`] that has made [`EDITS`], and its workspace.
#[track_caller]
fn edited_session(gateway: &Gateway, fields: Value) -> (Session, PathBuf) {
    let workspace = workspace_with(gateway, PROJECT);
    let session = gateway.session_over(&workspace, fields);
    session.edit(EDITS);
    (session, workspace)
}

/// A reply's list of paths, in order.
#[track_caller]
fn sorted(paths: &Value) -> Vec<String> {
    let mut paths: Vec<String> = serde_json::from_value(paths.clone()).expect("a list of paths");
    paths.sort();
    paths
}

/// Every file as `path=content`, in order.
#[track_caller]
fn contents(place: &impl Place) -> String {
    place.edit("grep -r '' | LC_ALL=C sort").replace(':', "=").trim_end().replace('\n', " ")
}
