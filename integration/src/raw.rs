//! Requests on a bare socket, for those that stall or are cut off.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::{Client, Multipart, TOKEN_HEADER, json, progress_timeout};

/// One connection, closed when dropped.
pub struct RawConnection {
    /// The socket itself.
    pub socket: TcpStream,
}

impl Client {
    /// Connects and sends nothing.
    pub fn connect(&self) -> RawConnection {
        let socket = TcpStream::connect(self.address).expect("the gateway accepts");
        socket.set_read_timeout(Some(progress_timeout())).unwrap();
        socket.set_write_timeout(Some(progress_timeout())).unwrap();
        RawConnection { socket }
    }

    /// Connects and sends a request's head, which promises a body of `length` bytes.
    pub fn raw(&self, method: &str, path: &str, headers: &[(&str, &str)], length: usize) -> RawConnection {
        let mut head = format!("{method} {}{path} HTTP/1.1\r\nHost: {}\r\n", self.prefix, self.address);
        let token = self.token.as_deref().map(|token| (TOKEN_HEADER, token));
        for (name, value) in headers.iter().copied().chain(token) {
            head += &format!("{name}: {value}\r\n");
        }
        let mut connection = self.connect();
        connection.send(format!("{head}Content-Length: {length}\r\n\r\n"));
        connection
    }

    /// Sends all but the end of an upload of `size` bytes to `path`, and returns that end.
    pub fn begin_upload(&self, path: &str, size: usize) -> (RawConnection, Vec<u8>) {
        let form = Multipart::default().file(json!({"path": path}), vec![b'x'; size]);
        let mut body = form.bytes();
        let mut connection =
            self.raw("POST", "/files/upload", &[("Content-Type", &form.content_type())], body.len());
        let rest = body.split_off(body.len() - 1000);
        connection.send(body);
        (connection, rest)
    }
}

impl RawConnection {
    /// Sends bytes.
    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.socket.write_all(bytes.as_ref()).expect("the gateway reads");
    }

    /// Reads up to and including `marker`, and no further.
    #[track_caller]
    pub fn read_until(&mut self, marker: &str) -> String {
        let mut seen = Vec::new();
        while !seen.ends_with(marker.as_bytes()) {
            let mut byte = [0];
            if let Err(error) = self.socket.read_exact(&mut byte) {
                panic!("{error} before {marker:?}, after: {}", seen.escape_ascii());
            }
            seen.extend(byte);
        }
        String::from_utf8_lossy(&seen).into_owned()
    }

    /// Reads a reply's head and returns its status.
    #[track_caller]
    pub fn status(&mut self) -> u16 {
        let head = self.read_until("\r\n\r\n");
        head.split(' ').nth(1).and_then(|status| status.parse().ok()).expect("a status line")
    }
}
