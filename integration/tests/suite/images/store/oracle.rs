//! A session on an image sees the tree that umoci unpacks from it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use isoexec_integration::{Gateway, Image, Session, host, json};
use tar::EntryType;

use super::layer::{self, Member, directory, file, hard_link, symlink, tar};
use super::{generated, in_memory, try_import};
use crate::fixtures::{processes_of, without_spares};

/// A session has these of its own.
const OWN: [&str; 6] = ["proc", "dev", "sys", "etc/hosts", "etc/hostname", "etc/resolv.conf"];
/// The members of these images are older than this, and what has a later time was given none.
const RECENT: i64 = 1 << 30;

/// Where the test can read a session's root.
pub fn root_of(session: &Session) -> PathBuf {
    session.sh(":");
    format!("/proc/{}/root/", processes_of(session).last().unwrap()).into()
}

fn xattrs(path: &Path) -> BTreeMap<String, String> {
    let mut names = [0; 4096];
    let length = rustix::fs::llistxattr(path, &mut names).unwrap();
    let value = |name: &str| {
        let mut value = [0; 4096];
        let length = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
        value[..length].escape_ascii().to_string()
    };
    let names = str::from_utf8(&names[..length]).unwrap().split_terminator('\0');
    names.map(|name| (name.into(), value(name))).collect()
}

/// Each entry, with its time apart. A file with several names is described with the first of them.
pub fn describe(root: &Path) -> BTreeMap<PathBuf, (String, i64)> {
    let mut described = BTreeMap::new();
    let mut first_names = HashMap::new();
    let mut pending = BTreeSet::from([PathBuf::new()]);
    while let Some(path) = pending.pop_first() {
        let place = root.join(&path);
        let meta = fs::symlink_metadata(&place).unwrap_or_else(|error| panic!("{path:?} is listed: {error}"));
        let mut content = DefaultHasher::new();
        if meta.is_dir() {
            let children = fs::read_dir(&place).unwrap().map(|entry| path.join(entry.unwrap().file_name()));
            pending.extend(children.filter(|child| OWN.iter().all(|own| child != Path::new(own))));
        } else if meta.is_file() {
            fs::read(&place).unwrap().hash(&mut content);
        }
        let first = first_names.entry((meta.dev(), meta.ino())).or_insert(path.clone());
        let (mode, uid, gid, target) = (meta.mode(), meta.uid(), meta.gid(), fs::read_link(&place).ok());
        let text = format!(
            "{mode:o} {uid}:{gid} {:x} {target:?} {:?} as {first:?}",
            content.finish(),
            xattrs(&place)
        );
        described.insert(path, (text, meta.mtime()));
    }
    described
}

/// Asserts that a session on the image `name` sees what umoci unpacks from `archive`, in which it is `tag`.
#[track_caller]
pub fn assert_as_umoci(gateway: &Gateway, name: &str, archive: &[u8], tag: &str) {
    let scratch = tempfile::tempdir_in(gateway.root()).unwrap();
    fs::write(scratch.path().join("archive"), archive).unwrap();
    let unpack =
        format!("umask 022; mkdir oci; tar -xf archive -C oci; umoci raw unpack --image oci:{tag} root");
    host::sh(&scratch, &unpack);
    // The one difference: anyone may enter and list a session's root.
    host::sh(&scratch, "chmod u+rwx,go+rx root");
    let expected = describe(&scratch.path().join("root"));

    let session = gateway.create(json!({"image": name}));
    let mut seen = describe(&root_of(&session));
    session.end();
    if !expected.contains_key(Path::new("etc")) {
        seen.remove(Path::new("etc"));
    }
    let differs = |path: &&PathBuf| match (seen.get(*path), expected.get(*path)) {
        (Some(seen), Some(expected)) => {
            // The root and `/etc` get the session's own entries.
            let has_time = expected.1 < RECENT && !["", "etc"].map(Path::new).contains(&path.as_path());
            seen.0 != expected.0 || (has_time && seen.1 != expected.1)
        }
        _ => true,
    };
    let paths: BTreeSet<_> = seen.keys().chain(expected.keys()).filter(differs).collect();
    let show = |path| format!("{path:?}\n  seen  {:?}\n  umoci {:?}\n", seen.get(path), expected.get(path));
    assert!(
        paths.is_empty(),
        "{name} differs:\n{}",
        paths.into_iter().take(10).map(show).collect::<String>()
    );
}

#[track_caller]
fn check(gateway: &Gateway, name: &str, image: &Image) {
    gateway.import(name, image.archive());
    assert_as_umoci(gateway, name, &image.archive(), "latest");
}

#[test]
fn generated_images_are_as_umoci_unpacks_them() {
    let gateway = without_spares().start();
    for seed in host::seeds(8) {
        check(&gateway, &format!("seed:{seed}"), &generated::image(seed, 7, 40));
    }
}

#[test]
fn so_is_one_of_127_layers() {
    check(&without_spares().start(), "tall", &generated::image(127, 127, 6));
}

#[test]
fn deletions_and_links_work_wherever_they_come_in_a_layer() {
    let lower = tar([
        Member { mode: 0o711, owner: (1, 2), ..directory("./") }.xattr("user.root", "kept"),
        Member { mode: 0o2750, owner: (3, 4), ..directory("late") },
        file("late/gone", "1"),
        file("late/own/gone", "2"),
        file("late/borrowed/gone", "3"),
        file("one", "4"),
        hard_link("late/two", "one"),
        hard_link("three", "one"),
        file("renamed", "5"),
        file("usr/lib/old", "6"),
        symlink("lib", "usr/lib"),
    ]);
    let upper = tar([
        file("late/.wh.gone", ""),
        file("late/own/.wh.gone", ""),
        file("late/own/new", "7"),
        file("late/borrowed/.wh.gone", ""),
        hard_link("four", "one"),
        file("late/.wh..wh..opq", ""),
        hard_link("new name", "renamed"),
        file(".wh.renamed", ""),
        file("lib/new", "8"),
        file("lib/.wh.old", ""),
        file("new/.wh.nothing", ""),
        file("new/file", "9"),
    ]);
    let gateway = without_spares().start();
    let image = Image::default().tar(lower).tar(upper);
    check(&gateway, "two", &image.clone().tar(layer::shell()));
    let emptied = tar([file("late/own/newer", ""), file(".wh..wh..opq", ""), file("usr/other", "")]);
    check(&gateway, "emptied", &image.tar(emptied).tar(layer::shell()));
}

#[test]
fn a_user_named_in_lower_case_runs_in_a_root_that_was_packed_as_private() {
    let gateway = in_memory().start();
    let image = Image::default().tar(layer::shell()).tar(tar([Member { mode: 0o700, ..directory("./") }]));
    let config = json!({"user": "1000", "env": ["A=b"], "workingdir": "/bin", "Labels": {"a": "b"}});
    gateway.import("private", image.config(config).archive());
    let session = gateway.create(json!({"image": "private"}));
    assert_eq!(session.sh("echo $(busybox id -u) $A $PWD $(busybox stat -c %a /)"), "1000 b /bin 755\n");
    assert_eq!(gateway.get("/images").expect(200).json()["images"][0]["config"]["Labels"]["a"], "b");
}

#[test]
fn holes_stay_holes_in_both_of_gnus_formats() {
    let gateway = in_memory().start();
    let script = "for _ in $(seq 30); do truncate -s +64G old; echo end >>old; done
        tar -c --sparse --format=gnu -f layer old";
    host::sh(gateway.root(), script);
    let old = fs::read(gateway.root().join("layer")).unwrap();
    let new = tar([layer::sparse("new", 1 << 40, &[1 << 30])]);
    gateway.import("holes", Image::default().tar(old).tar(new).tar(layer::shell()).archive());
    let session = gateway.create(json!({"image": "holes"}));
    for (name, size, blocks) in [("old", 30 * ((64 << 30) + 4), 30 * 8), ("new", 1 << 40, 8)] {
        let meta = fs::metadata(root_of(&session).join(name)).unwrap();
        assert_eq!((meta.len(), meta.blocks()), (size, blocks), "{name}");
    }
    assert_eq!(session.sh("busybox tail -c 4 /old"), "end\n");
}

#[test]
fn an_image_cannot_speak_to_overlayfs_and_its_devices_under_dev_are_passed_over() {
    let gateway = in_memory().start();
    let lower = tar([file("kept/file", ""), file("secret/file", "")]);
    let upper = tar([
        directory("kept").xattr("trusted.overlay.opaque", "y").xattr("user.overlay.opaque", "y"),
        directory("moved").xattr("trusted.overlay.redirect", "/secret").xattr("com.apple.provenance", "x"),
        Member::new(EntryType::Char, "./dev/whiteout"),
        Member::new(EntryType::Block, "/dev/disk/sda"),
        hard_link("dev/other", "dev/whiteout"),
        Member::new(EntryType::Char, "var/spool/postfix/dev/urandom"),
        hard_link("var/spool/postfix/dev/random", "var/spool/postfix/dev/urandom"),
    ]);
    gateway.import("odd", Image::default().tar(lower).tar(upper).tar(layer::shell()).archive());
    let session = gateway.create(json!({"image": "odd"}));
    assert_eq!(session.sh("busybox find /kept /moved"), "/kept\n/kept/file\n/moved\n");
    let stored = "find . -type b -o -type c; getfattr -R -h -m overlay .";
    assert_eq!(host::sh(super::store_of(&gateway), stored), "");
}

/// Before Linux 6.6, tmpfs has no `user.*` attributes.
#[test]
fn an_attribute_is_kept_or_the_file_system_is_blamed_by_its_name() {
    let gateway = in_memory().start();
    let probe = "touch probe; setfattr -n user.a probe 2>/dev/null && echo yes || true";
    let is_kept = host::sh(gateway.reach(gateway.upper_root()), probe) == "yes\n";
    let image = Image::default().tar(tar([file("file", "").xattr("user.colour", "red")])).tar(layer::shell());
    let reply = try_import(&gateway, "red", image.archive());
    if is_kept {
        let session = gateway.create(json!({"image": "red"}));
        assert_eq!(xattrs(&root_of(&session).join("file"))["user.colour"], "red");
    } else {
        reply.expect_error_naming(503, "NOT_SUPPORTED", "user.colour");
    }
}
