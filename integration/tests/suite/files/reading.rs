//! Info, download, search and list, in every mode.

use isoexec_integration::{Gateway, json, text};

use super::{FileCalls, assert_invalid, assert_refused, in_all_modes, paths_beneath};
use crate::fixtures::assert_has;
use crate::trees::workspace_with;

#[test]
fn info_describes_each_path_as_it_was_spelled() {
    in_all_modes(|session, workspace| {
        let absolute = format!("{}/src/../link", workspace.display());
        let request =
            session.request("GET", "/files/info").query("path", "./notes.txt").query("path", "src/");
        let reply = request.query("path", &absolute).send().expect(200).json();
        let notes = &reply["./notes.txt"];
        assert_has(
            notes,
            json!({"path": workspace.join("notes.txt"), "type": "file", "size": 10, "mode": 640}),
        );
        assert_has(notes, json!({"owner": "root", "group": "root"}));
        assert!(text(&notes["modified_at"]).starts_with("2020-09-13T12:26:40"), "{notes}");
        assert!(text(&notes["created_at"]) >= "2020", "{notes}");
        assert_eq!(reply["src/"]["type"], "directory");
        assert_eq!(reply[&absolute]["type"], "symlink");
        assert_eq!(session.get("/files/info").expect(200).json(), json!({}));
    });
}

#[test]
fn a_missing_path_is_404_and_no_path_is_400() {
    in_all_modes(|session, _| {
        for route in ["/files/info", "/files/download", "/directories/list"] {
            session.on_path("GET", route, "src/absent").expect_error_naming(404, "FILE_NOT_FOUND", "absent");
        }
        session.get("/files/info?path=notes.txt&path=absent").expect_error(404, "FILE_NOT_FOUND");
        assert_eq!(session.search("absent", "*").expect(200).json(), json!([]));
        let routes = ["/files/download", "/files/search", "/directories/list"];
        assert_refused(routes.map(|route| session.get(route)), 400, "MISSING_QUERY");
        assert_invalid([session.download("notes\0.txt")]);
    });
}

#[test]
fn download_gives_an_attachment_of_known_length() {
    in_all_modes(|session, workspace| {
        let reply = session.download(format!("{}/notes.txt", workspace.display())).expect(200);
        assert_eq!(reply.text(), "0123456789");
        assert_eq!(reply.header("Content-Length"), Some("10"));
        assert_eq!(reply.header("Content-Type"), Some("application/octet-stream"));
        let disposition = reply.header("Content-Disposition").unwrap();
        assert!(disposition.starts_with("attachment") && disposition.contains("notes.txt"), "{disposition}");
    });
}

#[test]
fn download_serves_a_range() {
    in_all_modes(|session, _| {
        let ranged = |range| session.request("GET", "/files/download?path=notes.txt").header("Range", range);
        for (range, content, served) in [
            ("bytes=2-4", "234", "bytes 2-4/10"),
            ("bytes=7-", "789", "bytes 7-9/10"),
            ("bytes=-2", "89", "bytes 8-9/10"),
            ("bytes=8-99", "89", "bytes 8-9/10"),
            ("bytes=-99", "0123456789", "bytes 0-9/10"),
            ("bytes=0-0,5-6", "0", "bytes 0-0/10"),
        ] {
            let reply = ranged(range).send().expect(206);
            assert_eq!((&*reply.text(), reply.header("Content-Range")), (content, Some(served)), "{range}");
        }
        let bad = ["bytes=10-", "bytes=5-2", "bytes=x-y", "lines=1-2"];
        assert_refused(bad.map(|range| ranged(range).send()), 416, "UNKNOWN");
        assert_invalid([ranged("bytes=0-1").query("offset", "1").send()]);
    });
}

#[test]
fn download_serves_lines() {
    in_all_modes(|session, _| {
        let lines = |query| session.get(&format!("/files/download?path=lines.txt&{query}"));
        for (query, expected) in [
            ("offset=1", "one\ntwo\n\nfour\nfive"),
            ("limit=1", "one"),
            ("offset=2&limit=3", "two\n\nfour"),
            ("offset=5&limit=100", "five"),
            ("offset=6", ""),
        ] {
            let reply = lines(query).expect(200);
            assert_eq!(reply.text(), expected, "{query}");
            assert!(reply.header("Content-Type").unwrap().starts_with("text/plain"));
        }
        assert_invalid(["offset=0", "limit=0", "offset=-1", "limit=many"].map(lines));
    });
}

#[test]
fn lines_longer_than_any_buffer_come_whole() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    let lines: Vec<_> = (0..24).map(|power| "x".repeat((1 << (power % 21)) - 1)).collect();
    std::fs::write(workspace.join("long"), lines.join("\r\n")).unwrap();
    let reply = gateway.session_over(&workspace, json!({})).get("/files/download?path=long&offset=2");
    assert!(reply.expect(200).text() == lines[1..].join("\n"));
}

#[test]
fn search_matches_base_names_and_paths() {
    in_all_modes(|session, workspace| {
        let found = |path, pattern| paths_beneath(workspace, session.search(path, pattern));
        let python = [".hidden.py", "src/deep/util.py", "src/main.py"];
        assert_eq!(found(".", "*.py"), python);
        assert_eq!(found(".", "**/*.py"), python);
        assert_eq!(found(".", "src/*.py"), ["src/main.py"]);
        assert_eq!(found("src", "deep/*"), ["src/deep/data.bin", "src/deep/util.py"]);
        assert_eq!(found(".", "[ln]??es.txt"), ["lines.txt", "notes.txt"]);
        assert_eq!(found(".", "deep"), [""; 0]);
        let everything = paths_beneath(workspace, session.get("/files/search?path=src"));
        assert_eq!(everything, ["src/deep/data.bin", "src/deep/util.py", "src/main.py"]);
        assert_invalid([session.search(".", "[")]);
    });
}

#[test]
fn list_goes_depth_first_and_not_through_links() {
    in_all_modes(|session, workspace| {
        let list = |query| session.get(&format!("/directories/list?{query}"));
        let listed = |query| paths_beneath(workspace, list(query)).join(" ");
        assert_eq!(listed("path=src"), "src/deep src/main.py");
        assert_eq!(listed("path=src&depth=9"), "src/deep src/deep/data.bin src/deep/util.py src/main.py");
        assert_eq!(
            listed("path=.&depth=2"),
            ".hidden.py empty lines.txt link notes.txt src src/deep src/main.py src-link"
        );
        assert_eq!(listed("path=src&depth=0"), "");
        assert_eq!(listed("path=empty"), "");
        assert_invalid([list("path=src&depth=-1")]);
    });
}

#[test]
fn a_wide_directory_is_searched_and_listed_whole() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, "touch {1000..3999}");
    let session = gateway.session_over(&workspace, json!({}));
    session.sh("rm 1???; touch {4000..4999}");
    let expected: Vec<_> = (2000..5000).map(|name| name.to_string()).collect();
    assert_eq!(paths_beneath(&workspace, session.search(".", "*")), expected);
    assert_eq!(paths_beneath(&workspace, session.get("/directories/list?path=.")), expected);
}
