//! The file routes.

mod agreement;
mod archives;
mod bytes;
mod errors;
mod escapes;
mod mounts;
mod private;
mod reading;
mod rights;
mod roots;
mod uploads;
mod users;
mod watchers;
mod writing;

use std::path::Path;

use isoexec_integration::{Gateway, Multipart, Reply, Session, Value, json, text};

use crate::trees::workspace_with;

const PROJECT: &str = r"
put notes.txt 0123456789; put lines.txt $'one\r\ntwo\n\nfour\nfive\n'; put .hidden.py
put src/main.py; put src/deep/util.py; put src/deep/data.bin; mkdir empty
ln -s notes.txt link; ln -s src src-link; chmod 640 notes.txt; touch -d @1600000000 notes.txt";

/// The three ways in which a workspace is writable.
fn writable_modes() -> Vec<Value> {
    vec![json!({"mode": "rw"}), json!({"persist": false}), json!({"persist": true})]
}

/// Runs a test on a session over [`PROJECT`] for each of `modes`.
fn in_modes(modes: Vec<Value>, test: impl Fn(&Session, &Path)) {
    let gateway = Gateway::start();
    for mode in modes {
        println!("-- {mode}");
        let workspace = workspace_with(&gateway, PROJECT);
        test(&gateway.session_over(&workspace, json!({"workspace": mode})), &workspace);
    }
}

fn in_writable_modes(test: impl Fn(&Session, &Path)) {
    in_modes(writable_modes(), test);
}

fn in_all_modes(test: impl Fn(&Session, &Path)) {
    in_modes([writable_modes(), vec![json!({"mode": "ro"})]].concat(), test);
}

/// The routes that the harness has no short form for.
trait FileCalls {
    fn on_path(&self, method: &str, route: &str, path: &str) -> Reply;
    fn upload_with(&self, metadata: Value, content: &str) -> Reply;
    fn rename(&self, src: &str, dest: &str) -> Reply;
    fn replace(&self, path: &str, old: &str, new: &str) -> Reply;
    fn search(&self, path: &str, pattern: &str) -> Reply;
    fn unpack(&self, path: &str, archive: &[u8]) -> Reply;

    fn pack(&self, path: &str) -> Reply {
        self.on_path("GET", "/files/archive", path)
    }

    #[track_caller]
    fn info(&self, path: &str) -> Value {
        self.on_path("GET", "/files/info", path).expect(200).json()[path].take()
    }
}

impl FileCalls for Session {
    fn on_path(&self, method: &str, route: &str, path: &str) -> Reply {
        self.request(method, route).query("path", path).send()
    }

    fn upload_with(&self, metadata: Value, content: &str) -> Reply {
        self.request("POST", "/files/upload").multipart(&Multipart::default().file(metadata, content)).send()
    }

    fn rename(&self, src: &str, dest: &str) -> Reply {
        self.post("/files/mv", json!([{"src": src, "dest": dest}]))
    }

    fn replace(&self, path: &str, old: &str, new: &str) -> Reply {
        self.post("/files/replace", json!({path: {"old": old, "new": new}}))
    }

    fn search(&self, path: &str, pattern: &str) -> Reply {
        self.request("GET", "/files/search").query("path", path).query("pattern", pattern).send()
    }

    fn unpack(&self, path: &str, archive: &[u8]) -> Reply {
        self.request("POST", "/files/archive").query("path", path).body(archive).send()
    }
}

/// The paths of a search or listing, which must be absolute and beneath `root`, made relative to it.
#[track_caller]
fn paths_beneath(root: &Path, reply: Reply) -> Vec<String> {
    let prefix = format!("{}/", root.display());
    let relative = |info: &Value| text(&info["path"]).strip_prefix(&prefix).expect("a path beneath").into();
    reply.expect(200).json().as_array().expect("a list").iter().map(relative).collect()
}

/// A tar of files that hold their own names, which are written as they are given.
fn tar_of(names: &[&str]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for name in names {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_mode(0o644);
        header.set_size(name.len() as u64);
        header.set_cksum();
        archive.append(&header, name.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

/// One call of each route that reads, aimed at `file` or at its `directory`.
fn every_read(session: &Session, directory: &str, file: &str) -> Vec<Reply> {
    vec![
        session.on_path("GET", "/files/info", file),
        session.download(file),
        session.search(directory, "*"),
        session.on_path("GET", "/directories/list", directory),
        session.pack(directory),
    ]
}

/// One call of each route that writes, aimed at `file` or at names in its `directory`.
fn every_write(session: &Session, directory: &str, file: &str) -> Vec<Reply> {
    vec![
        session.upload(file, "overwritten"),
        session.upload(&format!("{directory}/new/file"), "new"),
        session.unpack(directory, &tar_of(&["unpacked"])),
        session.replace(file, "i", "o"),
        session.post("/files/permissions", json!({file: {"mode": 777}})),
        session.post("/directories", json!({format!("{directory}/made"): {}})),
        session.rename(file, &format!("{directory}/moved")),
        session.on_path("DELETE", "/files", file),
        session.on_path("DELETE", "/directories", &format!("{directory}/deep")),
    ]
}

#[track_caller]
fn assert_refused(replies: impl IntoIterator<Item = Reply>, status: u16, code: &str) {
    for reply in replies {
        reply.expect_error(status, code);
    }
}

#[track_caller]
fn assert_invalid(replies: impl IntoIterator<Item = Reply>) {
    assert_refused(replies, 400, "INVALID_REQUEST_BODY");
}

#[track_caller]
fn assert_is_a_directory(replies: impl IntoIterator<Item = Reply>) {
    assert_refused(replies, 400, "IS_A_DIRECTORY");
}

#[track_caller]
fn assert_not_a_directory(replies: impl IntoIterator<Item = Reply>) {
    assert_refused(replies, 400, "NOT_A_DIRECTORY");
}

#[track_caller]
fn assert_denied(replies: impl IntoIterator<Item = Reply>) {
    assert_refused(replies, 403, "PERMISSION_DENIED");
}
