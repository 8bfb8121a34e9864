//! `isoexec image`.

use std::process::Command;

use isoexec_integration::{Gateway, Registry, Value, digest, host, json, text, write_file};

use super::{image_of, names};
use crate::cli::{assert_fails, json_of, outcome};
use crate::fixtures::{assert_has, read, without_spares};

/// `isoexec image WORDS`, in the scratch directory.
fn image(gateway: &Gateway, words: &str) -> Command {
    let mut command = gateway.command();
    command.arg("image").args(words.split(' ')).current_dir(gateway.root());
    command
}

/// `script` in bash, with the gateway's environment and the executable as `$isoexec`.
fn shell(gateway: &Gateway, script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-o", "pipefail", "-ec", script]).current_dir(gateway.root()).env_clear();
    command.envs(gateway.command().get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.env("isoexec", host::executable());
    command
}

fn on_terminal(gateway: &Gateway, words: &str) -> String {
    let script = format!("TERM=xterm script -qec 'stty cols 100 rows 24; $isoexec {words}' /dev/null");
    outcome(&mut shell(gateway, &script)).1
}

#[test]
fn every_command_works_where_no_gateway_ever_ran() {
    let (mut gateway, registry) = (without_spares().start(), Registry::start());
    gateway.kill();
    host::sh(gateway.root(), "rm -r run upper");
    let content = image_of("data", 300).config(json!({"Env": ["A=1"]}));
    let id = digest(&content.blobs().0);
    write_file(gateway.root().join("app.tar"), content.archive());
    let remote = registry.name("app:1");
    let ok = |words: &str| {
        let (code, stdout, stderr) = outcome(&mut image(&gateway, words));
        assert_eq!((code, &*stderr), (Some(0), ""), "{words}");
        stdout
    };

    assert_eq!(json_of(&mut image(&gateway, "ls")), json!([]));
    assert_eq!(ok("import app.tar app"), format!("app:latest {id}\n"));
    assert_eq!(
        json_of(&mut image(&gateway, &format!("tag app {remote}"))),
        json!({"name": remote, "digest": id})
    );
    assert_eq!(ok(&format!("push {remote}")), format!("{remote} {id}\n"));
    assert_eq!(ok("export app -o out.tar"), "");
    assert!(
        ok(&format!("rm app {remote}")).starts_with(&format!("removed app:latest\nremoved {remote}\nfreed "))
    );
    assert_eq!(ok(&format!("pull {remote}")), format!("{remote} {id}\n"));
    let listing = ok("ls");
    let row: Vec<_> = listing.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!((row[0], row[1], &row[4..7]), (&*remote, &id[7..19], &["1", "0", "pulled"][..]), "{listing}");
    assert!(ok(&format!("inspect {remote}")).contains(r#"["A=1"]"#));
    assert_has(&json_of(&mut image(&gateway, "prune")), json!({"names": [remote]}));
    assert_eq!(ok("import out.tar"), format!("app:latest {id}\n"));

    gateway.restart();
    assert_eq!(json_of(&mut image(&gateway, "inspect app")), gateway.get("/images").json()["images"][0]);
}

#[test]
fn commands_use_the_last_gateways_settings_unless_a_flag_says_otherwise() {
    let registry = Registry::with_tls();
    let small = registry.push("small:1", &image_of("data", 1));
    let large = registry.push("large:1", &image_of("data", 300));
    let builder = without_spares().args(["--image-layer-max-bytes", "200KiB", "--registry-ca"]);
    let mut gateway = builder.arg(registry.authority()).start();
    gateway.kill();
    let pull = |words: &str| {
        let mut command = image(&gateway, &format!("pull {words}"));
        command.env_remove("ISOEXEC_UPPER_ROOT");
        command
    };
    host::output(&mut pull(&small));
    assert_fails(&mut pull(&large), "--image-layer-max-bytes");
    host::output(&mut pull(&format!("{large} --image-layer-max-bytes 1MiB")));
    gateway.restart();
    assert_eq!(names(&gateway), [large, small]);
}

#[test]
fn archives_go_through_pipes_and_a_failure_spoils_no_file() {
    let gateway = without_spares().start();
    let piped = "mkdir root; head -c 1M /dev/urandom > root/data
        tar -cC root . | gzip -1 | $isoexec image import - first
        $isoexec image export first | $isoexec image import - second
        $isoexec image import <($isoexec image export -o - first) third
        $isoexec image export first -o /dev/stdout | $isoexec image import";
    let printed = host::output(&mut shell(&gateway, piped));
    let (named, digests): (Vec<_>, Vec<_>) = printed.lines().filter_map(|line| line.split_once(' ')).unzip();
    assert_eq!(named, ["first:latest", "second:latest", "third:latest", "first:latest"]);
    assert!(digests.iter().all(|digest| *digest == digests[0]), "{printed}");

    let directory = gateway.directory("out");
    write_file(directory.join("kept.tar"), "before");
    assert_fails(&mut image(&gateway, "export unknown -o out/kept.tar"), "unknown:latest");
    assert_eq!(
        (host::entries(&directory), &*read(directory.join("kept.tar"))),
        (vec!["kept.tar".into()], "before")
    );
    assert_fails(&mut shell(&gateway, "$isoexec image export first > /dev/full"), "No space left");
    assert_fails(&mut image(&gateway, "import missing.tar app"), "missing.tar");
    assert_fails(&mut image(&gateway, "import root app"), "Is a directory");
    assert_fails(&mut image(&gateway, "inspect Capitals"), "lower-case");

    let (code, stdout, stderr) = outcome(&mut image(&gateway, "rm second unknown third"));
    assert!(code == Some(1) && stdout.contains("third") && stderr.contains("unknown"), "{stdout}{stderr}");
    assert_eq!(names(&gateway), ["first:latest"]);
}

#[test]
fn a_terminal_gets_a_bar_for_each_layer_and_no_archive() {
    let (gateway, registry) = (without_spares().start(), Registry::start());
    let name = registry.push("app:1", &image_of("a", 1).layer("echo b > b"));
    let manifest = host::output(registry.skopeo("inspect", "").args(["--raw", &format!("docker://{name}")]));
    let manifest: Value = serde_json::from_str(&manifest).unwrap();
    let shown = on_terminal(&gateway, &format!("image pull {name}"));
    for layer in manifest["layers"].as_array().unwrap() {
        assert!(shown.contains(&format!("{} ", &text(&layer["digest"])[7..19])), "{shown}");
    }
    assert!(on_terminal(&gateway, &format!("image export {name} -o app.tar")).contains(" export: "));
    assert!(on_terminal(&gateway, "image import app.tar app").contains(" import: "));
    for words in ["image export app", "image export app -o /dev/tty"] {
        assert!(on_terminal(&gateway, words).contains("pass -o FILE"), "{words}");
    }
    assert!(on_terminal(&gateway, "image import").contains("standard input is a terminal"));
}

#[test]
fn text_from_an_image_cannot_steer_a_terminal() {
    let gateway = without_spares().start();
    let nasty = "\u{1b}]0;title\u{7}\u{9b}2J\nforged";
    let config = json!({"Labels": {nasty: nasty}, "User": nasty, nasty: 1});
    gateway.import("app", image_of("data", 1).config(config).archive());
    for json in [&[][..], &["--json"]] {
        let shown = host::output(image(&gateway, "inspect app").args(json));
        assert!(shown.contains("title") && !shown.contains("\nforged"), "{shown:?}");
        assert!(!shown.contains(|letter: char| letter.is_control() && letter != '\n'), "{shown:?}");
    }
}
