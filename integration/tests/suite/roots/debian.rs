//! A real task on a real Debian, from the registry to the rollouts. `make test-debian` gathers what it needs.

use std::{fs, thread};

use isoexec_integration::{DebianTask, Gateway, Image, Registry, Session, host, json};

use crate::trees::Calls;

const ROLLOUTS: usize = 8;

const INSTALL: &str = r#"set -e
    rm -f /etc/apt/sources.list /etc/apt/sources.list.d/*
    echo 'deb [trusted=yes] copy:/packages ./' > /etc/apt/sources.list
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends nginx-light postgresql python3-pytest sudo curl
    useradd --create-home --groups sudo dev
    echo 'dev ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/dev
    chown -R dev: /project
    set +e"#;
const START: &str = "service postgresql start && service nginx start";
const ASK: &str = "curl -s localhost | grep -c '<title>Welcome to nginx'; su postgres -c \"cd; psql -Atc 'select * from marks'\"";

fn owners_of(session: &Session, program: &str) -> String {
    session.sh(&format!("grep -lx {program} /proc/[0-9]*/comm | xargs dirname | xargs stat -c %U | sort -u"))
}

#[test]
#[ignore = "needs a Debian root, so only `make test-debian` runs it"]
fn a_task_is_pulled_prepared_and_rolled_out() {
    let gathered = host::checkout().join("target/debian");
    let image = Image::default()
        .tar(fs::read(gathered.join("root.tar")).unwrap())
        .layer("mkdir -p usr/share etc/dpkg/dpkg.cfg.d; touch usr/share/.wh.doc; echo force-unsafe-io > etc/dpkg/dpkg.cfg.d/speed")
        .layer(&format!("mkdir project; tar -xf {:?} -C project --strip-components=1", gathered.join("project.tar.gz")))
        .config(json!({"WorkingDir": "/project", "Env": ["DEBIAN_FRONTEND=noninteractive", "LANG=C.UTF-8"]}));
    let registry = Registry::start();
    let name = registry.push("tasks/debian:12", &image);

    let gateway = Gateway::builder().arg("--isolation-allowed-writable").arg(&gathered).start();
    let packages = json!({"source": gathered.join("packages"), "dest": "/packages", "readonly": true});
    let session = gateway.create(json!({"image": name, "binds": [packages], "share_net": false}));
    assert_eq!(session.sh("ls /usr/share/doc 2>/dev/null; pwd"), "/project\n");
    session.sh(INSTALL);
    session.sh(START);
    session.sh("su postgres -c \"cd; psql -c 'create table marks as select 42'\"");
    assert_eq!(session.sh(ASK), "1\n42\n");
    assert_eq!(owners_of(&session, "postgres"), "postgres\n");
    assert!(owners_of(&session, "nginx").contains("root"));
    assert!(
        session.sh("grep -h ^Uid: /proc/[0-9]*/status").contains("\t33\t"),
        "nginx's workers are www-data's"
    );

    let checkpoint = session.checkpoint();
    assert_eq!(session.sh(ASK), "1\n42\n");
    let forks = session.forks(json!({"checkpoint_id": checkpoint, "count": ROLLOUTS}));
    thread::scope(|scope| {
        for (number, fork) in forks.iter().enumerate() {
            scope.spawn(move || {
                let as_dev = |code: &str| fork.run_with(json!({"code": code, "user": "dev"}));
                assert_eq!(as_dev("id -un; echo $HOME; sudo id -un").success(), "dev\n/home/dev\nroot\n");
                let is_broken = number % 2 == 1;
                if is_broken {
                    as_dev("echo 'def first(seq): return None' >> toolz/itertoolz.py").success();
                }
                let tests = as_dev("python3 -m pytest -q toolz/tests/test_*toolz.py");
                assert!(tests.stdout.contains(" passed"), "{tests:?}");
                assert_eq!(tests.exit_code, i64::from(is_broken), "{tests:?}");
            });
        }
    });
    // The database was saved while it ran, and recovers as after a power cut.
    forks[0].sh(START);
    assert_eq!(forks[0].sh(ASK), "1\n42\n");
    assert_eq!(session.sh("grep -c 'def first(seq): return None' toolz/itertoolz.py; :"), "0\n");
}

#[test]
#[ignore = "needs a Debian root, so only `make test-debian` runs it"]
fn a_task_is_built_saved_moved_and_graded_by_its_patch() {
    let first = Gateway::start();
    first.import("base", DebianTask::base().archive());
    let build = first.request("POST", "/images/build?name=task").body(DebianTask::context());
    let last = build.events().last().unwrap();
    assert_eq!(last.kind, "complete", "{last:?}");
    let session = first.create(json!({"image": "task"}));
    assert_eq!(session.sh("id -un; pwd; echo $LANG $DEBIAN_FRONTEND"), "dev\n/app\nC.UTF-8\n");
    session.sh("echo __pycache__ > .gitignore; echo 'def first(seq): return None' >> toolz/itertoolz.py");
    session.sh("check() { python3 -m pytest -q -p no:cacheprovider toolz/tests/test_itertoolz.py; }");
    session.post("/snapshot", json!({"name": "prepared"})).expect(201);

    let second = Gateway::start();
    second.import("prepared", first.export("prepared"));
    drop(first);
    let resumed = second.create(json!({"image": "prepared"}));
    let attempt = resumed.fork();
    assert_eq!(attempt.run("check").exit_code, 1);
    attempt.sh("sed -i '$d' toolz/itertoolz.py; check");
    let patch = attempt.get("/diff?since=fork&format=patch&path=/app").expect(200).text();
    let changed: Vec<_> = patch.lines().filter(|line| line.starts_with(['+', '-'])).collect();
    assert_eq!(
        changed,
        ["--- a/toolz/itertoolz.py", "+++ b/toolz/itertoolz.py", "-def first(seq): return None"]
    );
}
