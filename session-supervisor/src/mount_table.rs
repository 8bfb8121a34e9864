//! The container's mounts, from `mountinfo`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::mounts::KERNEL_CONTROLS;
use crate::tree::{self, Root};

/// In a volume that Kubernetes keeps up to date, the link to the present content.
pub const KUBERNETES_DATA: &str = "..data";

pub struct MountTable(Vec<Entry>);

struct Entry {
    device: Vec<u8>,
    /// The directory of the file system that is mounted.
    root: PathBuf,
    point: PathBuf,
    is_read_only: bool,
    kind: Vec<u8>,
}

impl MountTable {
    pub fn read() -> io::Result<Self> {
        let mut text = Vec::with_capacity(8192);
        std::fs::File::open("/proc/self/mountinfo")?.read_to_end(&mut text)?;
        Ok(Self::parse(&text))
    }

    fn parse(text: &[u8]) -> Self {
        let entry = |line: &[u8]| {
            let mut fields = line.split(|&byte| byte == b' ').skip(2);
            let device = fields.next()?.to_vec();
            let root = unescape(fields.next()?);
            let point = unescape(fields.next()?);
            let is_read_only = fields.next()?.starts_with(b"ro");
            let kind = fields.skip_while(|field| field != b"-").nth(1)?.to_vec();
            Some(Entry { device, root, point, is_read_only, kind })
        };
        Self(text.split(|&byte| byte == b'\n').filter_map(entry).collect())
    }

    /// Every mount point, parents first.
    pub fn points(&self) -> BTreeSet<&Path> {
        self.0.iter().map(|entry| entry.point.as_path()).collect()
    }

    /// What the container's runtime has covered in its `/proc`, but for what `init` covers itself.
    pub fn masked_in_proc(&self) -> impl Iterator<Item = &Path> {
        let is_masked = |entry: &&Entry| {
            let name = entry.point.strip_prefix("/proc").ok().and_then(|inside| inside.iter().next());
            entry.kind != b"proc"
                && name.is_some_and(|name| KERNEL_CONTROLS.iter().all(|control| name != *control))
        };
        self.0.iter().filter(is_masked).map(|entry| entry.point.as_path())
    }

    /// Where Kubernetes has mounted a Secret or a part of one. Unlike a ConfigMap, that is kept in memory.
    pub fn secret_volumes(&self, root: &Root) -> Vec<PathBuf> {
        let is_secret = |entry: &&Entry| {
            entry.root.as_os_str().as_encoded_bytes().starts_with(b"/..")
                || root
                    .open_link_free(&entry.point.join(KUBERNETES_DATA), OFlags::PATH | OFlags::NOFOLLOW)
                    .is_ok()
        };
        // Anyone may put such a link in a directory for temporary files.
        let is_candidate = |entry: &&Entry| entry.kind == b"tmpfs" && entry.is_read_only;
        self.0.iter().filter(is_candidate).filter(is_secret).map(|entry| entry.point.clone()).collect()
    }

    /// Whether anything is mounted over a part of `/proc` that has content.
    pub fn covers_part_of_proc(&self) -> bool {
        let is_inside =
            |entry: &&Entry| entry.point.parent().is_some_and(|parent| parent.starts_with("/proc"));
        self.0.iter().filter(is_inside).any(|entry| !entry.point.ends_with("binfmt_misc"))
    }

    /// Every path by which the container reaches `path`, as when one volume is mounted twice.
    pub fn aliases(&self, path: &Path) -> BTreeSet<PathBuf> {
        let mut aliases = BTreeSet::from([path.to_owned()]);
        if let Some(holder) = self.holder(path) {
            let in_file_system = tree::join(&holder.root, path.strip_prefix(&holder.point).unwrap_or(path));
            for entry in self.0.iter().filter(|entry| entry.device == holder.device) {
                let alias =
                    in_file_system.strip_prefix(&entry.root).map(|rest| tree::join(&entry.point, rest));
                aliases.extend(
                    alias.ok().filter(|alias| self.holder(alias).is_some_and(|top| std::ptr::eq(top, entry))),
                );
            }
        }
        aliases
    }

    /// Where `path` of a file system of this `kind` is to be found.
    pub fn locate(&self, kind: &str, path: &Path) -> Option<PathBuf> {
        let mut of_kind = self.0.iter().rev().filter(|entry| entry.kind == kind.as_bytes());
        of_kind.find_map(|entry| Some(tree::join(&entry.point, path.strip_prefix(&entry.root).ok()?)))
    }

    /// The deepest mount above `path`, and of those the latest.
    fn holder(&self, path: &Path) -> Option<&Entry> {
        self.0
            .iter()
            .filter(|entry| path.starts_with(&entry.point))
            .max_by_key(|entry| entry.point.as_os_str().len())
    }
}

/// The kernel writes blanks and backslashes as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"1 0 0:1 / / rw - overlay overlay rw
2 1 8:1 /pod/state /var/lib/execd rw shared:1 - ext4 /dev/sda1 rw
3 1 8:1 /pod /mnt/whole\\040pod rw - ext4 /dev/sda1 rw
4 1 0:2 / /proc rw - proc proc rw
5 4 0:2 /sys /proc/sys ro - proc proc rw
6 4 0:3 /null /proc/keys rw - tmpfs tmpfs rw
";

    #[test]
    fn a_volume_mounted_twice_has_two_paths() {
        let aliases = MountTable::parse(TABLE).aliases(Path::new("/var/lib/execd/isolation"));
        let expected = ["/mnt/whole pod/state/isolation", "/var/lib/execd/isolation"];
        assert_eq!(aliases, expected.map(PathBuf::from).into());
    }

    #[test]
    fn only_masks_count_as_masked() {
        assert_eq!(MountTable::parse(TABLE).masked_in_proc().collect::<Vec<_>>(), [Path::new("/proc/keys")]);
    }
}
