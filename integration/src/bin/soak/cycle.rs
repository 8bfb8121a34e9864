//! What the soak test's clients do, and which failures a kill excuses. A wrong answer is never excused.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Client, Value, json, text};
use rustix::process::{Pid, PidfdFlags, pidfd_open, pidfd_send_signal};

/// One of so many cycles loses its shell, one its supervisor, and far fewer the zygote.
const KILL_PERIOD: u32 = 100;
const ZYGOTE_KILL_PERIOD: u32 = 2000;
const ROLLBACK_PERIOD: u32 = 100;
/// Prints the number of a session's image, and the mark that it has in a variable and in a file.
const LOOK: &str = "echo $(</image) $MARK $(</mark)";

/// Why a request was not carried out.
type Outcome<T> = Result<T, String>;

fn marking(mark: impl fmt::Display) -> String {
    format!("MARK={mark}; echo $MARK >/mark")
}

/// A session that stays throughout, and that cycles fork.
pub struct Resident {
    id: String,
    checkpoint: Value,
    /// What [`LOOK`] prints.
    look: String,
}

impl Resident {
    pub fn new(client: &Client, number: usize, images: usize) -> Self {
        let session = client.create(json!({"image": format!("task:{}", number % images)}));
        session.sh(&marking(number));
        let checkpoint = session.post("/checkpoints", json!({})).expect(201).json()["checkpoint_id"].take();
        Self { id: session.id, checkpoint, look: format!("{} {number} {number}\n", number % images) }
    }

    pub fn check_and_end(&self, client: &Client) {
        let session = client.attach(&self.id);
        assert_eq!(session.sh(LOOK), self.look);
        session.end();
    }
}

#[derive(Default)]
pub struct Tally {
    pub cycles: AtomicU64,
    forks: AtomicU64,
    snapshots: AtomicU64,
    shells_killed: AtomicU64,
    supervisors_killed: AtomicU64,
    zygotes_killed: AtomicU64,
    pub gateways_killed: AtomicU64,
}

impl fmt::Display for Tally {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            cycles,
            forks,
            snapshots,
            shells_killed,
            supervisors_killed,
            zygotes_killed,
            gateways_killed,
        } = self;
        writeln!(to, "{cycles:?} cycles, with {forks:?} forks and {snapshots:?} snapshots")?;
        write!(to, "killed: {shells_killed:?} shells, {supervisors_killed:?} supervisors, ")?;
        write!(to, "{zygotes_killed:?} zygotes and {gateways_killed:?} gateways")
    }
}

/// The cycles under one gateway.
pub struct Churn<'a> {
    gateway: u32,
    residents: &'a [Resident],
    images: usize,
    snapshot_every: u32,
    tally: &'a Tally,
    /// Set before the gateway is killed.
    pub is_ending: AtomicBool,
}

fn one_in(count: u32) -> bool {
    fastrand::u32(..count) == 0
}

fn ask(client: &Client, method: &str, route: &str, body: &Value) -> Outcome<Value> {
    match client.request(method, route).json(body).try_send().map_err(|error| error.to_string())? {
        reply if reply.status < 300 => Ok(serde_json::from_slice(&reply.bytes).unwrap_or_default()),
        reply => Err(format!("{method} {route}: {}", reply.text())),
    }
}

/// Fails unless the run ends with `exit_code`, and panics if it does and has printed anything but `expected`.
fn run(client: &Client, session: &str, code: &str, exit_code: i64, expected: &str) -> Outcome<()> {
    let events = client.request("POST", &format!("{session}/run")).json(&json!({"code": code})).try_events();
    let events = events.map_err(|error| error.to_string())?.map_err(|reply| reply.text())?;
    let run = events.try_finish().map_err(|events| format!("the run was cut short: {events:?}"))?;
    if run.exit_code != exit_code {
        return Err(format!("{code}: {run:?}"));
    }
    assert_eq!(run.stdout, expected, "{code} in {session}");
    Ok(())
}

fn route_of(created: &Value) -> String {
    format!("/session/{}", text(&created["session_id"]))
}

fn create(client: &Client, image: &str) -> Outcome<String> {
    ask(client, "POST", "/session", &json!({"image": image, "labels": {"cycle": ""}})).map(|it| route_of(&it))
}

impl<'a> Churn<'a> {
    pub fn new(
        gateway: u32,
        residents: &'a [Resident],
        images: usize,
        snapshot_every: u32,
        tally: &'a Tally,
    ) -> Self {
        Self { gateway, residents, images, snapshot_every, tally, is_ending: AtomicBool::new(false) }
    }

    /// Does cycles until the round ends. `number` tells the clients apart.
    pub fn serve(&self, client: &Client, number: usize) {
        while !self.is_ending.load(Relaxed) {
            match self.cycle(client, &format!("saved:{number}")) {
                Ok(()) => _ = self.tally.cycles.fetch_add(1, Relaxed),
                Err(why) => assert!(self.is_ending.load(Relaxed), "{why}"),
            }
        }
    }

    fn cycle(&self, client: &Client, snapshot: &str) -> Outcome<()> {
        if one_in(ZYGOTE_KILL_PERIOD) {
            self.kill_zygote();
        }
        let (session, image) = self.begin(client)?;
        let mark = fastrand::u64(..);
        let look = format!("{image} {mark} {mark}\n");
        let is_saved = one_in(self.snapshot_every);
        let work = || {
            run(client, &session, &format!("{}; {LOOK}", marking(mark)), 0, &look)?;
            if one_in(KILL_PERIOD) {
                run(client, &session, "sleep 1000 & kill -9 $$", 137, "")?;
                run(client, &session, LOOK, 0, &look)?;
                self.tally.shells_killed.fetch_add(1, Relaxed);
            }
            if one_in(ROLLBACK_PERIOD) {
                let checkpoint = ask(client, "POST", &format!("{session}/checkpoints"), &json!({}))?;
                run(client, &session, &marking("astray"), 0, "")?;
                let back = json!({"checkpoint_id": checkpoint["checkpoint_id"]});
                ask(client, "POST", &format!("{session}/rollback"), &back)?;
                run(client, &session, LOOK, 0, &look)?;
            }
            if is_saved {
                ask(client, "POST", &format!("{session}/snapshot"), &json!({"name": snapshot}))?;
            }
            Ok(())
        };
        // A snapshot has the most steps to be cut short at.
        let is_done = match one_in(if is_saved { KILL_PERIOD / 10 } else { KILL_PERIOD }) {
            true => self.with_supervisor_killed(client, &session, is_saved, work)?,
            false => work().map(|()| true)?,
        };
        ask(client, "DELETE", &session, &json!({}))?;
        if is_saved && is_done {
            let resumed = create(client, snapshot)?;
            run(client, &resumed, LOOK, 0, &look)?;
            ask(client, "DELETE", &resumed, &json!({}))?;
            self.tally.snapshots.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    /// A new session or a fork, and the number of its image.
    fn begin(&self, client: &Client) -> Outcome<(String, usize)> {
        if self.residents.is_empty() || fastrand::bool() {
            let image = fastrand::usize(..self.images);
            return Ok((create(client, &format!("task:{image}"))?, image));
        }
        let number = fastrand::usize(..self.residents.len());
        let Resident { id, checkpoint, look } = &self.residents[number];
        let body = json!({"checkpoint_id": checkpoint, "labels": {"cycle": ""}});
        let fork = route_of(&ask(client, "POST", &format!("/session/{id}/fork"), &body)?["sessions"][0]);
        run(client, &fork, LOOK, 0, look)?;
        self.tally.forks.fetch_add(1, Relaxed);
        Ok((fork, number % self.images))
    }

    /// Kills the session's supervisor at a random moment of `work`, and says whether that was done all the same.
    fn with_supervisor_killed(
        &self,
        client: &Client,
        session: &str,
        is_long: bool,
        work: impl FnOnce() -> Outcome<()>,
    ) -> Outcome<bool> {
        let pid = ask(client, "GET", session, &json!({}))?["supervisor_pid"].as_i64();
        let pid = pid.and_then(|pid| Pid::from_raw(pid.try_into().ok()?)).ok_or("no supervisor_pid")?;
        let supervisor = pidfd_open(pid, PidfdFlags::empty()).map_err(|error| error.to_string())?;
        self.tally.supervisors_killed.fetch_add(1, Relaxed);
        Ok(thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_micros(fastrand::u64(..if is_long { 100_000 } else { 5000 })));
                pidfd_send_signal(&supervisor, Signal::KILL).expect("the supervisor is there to be killed");
            });
            work().is_ok()
        }))
    }

    fn kill_zygote(&self) {
        if let Some(zygote) = process::zygote_of(self.gateway) {
            self.tally.zygotes_killed.fetch_add(process::signal(zygote, Signal::KILL).into(), Relaxed);
        }
    }
}
