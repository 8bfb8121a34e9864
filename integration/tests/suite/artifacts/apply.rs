//! Archives going into a session: what other tools make is taken, and what is harmful is refused.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use isoexec_integration::{Gateway, json, snapshot};
use tar::EntryType;

use super::{PROJECT, contents};
use crate::trees::{Calls, Place, on_disk, workspace_with};

const SOURCE: &str = r"put edited new; put dir/sub/more; mkdir hollow; put café; put $'\xff'; ln edited twin
long=$(printf 'n%.0s' {1..120}); put $long/$long/$long; ln -s $long/$long/$long link; ln -s /etc absolute
chown 3000000:7 café; chmod 4711 edited; chmod 700 hollow
truncate -s 3M holes; for at in {1..40}; do printf $at | dd of=holes bs=64K seek=$at conv=notrunc status=none; done
find . -exec touch -hd @1400000000 {} +";

/// Asserts that an archive which `pack` writes of [`SOURCE`] arrives whole, then runs `check` in the session.
fn assert_taken(pack: &str, check: &str) {
    let gateway = Gateway::start();
    let source = workspace_with(&gateway, SOURCE);
    let session = gateway.session_with(on_disk());
    session.apply(&source.as_path().output(&format!("PATH=/usr/bin:$PATH\n{pack}"))).expect(200);
    session.tree().assert_is(&source.tree(), pack);
    session.edit(&format!("test edited -ef twin; {check}"));
}

#[test]
fn archives_of_gnu_tar_are_taken() {
    for format in ["gnu", "posix"] {
        assert_taken(&format!("tar -cz --format={format} ."), "");
    }
}

#[test]
fn a_plain_tar_is_taken() {
    assert_taken("tar -c .", "");
}

#[test]
fn sparse_archives_of_gnu_tar_keep_their_holes() {
    for format in ["gnu", "posix"] {
        assert_taken(&format!("tar -cSz --format={format} ."), "test $(stat -c %b holes) -lt 2048");
    }
}

#[test]
fn archives_of_python_are_taken() {
    for options in ["format=tarfile.GNU_FORMAT", "pax_headers={'comment': 'a global header'}"] {
        let open = format!("tarfile.open(fileobj=sys.stdout.buffer, mode='w|gz', {options})");
        assert_taken(&format!("python3 -c \"import sys, tarfile\nwith {open} as out: out.add('.')\""), "");
    }
}

#[test]
fn an_archive_in_several_gzip_members_is_taken() {
    assert_taken("tar -c . | split -b 100K --filter=gzip", "");
}

#[test]
fn a_gzip_archive_that_is_padded_with_zeros_is_taken() {
    assert_taken("{ tar -cz .; head -c 10240 /dev/zero; }", "");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A member's type, name, and content or link target.
type Member<'a> = (EntryType, &'a str, &'a str);

fn file(name: &str) -> Member<'_> {
    (EntryType::Regular, name, "applied")
}

/// An uncompressed archive, with names written as they are given.
fn tar_of(members: &[Member<'_>]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(kind, name, text) in members {
        let (content, target) = if kind.is_file() { (text, "") } else { ("", text) };
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(1_400_000_000);
        header.set_device_major(1).unwrap();
        header.set_device_minor(3).unwrap();
        header.set_cksum();
        archive.append(&header, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn archive_of(members: &[Member<'_>]) -> Vec<u8> {
    gzip(&tar_of(members))
}

#[test]
fn whiteouts_hide_what_was_there_and_not_what_the_archive_brings() {
    let gateway = Gateway::start();
    let session = gateway.session_over(&workspace_with(&gateway, PROJECT), json!({}));
    let names =
        ["dir/before", "dir/.wh..wh..opq", "dir/later", ".wh.old", "./.wh.removed", ".wh.absent", "a/b"];
    session.apply(&archive_of(&names.map(file))).expect(200);
    assert_eq!(
        contents(&session),
        "a/b=applied dir/before=applied dir/later=applied edited=edited kept=kept"
    );
}

#[test]
fn whiteouts_beneath_what_the_archive_replaces_spare_a_link_s_target() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, "put c/g; put f/g; put real/g; ln -s real d; ln -s /etc e");
    let session = gateway.session_over(&workspace, json!({}));
    // When a directory becomes a link or a file, umoci writes that and then a whiteout for each old entry.
    let members = [
        (EntryType::Symlink, "c", "real"),
        file("c/.wh.g"),
        file("f"),
        file("f/.wh.g"),
        file("d/.wh..wh..opq"),
        (EntryType::Directory, "d", ""),
        (EntryType::Symlink, "e", "real"),
        file("e/.wh.g"),
    ];
    for _ in 0..2 {
        session.apply(&archive_of(&members)).expect(200);
        assert_eq!(contents(&session), "f=applied real/g=real/g");
        assert_eq!(session.sh("readlink c e; stat -c %F d"), "real\nreal\ndirectory\n");
    }
}

#[test]
fn members_follow_links_that_stay_in_the_workspace() {
    let gateway = Gateway::start();
    let links = "ln -s usr/bin bin; ln -s $PWD/usr/lib lib; ln -s ../../bin usr/lib/back";
    let setup = format!("put usr/bin/old; put usr/bin/older; put usr/lib/sub/old; {links}");
    let session = gateway.session_over(&workspace_with(&gateway, &setup), json!({}));
    let members = [
        file("bin/.wh.old"),
        file("lib/back/.wh.older"),
        file("lib/sub/.wh..wh..opq"),
        file("bin/new"),
        (EntryType::Symlink, "way", "lib/sub"),
        (EntryType::Link, "way/twin", "bin/new"),
    ];
    session.apply(&archive_of(&members)).expect(200);
    assert_eq!(contents(&session), "usr/bin/new=applied usr/lib/sub/twin=applied");
}

#[test]
fn a_mount_in_the_way_is_400_before_anything_is_written() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let session =
        gateway.session_over(&workspace, json!({"overlays": [{"path": workspace.join("dir/sub")}]}));
    for member in
        [file(".wh.dir"), file("dir"), file("dir/.wh..wh..opq"), (EntryType::Link, "twin", "dir/sub/two")]
    {
        let archive = archive_of(&[file(".wh.removed"), file("first"), member]);
        session.apply(&archive).expect_error_naming(400, "INVALID_REQUEST_BODY", "mount");
        assert_eq!(session.changes(), [""; 0]);
    }
}

#[test]
fn a_refused_archive_says_why_and_writes_nothing() {
    let gateway = Gateway::start();
    let outside = workspace_with(&gateway, "put victim");
    let untouched = snapshot(&outside);
    let way_out = format!("../{}", outside.file_name().unwrap().display());
    let (climbing, absolute) = (format!("{way_out}/victim"), format!("{}/victim", outside.display()));
    let workspace = workspace_with(&gateway, &format!("{PROJECT}; ln -s {way_out} exit"));
    let session = gateway.session_over(&workspace, json!({}));

    let after_a_good_one = |members: &[Member<'_>]| archive_of(&[&[file("edited")], members].concat());
    let large = "x".repeat(5000);
    let plain = tar_of(&[file("edited"), (EntryType::Regular, "large", &large)]);
    let whole = gzip(&plain);
    let obsolete_sparse = gateway
        .workspace()
        .output("truncate -s 1M holes; tar -cSz --format=posix --sparse-version=0.1 holes");
    let by_python = |call: &str| {
        let script = format!(
            "import sys, tarfile
def add(name, **fields):
    member = tarfile.TarInfo(name)
    for field in fields.items(): setattr(member, *field)
    out.addfile(member)
with tarfile.open(fileobj=sys.stdout.buffer, mode='w|') as out: add('edited'); {call}"
        );
        gateway.workspace().output(&format!("PATH=/usr/bin:$PATH python3 -c \"{script}\""))
    };
    let mut bad_checksum = whole.clone();
    bad_checksum[whole.len() - 6] ^= 1;
    for (archive, reason) in [
        (Vec::new(), "gzip"),
        (b"\x28\xb5\x2f\xfd".to_vec(), "zstd"),
        (plain[..3000].to_vec(), "truncated"),
        (whole[..whole.len() / 2].to_vec(), "truncated"),
        (whole[..whole.len() - 4].to_vec(), "truncated"),
        (gzip(&plain[..3000]), "truncated"),
        ([&whole[..], b"\0\0neither zeros nor gzip"].concat(), "damaged"),
        ([whole.clone(), vec![0; 4 << 20]].concat(), "zeros"),
        (obsolete_sparse, "sparse"),
        (bad_checksum, "checksum"),
        (gzip(large.as_bytes()), "damaged"),
        (after_a_good_one(&[file(&climbing)]), &climbing),
        (after_a_good_one(&[file(&absolute)]), &absolute),
        (after_a_good_one(&[file("dir/../../victim")]), "victim"),
        (after_a_good_one(&[file(".wh...")]), ".wh..."),
        (after_a_good_one(&[file("exit/victim")]), "exit"),
        (after_a_good_one(&[file("exit/.wh.victim")]), "exit"),
        (after_a_good_one(&[(EntryType::Symlink, "door", &way_out), file("door/victim")]), "door"),
        (after_a_good_one(&[(EntryType::Link, "twin", &climbing)]), "victim"),
        (after_a_good_one(&[(EntryType::Link, "twin", "absent")]), "absent"),
        (after_a_good_one(&[(EntryType::Link, "twin", "dir")]), "twin"),
        (after_a_good_one(&[file(".wh.kept"), (EntryType::Link, "twin", "kept")]), "kept"),
        (after_a_good_one(&[(EntryType::Symlink, "nowhere", "")]), "nowhere"),
        (after_a_good_one(&[(EntryType::Symlink, "loop", "loop"), file("loop/in")]), "too many links"),
        (after_a_good_one(&[file("kept/in")]), "kept/in"),
        (after_a_good_one(&[file("new"), file("new/in")]), "new/in"),
        (by_python("add('n' * 300)"), "too long"),
        (by_python("add('new/' + 'n' * 300)"), "too long"),
        (by_python("add('deep/' * 900 + 'file')"), "too long"),
        (by_python("add('link', type=tarfile.SYMTYPE, linkname='n' * 5000)"), "too long"),
        (by_python("add('odd', pax_headers={'SCHILY.xattr.unknown.name': '1'})"), "odd"),
        (by_python("add('big', pax_headers={'SCHILY.xattr.user.a': 'v' * 70000})"), "big"),
        (by_python("add('holes', pax_headers={'GNU.sparse.realsize': '9'})"), "holes"),
        (after_a_good_one(&[(EntryType::Char, "null", "")]), "device"),
        (after_a_good_one(&[(EntryType::Block, "disk", "")]), "device"),
    ] {
        println!("-- {reason}");
        session.apply(&archive).expect_error_naming(400, "INVALID_REQUEST_BODY", reason);
        assert_eq!(session.changes(), [""; 0]);
    }
    assert_eq!(snapshot(&outside), untouched);
}

#[test]
fn an_archive_that_unpacks_past_the_limit_is_413() {
    let gateway = Gateway::start();
    let persist = json!({"enabled": true, "max_size_bytes": 1 << 20});
    let session = gateway.session_with(json!({"workspace": {"persist": persist}}));
    let part = "x".repeat(400_000);
    let members = ["a", "b", "c"].map(|name| (EntryType::Regular, name, &*part));
    session.apply(&archive_of(&members)).expect_error(413, "TOO_LARGE");
    let names: Vec<_> = (0..400).map(|number| number.to_string()).collect();
    let tiny: Vec<_> = names.iter().map(|name| file(name)).collect();
    session.apply(&archive_of(&tiny)).expect_error(413, "TOO_LARGE");
    assert_eq!(session.changes(), [""; 0]);
    session.apply(&archive_of(&members[..1])).expect(200);
}

#[test]
fn a_member_in_a_read_only_mount_is_403_before_anything_is_written() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, &format!("{PROJECT}; ln -s dir way"));
    let session = gateway
        .session_over(&workspace, json!({"overlays": [{"path": workspace.join("dir"), "mode": "ro"}]}));
    for name in ["dir/new", "dir/.wh.one", "way/new"] {
        let archive = archive_of(&[".wh.removed", "first", name].map(file));
        session.apply(&archive).expect_error_naming(403, "PERMISSION_DENIED", "read-only");
        assert_eq!(session.changes(), [""; 0]);
    }
}

#[test]
fn an_archive_cannot_set_the_attributes_of_the_overlay() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let session = gateway.session_over(&workspace, on_disk());
    let source =
        workspace_with(&gateway, "put dir/more; xattr dir trusted.overlay.opaque y; xattr dir user.a 1");
    session.apply(&source.output("tar -cz --xattrs --xattrs-include='*' dir")).expect(200);
    session.commit(json!({}));
    assert_eq!(
        workspace.edit("echo dir/*; py 'print(os.listxattr(\"dir\"))'"),
        "dir/more dir/one dir/sub\n['user.a']\n"
    );
}

#[test]
fn apply_has_the_rights_of_the_session() {
    let gateway = Gateway::start();
    let others = "put shared/theirs; chmod 1777 shared; put own/theirs/file; mkdir -m 555 closed";
    let workspace = workspace_with(&gateway, &format!("{PROJECT}; {others}; chown 1234 . own closed"));
    let session = gateway.session_over(&workspace, json!({"uid": 1234, "gid": 1234}));
    let names = [
        "dir/one",
        "dir/.wh.one",
        "dir/new/file",
        "dir/.wh..wh..opq",
        "shared/theirs",
        ".wh.own",
        "own",
        "closed/new",
    ];
    for member in names.map(file).into_iter().chain([(EntryType::Link, "twin", "kept")]) {
        println!("-- {member:?}");
        let archive = archive_of(&[file(".wh.removed"), file("first"), member]);
        session.apply(&archive).expect_error(403, "PERMISSION_DENIED");
        assert_eq!(session.changes(), [""; 0]);
    }
    let members = [(EntryType::Directory, "closed", ""), file("closed/new"), file("shared/new")];
    session.apply(&archive_of(&members)).expect(200);
    // The archive says that root owns it, which this uid cannot arrange.
    session.apply(&archive_of(&[file("mine")])).expect(200);
    assert_eq!(session.sh("stat -c %u:%g mine; cat dir/one"), "1234:1234\ndir/one");
}
