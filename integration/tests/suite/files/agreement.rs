//! The shell and the routes see the same files, whichever changed them.

use isoexec_integration::{Gateway, git_repository, json};

use super::{FileCalls, every_read, every_write, in_writable_modes, paths_beneath, writable_modes};
use crate::trees::{Gate, Place};

#[test]
fn the_shell_sees_an_upload_where_it_has_just_looked() {
    in_writable_modes(|session, _| {
        assert_eq!(session.run("cat a src/b/c").exit_code, 1);
        assert_eq!(session.sh("cat notes.txt"), "0123456789");
        for path in ["a", "src/b/c", "notes.txt"] {
            session.upload(path, "new ").expect(200);
        }
        assert_eq!(session.sh("cat a src/b/c notes.txt"), "new new new ");
    });
}

#[test]
fn the_routes_see_what_the_shell_did() {
    in_writable_modes(|session, workspace| {
        session.download("notes.txt").expect(200);
        session.download("src/new.py").expect(404);
        session.edit("rm notes.txt; rm -r src; put src/new.py; chmod 600 lines.txt; printf six >> lines.txt");
        for gone in ["notes.txt", "link", "src/main.py"] {
            session.download(gone).expect_error(404, "FILE_NOT_FOUND");
        }
        session.on_path("GET", "/files/info", "notes.txt").expect(404);
        assert!(session.download("lines.txt").text().ends_with("five\nsix"));
        assert_eq!(session.info("lines.txt")["mode"], 600);
        assert_eq!(paths_beneath(workspace, session.search(".", "*.py")), [".hidden.py", "src/new.py"]);
        let listed = paths_beneath(workspace, session.get("/directories/list?path=."));
        assert_eq!(listed.join("\n") + "\n", session.sh("LC_ALL=C ls -A"));
    });
}

#[test]
fn git_sees_only_the_deletion_and_the_moves() {
    let gateway = Gateway::start();
    for mode in writable_modes() {
        let workspace = gateway.workspace();
        git_repository(&workspace);
        let session = gateway.session_over(&workspace, json!({"workspace": mode}));
        session.delete("/files?path=README.md").expect(200);
        assert_eq!(session.sh("git status --porcelain --ignored"), " D README.md\n");

        session.rename("docs", "manual").expect(200);
        let status = session.edit("git mv calculator sums; git add -A; git status --porcelain --ignored");
        let moves = "R  docs/guide.md -> manual/guide.md\nR  calculator/__init__.py -> sums/__init__.py\n";
        assert_eq!(status, format!("D  README.md\n{moves}"));
    }
}

#[test]
fn a_lower_directory_moves_by_rename() {
    in_writable_modes(|session, _| {
        session.edit("py 'os.rename(\"src/deep\", \"empty/deeper\")'");
        session.rename("empty", "full").expect(200);
        assert_eq!(session.download("full/deeper/util.py").expect(200).text(), "src/deep/util.py");
        assert_eq!(
            session.sh("echo src/* full/*/*"),
            "src/main.py full/deeper/data.bin full/deeper/util.py\n"
        );
    });
}

#[test]
fn every_route_works_while_a_run_is_busy() {
    in_writable_modes(|session, _| {
        let (gate, run) = Gate::busy_run(session, "cat src/moved");
        let reads = every_read(session, "src", "src/main.py");
        for reply in reads.into_iter().chain(every_write(session, "src", "src/main.py")) {
            reply.expect(200);
        }
        drop(gate);
        assert_eq!(run.finish().success(), "overwrotten");
    });
}

#[test]
fn relative_paths_start_at_the_workspace_wherever_the_shell_is() {
    in_writable_modes(|session, _| {
        session.sh("cd src");
        session.upload("here", "top").expect(200);
        assert_eq!(session.sh("cat ../here"), "top");
    });
}
