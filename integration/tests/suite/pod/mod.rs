//! No session takes the Pod down through memory or PIDs, with the cgroup as Kubernetes gives it.

mod container;

use isoexec_integration::{Gateway, Session, eventually, host, json, text};

pub use self::container::{Bystander, Container};
use crate::crashes::crash_inner_gateway;
use crate::fixtures::{read, without_spares};

pub const ONE_PROCESS: &str = "dd if=/dev/zero of=/dev/null bs=400M count=1";
/// Each is smaller than a bystander's job. The first to be killed ends the run.
pub const MANY_PROCESSES: &str =
    "bash -c 'trap \"kill \\$(jobs -p) 2>/dev/null\" EXIT; mkfifo /dev/shm/stuck; exec 3<>/dev/shm/stuck
    rm /dev/shm/stuck; for _ in {1..20}; do dd if=/dev/zero bs=16M count=1 >&3 & done; wait -n'";
pub const FILL_SHM: &str = "dd if=/dev/zero of=/dev/shm/fill bs=1M";
const UNDER_A_SHELL: [&str; 4] = ["bash", "-c", "\"$@\"; exit", "bash"];

#[track_caller]
pub fn assert_runs_out(session: &Session, code: &str) {
    let run = session.run(code);
    assert_eq!(run.ending().1, "out_of_memory", "{code}: {}", String::from_utf8_lossy(&run.bytes("stderr")));
}

#[test]
#[ignore = "makes cgroups, so only `make test-vm` runs it"]
fn a_hog_ends_alone_with_the_gateway_as_pid_1() {
    let container = Container::start(Gateway::builder().args(["--spares", "1"]), &[]);
    let gateway = &container.gateway;
    let (bystander, hog) = (Bystander::new(gateway, 48), gateway.session());
    hog.sh("KEPT=yes");
    // The last hog finds the files still there.
    for code in [ONE_PROCESS, MANY_PROCESSES, FILL_SHM, ONE_PROCESS] {
        assert_runs_out(&hog, code);
        bystander.assert_unharmed(code);
    }
    assert_eq!(hog.run("false").ending(), (1, "exited"));
    assert_eq!(hog.sh("rm /dev/shm/fill; echo $KEPT"), "yes\n");

    // The reason stands though a neighbour makes room before the run ends.
    bystander.session.sh("head -c 30M /dev/zero >/dev/shm/large");
    let until_room = "until [ $(stat -fc %f /dev/shm) -gt 0 ]; do sleep 0.1; done";
    let mut filling = hog.stream(json!({"code": format!("{FILL_SHM}; echo full; {until_room}; false")}));
    filling.until_output("full");
    bystander.session.sh("rm /dev/shm/large");
    assert_eq!(filling.finish().ending(), (1, "out_of_memory"));
    hog.sh("rm /dev/shm/fill");

    hog.sh("dd if=/dev/zero of=cached bs=1M count=300 && rm cached");

    let mut bomb = hog.stream(json!({"code": "bomb() { bomb | bomb; }; bomb; while :; do sleep 1; done"}));
    bomb.until(|event| event.kind == "stderr" && text(&event.data["text"]).contains("fork"));
    bystander.session.upload("file", "a supervisor can start a thread").expect(200);
    bystander.assert_unharmed("a fork bomb");
    hog.end();

    crash_inner_gateway(gateway);
    let limited = gateway.session_with(json!({"limits": {"memory_bytes": 32 << 20}}));
    assert_runs_out(&limited, "dd if=/dev/zero of=/dev/null bs=64M count=1");
    assert_runs_out(&limited, FILL_SHM);
    assert_eq!(limited.sh("rm /dev/shm/fill; grep cgroup2 /proc/mounts | cut -d' ' -f4 | cut -c-2"), "ro\n");
    assert_eq!(limited.sh("ls -l /proc/$$/fd | grep -c isoexec-session; :"), "0\n");
    bystander.assert_unharmed("a session's own limit");
    container.assert_never_ran_out();
    eventually("the cgroup of the ended session is gone", || {
        !container.cgroup.join(format!("isoexec-sessions/isoexec-session-{}", hog.id)).exists()
    });
}

#[test]
#[ignore = "makes cgroups, so only `make test-vm` runs it"]
fn two_gateways_and_the_command_line_share_one_bound() {
    let container = Container::start(without_spares(), &UNDER_A_SHELL);
    let bystander = Bystander::new(&container.gateway, 48);
    let second = without_spares().prefix(container.exec()).start();

    // With this one there is less memory left than files may otherwise have.
    let large = Bystander::new(&second, 90);
    let hog = second.session_with(json!({"workspace": {"persist": false}}));
    assert_runs_out(&hog, "dd if=/dev/zero of=fill bs=1M");
    let uploader = second.session_with(json!({"workspace": {"persist": false}}));
    let refusal = (0..20)
        .map(|n| uploader.upload(&format!("part-{n}"), vec![0; 8 << 20]))
        .find(|reply| reply.status != 200);
    assert!(refusal.expect("an upload is refused").text().contains("No space"));
    bystander.assert_unharmed("files in memory");
    large.assert_unharmed("files in memory");
    [hog, uploader, large.session].iter().for_each(Session::end);

    let doctor = host::output(container.cli().arg("doctor"));
    assert!(doctor.lines().any(|line| line.split_whitespace().eq(["limits", "ok"])), "{doctor}");
    let mut run = container.cli();
    run.args(["run", "--workspace"]).arg(container.gateway.workspace()).args(["--", ONE_PROCESS]);
    assert_eq!(run.output().unwrap().status.code(), Some(137));
    let fork = host::output(container.cli().args(["fork", &bystander.session.id]));
    let fork = container.gateway.attach(fork.trim());
    assert_eq!(
        fork.sh("cat /proc/self/cgroup"),
        format!("0::/isoexec-sessions/isoexec-session-{}\n", fork.id)
    );

    // No kill frees a System V segment, so the session has to go.
    let segments = "for (1..40) { $id = shmget(0, 8 << 20, 0600); shmwrite($id, 'x', 0, 8 << 20) or die $! }";
    assert_runs_out(&fork, &format!("perl <<'END'\n{segments}\nEND"));
    let hog = container.gateway.session();
    hog.sh("dd if=/dev/zero of=/dev/null bs=100M count=1");
    eventually("the session that held them is gone", || fork.get("").status == 404);
    bystander.assert_unharmed("shared memory");
    container.assert_never_ran_out();
}

#[test]
#[ignore = "needs the cgroup controllers of `make test-vm`"]
fn the_machines_own_cgroup_is_left_alone_and_the_gateway_says_so() {
    assert_eq!(read("/proc/self/cgroup"), "0::/\n");
    let gateway = without_spares().start();
    assert_eq!(gateway.session().sh("cat /proc/self/cgroup"), "0::/\n");
    assert!(!host::entries("/sys/fs/cgroup").iter().any(|name| name.starts_with("isoexec")));
    let warning = "one session can use up the memory and PIDs of all";
    assert!(text(&gateway.capabilities()["unavailable"]["limits"]).contains(warning));
    eventually("the log says so", || gateway.log().contains(warning));
}
