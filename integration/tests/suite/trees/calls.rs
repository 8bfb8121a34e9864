//! Short forms of the artifact and checkpoint routes.

use isoexec_integration::{Gateway, Reply, Session, Value, json, text};

use super::{Place, layer};

/// Create fields for an upper on disk that goes with its session.
pub fn on_disk() -> Value {
    json!({"workspace": {"persist": true}})
}

/// Commit options under which the session's version wins.
pub fn overwrite() -> Value {
    json!({"strategy": "overwrite"})
}

/// Runs a test with the create fields of an upper on disk, then of one in memory.
pub fn on_each_upper(test: impl Fn(&Gateway, Value)) {
    let gateway = Gateway::start();
    for fields in [on_disk(), json!({"workspace": {"persist": false}})] {
        println!("-- {fields}");
        test(&gateway, fields);
    }
}

/// How many files of this name the upper root holds.
pub fn layer_files_named(gateway: &Gateway, name: &str) -> usize {
    // Directories may vanish under `find`, which then fails.
    gateway.reach(gateway.upper_root()).edit(&format!("find . -type f -name {name} || true")).lines().count()
}

/// Calls that must succeed, but for those that return the reply.
pub trait Calls {
    fn diff(&self) -> Vec<u8>;
    /// `GET route?query`.
    fn ask(&self, route: &str, query: &[(&str, &str)]) -> Reply;
    /// What `GET changes` lists, as sorted lines like `added notes.txt`.
    fn changes_since(&self, since: &str) -> Vec<String>;
    fn apply(&self, archive: &[u8]) -> Reply;
    fn commit(&self, options: Value) -> Value;
    fn checkpoint(&self) -> String;
    fn checkpoints(&self) -> Vec<String>;
    fn rollback(&self, checkpoint: Option<&str>);
    fn forks(&self, options: Value) -> Vec<Session>;
    /// Asserts that `changes` and `diff` are both empty.
    fn assert_unchanged(&self);

    #[track_caller]
    fn diff_since(&self, since: &str) -> Vec<u8> {
        self.ask("/diff", &[("since", since)]).expect(200).bytes
    }

    #[track_caller]
    fn patch(&self, query: &[(&str, &str)]) -> Vec<u8> {
        self.ask("/diff", &[&[("format", "patch")], query].concat()).expect(200).bytes
    }

    #[track_caller]
    fn fork(&self) -> Session {
        self.forks(json!({})).remove(0)
    }
}

impl Calls for Session {
    #[track_caller]
    fn assert_unchanged(&self) {
        assert_eq!(self.changes(), [""; 0]);
        let members: Vec<_> = layer::members(&self.diff()).into_iter().map(|member| member.path).collect();
        assert!(members.is_empty(), "the diff holds {members:?}");
    }

    #[track_caller]
    fn diff(&self) -> Vec<u8> {
        self.get("/diff").expect(200).bytes
    }

    #[track_caller]
    fn ask(&self, route: &str, query: &[(&str, &str)]) -> Reply {
        query
            .iter()
            .fold(self.request("GET", route), |request, (key, value)| request.query(key, value))
            .send()
    }

    #[track_caller]
    fn changes_since(&self, since: &str) -> Vec<String> {
        let reply = self.ask("/changes", &[("since", since)]).expect(200).json();
        let line = |entry: &Value| format!("{} {}", text(&entry["change"]), text(&entry["path"]));
        let mut lines: Vec<_> = reply["changes"].as_array().unwrap().iter().map(line).collect();
        lines.sort();
        lines
    }

    #[track_caller]
    fn apply(&self, archive: &[u8]) -> Reply {
        self.request("POST", "/apply").body(archive).send()
    }

    #[track_caller]
    fn commit(&self, options: Value) -> Value {
        self.post("/commit", options).expect(200).json()
    }

    #[track_caller]
    fn checkpoint(&self) -> String {
        text(&self.request("POST", "/checkpoints").send().expect(201).json()["checkpoint_id"]).into()
    }

    #[track_caller]
    fn checkpoints(&self) -> Vec<String> {
        let reply = self.get("/checkpoints").expect(200).json();
        reply["checkpoints"]
            .as_array()
            .unwrap()
            .iter()
            .map(|one| text(&one["checkpoint_id"]).into())
            .collect()
    }

    #[track_caller]
    fn rollback(&self, checkpoint: Option<&str>) {
        self.post("/rollback", json!({"checkpoint_id": checkpoint})).expect(200);
    }

    #[track_caller]
    fn forks(&self, options: Value) -> Vec<Session> {
        let reply = self.post("/fork", options).expect(201).json();
        let handle = |created: &Value| {
            let mut fork = self.attach(text(&created["session_id"]));
            fork.created = created.clone();
            fork
        };
        reply["sessions"].as_array().unwrap().iter().map(handle).collect()
    }
}
