//! `isoexec image build`.

use isoexec_integration::{Value, host, json, text};

use super::{await_nothing_but, gateway, sh};
use crate::images::store::oracle::root_of;

#[test]
fn a_directory_is_built_without_a_gateway() {
    let mut gateway = gateway();
    gateway.kill();
    let directory = gateway.directory("project");
    let files = r"mkdir -p context/d/keep context/huge; cd context; touch a d/x d/keep/y; ln -s /etc/passwd out; ln a hard
        setfattr -n user.kept -v yes hard
        truncate -s 1T huge/f; python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(chr(115))'
        printf '%s\r\n' a huge d '!d/keep' > ../File.dockerignore
        printf '%s\n' 'FROM base AS one' 'ARG A B' 'COPY . /c' 'RUN printf $A$B' 'FROM one' 'RUN echo oh; false' > ../File";
    host::sh(&directory, files);
    let run = |flags: &str| {
        let mut command = gateway.command();
        command
            .env("B", "2")
            .args(["image", "build", "-f"])
            .args(["File", "context"].map(|it| directory.join(it)));
        let output = command.args(flags.split(' ')).output().unwrap();
        (
            output.status.code(),
            String::from_utf8(output.stdout).unwrap(),
            String::from_utf8(output.stderr).unwrap(),
        )
    };
    let (code, printed, log) = run("-t t --target one --build-arg A=1 --arg B --json");
    assert_eq!((code, &*log), (Some(0), "[line 3] COPY . /c\n[line 4] RUN printf $A$B\n12\n"));
    let named: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(named["name"], json!("t:latest"));
    assert_eq!(
        run("-t t --target one --arg A=1 --arg B=2").1,
        format!("t:latest {}\n", text(&named["digest"]))
    );

    let (code, printed, log) = run("--no-cache --arg A=1");
    assert_eq!((code, &*printed), (Some(1), ""));
    assert!(
        log.ends_with("oh\nisoexec: Dockerfile line 6: RUN echo oh; false ended with exit code 1\n"),
        "{log}"
    );
    gateway.restart();
    let listing = sh(&gateway, "t", "cd /c; find . | sort | xargs; readlink out");
    assert_eq!(listing, ". ./d ./d/keep ./d/keep/y ./hard ./out\n/etc/passwd\n");
    let session = gateway.create(json!({"image": "t"}));
    assert_eq!(host::sh(root_of(&session), "getfattr --only-values -n user.kept c/hard"), "yes");
    session.end();
    await_nothing_but(&gateway, 2);
}
