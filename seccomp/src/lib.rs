//! The system call filter of a session: a policy as data, compiled to classic BPF.

mod abi;
pub mod allocations;
mod policy;
mod program;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

pub use crate::abi::Machine;
use crate::program::{Choice, INSTRUCTION_BYTES, MAX_INSTRUCTIONS, Verdict, Word, X32_CALLS};

/// Why a filter could not be made.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot read the seccomp file {path:?}: {source}")]
    Read { path: PathBuf, source: io::Error },
    #[error("the seccomp file {path:?} is not a compiled BPF program; mend or remove it")]
    Malformed { path: PathBuf },
    #[error("seccomp.deny names {0:?}, which is no system call")]
    UnknownCall(String),
}

/// A compiled filter, in the form that the kernel takes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Filter(Vec<u8>);

impl Filter {
    /// The built-in filter.
    pub fn builtin() -> Self {
        Self::builtin_for(Machine::THIS)
    }

    /// The built-in filter of any machine, so that all can be checked on one.
    pub fn builtin_for(machine: Machine) -> Self {
        let abis = machine.abis().map(|abi| (abi.architecture..=abi.architecture, policy::verdict(&abi)));
        Self(program::compile(&Choice::of(Word::ARCHITECTURE, abis, Verdict::Fail(libc::EPERM))))
    }

    /// An operator's list of calls, in place of the built-in one. They fail with `EACCES`, as under execd.
    pub fn denying(names: &[String]) -> Result<Self, Error> {
        const DENIED: Verdict = Verdict::Fail(libc::EACCES);
        let [abi, _] = Machine::THIS.abis();
        let mut denied = vec![(X32_CALLS, DENIED)];
        for name in names {
            match abi.number(name) {
                Some(number) => denied.push((number..=number, DENIED)),
                // One list serves every architecture, so a name that only the other has is no mistake.
                None if is_known_anywhere(name) => {}
                None => return Err(Error::UnknownCall(name.clone())),
            }
        }
        // A 32-bit program does the same things under other names, and would walk past the list.
        let native = (abi.architecture..=abi.architecture, Choice::of(Word::NUMBER, denied, Verdict::Allow));
        Ok(Self(program::compile(&Choice::of(Word::ARCHITECTURE, [native], DENIED))))
    }

    /// An operator's compiled program. The kernel checks its meaning when it is installed.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let most = MAX_INSTRUCTIONS * INSTRUCTION_BYTES;
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(most as u64 + 1).read_to_end(&mut bytes))
            .map_err(|source| Error::Read { path: path.into(), source })?;
        if bytes.is_empty() || bytes.len() > most || bytes.len() % INSTRUCTION_BYTES != 0 {
            return Err(Error::Malformed { path: path.into() });
        }
        Ok(Self(bytes))
    }

    /// The SHA-256 of the program, in hexadecimal.
    pub fn digest(&self) -> String {
        format!("{:x}", Sha256::digest(&self.0))
    }

    /// The program, for [`install`].
    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }
}

fn is_known_anywhere(name: &str) -> bool {
    name.parse::<syscalls::x86_64::Sysno>().is_ok() || name.parse::<syscalls::aarch64::Sysno>().is_ok()
}

/// `program` as the kernel takes it. The result points into it.
fn describe(program: &[u8]) -> io::Result<libc::sock_fprog> {
    let len = u16::try_from(program.len() / INSTRUCTION_BYTES).map_err(|_| io::ErrorKind::InvalidInput)?;
    Ok(libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() })
}

/// Puts the calling thread and its descendants under `program`, for good. Needs `no_new_privs` or `CAP_SYS_ADMIN`.
pub fn install(program: &[u8]) -> io::Result<()> {
    let program = describe(program)?;
    // SAFETY: `filter` points at `len` whole instructions, which the kernel copies and does not write.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The errno of each call, made on a thread of its own under `filter`.
    fn errnos<const N: usize>(filter: Filter, calls: [(libc::c_long, libc::c_long); N]) -> [i32; N] {
        let filtered = move || {
            // SAFETY: takes no pointer, and affects this thread alone.
            assert_eq!(unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) }, 0);
            install(&filter.into_bytes()).unwrap();
            // SAFETY: each call either has no effect or is refused by the kernel for its arguments.
            calls.map(|(call, argument)| match unsafe { libc::syscall(call, argument, 0, 0, 0, 0) } {
                -1 => io::Error::last_os_error().raw_os_error().unwrap(),
                _ => 0,
            })
        };
        std::thread::spawn(filtered).join().unwrap()
    }

    #[test]
    fn the_builtin_filter_denies_by_call_and_by_argument() {
        // CLONE_THREAD alone is invalid, so neither clone makes a process.
        let (thread, namespace) = (libc::CLONE_THREAD.into(), libc::CLONE_NEWUSER as libc::c_long);
        let calls = [
            (libc::SYS_getpid, 0),
            (libc::SYS_unshare, 0),
            (libc::SYS_clone3, 0),
            (libc::SYS_clone, thread),
            (libc::SYS_clone, thread | namespace),
            (libc::SYS_personality, 0xffff_ffff),
            (libc::SYS_personality, libc::READ_IMPLIES_EXEC.into()),
        ];
        let expected = [0, libc::EPERM, libc::ENOSYS, libc::EINVAL, libc::EPERM, 0, libc::EPERM];
        assert_eq!(errnos(Filter::builtin(), calls), expected);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn an_operators_list_replaces_the_builtin_one_but_not_the_x32_guard() {
        let filter = Filter::denying(&["getppid".into()]).unwrap();
        let calls = [(libc::SYS_getppid, 0), (libc::SYS_unshare, 0), (libc::SYS_getpid | 0x4000_0000, 0)];
        assert_eq!(errnos(filter, calls), [libc::EACCES, 0, libc::EACCES]);
    }

    #[test]
    fn every_refused_name_is_a_call() {
        let abis = [Machine::X86, Machine::Arm].map(Machine::abis);
        for name in policy::REFUSED_CALLS {
            assert!(abis.as_flattened().iter().any(|abi| abi.number(name).is_some()), "{name}");
        }
    }

    #[test]
    fn the_builtin_program_is_short() {
        let length = Filter::builtin().into_bytes().len() / INSTRUCTION_BYTES;
        assert!(length < 300, "{length}");
    }

    #[test]
    fn bad_input_is_named() {
        assert!(Filter::denying(&["mout".into()]).unwrap_err().to_string().contains("mout"));
        assert!(matches!(Filter::load(Path::new("/dev/null")), Err(Error::Malformed { .. })));
        assert!(matches!(Filter::load(Path::new("/dev/zero")), Err(Error::Malformed { .. })));
    }
}
