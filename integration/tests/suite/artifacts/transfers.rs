//! A call that needs the session alone waits for a slow transfer, and holds up nobody else meanwhile.

use std::io;

use isoexec_integration::{Gateway, RawConnection, Session, json};

use super::locks::{assert_unanswered, waiting_call};

/// More than the sockets between a supervisor and the test can hold, so a transfer stalls when the test does.
const TRANSFER_BYTES: usize = 32 << 20;

/// The routes that need the session alone, each with its status of success.
const EXCLUSIVE_ROUTES: [(&str, u16); 4] =
    [("/checkpoints", 201), ("/commit", 200), ("/rollback", 200), ("/fork", 201)];

/// A transfer that has begun and makes no progress until the test finishes it.
enum Stalled {
    Reply(RawConnection),
    Upload { connection: RawConnection, rest: Vec<u8> },
}

impl Stalled {
    /// Asks `route` for the file `noise`, which no compression shrinks, and reads only the reply's head.
    fn reply(session: &Session, route: &str) -> Self {
        session.sh(&format!("head -c {TRANSFER_BYTES} /dev/urandom > noise"));
        let mut connection = session.raw("GET", route, &[("Connection", "close")], 0);
        assert_eq!(connection.status(), 200);
        Self::Reply(connection)
    }

    fn upload(session: &Session) -> Self {
        let (connection, rest) = session.begin_upload("noise", TRANSFER_BYTES);
        Self::Upload { connection, rest }
    }

    /// Asserts that the transfer can still run to its end.
    fn finish(self) {
        match self {
            Self::Reply(mut connection) => {
                let received = io::copy(&mut connection.socket, &mut io::sink()).unwrap();
                assert!(received >= TRANSFER_BYTES as u64, "the reply was cut off after {received} bytes");
            }
            Self::Upload { mut connection, rest } => {
                connection.send(rest);
                assert_eq!(connection.status(), 200);
            }
        }
    }
}

/// Makes each exclusive call during a transfer, and asserts that every kind of shared work overtakes the call.
fn assert_holds_up_only_exclusive_calls(stall: fn(&Session) -> Stalled) {
    let gateway = Gateway::start();
    for (route, success) in EXCLUSIVE_ROUTES {
        println!("-- {route}");
        let session = gateway.session();
        let transfer = stall(&session);
        let mut call = waiting_call(&session, route);

        assert_eq!(session.sh("echo foreground"), "foreground\n");
        assert_unanswered(&call, route);
        assert_eq!(session.wait_for(&session.background(json!({"code": "exit 7"})))["exit_code"], 7);
        session.upload("small", "text").expect(200);
        assert_eq!(session.download("small").expect(200).text(), "text");
        assert!(session.changes().contains(&"added small".into()));
        assert_unanswered(&call, route);

        transfer.finish();
        assert_eq!(call.status(), success);
        assert_eq!(session.sh("echo afterwards"), "afterwards\n");
    }
}

#[test]
fn what_waits_for_a_slow_download_holds_up_no_run_or_file_call() {
    assert_holds_up_only_exclusive_calls(|session| Stalled::reply(session, "/files/download?path=noise"));
}

#[test]
fn what_waits_for_a_slow_diff_holds_up_no_run_or_file_call() {
    assert_holds_up_only_exclusive_calls(|session| Stalled::reply(session, "/diff"));
}

#[test]
fn what_waits_for_a_slow_upload_holds_up_no_run_or_file_call() {
    assert_holds_up_only_exclusive_calls(Stalled::upload);
}
