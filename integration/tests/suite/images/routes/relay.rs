//! A way to a registry that counts its requests, and holds back those for blobs until it is opened.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread;

use isoexec_integration::{Registry, eventually};

pub struct Relay {
    port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    blobs: AtomicUsize,
    manifests: AtomicUsize,
    opened: OnceLock<()>,
    is_dropped: AtomicBool,
}

impl Relay {
    pub fn to(registry: &Registry) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let (shared, target) = (relay.shared.clone(), registry.port());
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.is_dropped.load(SeqCst)) {
                let shared = shared.clone();
                thread::spawn(move || shared.carry(client, target));
            }
        });
        relay
    }

    /// The full name of an image behind it.
    pub fn name(&self, image: &str) -> String {
        format!("127.0.0.1:{}/{image}", self.port)
    }

    pub fn open(&self) {
        self.shared.opened.get_or_init(|| ());
    }

    pub fn blob_requests(&self) -> usize {
        self.shared.blobs.load(SeqCst)
    }

    pub fn manifest_requests(&self) -> usize {
        self.shared.manifests.load(SeqCst)
    }

    #[track_caller]
    pub fn await_blob_request(&self) {
        eventually("a blob is asked for", || self.blob_requests() > 0);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.open();
        self.shared.is_dropped.store(true, SeqCst);
        // This wakes the thread that accepts.
        TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).ok();
    }
}

impl Shared {
    fn carry(&self, mut client: TcpStream, target: u16) -> io::Result<()> {
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, target))?;
        let (mut from, mut to) = (server.try_clone()?, client.try_clone()?);
        thread::spawn(move || io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write)));
        let mut buffer = [0; 8192];
        while let Ok(length @ 1..) = client.read(&mut buffer) {
            let head = String::from_utf8_lossy(&buffer[..length]);
            if head.starts_with("GET ") && head.contains("/manifests/") {
                self.manifests.fetch_add(1, SeqCst);
            } else if head.starts_with("GET ") && head.contains("/blobs/") {
                self.blobs.fetch_add(1, SeqCst);
                self.opened.wait();
            }
            server.write_all(&buffer[..length])?;
        }
        server.shutdown(Shutdown::Both)
    }
}
