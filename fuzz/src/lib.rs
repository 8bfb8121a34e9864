//! What the fuzzers share: a jail to unpack in, a way to see what changed in it, and help with tar's checksums.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use isoexec_images::{Limits, Store};
use isoexec_protocol::{Failure, Kind};
use isoexec_tree::members::BLOCK_BYTES;
use isoexec_tree::{self as tree, Meta, stack};
use rustix::fs::FileType;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// It is covered only in this process's own mount namespace.
const JAIL: &str = "/dev/shm";

pub const LIMITS: Limits = Limits { store_bytes: 16 << 20, layer_bytes: 4 << 20 };

/// Gives the process an empty file system for [`in_jail`]. It must have one thread.
pub fn build_jail() {
    // SAFETY: only the table of descriptors is unsafe to unshare.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("the fuzzers run as root");
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    mount("tmpfs", JAIL, "tmpfs", MountFlags::NODEV, c"size=256m").unwrap();
    let jail = Path::new(JAIL);
    for directory in ["proc", "upper", "outside"] {
        fs::create_dir(jail.join(directory)).unwrap();
    }
    fs::write(jail.join("outside/file"), "untouched").unwrap();
    mount("proc", jail.join("proc"), "proc", MountFlags::RDONLY, c"subset=pid").unwrap();
}

/// Calls `work` with an empty store, in a thread whose root is the jail, so that an escape from the store harms nothing.
pub fn in_jail(work: impl FnOnce(&Store) + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: as above.
            unsafe { unshare_unsafe(UnshareFlags::FS) }.unwrap();
            rustix::process::chroot(JAIL).unwrap();
            rustix::process::chdir("/").unwrap();
            let before = outside();
            work(&Store::under(Path::new("/upper")));
            assert_eq!(survey("/upper/images/work"), Survey::new(), "something is left half made");
            tree::remove_all(tree::open_trusted_dir(Path::new("/upper")).unwrap(), "images").unwrap();
            assert_eq!(outside(), before, "something outside the store changed");
        });
    });
}

fn outside() -> impl PartialEq + std::fmt::Debug {
    let stamp = |path| describe(&Meta::at(rustix::fs::CWD, path).unwrap());
    (["/", "/outside"].map(stamp), survey("/outside"), survey("/upper"))
}

/// A description of each entry, by its inode.
pub type Survey = BTreeMap<u64, String>;

fn describe(meta: &Meta) -> String {
    let Meta { kind, mode, uid, gid, size, links, modified, changed, .. } = meta;
    format!("{kind:?} {mode:o} {uid}:{gid} {size} {links} {modified:?} {changed:?}")
}

/// All beneath `path`, which must hold no device but whiteouts, and no redirect.
pub fn survey(path: &str) -> Survey {
    let mut survey = Survey::new();
    let Ok(directory) = tree::open_trusted_dir(Path::new(path)) else { return survey };
    tree::walk_named(&directory, &mut |parent, name, meta| {
        assert!(meta.is_whiteout || !matches!(meta.kind, FileType::CharacterDevice | FileType::BlockDevice));
        if meta.is_dir() {
            assert_eq!(stack::mark(tree::open_dir(parent, name).unwrap(), stack::REDIRECT).unwrap(), None);
        }
        survey.insert(meta.inode.1, describe(meta));
    })
    .unwrap();
    survey
}

/// All that the store holds.
pub fn survey_store() -> Survey {
    let areas = ["names", "images", "layers", "blobs"];
    areas.iter().flat_map(|area| survey(&format!("/upper/images/{area}"))).collect()
}

/// A refusal must blame the input, and not the daemon.
pub fn check_refusal(failure: &Failure) {
    assert!(matches!(failure.kind, Kind::Invalid | Kind::TooLarge | Kind::Unsupported), "{failure:?}");
}

/// `input` with a right checksum in each block that looks like a header. Without that, few changes would be read.
pub fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut tar = input.to_vec();
    for block in tar.chunks_exact_mut(BLOCK_BYTES) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        if header.as_gnu().is_some() || header.as_ustar().is_some() {
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
    }
    tar
}
