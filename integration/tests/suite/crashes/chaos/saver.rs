//! A client of the chaos test that saves, exports and imports its work while those who do that for it are killed.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use isoexec_integration::process::{self, Signal};
use isoexec_integration::{API, Client, Gateway, Request, Session, TOKEN, Value, json, text};

use super::calls::{answer, durable_run, purge, state};
use crate::fixtures::await_exit;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Supervisor,
    Worker,
    Gateway,
}

pub struct Saver<'a> {
    gateway: &'a Mutex<Gateway>,
    client: Client,
    random: Rng,
    /// Of the image that it goes on from.
    name: String,
    /// The steps that the image holds, in its file and in its shell.
    steps: String,
}

impl<'a> Saver<'a> {
    /// Starts from a session that is created with `fields`.
    pub fn new(gateway: &'a Mutex<Gateway>, seed: u64, fields: &Value) -> Self {
        let client = Client::new(gateway.lock().unwrap().address(), Some(TOKEN)).at(API);
        let name = format!("saver-{seed}");
        let saver = Self { gateway, client, random: Rng::with_seed(seed), name, steps: String::new() };
        let first = saver.create(fields);
        durable_run(&first, ": > steps").unwrap();
        answer(|| saver.snapshot(&first)).expect(201);
        purge(&first);
        saver
    }

    pub fn work(mut self, steps: u64) {
        for step in 0..steps {
            let victim = self.random.choice([
                None,
                Some(Victim::Supervisor),
                Some(Victim::Worker),
                Some(Victim::Gateway),
            ]);
            let victim = victim.unwrap().filter(|&victim| victim != Victim::Gateway || self.random.bool());
            self.step(step, victim);
        }
        purge(&self.resume(std::slice::from_ref(&self.steps)).0);
    }

    fn step(&mut self, step: u64, victim: Option<Victim>) {
        let (session, _) = self.resume(std::slice::from_ref(&self.steps));
        let next = format!("{}{step},", self.steps);
        // The second file gives a kill the time to come in the middle.
        durable_run(
            &session,
            &format!("steps={next}; printf $steps > steps; dd if=/dev/urandom of=noise bs=64k count=8"),
        )
        .unwrap();
        let supervisor = serde_json::from_value(state(&session)["supervisor_pid"].take()).unwrap();
        let delay = Duration::from_micros(self.random.u64(..20_000));
        let is_acknowledged = thread::scope(|scope| {
            scope.spawn(|| self.kill(victim.filter(|&victim| victim != Victim::Worker), supervisor, delay));
            let reply = answer(|| self.snapshot(&session));
            assert!(
                reply.status == 201 || victim == Some(Victim::Supervisor),
                "a bystander failed: {reply:?}"
            );
            reply.status == 201
        });
        purge(&session);
        if self.random.bool() {
            thread::scope(|scope| {
                scope.spawn(|| {
                    self.kill(victim.filter(|&victim| victim != Victim::Supervisor), supervisor, 3 * delay)
                });
                self.export_and_import(victim == Some(Victim::Worker));
            });
        }
        let allowed = [next].into_iter().chain((!is_acknowledged).then(|| self.steps.clone()));
        let (resumed, found) = self.resume(&allowed.collect::<Vec<_>>());
        purge(&resumed);
        self.steps = found;
    }

    fn kill(&self, victim: Option<Victim>, supervisor: u32, delay: Duration) {
        thread::sleep(delay);
        let pids = match victim {
            None => return,
            Some(Victim::Gateway) => return self.gateway.lock().unwrap().restart(),
            Some(Victim::Supervisor) => vec![supervisor],
            Some(Victim::Worker) => {
                let mut all = process::descendants(self.gateway.lock().unwrap().pid());
                all.retain(|&pid| process::command_line(pid).contains(&format!("port {}:latest", self.name)));
                all
            }
        };
        pids.iter().for_each(|&pid| _ = process::signal(pid, Signal::KILL));
        await_exit(&pids);
    }

    /// Replaces the image by its own export. Whether or not that succeeds, it must hold the same.
    fn export_and_import(&self, may_fail: bool) {
        let named = |method, route| self.client.request(method, route).query("name", &self.name);
        let exported = answer(|| named("GET", "/images/export"));
        let last = match exported.status {
            200 => answer(|| named("POST", "/images/import").body(exported.bytes.clone())),
            _ => exported,
        };
        assert!(last.status == 201 || may_fail, "a bystander failed: {last:?}");
    }

    fn snapshot(&self, session: &Session) -> Request {
        session.request("POST", "/snapshot").json(&json!({"name": self.name}))
    }

    fn create(&self, fields: &Value) -> Session {
        let created = answer(|| self.client.request("POST", "/session").json(fields));
        self.client.attach(text(&created.expect(201).json()["session_id"]))
    }

    /// A session on the image, and the steps that it holds, which must be one of `allowed`.
    #[track_caller]
    fn resume(&self, allowed: &[String]) -> (Session, String) {
        let session = self.create(&json!({"image": self.name, "overlays": [{"path": "/"}], "pull": "never"}));
        let seen = durable_run(&session, "echo $steps; cat steps").unwrap().stdout;
        let found = allowed.iter().find(|steps| seen == format!("{steps}\n{steps}"));
        (
            session,
            found.unwrap_or_else(|| panic!("{} has {seen:?}, and not one of {allowed:?}", self.name)).clone(),
        )
    }
}
