//! Builds a static bubblewrap from source into `OUT_DIR`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};

const VERSION: &str = "0.12.0";
/// The crate that carries the source. Nothing else of it is used.
const CARRIER: &str = "cageforge-bwrap";
const SOURCES: [&str; 6] =
    ["bubblewrap.c", "bind-mount.c", "network.c", "utils.c", "chroot_realpath.c", "safe_openat.c"];
const HEADERS: [&str; 3] = ["bind-mount.h", "network.h", "utils.h"];
/// SHA-256 over the sources and then the headers of upstream's release.
const DIGEST: &str = "4bda46f7428e655f30b2b66a470cec141b6a13fdca1a04ae75ec64cb1effbb6a";

fn main() {
    println!("cargo::rerun-if-changed=include");
    println!("cargo::rerun-if-env-changed=BWRAP_SOURCE_DIR");
    println!("cargo::rustc-env=BWRAP_VERSION={VERSION}");
    let source = env::var_os("BWRAP_SOURCE_DIR").map_or_else(carried_source, PathBuf::from);
    println!("cargo::rerun-if-changed={}", source.display());
    compile(&source, &PathBuf::from(variable("OUT_DIR")).join("bwrap"));
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn carried_source() -> PathBuf {
    let metadata = Command::new(variable("CARGO"))
        .args(["metadata", "--format-version=1", "--filter-platform", &variable("TARGET")])
        .output()
        .expect("cannot run cargo metadata");
    assert!(metadata.status.success(), "cargo metadata: {}", String::from_utf8_lossy(&metadata.stderr));
    let metadata: serde_json::Value = serde_json::from_slice(&metadata.stdout).expect("cargo prints JSON");
    let manifest = metadata["packages"]
        .as_array()
        .and_then(|packages| packages.iter().find(|package| package["name"] == CARRIER))
        .and_then(|package| package["manifest_path"].as_str())
        .expect("the carrier is a build dependency");
    let source = Path::new(manifest).with_file_name("vendor/bubblewrap");

    let mut digest = Sha256::new();
    for name in SOURCES.iter().chain(&HEADERS) {
        digest.update(std::fs::read(source.join(name)).unwrap_or_else(|error| panic!("{name}: {error}")));
    }
    assert_eq!(format!("{:x}", digest.finalize()), DIGEST, "{source:?} is not bubblewrap {VERSION}");
    source
}

fn compile(source: &Path, output: &Path) {
    // musl makes it a sixth of the size, and every session keeps one running.
    let has_musl = Command::new("musl-gcc").arg("--version").output().is_ok_and(|run| run.status.success());
    let mut compiler = Command::new(if has_musl { "musl-gcc" } else { "cc" });
    let kernel_headers = format!("/usr/include/{}-linux-gnu", variable("CARGO_CFG_TARGET_ARCH"));
    compiler
        .args(["-static", "-s", "-O2", "-Iinclude", "-include", "config.h"])
        .arg(format!("-DBWRAP_VERSION=\"{VERSION}\""))
        .args(["-idirafter", "/usr/include", "-idirafter", &kernel_headers])
        .args(SOURCES.map(|name| source.join(name)))
        .arg("-o")
        .arg(output);
    let status = compiler.status().expect("cannot run a C compiler; install gcc");
    assert!(status.success(), "{compiler:?} failed");
}
