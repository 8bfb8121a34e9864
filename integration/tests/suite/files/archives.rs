//! `files/archive`, with GNU tar and a plain directory as the oracle.

use std::io::Read;
use std::path::Path;

use isoexec_integration::{API, Gateway, TOKEN, TOKEN_HEADER, json, process};

use super::{FileCalls, PROJECT, assert_denied, assert_invalid, tar_of};
use crate::fixtures::limited_to_2_mib;
use crate::trees::{Place, copy_of, on_disk, workspace_with};

const SOURCE: &str = r"put plain; put src/deep/more; put src/main.py newer; put nothing ''; put café; put $'\xff'
put .wh.notes.txt; put src/.wh..wh..opq; mkdir hollow; ln plain src/twin; mkfifo pipe
long=$(printf 'n%.0s' {1..120}); put $long/$long/$long; ln -s $long/$long/$long link; ln -s /etc absolute
chown 3000000:7 café; chmod 4711 plain; chmod 500 hollow; xattr plain user.a 1; xattr src user.b two
truncate -s 3M holes; for at in 1 7 30; do printf $at | dd of=holes bs=64K seek=$at conv=notrunc status=none; done
find . -exec touch -hd @1400000000.5 {} +";
const TAR: &str = "tar --xattrs --xattrs-include='*' --numeric-owner";
/// What a [`Tree`](crate::trees::Tree) does not show.
const FINER_POINTS: &str = "test plain -ef src/twin; test $(stat -c %b holes) -lt 1024
    test $(stat -c %.1Y src/deep) = 1400000000.5";

/// Has GNU tar unpack `archive` in `directory`.
fn untar(gateway: &Gateway, archive: &[u8], directory: &Path) {
    let file = gateway.workspace().join("archive");
    std::fs::write(&file, archive).unwrap();
    directory.edit(&format!("{TAR} -xpf {file:?}"));
}

#[test]
fn gnu_tar_unpacks_a_download_to_the_same_tree() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, SOURCE);
    let session = gateway.session_over(&workspace, on_disk());
    session.edit("put added; rm nothing; py 'import socket; socket.socket(socket.AF_UNIX).bind(\"socket\")'");
    let reply = session.pack(".").expect(200);
    assert_eq!(reply.header("content-type"), Some("application/x-tar"));
    let unpacked = gateway.workspace();
    untar(&gateway, &reply.bytes, &unpacked);
    unpacked.tree().assert_is(&session.tree(), "what tar unpacked");
    unpacked.edit(FINER_POINTS);

    session.unpack("copy", &reply.bytes).expect(200);
    session.edit(&format!("cd copy; {FINER_POINTS}"));
    assert!(session.pack("copy").expect(200).bytes == reply.bytes, "a round trip changed the archive");
}

#[test]
fn line_breaks_in_names_and_attributes_survive() {
    let gateway = Gateway::start();
    let source = workspace_with(&gateway, r"put $'é\n'; xattr $'é\n' user.a $'1\n2'");
    let session = gateway.session_with(on_disk());
    session.unpack(".", &source.output(&format!("{TAR} --format=posix -c ."))).expect(200);
    let unpacked = gateway.workspace();
    untar(&gateway, &session.pack(".").expect(200).bytes, &unpacked);
    assert_eq!(unpacked.edit(r"getfattr --only-values -n user.a $'é\n'"), "1\n2");
}

#[test]
fn an_upload_merges_as_gnu_tar_does() {
    let gateway = Gateway::start();
    let source = workspace_with(&gateway, SOURCE);
    let workspace = workspace_with(&gateway, &format!("{PROJECT}; put hollow; xattr src user.kept 1"));
    for options in ["-cS", "-cSz"] {
        let archive = source.output(&format!("{TAR} --format=posix {options} ."));
        let expected = copy_of(&gateway, &workspace);
        untar(&gateway, &archive, &expected);
        let session = gateway.session_over(&workspace, on_disk());
        session.unpack(".", &archive).expect(200);
        session.tree().assert_is(&expected.tree(), options);
        session.edit(FINER_POINTS);
    }
}

#[test]
fn only_a_directory_that_the_upload_made_gets_the_archives_mode() {
    let gateway = Gateway::start();
    let archive = workspace_with(&gateway, "put file; chmod 750 .").output("tar -c .");
    let session = gateway.session();
    for path in ["/tmp", "/tmp/new/deep", "/dev/shm/new"] {
        session.unpack(path, &archive).expect(200);
    }
    let seen = session.sh("stat -c %a /tmp /tmp/new /tmp/new/deep /dev/shm/new; cat /tmp/{,new/deep/}file");
    assert_eq!(seen, "1777\n755\n750\n750\nfilefile");
}

#[test]
fn a_link_to_a_directory_stays_unless_it_leads_out() {
    let gateway = Gateway::start();
    let setup = "put top/usr/lib/old; mkdir beside; ln -s usr/lib top/lib; ln -s ../beside top/out";
    let session = gateway.session_over(&workspace_with(&gateway, setup), json!({}));
    session.unpack("top", &tar_of(&["first", "out/new"])).expect_error_naming(
        400,
        "INVALID_REQUEST_BODY",
        "out/new",
    );
    session
        .unpack("top", &workspace_with(&gateway, "put lib/new; put out/new").output("tar -c ."))
        .expect(200);
    assert_eq!(session.sh("find . -type f | sort"), "./top/out/new\n./top/usr/lib/new\n./top/usr/lib/old\n");
}

#[test]
fn attributes_of_another_system_are_left_out() {
    let gateway = Gateway::start();
    let options = "--format=posix --pax-option=SCHILY.xattr.com.apple.provenance:=1";
    let session = gateway.session();
    session
        .unpack(".", &workspace_with(&gateway, "put file").output(&format!("tar -c {options} file")))
        .expect(200);
    assert_eq!(session.sh("cat file"), "file");
}

#[test]
fn a_bad_archive_leaves_nothing_not_even_its_directory() {
    let gateway = Gateway::start();
    let session = gateway.session_over(&workspace_with(&gateway, PROJECT), limited_to_2_mib());
    let whole = tar_of(&["first", "second"]);
    let large = workspace_with(&gateway, "put a; head -c 1200K /dev/zero > b").output("tar -cz a b");
    for path in ["src", "new/deep"] {
        let bad =
            [b"no tar".to_vec(), whole[..1024].to_vec(), tar_of(&["first", "../up"]), tar_of(&["/tmp/far"])];
        assert_invalid(bad.map(|archive| session.unpack(path, &archive)));
        assert_eq!(session.changes(), [""; 0]);
    }
    session.unpack("one", &large).expect(200);
    session.unpack("two", &large).expect_error(413, "TOO_LARGE");
    assert_eq!(session.changes(), ["added one", "added one/a", "added one/b"]);
    assert_eq!(session.state()["status"], "active");
}

#[test]
fn what_cannot_be_read_fails_a_download_before_its_first_byte() {
    let gateway = Gateway::start();
    let setup =
        "chmod 755 .; put a/file; put a/z/secret; chmod 600 a/z/secret; put b/z/secret; chmod 700 b/z";
    let session = gateway.session_over(&workspace_with(&gateway, setup), json!({"uid": 1234}));
    session.pack("a").expect_error_naming(403, "PERMISSION_DENIED", "a/z/secret");
    assert_denied([session.pack("b")]);
}

#[test]
fn a_download_that_fails_half_way_is_whole_neither_to_http_nor_to_tar() {
    let gateway = Gateway::start();
    let session = gateway.session();
    // The first file is more than the sockets hold, so the second is not reached until the reply is read.
    session.sh("head -c 32M /dev/zero > a; echo > b; chmod 755 .");
    let mut connection = session.connect();
    let route = format!("{API}/session/{}/files/archive?path=.&user=1234", session.id);
    // Without chunks, the body is the tar itself.
    connection.send(format!("GET {route} HTTP/1.0\r\n{TOKEN_HEADER}: {TOKEN}\r\n\r\n"));
    assert_eq!(connection.status(), 200);
    let mut chunked = session.raw("GET", "/files/archive?path=.&user=1234", &[], 0);
    assert_eq!(chunked.status(), 200);
    session.sh("chmod 600 b");

    let [tar, chunks] = [connection, chunked].map(|mut connection| {
        let mut body = Vec::new();
        connection.socket.read_to_end(&mut body).unwrap();
        body
    });
    assert!(chunks.len() > 32 << 20 && !chunks.ends_with(b"\r\n0\r\n\r\n"));
    let scratch = gateway.workspace();
    std::fs::write(scratch.join("archive"), tar).unwrap();
    let verdicts = scratch.edit(
        "tar -tf archive 2>/dev/null || echo refused
        py 'import tarfile; tarfile.open(\"archive\").getnames()' 2>/dev/null || echo refused",
    );
    assert_eq!(verdicts, ".\na\nrefused\nrefused\n");
}

fn peak_kib(pid: u32) -> u64 {
    process::status_field(pid, "VmHWM").unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn memory_does_not_grow_with_the_files() {
    let gateway = Gateway::start();
    let session = gateway.session();
    session.sh("mkdir from; head -c 64M /dev/zero > from/large");
    let pids = [gateway.pid(), session.supervisor_pid()];
    let before = pids.map(peak_kib);
    session.unpack("to", &session.pack("from").expect(200).bytes).expect(200);
    session.sh("cmp from/large to/large");
    for (pid, before) in pids.into_iter().zip(before) {
        assert!(peak_kib(pid) < before + (24 << 10), "{before} KiB grew to {}", peak_kib(pid));
    }
}
