//! A session sees the same under the native isolator as under bwrap, or less.

use std::collections::{BTreeMap, BTreeSet};

use isoexec_integration::{Session, json, merged};

use crate::fixtures::{STRANGER, with_media};

/// Commands whose output must be equal.
const SAME: [&str; 8] = [
    "grep -E '^(Uid|Gid|Groups|Umask|Cap...|NoNewPrivs|Seccomp|Seccomp_filters|Sig(Ign|Blk)):' /proc/self/status",
    "echo $$ $PPID $(uname -n) $PWD; cut -d' ' -f5-7 /proc/$$/stat; ulimit -a; cat /proc/self/oom_score_adj",
    "ls /proc/self/fd /proc/$$/fd",
    "env | sort",
    "find /dev -mindepth 1 -printf '%p %y %m %U %l\\n' | sort; stat -Lc '%n %t:%T' /dev/{null,zero,full,random,urandom,tty,ptmx}",
    "stat -c '%n %a %u' / /tmp /var/tmp /run /dev ~; ls -A /run",
    "for path in /proc/{sys/kernel/core_pattern,sysrq-trigger,irq,bus,kcore,keys}; do echo $path $([ -w $path ]; echo $?); done",
    "for kind in user net cgroup time; do readlink /proc/self/ns/$kind; done",
];
const RESTRICTIONS: [&str; 4] = ["ro", "nosuid", "nodev", "noexec"];

/// Each visible mount point, with its file system and restrictions.
fn mounts(session: &Session) -> BTreeMap<String, (String, BTreeSet<&'static str>)> {
    let table = session.sh("while read -r _ _ _ _ point options rest; do
        [ -e \"$point\" ] && echo $point $options $(stat -fc %T \"$point\"); done < /proc/self/mountinfo; true");
    let entry = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        let restrictions =
            RESTRICTIONS.into_iter().filter(|flag| words[1].split(',').any(|option| option == *flag));
        (words[0].to_owned(), (words[2..].concat(), restrictions.collect()))
    };
    table.lines().map(entry).collect()
}

#[test]
fn native_shows_the_same_or_stricter() {
    let gateways = ["bwrap", "native"].map(|isolator| {
        let state = ["--isolator", isolator, "--isolation-allowed-writable", "/media"];
        with_media("mkdir project cache data grader").args(state).start()
    });
    assert_eq!(
        gateways.each_ref().map(|gateway| gateway.capabilities()["isolator"].take()),
        ["bwrap", "native"]
    );
    let shapes = [
        json!({}),
        json!({"profile": "balanced", "workspace": {"mode": "rw"}, "extra_writable": ["/media/cache"]}),
        json!({"uid": STRANGER, "workspace": {"mode": "ro"}, "hide": ["/media/grader"],
            "binds": [{"source": "/media/data", "dest": "/data", "readonly": true}]}),
    ];
    for shape in shapes {
        let body = merged(json!({"workspace": {"path": "/media/project"}}), shape);
        let [bwrap, native] = gateways.each_ref().map(|gateway| gateway.create(body.clone()));
        for command in SAME {
            assert_eq!(native.run(command).stdout, bwrap.run(command).stdout, "{command}\nfor {body}");
        }

        // Each gateway masks its own scratch directory.
        let [expected, actual] =
            [(&bwrap, &gateways[0]), (&native, &gateways[1])].map(|(session, gateway)| {
                let rename = |(point, mount): (String, _)| {
                    (point.replace(gateway.root().to_str().unwrap(), "SCRATCH"), mount)
                };
                mounts(session).into_iter().map(rename).collect::<BTreeMap<_, _>>()
            });
        for (point, (kind, restrictions)) in &expected {
            let found = actual.get(point);
            let as_strict = found.is_some_and(|found| found.0 == *kind && found.1.is_superset(restrictions));
            assert!(
                as_strict,
                "{point} is {kind} {restrictions:?} under bwrap, {found:?} under native, for {body}"
            );
        }
        for (point, (_, restrictions)) in actual.iter().filter(|(point, _)| !expected.contains_key(*point)) {
            assert!(restrictions.contains("ro"), "only native has the writable mount {point}, for {body}");
        }
    }
}
