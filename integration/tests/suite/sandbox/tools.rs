//! Ordinary tools, with no network, as root and as a uid with no passwd entry.

use std::path::PathBuf;

use isoexec_integration::{Gateway, Session, Value, git_repository, host, json, merged, write_file};

use crate::fixtures::{STRANGER, owned_by};

/// A session over the fixture repository and some more files.
struct Task {
    session: Session,
    gateway: Gateway,
}

/// The Rust toolchain, which may lie in a home that other uids cannot enter, and so is bound at `/opt/rust`.
fn sysroot() -> PathBuf {
    host::sh(host::checkout(), "rustc --print sysroot").trim().into()
}

impl Task {
    fn new(uid: u32, files: &[(&str, &str)]) -> Self {
        Self::with(Gateway::builder(), uid, files, json!({}))
    }

    fn with(
        builder: isoexec_integration::GatewayBuilder,
        uid: u32,
        files: &[(&str, &str)],
        fields: Value,
    ) -> Self {
        let gateway = builder.env("PATH", "/opt/rust/bin:/usr/bin:/bin").args(["--spares", "0"]).start();
        let workspace = gateway.workspace();
        files.iter().for_each(|(name, content)| write_file(workspace.join(name), content));
        git_repository(&workspace);
        let session = gateway.session_over(&workspace, merged(owned_by(uid, &workspace), fields));
        Self { session, gateway }
    }

    #[track_caller]
    fn sh(&self, code: &str) -> String {
        self.session.sh(&format!("set -euo pipefail\n{code}"))
    }

    /// Asserts that the diff holds changes to these top-level names and nothing else.
    #[track_caller]
    fn assert_changed(&self, expected: &[&str]) {
        write_file(self.gateway.root().join("diff.tar.gz"), self.session.get("/diff").expect(200).bytes);
        let listing = host::sh(self.gateway.root(), "tar -tf diff.tar.gz | cut -d/ -f1 | LC_ALL=C sort -u");
        assert_eq!(listing.lines().collect::<Vec<_>>(), expected);
    }
}

macro_rules! for_each_uid {
    ($($task:ident),*) => {
        mod as_root {
            $(#[test] fn $task() { super::$task(0) })*
        }
        mod as_a_stranger {
            $(#[test] fn $task() { super::$task(super::STRANGER) })*
        }
    };
}

for_each_uid!(
    git,
    python,
    node,
    cargo,
    make_with_a_sanitizer,
    debuggers,
    tar,
    loopback_server,
    pty,
    standard_streams
);

fn git(uid: u32) {
    let task = Task::new(uid, &[]);
    assert_eq!(task.sh("git status --short"), "");
    task.sh("git config --global user.name test; git mv docs manual; git commit -qm Rename; git clone -q . /tmp/clone");
    assert_eq!(
        task.sh("git -C /tmp/clone fsck; git -C /tmp/clone ls-files manual; git status --short"),
        "manual/guide.md\n"
    );
    task.assert_changed(&[".git", ".wh.docs", "manual"]);
}

fn python(uid: u32) {
    let wheel = [
        ("wheel/greeting.py", "TEXT = 'hello'\n"),
        ("wheel/greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n"),
        (
            "wheel/greeting-1.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        ),
        ("wheel/greeting-1.dist-info/RECORD", ""),
    ];
    let task = Task::new(uid, &wheel);
    // The system's pip and pytest serve the venv, which saves unpacking another copy.
    task.sh("(cd wheel; python3 -m zipfile -c /tmp/greeting-1-py3-none-any.whl *)
        python3 -m venv --system-site-packages --without-pip .venv; . .venv/bin/activate");
    task.sh("python -m pip --isolated --disable-pip-version-check install -q --no-index /tmp/*.whl");
    assert_eq!(
        task.sh("python -c 'import greeting; print(greeting.TEXT)'; ls .venv/lib/*/*/greeting.py | wc -l"),
        "hello\n1\n"
    );
    assert!(task.sh("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -B -m pytest -q").contains("1 passed"));
    let pool = "import getpass, multiprocessing; getpass.getuser(); print(multiprocessing.Pool(2).map(abs, [-1, -2]))";
    assert_eq!(task.sh(&format!("python -c '{pool}'")), "[1, 2]\n");
    task.assert_changed(&[".pytest_cache", ".venv"]);
}

fn node(uid: u32) {
    let files = [
        ("package.json", r#"{"name": "app", "scripts": {"test": "node -p \"require('greeting')\""}}"#),
        ("package/package.json", r#"{"name": "greeting", "version": "1.0.0"}"#),
        ("package/index.js", "module.exports = `hello ${require('os').userInfo().uid}`;"),
    ];
    let task = Task::new(uid, &files);
    task.sh(
        "export npm_config_offline=true npm_config_update_notifier=false npm_config_cache=~/.npm-of-this-test
        tar czf /tmp/greeting.tgz package; npm install --no-audit --no-fund /tmp/greeting.tgz",
    );
    assert_eq!(
        task.sh("npm test --silent; ls -d ~/.npm-of-this-test/_cacache | wc -l"),
        format!("hello {uid}\n1\n")
    );
    task.assert_changed(&["node_modules", "package-lock.json", "package.json"]);
}

fn cargo(uid: u32) {
    let files = [
        ("Cargo.toml", "[package]\nname = 'hello'\nversion = '1.0.0'\nedition = '2021'\n"),
        ("src/main.rs", "fn main() { std::thread::spawn(|| println!(\"hello\")).join().unwrap() }"),
    ];
    let sysroot = sysroot();
    let builder = Gateway::builder().arg("--isolation-allowed-writable").arg(&sysroot);
    let task = Task::with(
        builder,
        uid,
        &files,
        json!({"binds": [{"source": sysroot, "dest": "/opt/rust", "readonly": true}]}),
    );
    assert_eq!(task.sh("cargo build -q --offline; target/debug/hello"), "hello\n");
    task.assert_changed(&["Cargo.lock", "target"]);
}

fn make_with_a_sanitizer(uid: u32) {
    let program = "#include <stdlib.h>
        int main(int count, char **words) {
            char *volatile bytes = malloc(1);
            if (count == 2) bytes[1] = 0;
            if (count != 3) free(bytes);
            bytes = 0;
        }";
    let task = Task::new(
        uid,
        &[("check.c", program), ("Makefile", "CFLAGS = -fsanitize=address\ncheck: check.c\n")],
    );
    // Older runtimes crash at random where the kernel randomises addresses widely.
    task.sh("make -j2; check() { setarch -R ./check \"$@\"; }; check");
    crate::fixtures::assert_fails(&task.session, "check overflow", "heap-buffer-overflow");
    // The leak checker traces its own process.
    crate::fixtures::assert_fails(
        &task.session,
        "LSAN_OPTIONS=use_stacks=0:use_registers=0 check and leak",
        "detected memory leaks",
    );
    task.assert_changed(&["check"]);
}

fn debuggers(uid: u32) {
    let task = Task::new(
        uid,
        &[("answer.c", "int half(int n) { return n / 2; }\nint main(void) { return half(84) != 42; }\n")],
    );
    task.sh("gcc -g -o /tmp/answer answer.c");
    let gdb = task.session.run("gdb -nx -batch -iex 'set debuginfod enabled off' -ex 'break half' -ex run -ex 'print n' -ex continue /tmp/answer");
    assert!(
        gdb.stdout.contains("$1 = 84")
            && gdb.stdout.contains("exited normally")
            && !gdb.stderr.contains("Error"),
        "{gdb:?}"
    );
    assert!(
        task.sh("strace -f -e trace=openat sh -c 'cat README.md' 2>&1")
            .contains("\"README.md\", O_RDONLY) = 3")
    );
    task.assert_changed(&[]);
}

fn tar(uid: u32) {
    let task = Task::new(uid, &[]);
    task.sh("mkdir -p /tmp/tree/bin; cd /tmp; echo text > tree/bin/tool; chmod 750 tree/bin/tool; ln tree/bin/tool tree/hard
        ln -s bin/tool tree/soft; mkfifo tree/pipe; tar --owner 1234 --group 1234 --mtime @86400 -czf tree.tgz tree; cd -");
    let owner = if uid == 0 { 1234 } else { uid };
    let unpacked =
        task.sh("tar xf /tmp/tree.tgz; stat -c '%u %a %h %Y' tree/hard; cat tree/soft; test -p tree/pipe");
    assert_eq!(unpacked, format!("{owner} 750 2 86400\ntext\n"));
    task.assert_changed(&["tree"]);
}

fn loopback_server(uid: u32) {
    let task = Task::new(uid, &[]);
    let fields = json!({"uid": uid, "share_net": false});
    let private = task.gateway.session_over(&task.session.workspace(), fields);
    for session in [&task.session, &private] {
        session.sh("python3 -u -m http.server --bind 127.0.0.1 0 > /tmp/banner &");
        session.sh("until port=$(grep -Po 'port \\K[0-9]+' /tmp/banner); do sleep 0.01; done");
        assert_eq!(session.sh("curl -sS --noproxy '*' http://localhost:$port/README.md"), "# Calculator\n");
    }
    task.assert_changed(&[]);
}

fn pty(uid: u32) {
    let task = Task::new(uid, &[]);
    let code = "python3 -c 'import pty; pty.spawn([\"sh\", \"-c\", \"tty; stat -c %u $(tty); echo typed > /dev/tty\"])'";
    assert_eq!(task.sh(code), format!("/dev/pts/0\r\n{uid}\r\ntyped\r\n"));
    task.assert_changed(&[]);
}

fn standard_streams(uid: u32) {
    let task = Task::new(uid, &[]);
    let code = "echo one > /dev/stdout; echo two | tee /dev/stderr; cat /dev/stdin <(echo three); head -c 4 /dev/urandom | wc -c";
    let run = task.session.run_with(json!({"code": code, "stdin": "input\n"}));
    assert_eq!((&*run.stdout, &*run.stderr), ("one\ntwo\ninput\nthree\n4\n", "two\n"));
    task.assert_changed(&[]);
}
