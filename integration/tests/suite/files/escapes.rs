//! Paths and links that leave the workspace, and files that are not files.

use std::path::{Path, PathBuf};

use isoexec_integration::{Gateway, Session, eventually, json, snapshot};

use super::{
    FileCalls, assert_invalid, assert_not_a_directory, every_read, every_write, in_all_modes,
    in_writable_modes,
};
use crate::trees::{Place, workspace_with};

/// A directory beside the workspace, shaped like its `src`.
fn neighbour(workspace: &Path) -> PathBuf {
    workspace.edit("put ../outside/main.py 'private to the host'; put ../outside/deep/private.py");
    workspace.with_file_name("outside")
}

/// Runs a test on balanced sessions. Their `/tmp` is the host's, so the workspace's neighbour shows and is not served.
fn beside_the_hosts_files(test: impl Fn(&Session, &Path)) {
    let gateway = Gateway::start();
    for mode in super::writable_modes() {
        let workspace = workspace_with(&gateway, super::PROJECT);
        test(
            &gateway.session_over(&workspace, json!({"workspace": mode, "profile": "balanced"})),
            &workspace,
        );
    }
}

#[test]
fn climbing_out_is_400_on_every_route() {
    in_all_modes(|session, workspace| {
        let outside = neighbour(workspace);
        let before = snapshot(&outside);
        for directory in ["../outside", "src/../../outside"] {
            let file = format!("{directory}/main.py");
            assert_invalid(every_read(session, directory, &file));
            assert_invalid(every_write(session, directory, &file));
        }
        assert_eq!(snapshot(&outside), before);
    });
}

#[test]
fn an_absolute_path_outside_is_400_on_every_route() {
    // With the balanced profile the host's /tmp is visible, and still not served.
    let gateway = Gateway::start();
    let workspace = gateway.directory("out");
    let outside = neighbour(&workspace);
    let before = snapshot(&outside);
    let session = gateway.session_over(&workspace, json!({"profile": "balanced"}));
    let directory = outside.to_str().unwrap();
    assert_invalid(every_read(&session, directory, &format!("{directory}/main.py")));
    assert_invalid(every_write(&session, directory, &format!("{directory}/main.py")));
    assert_eq!(snapshot(&outside), before);
}

#[test]
fn a_link_that_leaves_is_400_on_every_route() {
    beside_the_hosts_files(|session, workspace| {
        let outside = neighbour(workspace);
        let before = snapshot(&outside);
        session.edit(&format!("ln -s ../outside up; ln -s {} far; ln -s ../up src/chain", outside.display()));
        for directory in ["up", "far", "src/chain"] {
            let file = format!("{directory}/main.py");
            assert_invalid(every_read(session, directory, &file));
            assert_invalid(every_write(session, directory, &file));
            assert_invalid([session.rename("notes.txt", &file)]);
        }
        session.edit("ln -s ../outside/main.py last; ln -s ../outside/absent dangling; ln -s loop loop");
        for link in ["last", "dangling", "loop"] {
            let chmod = session.post("/files/permissions", json!({link: {"mode": 777}}));
            assert_invalid([session.download(link), session.upload(link, "x"), chmod]);
            assert_invalid([session.replace(link, "i", "o")]);
            assert_eq!(session.info(link)["type"], "symlink");
        }
        assert!(!session.search(".", "*").expect(200).text().contains("private"));
        session.delete("/files?path=last").expect(200);
        session.delete("/directories?path=far&path=src").expect(200);
        assert_eq!(snapshot(&outside), before);
    });
}

#[test]
fn links_that_stay_inside_are_followed() {
    in_writable_modes(|session, _| {
        session
            .edit("ln -s $PWD/src/deep absolute; ln -s ../../link src/deep/back; ln -s empty/new dangling");
        assert_eq!(session.download("absolute/back").expect(200).text(), "0123456789");
        assert_eq!(session.download("src-link/deep/../main.py").expect(200).text(), "src/main.py");
        session.upload("absolute/back", "through").expect(200);
        session.replace("link", "through", "links ").expect(200);
        session.upload("dangling", "made ").expect(200);
        session.upload("absolute/sub/file", "below").expect(200);
        let seen = session.edit("test -L link; test -L dangling; cat notes.txt empty/new src/deep/sub/file");
        assert_eq!(seen, "links made below");
    });
}

#[test]
fn swapping_a_directory_for_a_link_during_calls_reaches_nothing_outside() {
    beside_the_hosts_files(|session, workspace| {
        let outside = neighbour(workspace);
        let before = snapshot(&outside);
        session.edit(&format!("ln -s {} other", outside.display()));
        let swap = "import ctypes; libc = ctypes.CDLL(None); print('swapping', flush=True)
while True: libc.renameat2(-100, b'src', -100, b'other', 2)";
        let mut swapper = session.stream(json!({"code": "PATH=/usr/bin:$PATH python3", "stdin": swap}));
        swapper.until_output("swapping");

        let (mut served, mut refused) = (0, 0);
        eventually("calls have met both the directory and the link", || {
            let reads = every_read(session, "src", "src/main.py");
            for reply in reads.into_iter().chain(every_write(session, "src", "src/main.py")) {
                assert!([200, 400, 404].contains(&reply.status), "{reply:?}");
                assert!(!reply.text().contains("private"), "{reply:?}");
                served += usize::from(reply.status == 200);
                refused += usize::from(reply.status == 400);
            }
            served.min(refused) >= 40
        });
        assert_eq!(snapshot(&outside), before);
    });
}

#[test]
fn a_fifo_or_device_blocks_no_call() {
    let gateway = Gateway::start();
    for mode in super::writable_modes() {
        let workspace = workspace_with(&gateway, "mkfifo pipe; mknod zero c 1 5");
        let session = gateway.session_over(&workspace, json!({"workspace": mode}));
        for name in ["pipe", "zero"] {
            assert_eq!(session.info(name)["type"], "other");
            let lines = session.get(&format!("/files/download?path={name}&limit=1"));
            let list = session.on_path("GET", "/directories/list", name);
            assert_invalid([session.download(name), lines, session.replace(name, "a", "b")]);
            assert_not_a_directory([list, session.pack(name)]);
            let upload = session.upload(name, "bytes");
            assert!([200, 400].contains(&upload.status), "{upload:?}");
        }
        session.search(".", "*").expect(200);
        session.pack(".").expect(200);
        session.delete("/files?path=pipe&path=zero").expect(200);
        assert_eq!(session.sh("ls -A"), "");
    }
}
