//! Checkpoints taken while other processes hold the session's files.

use isoexec_integration::{Gateway, eventually, eventually_some, json};

use super::PROJECT;
use crate::trees::{Calls, Gate, Place, on_each_upper, workspace_with};

#[test]
fn an_open_writer_lives_on_and_never_changes_the_checkpoint() {
    on_each_upper(|gateway, fields| {
        for log in ["log", "/tmp/log", "~/.checkpoint-log"] {
            println!("-- {log}");
            let session = gateway.session_with(fields.clone());
            let read = format!("cat {log}");
            let mut writer = Gate::process(&session, &format!("exec 3>{log}; cd /"));
            let taken = ["one", "two"].map(|word| {
                writer.tell(&format!("echo {word} >&3"));
                session.checkpoint()
            });
            let fork = session.fork();
            writer.tell("echo three >&3");
            assert_eq!(session.sh(&read), "one\ntwo\nthree\n");
            assert_eq!(fork.sh(&read), "one\ntwo\n");

            session.rollback(Some(&taken[0]));
            writer.assert_killed();
            assert_eq!(session.sh(&read), "one\n");
            session.rollback(Some(&taken[1]));
            assert_eq!(session.sh(&read), "one\ntwo\n");
        }
    });
}

#[test]
fn a_process_that_only_stands_in_the_workspace_shares_the_shell_s_view() {
    on_each_upper(|gateway, fields| {
        let session = gateway.session_over(&workspace_with(gateway, PROJECT), fields);
        session.edit("rm doomed; mv dir moved; rm -r moved/sub; put moved/sub/new; ln file twin");
        let mut process = Gate::process(&session, "cd moved");
        let view = session.tree();
        let checkpoint = session.checkpoint();
        process.tell("echo process > theirs");
        assert_eq!(session.sh("cat moved/theirs; touch moved/ours"), "process\n");
        process.tell("test -e ours");
        session.rollback(Some(&checkpoint));
        session.tree().assert_is(&view, "the checkpoint");
        session.sh("test file -ef twin");
    });
}

#[test]
fn a_shared_mapping_never_changes_the_checkpoint() {
    let gateway = Gateway::start();
    let session = gateway.session();
    // With no descriptor and no working directory in the workspace, only the mapping holds it.
    let mapper = "import ctypes, os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
libc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p
file = os.open('mapped', os.O_RDWR); memory = libc.mmap(None, 3, 3, 1, file, 0); os.close(file); os.chdir('/')
print(os.getpid(), flush=True); signal.sigwait([signal.SIGUSR1]); ctypes.memmove(memory, b'new', 3)";
    session.upload("mapped", "old").expect(200);
    let run = session.background(json!({"code": "PATH=/usr/bin:$PATH exec python3", "stdin": mapper}));
    eventually("the file is mapped", || session.logs(&run).ends_with('\n'));
    let checkpoint = session.checkpoint();
    session.sh(&format!("kill -USR1 {}", session.logs(&run)));
    assert_eq!(session.wait_for(&run)["exit_code"], 0);
    assert_eq!(session.sh("cat mapped"), "new");
    session.rollback(Some(&checkpoint));
    assert_eq!(session.sh("cat mapped"), "old");
}

#[test]
fn a_busy_writer_is_caught_at_one_moment() {
    let gateway = Gateway::start();
    let session = gateway.session();
    session.sh("touch a z; (for ((n = 0; n < 1000000; n++)); do echo $n >> a; echo $n >> z; done) &");
    let taken = [(); 5].map(|()| session.checkpoint());
    for checkpoint in taken {
        session.rollback(Some(&checkpoint));
        let ahead = session.sh("echo $(( $(wc -l < a) - $(wc -l < z) ))");
        assert!(["0\n", "1\n"].contains(&&*ahead), "a is {ahead} lines ahead");
    }
}

#[test]
fn a_descriptor_of_the_shell_itself_never_changes_the_checkpoint() {
    let gateway = Gateway::start();
    let session = gateway.session();
    session.sh("exec 5>log; echo one >&5");
    let checkpoint = session.checkpoint();
    assert_eq!(session.sh("echo two >&5; cat log"), "one\ntwo\n");
    session.rollback(Some(&checkpoint));
    assert_eq!(session.sh("cat log"), "one\n");
}

#[test]
fn a_job_under_job_control_never_notices_being_held_still() {
    let gateway = Gateway::start();
    let session = gateway.session();
    // Each bash asks `wait` about stops, as tmux does, and `script` reads the cause of each SIGCHLD.
    session.upload("outer", "bash --norc -i inner; echo \"outer $?\"\n").expect(200);
    session
        .upload("inner", "set -m; sh -c 'echo \"job $$.\"; exec sleep 1000'; echo \"inner $?\"\n")
        .expect(200);
    let terminal = "script -qec \"bash --norc -ic '. ./outer'\" /dev/null";
    let run = session.background(json!({"code": terminal, "stdin_open": true}));
    let job = eventually_some("the job starts", || {
        Some(session.logs(&run).split_once("job ")?.1.split_once('.')?.0.to_owned())
    });
    for round in 0..10 {
        session.sh(&format!("touch {round}"));
        session.checkpoint();
        session.fork().end();
        session.diff();
        session.commit(json!({}));
    }
    session.sh(&format!("kill {job}"));
    session.wait_for(&run);
    let log = session.logs(&run);
    assert!(log.contains("inner 143") && log.contains("outer 0") && !log.contains("Stopped"), "{log}");
}
