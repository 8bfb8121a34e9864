//! Real tools and a whole task, on a Debian image and in a plain chroot of the same files.

use std::path::PathBuf;
use std::process::Command;

use isoexec_integration::{Value, host, json};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::client::{Connection, Result};
use crate::report::{in_turns, time};
use crate::{Bench, Target, baselines, images};

const INSTALL: &str =
    "pip install -q --no-index --find-links /wheels --root-user-action ignore --target /project/site rich";
const TEST: &str = "python3 -m pytest -q toolz/tests/test_*toolz.py";
/// What an agent might do to find and mend something, five times over.
const STEPS: [&str; 10] = [
    "ls -la . toolz",
    "git log --oneline | head",
    "grep -rn 'def partition' --include='*.py' toolz",
    "find toolz -name '*.py' | xargs wc -l | sort -n | tail",
    "sed -n 1,120p toolz/itertoolz.py",
    "cat toolz/dicttoolz.py",
    "echo '# A note.' >>toolz/itertoolz.py",
    "python3 -B -c 'import toolz; print(list(toolz.partition(2, range(9))))'",
    "git status --short",
    "git diff",
];

/// `make bench` makes it.
fn archive() -> PathBuf {
    host::checkout().join("target/task.tar")
}

/// Gives `target` the image, and returns the body that asks for a session on it.
pub fn import(target: &Target) -> Result<Value> {
    images::import(target, "task", &archive())?;
    Ok(json!({"image": "task", "cwd": "/project"}))
}

/// The image's files in a directory.
pub struct Chroot(pub PathBuf);

impl Chroot {
    pub fn new(bench: &Bench) -> Result<Self> {
        let root = bench.directory("chroot")?;
        baselines::shell(&root, &format!("tar -xf {:?} && cp -a project pristine && sync", archive()))?;
        Ok(Self(root))
    }

    /// Undoes what commands have done. That is never timed.
    fn reset(&self) -> Result<()> {
        baselines::shell(&self.0, "rm -r project && cp -a pristine project && sync")
    }

    /// A thread enters the root first, so that only bash is timed and no program that would take it there.
    fn time(&self, code: &str) -> Result<f64> {
        let mut bash = Command::new("/bin/bash");
        bash.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("HOME", "/root");
        bash.args(["-c", code]).current_dir("/project");
        let inside = || {
            // SAFETY: the thread goes on sharing its descriptors.
            unsafe { unshare_unsafe(UnshareFlags::FS) }?;
            std::os::unix::fs::chroot(&self.0)?;
            baselines::timed(&mut bash)
        };
        std::thread::scope(|scope| scope.spawn(inside).join()).map_err(|_| "the chroot's thread panicked")?
    }
}

pub fn tools(bench: &mut Bench) -> Result<()> {
    let (target, chroot) = (bench.target(&[])?, Chroot::new(bench)?);
    let (body, mut connection) = (import(&target)?, target.connect()?);
    for (name, code, turns) in
        [("`pip install`", INSTALL, 5), ("`git status`", "git status", 11), ("A test suite", TEST, 7)]
    {
        let ours = || {
            let session = connection.create(body.clone())?;
            baselines::shell(&chroot.0, "sync")?;
            let took = time(|| connection.run(&session, code))?;
            connection.delete(&session).map(|()| took)
        };
        let (ours, plain) = in_turns(turns, ours, || chroot.reset().and_then(|()| chroot.time(code)))?;
        bench
            .report
            .timed(format!("{name}, in a new session"), &ours)
            .against("a chroot", plain)
            .at_most(1.1);
    }
    Ok(())
}

fn steps() -> impl Iterator<Item = &'static str> {
    STEPS.into_iter().cycle().take(50)
}

fn solve_and_grade(connection: &mut Connection, body: &Value) -> Result<()> {
    let agent = connection.create(body.clone())?;
    steps().try_for_each(|step| connection.run(&agent, step))?;
    let patch = connection.text("GET", &format!("{agent}/diff?format=patch&path=/project"), None)?;
    connection.delete(&agent)?;
    let grader = connection.create(body.clone())?;
    connection.run_with(&grader, json!({"code": format!("git apply && {TEST}"), "stdin": patch}))?;
    connection.delete(&grader)
}

pub fn whole(bench: &mut Bench) -> Result<()> {
    let (target, chroot) = (bench.target(&[])?, Chroot::new(bench)?);
    let (body, mut connection) = (import(&target)?, target.connect()?);
    let plain = || {
        chroot.reset()?;
        let solving: f64 =
            steps().chain(["git diff >/patch"]).map(|step| chroot.time(step)).sum::<Result<_>>()?;
        chroot.reset()?;
        Ok(solving + chroot.time(&format!("git apply /patch && {TEST}"))?)
    };
    let (ours, plain) = in_turns(7, || time(|| solve_and_grade(&mut connection, &body)), plain)?;
    bench.report.timed("A whole task: create, 50 commands, patch, grade", &ours).against("a chroot", plain);
    Ok(())
}
