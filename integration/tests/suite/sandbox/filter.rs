//! The system call filter: beside Docker's, on the real kernel, and for 32-bit programs.

use std::collections::BTreeSet;

use isoexec_integration::{Gateway, Session, Value, text};
use isoexec_seccomp::{Filter, Machine};
use libc::{ENOSYS, EPERM};

use super::programs::unpacked;
use crate::fixtures::{one_session, read};

const DOCKERS_PROFILE: &str = "usr/share/gocode/src/github.com/docker/docker/profiles/seccomp/default.json";
/// What the filter allows beyond Docker's.
const FOR_DEBUGGERS: [&str; 2] = ["process_vm_readv", "process_vm_writev"];
/// What it refuses beyond Docker's, whatever the arguments.
const STRICTER: [&str; 4] = ["seccomp", "io_uring_setup", "io_uring_enter", "io_uring_register"];

/// `*_IOC_SHUTDOWN`, `XFS_IOC_SWAPEXT` in both sizes, `XFS_IOC_EXCHANGE_RANGE`, `FIFREEZE`, `EXT4_IOC_MOVE_EXT`,
/// `EXT4_IOC_SWAP_BOOT`, `EXT4_IOC_RESIZE_FS`, `BTRFS_IOC_SNAP_CREATE_V2` and `F2FS_IOC_MOVE_RANGE`.
#[rustfmt::skip]
const HARMFUL_IOCTLS: [u64; 10] = [
    0x8004_587d, 0xc0c0_586d, 0xc0a4_586d, 0x4028_5881, 0xc004_5877, 0xc028_660f, 0x6611, 0x4008_6610, 0x5000_9417,
    0xc020_f509,
];
/// `TCGETS`, `FIONREAD`, `FS_IOC_GETFLAGS`, `FS_IOC_FIEMAP`, `FS_IOC_FSGETXATTR`, `FICLONE` and `FIDEDUPERANGE`.
const HARMLESS_IOCTLS: [u64; 7] =
    [0x5401, 0x541b, 0x8008_6601, 0xc020_660b, 0x801c_581f, 0x4004_9409, 0xc018_9436];

/// The errno with which `program` fails a call, or zero if it lets it pass.
fn evaluate(program: &[u8], architecture: u32, number: u32, [first, second]: [u32; 2]) -> i32 {
    use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET};
    let data = [number, architecture, 0, 0, first, 0, second, 0, 0, 0];
    let (mut at, mut word) = (0, 0);
    loop {
        let step = &program[at * 8..][..8];
        let operand = u32::from_le_bytes(step[4..].try_into().unwrap());
        at += 1;
        match u32::from(step[0]) {
            BPF_RET if operand == libc::SECCOMP_RET_ALLOW => return 0,
            BPF_RET => return (operand ^ libc::SECCOMP_RET_ERRNO).try_into().unwrap(),
            code if code == BPF_LD | BPF_ABS => word = data[operand as usize / 4],
            code if code == BPF_ALU | BPF_AND => word &= operand,
            code if code == BPF_JMP | BPF_JA => at += operand as usize,
            code if code == BPF_JMP | BPF_JGE => at += usize::from(step[if word >= operand { 2 } else { 3 }]),
            code => panic!("unknown instruction {code:#x}"),
        }
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Whether one rule of Docker's profile lets a call with this first argument pass.
fn allows(rule: &Value, machine: &str, capabilities: &BTreeSet<String>, argument: u32) -> bool {
    let is_held = |capability: &Value| capabilities.contains(text(capability));
    let is_here = |name: &Value| name == machine;
    let (includes, excludes) = (&rule["includes"], &rule["excludes"]);
    let matches = |test: &Value| {
        let (argument, value) = (u64::from(argument), test["value"].as_u64().unwrap());
        assert_eq!(test["index"], 0);
        match text(&test["op"]) {
            "SCMP_CMP_EQ" => argument == value,
            "SCMP_CMP_NE" => argument != value,
            "SCMP_CMP_LT" => argument < value,
            "SCMP_CMP_GT" => argument > value,
            "SCMP_CMP_MASKED_EQ" => argument & value == test["valueTwo"].as_u64().unwrap_or(0),
            other => panic!("unknown test {other}"),
        }
    };
    rule["action"] == "SCMP_ACT_ALLOW"
        && list(&includes["caps"]).all(is_held)
        && !list(&excludes["caps"]).any(is_held)
        && (includes["arches"].is_null() || list(&includes["arches"]).any(is_here))
        && !list(&excludes["arches"]).any(is_here)
        && list(&rule["args"]).all(matches)
}

macro_rules! names {
    ($table:ident) => {
        |number| syscalls::$table::Sysno::new(number as usize).map(|call| call.name())
    };
}

#[test]
fn it_refuses_all_that_dockers_default_profile_does_and_little_more() {
    let gateway = Gateway::start();
    assert_eq!(gateway.capabilities()["seccomp_profile_sha256"], Filter::builtin().digest());
    let session = gateway.session_with(isoexec_integration::json!({"share_net": false}));
    let held = session.sh("setpriv --dump | sed -n 's/^Capability bounding set: //p'").to_uppercase();
    let capabilities: BTreeSet<_> = held.trim().split(',').map(|name| format!("CAP_{name}")).collect();
    let profile: Value = serde_json::from_str(&read(unpacked().join(DOCKERS_PROFILE))).unwrap();
    assert_eq!(profile["defaultAction"], "SCMP_ACT_ERRNO");

    type Names = fn(u32) -> Option<&'static str>;
    let abis: [(Machine, &str, u32, Names); 4] = [
        (Machine::X86, "amd64", 0xc000_003e, names!(x86_64)),
        (Machine::X86, "amd64", 0x4000_0003, names!(x86)),
        (Machine::Arm, "arm64", 0xc000_00b7, names!(aarch64)),
        (Machine::Arm, "arm64", 0x4000_0028, names!(arm)),
    ];
    let arguments: Vec<_> = (0..48).chain((6..32).map(|bit| 1 << bit)).chain([0x2_0008, u32::MAX]).collect();
    let mut faults = BTreeSet::new();
    for (machine, machine_name, architecture, name_of) in abis {
        let program = Filter::builtin_for(machine).into_bytes();
        for number in 0..1024 {
            let Some(name) = name_of(number) else {
                assert_eq!(evaluate(&program, architecture, number, [0, 0]), ENOSYS, "{number}");
                continue;
            };
            let name = if name == "fstatat" { "newfstatat" } else { name };
            let rules: Vec<_> = list(&profile["syscalls"])
                .filter(|rule| list(&rule["names"]).any(|other| other == name))
                .collect();
            for &argument in &arguments {
                let fixed_addresses = if name == "personality" { libc::ADDR_NO_RANDOMIZE as u32 } else { 0 };
                let is_allowed =
                    |argument| rules.iter().any(|rule| allows(rule, machine_name, &capabilities, argument));
                let may_pass = is_allowed(argument)
                    || is_allowed(argument & !fixed_addresses)
                    || FOR_DEBUGGERS.contains(&name);
                let is_stricter = STRICTER.contains(&name)
                    || matches!((name, argument), ("socket", 38 | 40) | ("socketcall", 1));
                let is_new = number >= 450 || ["clone3", "uretprobe"].contains(&name);
                let is_right = match evaluate(&program, architecture, number, [argument, 0]) {
                    0 => may_pass && !is_stricter,
                    EPERM => !may_pass || is_stricter || is_new,
                    errno => errno == ENOSYS && is_new,
                };
                if !is_right {
                    faults.insert(format!("{name} of {architecture:#x}"));
                }
            }
        }
        assert_eq!(evaluate(&program, architecture, 0x4000_0000, [0, 0]), EPERM, "x32");
        assert_eq!(evaluate(&program, 0x4000_0008, 0, [0, 0]), EPERM, "another machine's calls");
    }
    assert_eq!(faults, BTreeSet::new());
}

/// The errno of each call, which is its number and its first arguments. The rest are invalid.
fn errnos(session: &Session, calls: impl IntoIterator<Item = String>) -> Vec<i32> {
    let code: String =
        calls.into_iter().map(|call| format!("$! = 0; syscall({call}, -1, -1, -1); say $! + 0;")).collect();
    session.sh(&format!("perl -E '{code}'")).lines().map(|errno| errno.parse().unwrap()).collect()
}

#[test]
fn ioctls_that_shut_down_or_rewrite_a_file_system_are_refused() {
    let (_gateway, session) = one_session();
    // On no descriptor at all, a request that passes can do nothing.
    let on_nothing = |request: u64| format!("{}, -1, {request}", libc::SYS_ioctl);
    assert_eq!(errnos(&session, HARMFUL_IOCTLS.map(on_nothing)), [EPERM; 10]);
    // The kernel ignores the upper half.
    assert_eq!(errnos(&session, HARMFUL_IOCTLS.map(|request| on_nothing(request | 1 << 32))), [EPERM; 10]);
    assert_eq!(errnos(&session, HARMLESS_IOCTLS.map(on_nothing)), [libc::EBADF; 7]);
}

#[test]
fn sockets_to_the_hypervisor_and_the_kernels_ciphers_are_refused() {
    let (_gateway, session) = one_session();
    // The type is invalid, so no socket is made.
    let families = [libc::AF_VSOCK, libc::AF_ALG, libc::AF_UNIX, libc::AF_INET];
    let calls = families.map(|family| format!("{}, {family}", libc::SYS_socket));
    assert_eq!(errnos(&session, calls), [EPERM, EPERM, libc::EINVAL, libc::EINVAL]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_program_runs_under_the_same_filter() {
    use syscalls::x86::Sysno::*;
    let cases = [
        (close, -1, -1, libc::EBADF),
        (unshare, 0, 0, EPERM),
        (clone3, -1, -1, ENOSYS),
        (socket, libc::AF_UNIX, -1, libc::EINVAL),
        (socket, libc::AF_VSOCK, -1, EPERM),
        (socketcall, 1, 0, EPERM),
        (socketcall, 2, 0, libc::EFAULT),
        (ioctl, -1, 0x5401, libc::EBADF),
        (ioctl, -1, 0x6611, EPERM),
    ];
    let calls: String =
        cases.map(|(call, first, second, _)| format!("-call({}, {first}, {second}, 0),", call.id())).concat();
    let program = format!(
        r#"static int call(int number, int a, int b, int c) {{
            __asm__ volatile("int $0x80" : "+a"(number) : "b"(a), "c"(b), "d"(c) : "memory");
            return number;
        }}
        void _start(void) {{
            char errnos[] = {{{calls}}};
            call(4, 1, (int)errnos, sizeof errnos);
            call(1, 0, 0, 0);
        }}"#
    );
    let (_gateway, session) = one_session();
    session.upload("narrow.c", program).expect(200);
    let seen =
        session.sh("gcc -m32 -static -nostdlib -fno-pic -fno-stack-protector -o narrow narrow.c && ./narrow");
    assert_eq!(seen.bytes().map(i32::from).collect::<Vec<_>>(), cases.map(|case| case.3));
    assert_eq!(session.sh("linux32 uname -m"), "i686\n");
}
