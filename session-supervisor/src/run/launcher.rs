//! Starting shells, and the directory through which they are driven.
//!
//! That directory is `/dev/shell`. The session sees it read-only, which still lets it open the FIFOs there, so
//! nothing that a run removes or fills can take it away.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;

use isoexec_protocol::{Context, Host, Kind, Result};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};

use super::script::Dialect;
use crate::cgroup::Cgroup;
use crate::init::messages::Spawn;
use crate::rights::Rights;
use crate::sandbox::{Sandbox, Spawned};
use crate::tree;
use crate::view::account::Account;

pub const CONTROL: &str = "/dev/shell";

pub struct Launcher {
    pub sandbox: Rc<Sandbox>,
    pub dialect: Dialect,
    pub environment: BTreeMap<OsString, OsString>,
    pub rights: Rights,
    pub cgroup: Option<Cgroup>,
    host: Rc<Host>,
    program: PathBuf,
    control: OwnedFd,
}

impl Launcher {
    pub fn new(
        host: Rc<Host>,
        sandbox: Rc<Sandbox>,
        account: Account,
        cgroup: Option<Cgroup>,
    ) -> Result<Self> {
        let Account { rights, environment, .. } = account;
        let (program, dialect) = find_shell(&environment)?;
        tree::ensure_dir(&sandbox.dev, "shell", 0o755).cannot("make /dev/shell")?;
        let control = tree::open_dir(&sandbox.dev, "shell").cannot("open /dev/shell")?;
        let launcher = Self { sandbox, dialect, environment, rights, cgroup, host, program, control };
        launcher.write_library("prelude", include_str!("prelude.bash"), include_str!("prelude.sh"))?;
        Ok(launcher)
    }

    /// Puts what a shell needs to save its state in the control directory, as `saving`.
    pub fn write_saving(&self) -> Result<()> {
        self.make_fifo("loop").cannot("make a FIFO")?;
        self.write_library("saving", include_str!("saving.bash"), include_str!("saving.sh"))
    }

    fn write_library(&self, name: &str, for_bash: &str, for_sh: &str) -> Result<()> {
        let text = if self.dialect == Dialect::Bash { for_bash } else { for_sh };
        // bash is slow to read even comments.
        let code =
            text.lines().map(str::trim_start).filter(|line| !line.is_empty() && !line.starts_with('#'));
        self.write(name, code.collect::<Vec<_>>().join("\n").as_bytes())
    }

    /// Starts a shell that reads `script` from the control directory. A job has its input and output in `stdio`.
    pub async fn spawn(&self, script: &str, tag: u64, stdio: &[BorrowedFd<'_>]) -> Result<Spawned> {
        // By its whole path, or bash would look for itself along `PATH`.
        let mut arguments = vec![self.program.to_string_lossy().into_owned()];
        if self.dialect == Dialect::Bash {
            arguments.extend(["--noprofile".into(), "--norc".into()]);
        }
        arguments.push(format!("{CONTROL}/{script}"));
        let pair = |(name, value): (&OsString, &OsString)| [name.as_bytes(), b"=", value.as_bytes()].concat();
        let mut environment: Vec<_> = self.environment.iter().map(pair).collect();
        if self.dialect == Dialect::Bash
            && stdio.is_empty()
            && !self.environment.contains_key(OsStr::new("SHELL"))
        {
            // Without it bash loads libc's user database as it starts. The prelude takes the export back.
            environment.extend([
                [b"SHELL=", self.program.as_os_str().as_bytes()].concat(),
                b"__isoexec_lent=SHELL".to_vec(),
            ]);
        }
        let request = Spawn {
            program: (&self.program).into(),
            arguments,
            environment,
            rights: self.rights,
            seccomp: self.host.seccomp.clone(),
            open_files: self.host.open_files,
            tag,
            in_cgroup: self.cgroup.is_some(),
            is_job: !stdio.is_empty(),
        };
        let fds: Vec<_> =
            self.cgroup.iter().map(|cgroup| cgroup.entrance.as_fd()).chain(stdio.iter().copied()).collect();
        self.sandbox.spawn(request, &fds).await
    }

    /// Puts a new file in the control directory. Whoever has the old one open keeps it.
    pub fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        self.remove(name);
        tree::create_file(&self.control, name, 0o644)
            .and_then(|mut file| file.write_all(content))
            .cannot(format_args!("write {CONTROL}/{name}"))
    }

    pub fn remove(&self, name: &str) {
        let _ = fs::unlinkat(&self.control, name, AtFlags::empty());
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

    /// How many processes the kernel has killed for exceeding the session's memory.
    pub fn oom_kills(&self) -> u64 {
        self.cgroup.as_ref().map_or(0, Cgroup::oom_kills)
    }
}

fn find_shell(environment: &BTreeMap<OsString, OsString>) -> Result<(PathBuf, Dialect)> {
    let path = environment.get(OsStr::new("PATH")).cloned().unwrap_or_default();
    let directories =
        || ["/bin", "/usr/bin"].map(PathBuf::from).into_iter().chain(std::env::split_paths(&path));
    let find = |name| {
        let mut candidates = directories().map(|directory| directory.join(name));
        candidates.find(|file| {
            file.is_absolute() && file.is_file() && fs::access(file, fs::Access::EXEC_OK).is_ok()
        })
    };
    let bash = find("bash").map(|bash| (bash, Dialect::Bash));
    bash.or_else(|| Some((find("sh")?, Dialect::Posix)))
        .ok_or_else(|| Kind::Unavailable.because("the image has neither bash nor sh"))
}
