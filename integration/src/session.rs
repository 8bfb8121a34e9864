//! A handle on one session.

use std::ops::Deref;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::{API, Client, EventStream, Multipart, Reply, Run, eventually_some};

/// A fresh UUID.
pub fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}

/// A JSON value that must be a string.
#[track_caller]
pub fn text(value: &Value) -> &str {
    let Some(text) = value.as_str() else { panic!("expected a string, got {value}") };
    text
}

/// `base` with the fields of `extra` laid over it, at every depth.
pub fn merged(base: Value, extra: Value) -> Value {
    match (base, extra) {
        (Value::Object(mut base), Value::Object(extra)) => {
            for (key, value) in extra {
                let under = base.remove(&key).unwrap_or_default();
                base.insert(key, merged(under, value));
            }
            Value::Object(base)
        }
        (_, extra) => extra,
    }
}

/// A session, and by `Deref` a client for the routes beneath it: `session.get("/changes")`.
///
/// Dropping the handle leaves the session alone; its gateway ends it.
#[derive(Clone)]
pub struct Session {
    /// The session id.
    pub id: String,
    /// The reply to its creation; null for a handle from [`Client::attach`].
    pub created: Value,
    client: Client,
}

impl Client {
    /// Creates a session from a whole body, which must succeed.
    #[track_caller]
    pub fn create(&self, body: Value) -> Session {
        let created = self.at(API).post("/session", body).expect(201).json();
        let handle = self.attach(text(&created["session_id"]));
        Session { created, ..handle }
    }

    /// A handle on an existing session, such as a fork. Sends nothing.
    pub fn attach(&self, id: &str) -> Session {
        Session { id: id.into(), created: Value::Null, client: self.at(&format!("{API}/session/{id}")) }
    }
}

impl Session {
    /// The session's state.
    #[track_caller]
    pub fn state(&self) -> Value {
        self.get("").expect(200).json()
    }

    /// The path of the first workspace.
    #[track_caller]
    pub fn workspace(&self) -> PathBuf {
        text(&self.state()["overlays"][0]["path"]).into()
    }

    /// The process id of the supervisor.
    #[track_caller]
    pub fn supervisor_pid(&self) -> u32 {
        serde_json::from_value(self.state()["supervisor_pid"].take()).expect("a process id")
    }

    /// Deletes the session, which must succeed.
    #[track_caller]
    pub fn end(&self) {
        self.delete("").expect(200);
    }

    /// Starts a run from a whole body.
    #[track_caller]
    pub fn stream(&self, body: Value) -> EventStream {
        self.request("POST", "/run").json(&body).events()
    }

    /// Runs a whole body to its end.
    #[track_caller]
    pub fn run_with(&self, body: Value) -> Run {
        self.stream(body).finish()
    }

    /// Runs code to its end.
    #[track_caller]
    pub fn run(&self, code: &str) -> Run {
        self.run_with(json!({"code": code}))
    }

    /// Runs code that must succeed and returns its standard output.
    #[track_caller]
    pub fn sh(&self, code: &str) -> String {
        self.run(code).success()
    }

    /// Starts a background run from a body that need not say `background`, and returns its id.
    #[track_caller]
    pub fn background(&self, body: Value) -> String {
        let started = self.post("/run", merged(body, json!({"background": true}))).expect(202).json();
        text(&started["run_id"]).into()
    }

    /// A run's status.
    #[track_caller]
    pub fn run_status(&self, run_id: &str) -> Value {
        self.get(&format!("/runs/{run_id}")).expect(200).json()
    }

    /// Waits for a run to finish and returns its status.
    #[track_caller]
    pub fn wait_for(&self, run_id: &str) -> Value {
        eventually_some("the run finishes", || {
            Some(self.run_status(run_id)).filter(|run| run["running"] == false)
        })
    }

    /// A background run's log so far.
    #[track_caller]
    pub fn logs(&self, run_id: &str) -> String {
        self.get(&format!("/runs/{run_id}/logs")).expect(200).text()
    }

    /// Uploads one file.
    #[track_caller]
    pub fn upload(&self, path: &str, content: impl AsRef<[u8]>) -> Reply {
        let form = Multipart::default().file(json!({"path": path}), content);
        self.request("POST", "/files/upload").multipart(&form).send()
    }

    /// Downloads one file.
    #[track_caller]
    pub fn download(&self, path: impl AsRef<[u8]>) -> Reply {
        self.request("GET", "/files/download").query("path", path).send()
    }

    /// What `GET changes` lists, as sorted lines like `added notes.txt`.
    #[track_caller]
    pub fn changes(&self) -> Vec<String> {
        let reply = self.get("/changes").expect(200).json();
        let line = |entry: &Value| format!("{} {}", text(&entry["change"]), text(&entry["path"]));
        let mut lines: Vec<_> = reply["changes"].as_array().expect("a list").iter().map(line).collect();
        lines.sort();
        lines
    }
}

impl Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
