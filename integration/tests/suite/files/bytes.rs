//! Names and contents are bytes.

use isoexec_integration::{Multipart, json};

use super::{FileCalls, assert_invalid, in_writable_modes, paths_beneath};

#[test]
fn any_name_survives_every_route() {
    let long = "n".repeat(255);
    let names = [
        " a b ",
        "-rf",
        "a\nb",
        "\"'\\",
        "%41+&=#?",
        "*[{",
        "日本語🦀",
        "e\u{301}",
        "...",
        ".wh.a",
        "\x01\x7f",
        &long,
    ];
    in_writable_modes(|session, workspace| {
        for name in names {
            let (first, second) = (format!("odd/{name}"), format!("{name}/{name}"));
            session.upload(&first, "old").expect(200);
            assert_eq!(session.sh("find odd -type f -printf %f"), name);
            assert_eq!(paths_beneath(workspace, session.search("odd", "*")), [&*first]);
            session.rename(&first, &second).expect(200);
            session.replace(&second, "old", "new").expect(200);
            session.post("/files/permissions", json!({&second: {"mode": 600}})).expect(200);
            assert_eq!(session.info(&second)["mode"], 600);
            assert_eq!(
                paths_beneath(workspace, session.on_path("GET", "/directories/list", name)),
                [&*second]
            );
            assert_eq!(session.download(&second).expect(200).text(), "new");
            session.on_path("DELETE", "/files", &second).expect(200);
            session.download(&second).expect(404);
            session.on_path("DELETE", "/directories", name).expect(200);
        }
        assert_invalid([session.upload(&format!("{long}n"), "too long")]);
    });
}

#[test]
fn a_name_that_is_not_utf8_is_escaped_as_python_does() {
    in_writable_modes(|session, _| {
        let form = Multipart::default().part("metadata", r#"{"path": "odd/caf\udce9"}"#).part("file", "old");
        session.request("POST", "/files/upload").multipart(&form).send().expect(200);
        assert_eq!(session.sh(r"cat odd/caf$'\xe9'"), "old");
        for route in ["/files/search?path=odd", "/directories/list?path=odd", "/files/info?path=odd/caf%E9"] {
            let reply = session.get(route).expect(200).text();
            assert!(reply.contains(r#"odd/caf\udce9""#), "{reply}");
        }
        for (route, body) in [
            ("/files/replace", r#"{"odd/caf\udce9": {"old": "old", "new": "new"}}"#),
            ("/files/permissions", r#"{"odd/caf\udce9": {"mode": 600}}"#),
            ("/directories", r#"{"odd/\udcff": {}}"#),
            ("/files/mv", r#"[{"src": "odd/caf\udce9", "dest": "odd/\udcff/\udc80"}]"#),
        ] {
            session.request("POST", route).body(body).send().expect(200);
        }
        assert_eq!(session.download(b"odd/\xff/\x80").expect(200).text(), "new");
        session.delete("/files?path=odd/%FF/%80").expect(200);
        session.delete("/directories?path=odd/%FF").expect(200);
        assert_eq!(session.sh("ls -A odd"), "");
    });
}

#[test]
fn any_content_survives_upload_download_and_replace() {
    let every_byte: Vec<u8> = (0..=255).collect();
    let contents: [&[u8]; 6] = [
        b"",
        b"\xef\xbb\xbfbom\r\n",
        b"\xff\xfeu\0t\0f\0",
        b"caf\xe9\r",
        b"\r\n--\r\n--x--\r\n\r\n",
        &every_byte,
    ];
    in_writable_modes(|session, _| {
        for content in contents {
            session.upload("file", content).expect(200);
            assert_eq!(session.download("file").expect(200).bytes, content);
            assert_eq!(
                session.run_with(json!({"code": "cat file", "output": "raw"})).bytes("stdout"),
                content
            );

            session.upload("file", [content, b"<old>", content].concat()).expect(200);
            session.replace("file", "<old>", "né\r\n").expect(200);
            assert_eq!(session.download("file").bytes, [content, "né\r\n".as_bytes(), content].concat());
        }
    });
}
