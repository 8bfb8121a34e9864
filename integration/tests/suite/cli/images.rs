//! `run` on an image, and on the root made writable.

use isoexec_integration::{Image, Registry, json};

use crate::fixtures::{cli_output, read, without_spares};
use crate::trees::{layer, workspace_with};

#[test]
fn a_command_runs_on_an_image_that_is_pulled_if_need_be() {
    let registry = Registry::start();
    let config = json!({"User": "app", "WorkingDir": "/srv", "Env": ["WORD=hi"], "Cmd": ["echo", "default"]});
    let name = registry.push("task:1", &Image::busybox().config(config));
    let mut gateway = without_spares().env("CALLERS", "leak").start();
    gateway.kill();
    let never = gateway.cli(["run", "--image", &name, "--pull", "never", "true"]);
    assert!(
        !never.status.success() && String::from_utf8_lossy(&never.stderr).contains("no image"),
        "{never:?}"
    );

    let run = |args: &[&str]| cli_output(&gateway, &[&["run", "--image", &name], args].concat());
    assert_eq!(run(&["echo $(id -un) $PWD $WORD$CALLERS"]), "app /srv hi\n");
    assert_eq!(run(&["--user", "root", "id", "-un"]), "root\n");
    assert_eq!(run(&["/bin/pwd"]), "/srv\n");
    assert_eq!(run(&[]), "default\n");
    assert_eq!(gateway.cli(["run", "--image", &name, "exit 7"]).status.code(), Some(7));

    let diff = gateway.root().join("changes.tar.gz");
    run(&["--user", "root", "--diff", diff.to_str().unwrap(), "echo new > /new"]);
    let members = layer::members(&std::fs::read(diff).unwrap());
    assert_eq!(members.iter().map(|member| member.path.to_str().unwrap()).collect::<Vec<_>>(), ["new"]);

    let workspace = workspace_with(&gateway, "put old");
    run(&["--user", "root", "-w", workspace.to_str().unwrap(), "--commit", "cp old new && touch /elsewhere"]);
    assert_eq!(read(workspace.join("new")), "old");
    let refused = gateway.cli(["run", "--image", &name, "--commit", "echo ran"]);
    assert!(!refused.status.success() && refused.stdout.is_empty(), "{refused:?}");
}

#[test]
fn the_root_directory_as_the_workspace_is_copy_on_write() {
    let gateway = without_spares().start();
    let upper_root = gateway.upper_root();
    let args = [
        "run",
        "--isolation-upper-root",
        upper_root.to_str().unwrap(),
        "-w",
        "/",
        "mkdir /isoexec-app && echo made",
    ];
    assert_eq!(cli_output(&gateway, &args), "made\n");
    assert!(!std::path::Path::new("/isoexec-app").exists());
}
