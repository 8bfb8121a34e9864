//! A session's policy at work: it is given the facts about the Pod, and what it refuses is put on record.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;

use isoexec_protocol::{NameFile, Refused, RuntimeDir};

use super::family::POD_LOOPBACK_ADDRESS;
use super::policy::{Policy, Refusal};
use super::routes;
use crate::log::{self, OrLog};

pub struct Guard {
    pub policy: RefCell<Policy>,
    runtime_dir: RuntimeDir,
}

impl Guard {
    /// One that allows nothing, until it is given a session's list.
    pub fn new(runtime_dir: RuntimeDir) -> Self {
        Self { policy: RefCell::new(Policy::new(Some(Vec::new()))), runtime_dir }
    }

    /// Fails unless the session may reach `to`, and the Pod has a route there.
    pub fn admit(&self, to: SocketAddr) -> io::Result<()> {
        let is_the_pods = match to.ip().to_canonical() {
            address if address == POD_LOOPBACK_ADDRESS => Ok(false),
            address => routes::is_local(address),
        };
        let verdict = self.policy.borrow().judge(to, matches!(is_the_pods, Ok(true)), NameFile::hosts);
        verdict.map_err(|refusal| self.refuse(to, refusal))?;
        is_the_pods.map(drop)
    }

    pub fn refuse(&self, to: SocketAddr, refusal: Refusal) -> io::Error {
        let name = self.policy.borrow().name_of(to.ip()).map(|name| format!(" ({name})")).unwrap_or_default();
        self.record(Refused::Connection, format!("refused a connection to {to}{name}: {refusal}"));
        io::ErrorKind::ConnectionRefused.into()
    }

    pub fn refuse_name(&self, name: &str) {
        self.record(Refused::Name, format!("refused to resolve {name}: {}", Refusal::NotAllowed));
    }

    fn record(&self, what: Refused, text: String) {
        log::refusal(text);
        self.runtime_dir.count(what).or_log("count a refusal");
    }
}
