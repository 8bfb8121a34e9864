//! What counts toward a limit.

use isoexec_integration::{Gateway, json, merged};

use super::{FLOOD, assert_stopped, limited_to};
use crate::fixtures::{STRANGER, owned_by, without_spares};
use crate::trees::workspace_with;

#[test]
fn a_removed_file_counts_while_it_is_open_or_mapped() {
    let gateway = Gateway::start();
    let mapped = r#"python3 -c '
import ctypes, os, time
map = ctypes.CDLL(None).mmap
map.argtypes = [ctypes.c_void_p, ctypes.c_size_t] + [ctypes.c_int] * 3 + [ctypes.c_long]
for _ in range(6):
    file = os.open("file", os.O_CREAT | os.O_RDWR)
    os.unlink("file")
    os.write(file, bytes(1 << 20))
    map(None, 4096, 1, 1, file, 0)
    os.close(file)
time.sleep(25)'"#;
    for id in [0, STRANGER] {
        for code in [&format!("exec 3>log; rm log; {FLOOD} >&3"), &format!("PATH=/usr/bin {mapped}")] {
            let workspace = gateway.workspace();
            let session = gateway.session_over(&workspace, merged(limited_to(4), owned_by(id, &workspace)));
            assert_stopped(&session, code, "over its limit");
        }
    }
}

#[test]
fn an_upload_frees_only_what_the_top_alone_holds() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, "head -c 8M /dev/zero > base");
    let session = gateway.session_over(&workspace, limited_to(10));
    let upload = |path| session.upload(path, vec![0; 8 << 20]);
    session.sh("head -c 7M /dev/zero > own; ln own twin");
    upload("base").expect_error(413, "TOO_LARGE");
    upload("own").expect_error(413, "TOO_LARGE");
    session.sh("rm twin");
    upload("own").expect(200);
    upload("own").expect(200);
    session.post("/checkpoints", json!({})).expect(201);
    upload("own").expect_error(413, "TOO_LARGE");
    assert_eq!(session.sh("echo alive"), "alive\n");
}

#[test]
fn a_fork_counts_what_it_inherited() {
    let gateway = Gateway::start();
    let session = gateway.session_with(limited_to(4));
    session.sh("touch {1..300}; head -c 3M /dev/zero > large");
    let forks = session.post("/fork", json!({"count": 2})).expect(201).json();
    for fork in forks["sessions"].as_array().unwrap() {
        let fork = gateway.attach(fork["session_id"].as_str().unwrap());
        fork.upload("more", vec![0; 2 << 20]).expect_error(413, "TOO_LARGE");
    }
}

#[test]
fn an_overlay_with_its_upper_in_memory_is_one_file_system() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, "mkdir sub; head -c 4M /dev/zero > sub/base");
    let session = gateway.session_over(&workspace, json!({"workspace": {"persist": false}}));
    let kib: u64 = session.sh("head -c 4M /dev/zero > own; du -skx . | cut -f1").trim().parse().unwrap();
    assert!((8192..8300).contains(&kib), "{kib}");
}

#[test]
fn many_files_do_not_let_a_session_run_on() {
    let gateway = without_spares().mounts("mkdir upper; mount -t tmpfs -o size=1g tmpfs upper").start();
    let session = gateway.session_with(limited_to(16));
    session.sh("seq 30000 | xargs touch");
    assert_stopped(&session, &format!("{FLOOD} > log"), "over its limit");
    let written = gateway.namespace().sh(gateway.upper_root(), "stat -c %s layers/*/upper/log");
    assert!(written.trim().parse::<u64>().unwrap() < 128 << 20, "{written}");
}
