//! Starting processes, and the directory through which shells are driven.
//!
//! That directory is `/dev/shell`. The session sees it read-only, which still lets it open the FIFOs there, so
//! nothing that a run removes or fills can take it away.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;
use std::sync::Arc;

use isoexec_protocol::{BytePath, Context, Host, Kind, Result};
use rustix::fs::{self, FileType, Mode, OFlags};

use crate::cgroup::Cgroup;
use crate::init::messages::{Call, JobStart, Spawn};
use crate::log::OrLog;
use crate::plan::{Dialect, Environment, ShellPlan};
use crate::rights::Rights;
use crate::sandbox::{Sandbox, Spawned};
use crate::tag::Carrier;
use crate::tree::{self, Attributes};

pub const CONTROL: &str = "/dev/shell";
/// Where a shell stands if its directory is gone. It is empty and read-only, so relative paths can do no harm.
pub const NOWHERE: &str = "/dev/shell/gone";
/// `saving`, and the files that its functions and a run's lines source.
const BASH_LIBRARIES: [(&str, &str); 6] = [
    ("saving", include_str!("saving.bash")),
    ("listing", include_str!("listing.bash")),
    ("locals", include_str!("locals.bash")),
    ("older", include_str!("older.bash")),
    ("trap", include_str!("trap.bash")),
    ("wrap", include_str!("wrap.bash")),
];

pub struct Launcher {
    // Before `cgroup`, which can be removed only once the sandbox has taken its processes with it.
    pub sandbox: Rc<Sandbox>,
    pub plan: Arc<ShellPlan>,
    pub cgroup: Option<Cgroup>,
    host: Rc<Host>,
    control: OwnedFd,
    has_libraries: Cell<bool>,
}

impl Launcher {
    pub fn new(
        host: Rc<Host>,
        sandbox: Rc<Sandbox>,
        plan: Arc<ShellPlan>,
        cgroup: Option<Cgroup>,
    ) -> Result<Self> {
        tree::ensure_dir(&sandbox.dev, "shell", 0o755).cannot("make /dev/shell")?;
        let control = tree::open_dir(&sandbox.dev, "shell").cannot("open /dev/shell")?;
        // A run as another user must neither read the shell's commands and state nor speak for it.
        Attributes::plain(0o700, plan.rights.real_ids())
            .give_at(&control, "", FileType::Directory)
            .cannot("close /dev/shell")?;
        tree::ensure_dir(&control, "gone", 0o755).cannot(format_args!("make {NOWHERE}"))?;
        let launcher = Self { sandbox, plan, cgroup, host, control, has_libraries: Cell::new(false) };
        let prelude = match launcher.plan.dialect {
            Dialect::Bash => include_str!("prelude.bash"),
            Dialect::Posix => include_str!("prelude.sh"),
        };
        let set_tag = format!("ulimit -{}", char::from(Carrier::here().letter));
        launcher.write_library("prelude", &prelude.replace("ulimit -x", &set_tag))?;
        Ok(launcher)
    }

    /// Puts what a new main shell needs to save its state in the control directory, as `saving`.
    pub fn write_saving(&self) -> Result<()> {
        // The last shell may have left something in it.
        self.make_fifo("loop").cannot("make a FIFO")?;
        if !self.has_libraries.get() {
            let libraries = match self.plan.dialect {
                Dialect::Bash => &BASH_LIBRARIES[..],
                Dialect::Posix => &[("saving", include_str!("saving.sh"))],
            };
            libraries.iter().try_for_each(|(name, text)| self.write_library(name, text))?;
            self.has_libraries.set(true);
        }
        Ok(())
    }

    /// Other shells share those files. None is written anew, since the main shell must not find one missing.
    pub fn share_libraries(&self) -> Result<()> {
        if self.has_libraries.get() { Ok(()) } else { self.write_saving() }
    }

    /// A `saving` for a shell beside the main one, as `name`. That reports nothing, and dumps to the FIFO `dump`.
    pub fn write_saving_to(&self, name: &str, dump: &str) -> Result<()> {
        let saving = match self.plan.dialect {
            Dialect::Bash => include_str!("saving.bash"),
            Dialect::Posix => include_str!("saving.sh"),
        };
        let saving = saving.replace("/dev/shell/reports", "/dev/null");
        self.write_library(name, &saving.replace("/dev/shell/dump", &format!("{CONTROL}/{dump}")))
    }

    pub fn write_library(&self, name: &str, text: &str) -> Result<()> {
        // bash is slow to read even comments.
        let code =
            text.lines().map(str::trim_start).filter(|line| !line.is_empty() && !line.starts_with('#'));
        self.write(name, code.collect::<Vec<_>>().join("\n").as_bytes())
    }

    /// Fails if the session has no shell.
    pub fn shell_program(&self) -> Result<&BytePath> {
        let none = || Kind::Invalid.because("code: the image has no shell, neither bash nor sh; use `argv`");
        self.plan.program.as_ref().ok_or_else(none)
    }

    /// How to start the main shell, which reads `script` from the control directory.
    pub fn main_shell(&self, script: &str, tag: u64) -> Result<Spawn> {
        let mut request = self.shell(script, &self.plan.environment, tag)?;
        if self.plan.dialect == Dialect::Bash && self.plan.environment.value("SHELL").is_none() {
            // Without it bash loads libc's user database as it starts. The prelude takes the export back.
            let shell = [b"SHELL=", request.program.as_bytes()].concat();
            request.environment.extend([shell, b"__isoexec_lent=SHELL".to_vec()]);
        }
        Ok(request)
    }

    /// How to start any other shell.
    pub fn shell_job(&self, script: &str, environment: &Environment, tag: u64) -> Result<Spawn> {
        let job = JobStart { directory: "/".into(), enters_as_root: false, has_terminal: false };
        Ok(Spawn { job: Some(job), ..self.shell(script, environment, tag)? })
    }

    fn shell(&self, script: &str, environment: &Environment, tag: u64) -> Result<Spawn> {
        let program = self.shell_program()?;
        // By its whole path, or bash would look for itself along `PATH`.
        let mut arguments = vec![program.to_string_lossy().into_owned()];
        if self.plan.dialect == Dialect::Bash {
            arguments.extend(["--noprofile".into(), "--norc".into()]);
        }
        arguments.push(format!("{CONTROL}/{script}"));
        Ok(self.request(program.clone(), arguments, environment, tag))
    }

    /// How to start `program` with the session's rights and limits.
    pub fn request(
        &self,
        program: BytePath,
        arguments: Vec<String>,
        environment: &Environment,
        tag: u64,
    ) -> Spawn {
        let pair = |(name, value): (&OsString, &OsString)| [name.as_bytes(), b"=", value.as_bytes()].concat();
        Spawn {
            program,
            arguments,
            environment: environment.iter().map(pair).collect(),
            rights: self.plan.rights.clone(),
            seccomp: self.host.seccomp.clone(),
            open_files: self.host.open_files,
            tag,
            in_cgroup: self.cgroup.is_some(),
            job: None,
        }
    }

    /// Starts a process. A job has its standard streams in `stdio`.
    pub async fn spawn(&self, request: Spawn, stdio: &[BorrowedFd<'_>]) -> Result<Spawned> {
        let fds: Vec<_> = self.cgroup.iter().map(AsFd::as_fd).chain(stdio.iter().copied()).collect();
        self.sandbox.spawn(request, &fds).await
    }

    /// Puts a new file in the control directory. Whoever has the old one open keeps it.
    pub fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        self.remove(name);
        tree::create_file(&self.control, name, 0o644)
            .and_then(|mut file| file.write_all(content))
            .cannot(format_args!("write {CONTROL}/{name}"))
    }

    /// Puts a file where only `reader`, who may be shut out of the control directory, can read it. Returns its path.
    pub fn write_for(&self, reader: &Rights, name: &str, content: &[u8]) -> Result<String> {
        let path = format!("/dev/.{name}");
        let write = || {
            let mut file = tree::create_file(&self.sandbox.dev, format!(".{name}"), 0o600)?;
            file.write_all(content)?;
            Attributes::plain(0o600, reader.real_ids()).give(&file)
        };
        write().cannot(format_args!("write {path}")).map(|()| path)
    }

    /// Removes what [`Launcher::write_for`] wrote, if it did.
    pub fn remove_written_for(&self, name: &str) {
        tree::remove_all(&self.sandbox.dev, format!(".{name}")).or_log(format_args!("remove /dev/.{name}"));
    }

    /// Kills one shell, and nothing that it started.
    pub async fn kill(&self, shell: u32) {
        // No process has the highest tag.
        let alone = Call::Signal { shell, tags: u64::MAX..=u64::MAX, signal: libc::SIGKILL };
        self.sandbox.call_unless_lost(alone).await.or_log("kill a shell");
    }

    pub fn remove(&self, name: &str) {
        tree::remove_all(&self.control, name).or_log(format_args!("remove {CONTROL}/{name}"));
    }

    /// Makes a new FIFO and opens it without blocking.
    pub fn open_fifo(&self, name: &str, access: OFlags) -> io::Result<OwnedFd> {
        self.make_fifo(name)?;
        tree::open(&self.control, name, access | OFlags::NONBLOCK)
    }

    /// Open to every uid, since a run may change its own and then reopen `/dev/stdout`.
    fn make_fifo(&self, name: &str) -> io::Result<()> {
        self.remove(name);
        let mode = Mode::from_raw_mode(if name == "commands" { 0o644 } else { 0o666 });
        Ok(fs::mknodat(&self.control, name, FileType::Fifo, mode, 0)?)
    }

    /// How often the session has run out of memory.
    pub fn oom_kills(&self) -> u64 {
        self.cgroup.as_ref().map_or(0, Cgroup::shortages)
    }
}
