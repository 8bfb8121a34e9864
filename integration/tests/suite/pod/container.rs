//! A container of 300 MiB and 200 PIDs, as kubelet and runc make it, and sessions that must not notice a hog.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use isoexec_integration::{Gateway, GatewayBuilder, Session, host, json, new_id, process};

use crate::crashes::on_fixed_port;
use crate::fixtures::read;

pub struct Container {
    pub gateway: Gateway,
    pub cgroup: PathBuf,
}

fn runtime(step: &str, cgroup: &Path) -> Vec<OsString> {
    let script = host::checkout().join("integration/hosts/container.sh");
    vec!["env".into(), "ISOEXEC_TEST_HOST=vm".into(), script.into(), step.into(), cgroup.into()]
}

impl Container {
    /// `first` is the container's PID 1, which starts the gateway. With no words the gateway is PID 1.
    pub fn start(builder: GatewayBuilder, first: &[&str]) -> Self {
        assert!(host::is_vm(), "a real machine's cgroups are not ours to change");
        let cgroup = Path::new("/sys/fs/cgroup").join(new_id());
        let gateway = on_fixed_port(builder).prefix(runtime("run", &cgroup)).prefix(first).start();
        let capabilities = gateway.capabilities();
        assert_eq!(capabilities["limits_supported"], true, "{capabilities}");
        Self { gateway, cgroup }
    }

    /// The words that run a command in the container, as `kubectl exec` does.
    pub fn exec(&self) -> Vec<OsString> {
        let first = process::descendants(self.gateway.pid())[0];
        [runtime("exec", &self.cgroup), vec![first.to_string().into()]].concat()
    }

    /// The executable, run that way with the gateway's directories.
    pub fn cli(&self) -> Command {
        let (words, plain) = (self.exec(), self.gateway.command());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).arg(plain.get_program());
        command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command
    }

    /// Only the sessions' own bounds were ever met, and nothing of the daemon was killed.
    #[track_caller]
    pub fn assert_never_ran_out(&self) {
        for (file, line) in [("memory.events.local", "oom 0"), ("isoexec-daemon/memory.events", "oom_kill 0")]
        {
            let events = read(self.cgroup.join(file));
            assert!(events.lines().any(|event| event == line), "{file}: {events}");
        }
        assert_eq!(read(self.cgroup.join("memory.max")), format!("{}\n", 300 << 20));
    }
}

/// A session with a shell, a job and a file. The job is larger than any process of a hog that has many or writes files.
pub struct Bystander {
    pub session: Session,
    job: String,
}

impl Bystander {
    pub fn new(gateway: &Gateway, mebibytes: u32) -> Self {
        let session = gateway.session();
        let hold =
            format!("dd if=/dev/zero bs={mebibytes}M count=1 | {{ head -c1 >/dev/shm/held; sleep 9999; }}");
        let job = session.background(json!({"code": format!("{hold} & wait -n $(jobs -p)")}));
        // Only this very shell has a job, so a replaced one shows.
        session.sh("sleep 9999 & until [ -s /dev/shm/held ]; do sleep 0.1; done");
        Self { session, job }
    }

    #[track_caller]
    pub fn assert_unharmed(&self, after: &str) {
        let code = "jobs -r | wc -l; grep -lx dd /proc/[0-9]*/comm 2>/dev/null | wc -l
            head -c 2M /dev/zero >/dev/shm/new && wc -c </dev/shm/new; rm /dev/shm/new; false";
        let run = self.session.run(code);
        assert_eq!(run.ending(), (1, "exited"), "after {after}");
        assert_eq!(
            String::from_utf8_lossy(&run.bytes("stdout")).split_whitespace().collect::<Vec<_>>(),
            ["1", "1", "2097152"],
            "after {after}"
        );
        assert_eq!(self.session.run_status(&self.job)["running"], true, "after {after}");
    }
}
