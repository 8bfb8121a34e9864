//! A batch of forks whose maker goes away midway leaves none of them.

use std::process::{Child, Stdio};

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, RawConnection, Session, Value, eventually, eventually_some, host, json};

use super::{assert_marked, mark};
use crate::cli::ls;
use crate::fixtures::{await_nothing_left, listed, persisted, without_spares};

const BATCH: usize = 100;

/// Whoever asked for a batch. Dropping it hangs up, or kills the command.
enum Requester {
    Http { _connection: RawConnection },
    Command(Child),
}

impl Requester {
    fn http(_: &Gateway, parent: &Session) -> Self {
        let body = json!({"count": BATCH}).to_string();
        let mut connection = parent.raw("POST", "/fork", &[], body.len());
        connection.send(body);
        Self::Http { _connection: connection }
    }

    fn command(gateway: &Gateway, parent: &Session) -> Self {
        let mut command = gateway.command();
        command.args(["fork", &parent.id, "--count", &BATCH.to_string()]).stdout(Stdio::null());
        Self::Command(command.spawn().unwrap())
    }

    /// The process that starts the forks' supervisors.
    fn maker(&self, gateway: &Gateway) -> u32 {
        match self {
            Self::Http { .. } => gateway.pid(),
            Self::Command(child) => child.id(),
        }
    }
}

impl Drop for Requester {
    fn drop(&mut self) {
        if let Self::Command(child) = self {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// A batch that cannot finish, because its maker was stopped with some forks made and most not begun.
struct HalfMade {
    // Before `gateway`, so that no command starts a supervisor after the gateway has cleaned up.
    requester: Requester,
    gateway: Gateway,
    parent: Session,
}

impl HalfMade {
    /// On a busy machine the signal may come too late. That attempt is thrown away with its gateway.
    fn of(fields: &Value, request: fn(&Gateway, &Session) -> Requester) -> Self {
        eventually_some("a batch is stopped midway", || {
            let gateway = without_spares().args(["--max-sessions", &(BATCH + 1).to_string()]).start();
            let parent = gateway.session_with(fields.clone());
            mark(&parent, "parent");
            let requester = request(&gateway, &parent);
            let batch = Self { requester, gateway, parent };
            let maker = batch.requester.maker(&batch.gateway);

            eventually("some forks exist", || sockets(&batch.gateway).len() > BATCH / 5);
            process::signal(maker, Signal::STOP);
            eventually("the maker stops or has ended", || {
                process::status_field(maker, "State").unwrap().starts_with(['T', 'Z'])
            });
            (batch.gateway.supervisors().len() < BATCH * 3 / 4).then_some(batch)
        })
    }
}

fn sockets(gateway: &Gateway) -> Vec<String> {
    let mut names = host::entries(gateway.runtime_dir().join("sessions"));
    names.retain(|name| name.ends_with(".sock"));
    names
}

/// The create fields of a parent whose upper is on disk, in memory, and persisted.
fn parents() -> [Value; 3] {
    [json!({}), json!({"workspace": {"persist": false}}), persisted()]
}

/// Asserts that the forks are gone in every respect, and that the parent and the forks' places can be used.
#[track_caller]
fn assert_only_parent_is_left(gateway: &Gateway, parent_id: &str) {
    let parent = gateway.attach(parent_id);
    let supervisor = parent.supervisor_pid();
    eventually("only the parent has a supervisor", || gateway.supervisors() == [supervisor]);
    eventually("only the parent is listed", || listed(gateway) == [parent_id] && ls(gateway).len() == 1);
    let upper_root = gateway.upper_root();
    for path in
        [gateway.runtime_dir().join("sessions"), upper_root.join("layers"), upper_root.join("records")]
    {
        eventually(&format!("{path:?} holds only what is the parent's"), || {
            host::entries(&path).iter().all(|name| name.starts_with(parent_id))
        });
    }
    assert_marked(&parent, "parent");

    let reply = eventually_some("the forks' places come back", || {
        Some(parent.post("/fork", json!({"count": BATCH}))).filter(|reply| reply.status != 429)
    });
    reply.expect(201);
    let family = listed(gateway);
    assert_eq!(family.len(), BATCH + 1);
    for id in family {
        gateway.attach(&id).delete("?purge=true").expect(200);
    }
    await_nothing_left(gateway);
}

#[test]
fn a_hang_up_leaves_no_fork() {
    for fields in parents() {
        println!("-- {fields}");
        let HalfMade { requester, gateway, parent } = HalfMade::of(&fields, Requester::http);
        drop(requester);
        process::signal(gateway.pid(), Signal::CONT);
        assert_only_parent_is_left(&gateway, &parent.id);
    }
}

#[test]
fn a_killed_gateway_leaves_no_fork() {
    for fields in parents() {
        println!("-- {fields}");
        let mut batch = HalfMade::of(&fields, Requester::http);
        batch.gateway.kill();
        eventually("the forks end without a gateway", || batch.gateway.supervisors().len() == 1);
        batch.gateway.restart();
        assert_only_parent_is_left(&batch.gateway, &batch.parent.id);
    }
}

#[test]
fn a_killed_command_leaves_no_fork() {
    for fields in parents() {
        println!("-- {fields}");
        let HalfMade { requester, gateway, parent } = HalfMade::of(&fields, Requester::command);
        // A listing makes the gateway look for new sessions, and it must not keep these forks afterwards.
        assert!(listed(&gateway).contains(&parent.id));
        drop(requester);
        assert_only_parent_is_left(&gateway, &parent.id);
    }
}
