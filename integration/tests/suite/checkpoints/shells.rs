//! A fork, or a session that is rolled back, may have no main shell until a run needs one.

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, Image, Session, json};

use crate::fixtures::without_spares;
use crate::sessions::spares::await_spares_with;
use crate::trees::Calls;

fn fresh(session: &Session, code: &str) -> String {
    session.run_with(json!({"code": code, "fresh": true})).success()
}

fn has_shell(session: &Session) -> bool {
    fresh(session, "cat /proc/[0-9]*/cmdline").contains("/dev/shell/commands")
}

#[test]
fn a_fork_gets_its_shell_with_the_first_run_in_it() {
    let gateway = without_spares().start();
    let parent = gateway.session();
    parent.sh("mkdir inner; cd inner; word=kept; say() { echo $word; }");
    let fork = parent.fork();
    assert!(has_shell(&parent) && !has_shell(&fork));

    fresh(&fork, "echo one >file");
    let checkpoint = fork.checkpoint();
    fresh(&fork, "echo two >file");
    fork.rollback(Some(&checkpoint));
    fresh(&fork, "mv inner moved");
    let background = fork.background(json!({"code": "say; basename $PWD"}));
    fork.wait_for(&background);
    assert_eq!(fork.logs(&background), "kept\nmoved\n");
    assert!(!has_shell(&fork));

    assert_eq!(fork.sh("say; basename $PWD; cat ../file; echo $$"), "kept\nmoved\none\n2\n");
    fork.rollback(Some(&checkpoint));
    assert!(has_shell(&fork));
}

#[test]
fn a_server_that_comes_first_leaves_the_shell_its_pid() {
    let gateway = without_spares().start();
    let fork = gateway.session().fork();
    fork.background(json!({"code": "sleep 100"}));
    assert_eq!(fork.sh("echo $$"), "2\n");
}

#[test]
fn a_lone_process_of_a_session_with_no_shell_is_held_to_its_limit() {
    let gateway = without_spares().start();
    let fork = gateway.session_with(crate::fixtures::limited_to_2_mib()).fork();
    let later = "import os, signal as s; s.pthread_sigmask(s.SIG_BLOCK, [s.SIGUSR1]); os.close(3); s.sigwait([s.SIGUSR1]); \
        os.write(1, bytes(20 << 20)); s.pause()";
    fresh(&fork, &format!("(python3 -c '{later}' 3>&1 >large 2>&1 </dev/null &) | cat"));
    let mut inside = process::descendants(fork.supervisor_pid()).into_iter();
    process::signal(
        inside.find(|&pid| process::command_line(pid).contains("sigwait")).unwrap(),
        Signal::USR1,
    );
    assert_eq!(crate::fixtures::await_death(&fork)["reason"], "upper_limit");
}

#[test]
fn a_fork_has_the_bash_of_its_image_with_or_without_a_spare() {
    let damages = [
        "rm /bin/bash; cp /bin/busybox /bin/bash",
        "rm $(find / -xdev -name 'libc.so*')",
        "chmod 0 $(find / -xdev -name 'ld-*')",
        "echo 'word=spoilt; exit' >/startup",
    ];
    for spares in [0, 1] {
        let gateway = Gateway::builder().args(["--spares", &spares.to_string()]).start();
        gateway.import("task", Image::busybox().with_bash().archive());
        for damage in damages {
            let envs = if damage.contains("/startup") { json!({"BASH_ENV": "/startup"}) } else { json!({}) };
            let parent = gateway.create(json!({"image": "task", "envs": envs}));
            parent.sh(&format!("{damage} && word=kept"));
            assert_ne!(parent.run("/bin/bash -c 'echo $BASH_VERSION' | grep .").exit_code, 0, "{damage}");
            // Spares are prepared for what recurs.
            (0..2).for_each(|_| parent.fork().end());
            await_spares_with(&gateway, spares, "/dev/shell/commands");
            assert_eq!(parent.fork().sh("echo ${BASH_VERSION:+real} $word"), "real kept\n", "{damage}");
        }
    }
}

#[test]
fn a_fork_of_work_that_left_the_system_alone_needs_no_shell() {
    let gateway = without_spares().start();
    gateway.import("task", Image::busybox().with_bash().archive());
    let parent = gateway.create(json!({"image": "task"}));
    parent.sh("mkdir -p /app /etc; echo >/app/code; echo >/etc/app.conf");
    assert!(!has_shell(&parent.fork()));
    parent.sh("echo >/etc/ld.so.preload");
    assert!(has_shell(&parent.fork()));
}
