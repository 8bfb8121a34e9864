//! Namespaces, capabilities, the system call filter, and the daemon's own state.

use std::fs;

use isoexec_integration::{Gateway, Session, TOKEN, json, new_id};

use crate::fixtures::{STRANGER, assert_fails, assert_read_only, one_session, with_media};

fn status_field(session: &Session, name: &str) -> String {
    session.sh(&format!("sed -n 's/^{name}:\\s*//p' /proc/self/status")).trim().into()
}

#[test]
fn each_session_has_namespaces_of_its_own_but_no_user_namespace() {
    let gateway = Gateway::start();
    let sessions = [gateway.session(), gateway.session()];
    for (kind, private) in
        [("pid", true), ("mnt", true), ("uts", true), ("ipc", true), ("net", false), ("user", false)]
    {
        let link = format!("/proc/self/ns/{kind}");
        let outside = format!("{}\n", fs::read_link(&link).unwrap().display());
        let [first, second] = sessions.each_ref().map(|session| session.sh(&format!("readlink {link}")));
        assert_eq!([first != outside, first != second], [private; 2], "{kind}");
    }
}

#[test]
fn only_the_sessions_processes_are_visible() {
    let (gateway, session) = one_session();
    gateway.session().sh("sleep 1000 &");
    assert_eq!(session.sh("echo /proc/[0-9]*"), "/proc/1 /proc/2\n");
}

#[test]
fn the_image_and_the_kernels_settings_are_read_only() {
    let gateway = with_media("mkdir volume; mount -t tmpfs tmpfs volume").start();
    let session = gateway.session();
    assert_read_only(&session, "/media/file");
    assert_read_only(&session, "/media/volume/file");
    let writable = "for path in / /etc /etc/passwd /usr /sys /sys/kernel /proc/sys/kernel/core_pattern /proc/sys/vm/drop_caches; do
        [ -w $path ] && echo $path; done; [ -f /proc/sysrq-trigger -a -w /proc/sysrq-trigger ] && echo sysrq; true";
    assert_eq!(session.sh(writable), "");
}

#[test]
fn temporary_directories_are_private_and_open_to_all() {
    let gateway = Gateway::start();
    let files = ["/tmp", "/var/tmp", "/dev/shm"].map(|directory| format!("{directory}/{}", new_id()));
    let (writer, neighbour) = (gateway.session_with(json!({"uid": STRANGER})), gateway.session());
    assert_eq!(writer.sh("stat -c %a /tmp /var/tmp /dev/shm"), "1777\n".repeat(3));
    for file in files {
        writer.sh(&format!("cp /bin/true {file} && {file}"));
        assert_fails(&neighbour, &format!("ls {file}"), "No such file");
        assert!(!fs::exists(file).unwrap());
    }
}

#[test]
fn balanced_shares_the_containers_tmp() {
    let gateway = Gateway::start();
    let shared = tempfile::tempdir_in("/tmp").unwrap();
    gateway.session_with(json!({"profile": "balanced"})).sh(&format!("touch {:?}/made", shared.path()));
    assert!(shared.path().join("made").exists());
    assert_fails(&gateway.session(), &format!("ls {:?}", shared.path()), "No such file");
}

#[test]
fn root_keeps_what_it_has_in_docker_and_others_nothing() {
    // CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP and NET_BIND_SERVICE; then SYS_CHROOT,
    // AUDIT_WRITE and SETFCAP.
    const FOR_ROOT: u64 = 0b101_1111_1011 | 1 << 18 | AUDIT_WRITE | 1 << 31;
    const AUDIT_WRITE: u64 = 1 << 29;
    const NET_RAW: u64 = 1 << 13;
    let gateway = Gateway::start();
    let lacking = Gateway::builder().prefix(["setpriv", "--bounding-set=-audit_write,-net_raw"]).start();
    for (gateway, uid, share_net, expected) in [
        (&gateway, 0, true, FOR_ROOT),
        (&gateway, 0, false, FOR_ROOT | NET_RAW),
        (&gateway, STRANGER, false, 0),
        (&lacking, 0, false, FOR_ROOT & !AUDIT_WRITE),
    ] {
        let session = gateway.session_with(json!({"uid": uid, "share_net": share_net}));
        let set = |name| u64::from_str_radix(&status_field(&session, name), 16).unwrap();
        assert_eq!(
            ["CapEff", "CapPrm", "CapBnd", "CapInh", "CapAmb"].map(set),
            [expected, expected, expected, 0, 0]
        );
        assert_eq!([status_field(&session, "NoNewPrivs"), status_field(&session, "Seccomp")], ["1", "2"]);
    }
    let root = gateway.session();
    assert_eq!(root.sh("touch file; chown 5:6 file; chmod 0 file; cat file; setpriv --reuid 5 id -u"), "5\n");
    assert_fails(&root, "mknod null c 1 3", "Operation not permitted");
}

#[test]
fn a_setuid_program_gains_nothing() {
    let gateway = with_media("install -m 4755 /usr/bin/id id").start();
    assert_eq!(gateway.session_with(json!({"uid": STRANGER})).sh("/media/id -u"), format!("{STRANGER}\n"));
}

#[test]
fn capabilities_and_setuid_that_root_gives_a_file_gain_nothing() {
    let (_gateway, session) = one_session();
    // The attribute gives DAC_OVERRIDE, permitted and effective.
    session.sh(r#"cd /tmp; cp /usr/bin/grep capable; install -m 4755 /usr/bin/grep setuid; python3 -c 'import os, struct
os.setxattr("capable", "security.capability", struct.pack("5I", 0x2000001, 2, 0, 0, 0))'"#);
    for program in ["capable", "setuid"] {
        let code =
            format!("setpriv --reuid 5 sh -c './{program} -E \"^(Uid|CapPrm)\" /proc/self/status' | xargs");
        assert_eq!(session.sh(&code), "Uid: 5 5 5 5 CapPrm: 0000000000000000\n");
    }
}

#[test]
fn the_filter_refuses_its_list() {
    use libc::*;
    let (_gateway, session) = one_session();
    // Every argument is invalid, so that a call which got past the filter would do nothing.
    let errno = |call: c_long, first: c_int| -> c_int {
        session
            .sh(&format!("perl -e 'syscall({call}, {first}, -1, -1, -1, -1, -1); print $! + 0'"))
            .parse()
            .unwrap()
    };
    #[rustfmt::skip]
    let denied = [
        SYS_mount, SYS_umount2, SYS_pivot_root, SYS_setns, SYS_unshare, SYS_name_to_handle_at,
        SYS_open_by_handle_at, SYS_kcmp, SYS_init_module, SYS_finit_module, SYS_delete_module, SYS_kexec_load,
        SYS_bpf, SYS_seccomp, SYS_add_key, SYS_request_key, SYS_keyctl, SYS_reboot, SYS_syslog, SYS_swapon,
        SYS_swapoff, SYS_acct, SYS_userfaultfd, SYS_open_tree, SYS_move_mount, SYS_fsopen, SYS_fsconfig,
        SYS_fsmount, SYS_fspick, SYS_mount_setattr, SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register,
        SYS_perf_event_open, SYS_fanotify_init, SYS_pidfd_getfd,
    ];
    for call in denied {
        assert_eq!(errno(call, -1), EPERM, "system call {call}");
    }
    // CLONE_THREAD without CLONE_SIGHAND is invalid.
    assert_eq!(errno(SYS_clone, CLONE_THREAD), EINVAL);
    for namespace in [CLONE_NEWUSER, CLONE_NEWNS, CLONE_NEWNET, CLONE_NEWPID] {
        assert_eq!(errno(SYS_clone, CLONE_THREAD | namespace), EPERM);
    }
    assert_eq!(errno(SYS_clone3, -1), ENOSYS);
    if cfg!(target_arch = "x86_64") {
        const X32: c_long = 0x4000_0000;
        assert_eq!(errno(X32 | SYS_getpid, -1), EPERM);
    }
}

#[test]
fn init_is_beyond_the_reach_of_root() {
    let (_gateway, session) = one_session();
    for file in ["environ", "mem", "root/etc/hostname", "fd/0"] {
        assert_fails(&session, &format!("head -c 1 /proc/1/{file}"), "Permission denied");
    }
    assert_fails(&session, "timeout 20 strace -p 1", "Operation not permitted");
    session.sh("[ $$ = 2 ] && for signal in TERM INT HUP STOP KILL; do kill -$signal 1; done; true");
    session.run("exit 1");
    assert_eq!(session.sh("echo alive"), "alive\n");
}

#[test]
fn programs_inherit_only_the_standard_descriptors() {
    let gateway = Gateway::builder().prefix(["sh", "-c", "exec \"$@\" 7</", "sh"]).start();
    let session = gateway.session();
    // 3 is the listing's own.
    assert_eq!(session.sh("ls /proc/self/fd"), "0\n1\n2\n3\n");
    assert_eq!(session.sh("for fd in /proc/$$/fd/*; do [ -d $fd ] && echo $fd; done; true"), "");
}

#[test]
fn our_state_is_out_of_sight_even_beneath_a_workspace_or_bind() {
    let builder = Gateway::builder().without("--access-token").allow_writable();
    isoexec_integration::write_file(builder.directory("run").join("token"), TOKEN);
    let gateway = builder.start();
    gateway.session().sh("touch neighbours-file");
    let root = gateway.root();
    let cases = [
        (json!({"profile": "balanced"}), root),
        (json!({"workspace": {"path": root, "mode": "rw"}}), root),
        (json!({"workspace": {"path": root, "mode": "ro"}}), root),
        (json!({"workspace": {"path": root, "persist": false}}), root),
        (json!({"workspace": {"path": root}}), root),
        (json!({"extra_writable": [root]}), root),
        (json!({"binds": [{"source": root, "dest": "/elsewhere"}]}), "/elsewhere".as_ref()),
    ];
    for (fields, seen_at) in cases {
        let session = gateway.session_with(fields.clone());
        let look = format!("cd {seen_at:?} && ls gateway.log; find run upper -mindepth 1 2>/dev/null; true");
        assert_eq!(session.sh(&look), "gateway.log\n", "{fields}");
        let token = session.download(seen_at.join("run/token").to_str().unwrap());
        assert!((400..500).contains(&token.status), "{fields}: {token:?}");
    }
}

#[test]
fn our_state_is_out_of_sight_when_it_is_part_of_the_image() {
    let gateway = with_media("").args(["--isolation-upper-root", "/media/uppers"]).start();
    gateway.session().sh("touch neighbours-file");
    assert_eq!(gateway.session().sh("find /media -mindepth 2"), "");
}

#[test]
fn devices_work_with_and_without_the_right_to_make_them() {
    for capabilities in ["--bounding-set=-sys_time", "--bounding-set=-mknod"] {
        let gateway = Gateway::builder().prefix(["setpriv", capabilities]).start();
        let session = gateway.session_with(json!({"uid": STRANGER}));
        let numbers = session.sh("cd /dev; stat -c '%a %t:%T' null zero full random urandom tty | xargs");
        assert_eq!(numbers, "666 1:3 666 1:5 666 1:7 666 1:8 666 1:9 666 5:0\n");
        assert_eq!(session.sh("echo lost > null; head -qc 2 zero urandom | wc -c"), "4\n");
        assert_fails(&gateway.session(), "chmod 666 /dev/null", "Read-only file system");
    }
}
