//! Holds a session's process at a chosen point, by a means that needs none of the session's locks.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use isoexec_integration::{EventStream, Session, eventually_some, json, progress_timeout};

/// A process that waits, and does one piece of work each time that it is told to.
pub struct Gate(BufReader<TcpStream>);

impl Gate {
    /// Starts a run that keeps the session busy until the gate is dropped, and then runs `afterwards`.
    pub fn busy_run(session: &Session, afterwards: &str) -> (Self, EventStream) {
        Self::open(|socket| session.stream(json!({"code": format!("read <{socket}\n{afterwards}")})))
    }

    /// Leaves a process behind that runs `setup`, then obeys [`tell`](Self::tell).
    pub fn process(session: &Session, setup: &str) -> Self {
        let obey = r#"while read -r line <&9; do eval "$line"; echo $? >&9; done"#;
        let is_private = session.state()["network"]["mode"] == "private";
        let start = |mut socket: String| {
            if is_private {
                let port = socket.rsplit('/').next().unwrap();
                let allow = json!({"allow": [format!("host.isoexec.internal:{port}")]});
                session.request("PUT", "/network").json(&allow).send().expect(200);
                socket = socket.replace("127.0.0.1", "192.0.0.1");
            }
            session.sh(&format!("( {setup}; exec 9<>{socket}; {obey} ) &"))
        };
        Self::open(start).0
    }

    /// Calls `start` with a path that bash opens as a connection to the gate, and waits until a process does so.
    pub fn open<T>(start: impl FnOnce(String) -> T) -> (Self, T) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let started = start(format!("/dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port()));
        let (socket, _) = eventually_some("the process reaches the gate", || listener.accept().ok());
        socket.set_read_timeout(Some(progress_timeout())).unwrap();
        (Self(BufReader::new(socket)), started)
    }

    /// Has the process run one line, which must succeed.
    #[track_caller]
    pub fn tell(&mut self, line: &str) {
        self.0.get_mut().write_all(format!("{line}\n").as_bytes()).unwrap();
        assert_eq!(self.answer(), "0\n", "the process is gone, or failed at: {line}");
    }

    /// Asserts that the process has ended.
    #[track_caller]
    pub fn assert_killed(mut self) {
        assert_eq!(self.answer(), "");
    }

    #[track_caller]
    fn answer(&mut self) -> String {
        let mut line = String::new();
        self.0.read_line(&mut line).expect("the process answers or ends");
        line
    }
}
