//! A diff holds one moment's state, whatever the session's processes are writing.

use isoexec_integration::{Gateway, Session, eventually, json};

use crate::fixtures::open_gate;
use crate::trees::{Calls, Place, layer, on_each_upper};

/// Writes each number to `a` and then to `z`. Reading `m`, which lies between them, gives it time for many more.
const COUNTER: &str = "head -c 4M /dev/urandom > m
for ((n = 0; ; n++)); do [ -e /tmp/gate ] && break; printf %09d $n 1<>a; printf %09d $n 1<>z; done";

/// Moves amounts between rows on different pages, so that every transaction keeps their sum at 0.
const BOOKKEEPER: &str = r#"import os, random, sqlite3
db = sqlite3.connect("app.db")
db.execute("pragma synchronous = off")
db.execute("create table accounts (amount, padding)")
with db: db.executemany("insert into accounts values (0, randomblob(2000))", [()] * 2000)
open("z", "w").write("ready")
while not os.path.exists("/tmp/gate"):
    with db:
        for amount in [1, -1] * 20:
            db.execute("update accounts set amount = amount + ? where rowid = ?", (amount, random.randint(1, 2000)))"#;

/// Takes several diffs once the writer has made `z`, and then tells it to stop.
fn diffs_beside_writer(session: &Session) -> [Vec<u8>; 3] {
    eventually("the writer is at work", || {
        let reply = session.download("z");
        reply.status == 200 && !reply.bytes.is_empty()
    });
    let diffs = [(); 3].map(|()| session.diff());
    open_gate(session);
    diffs
}

/// This comes after the writer's end. On a busy machine it is slow, and a writer that spins makes it slower.
fn assert_each_passes(gateway: &Gateway, diffs: [Vec<u8>; 3], check: &str) {
    for archive in diffs {
        layer::applied(gateway, &gateway.workspace(), &archive).edit(check);
    }
}

#[test]
fn a_diff_catches_a_foreground_run_at_one_moment() {
    on_each_upper(|gateway, fields| {
        let session = gateway.session_with(fields);
        let run = session.stream(json!({"code": COUNTER}));
        let diffs = diffs_beside_writer(&session);
        run.finish().success();
        assert_each_passes(
            gateway,
            diffs,
            "ahead=$((10#$(<a) - 10#$(<z))); echo $ahead >&2; [[ $ahead = [01] ]]",
        );
    });
}

#[test]
fn a_diff_holds_a_sound_database_while_a_background_process_writes_it() {
    let check = r#"py 'import sqlite3
db = sqlite3.connect("app.db")
found = db.execute("pragma integrity_check").fetchall() + db.execute("select sum(amount) from accounts").fetchall()
assert found == [("ok",), (0,)], found'"#;
    on_each_upper(|gateway, fields| {
        let session = gateway.session_with(fields);
        let run =
            session.background(json!({"code": "PATH=/usr/bin:$PATH exec python3", "stdin": BOOKKEEPER}));
        let diffs = diffs_beside_writer(&session);
        assert_eq!(session.wait_for(&run)["exit_code"], 0, "{}", session.logs(&run));
        assert_each_passes(gateway, diffs, check);
    });
}
