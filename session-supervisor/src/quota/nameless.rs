//! Files that have no name, and take room for as long as a process has them open or mapped.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::{self, AtFlags, OFlags, Statx, StatxFlags};

use crate::layers::usage::Held;
use crate::rights::as_owner;
use crate::tree::space::Amount;
use crate::tree::{self, Meta};

/// Threads nearly always share their descriptors, so a process's further threads get only this many looks in all.
const LOOKS_FOR_THREADS: usize = 4096;

/// What the processes of the session with this `root` hold in each of the mounts at `dests`. A process that has gone,
/// or that has made itself undumpable where the daemon lacks `CAP_SYS_PTRACE`, is passed over.
///
/// The calling thread takes on each process's ids for a while, so it must be doing nothing else.
pub fn held(root: &OwnedFd, dests: &[PathBuf]) -> Vec<Held> {
    let mount_of = |dest: &PathBuf| {
        let directory = tree::open(root, tree::relative(dest), OFlags::PATH).ok()?;
        stat(&directory, "".as_ref()).map(|stat| stat.stx_mnt_id)
    };
    let mounts: Vec<_> = dests.iter().map(mount_of).collect();
    let mut held = vec![Held::default(); dests.len()];
    let mut seen = HashSet::new();
    let mut count = |file: Statx| {
        if let Some(index) = mounts.iter().position(|mount| *mount == Some(file.stx_mnt_id))
            && seen.insert((index, file.stx_dev_minor, file.stx_ino))
        {
            let amount = Amount { bytes: file.stx_blocks * 512, inodes: 1 };
            // A walk finds one that has a name, but cannot tell that a `write` to it is still under way.
            let all = if file.stx_nlink == 0 { amount } else { Amount::default() };
            held[index] = held[index] + Held { all, recent: amount };
        }
    };
    if let Ok(proc) = tree::open_dir(root, "proc") {
        for pid in numbers(&proc, "").into_iter().filter(|pid| pid != "1") {
            let Ok(owner) = Meta::at(&proc, &pid) else { continue };
            // Without `CAP_SYS_PTRACE`, the kernel shows a process's files only to its own user and group.
            as_owner(&owner, || each_file(&proc, &pid, &mut count));
        }
    }
    held
}

fn each_file(proc: &OwnedFd, pid: &str, visit: &mut impl FnMut(Statx)) {
    let mut looks = 0;
    let mut has_maps = false;
    // The first thread may have ended, and then shows nothing.
    for thread in numbers(proc, &format!("{pid}/task")) {
        if looks > LOOKS_FOR_THREADS {
            break;
        }
        let descriptors = numbers(proc, &format!("{thread}/fd"));
        looks += descriptors.len();
        let mut links: Vec<_> = descriptors.iter().map(|number| format!("{thread}/fd/{number}")).collect();
        if !has_maps && let Ok(Some(ranges)) = deleted_mappings(proc, &thread) {
            has_maps = true;
            links.extend(ranges.iter().map(|range| format!("{thread}/map_files/{range}")));
        }
        for link in links {
            // The link's own mode tells how the file was opened.
            let is_written = || Meta::at(proc, &link).is_ok_and(|link| link.mode & 0o200 != 0);
            if let Some(file) = stat(proc, link.as_ref()).filter(|file| file.stx_nlink == 0 || is_written()) {
                visit(file);
            }
        }
    }
}

/// Their names in `map_files`. `None` if the thread has no memory.
fn deleted_mappings(proc: &OwnedFd, thread: &str) -> io::Result<Option<Vec<String>>> {
    let name = |line: &[u8]| {
        let range = line.strip_suffix(b" (deleted)")?.split(|&byte| byte == b' ').next()?;
        let (start, end) = str::from_utf8(range).ok()?.split_once('-')?;
        Some(format!("{}-{}", start.trim_start_matches('0'), end.trim_start_matches('0')))
    };
    let mut names = None;
    for line in BufReader::new(tree::open_file(proc, format!("{thread}/maps"))?).split(b'\n') {
        names.get_or_insert_with(Vec::new).extend(name(&line?));
    }
    Ok(names)
}

/// Follows the link, and asks no server: the file may be on any mount.
fn stat(directory: &OwnedFd, link: &OsStr) -> Option<Statx> {
    let wanted = StatxFlags::NLINK | StatxFlags::INO | StatxFlags::BLOCKS | StatxFlags::MNT_ID;
    let stat = fs::statx(directory, link, AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, wanted).ok()?;
    (stat.stx_mask & StatxFlags::MNT_ID.bits() != 0).then_some(stat)
}

fn numbers(proc: &OwnedFd, directory: &str) -> Vec<String> {
    let entries = tree::open_dir(proc, directory).and_then(tree::entries).unwrap_or_default();
    let names = entries.into_iter().filter_map(|(name, _)| name.into_string().ok());
    names.filter(|name| name.parse::<u32>().is_ok()).collect()
}
