//! Debian's `docker-registry` on loopback, with skopeo as its other client.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Image, digest, eventually_some, host, merged};

/// The start of a command that makes a key and its certificate.
const NEW_CERTIFICATE: &str = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
/// Its options for the registry's own.
const FOR_SERVER: &str = "-subj /CN=registry -keyout server.key -out server.pem \
    -addext subjectAltName=IP:127.0.0.1,DNS:localhost,DNS:registry.test";

/// A registry with its own port and directory. Dropping it ends it.
pub struct Registry {
    child: Child,
    port: u16,
    directory: TempDir,
}

impl Registry {
    /// The user of a registry that wants a login.
    pub const USER: &str = "alice";
    /// That user's password.
    pub const PASSWORD: &str = "open:sesame";

    /// Starts one that anyone may use by plain HTTP.
    #[track_caller]
    pub fn start() -> Self {
        Self::launch(tempfile::tempdir().unwrap(), json!({}))
    }

    /// Starts one that wants [`USER`](Self::USER) and [`PASSWORD`](Self::PASSWORD), by plain HTTP.
    #[track_caller]
    pub fn with_login() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let bcrypt = r#"print "$ARGV[0]:", crypt($ARGV[1], '$2b$04$' . '.' x 22)"#;
        let line = host::output(Command::new("perl").args(["-le", bcrypt, Self::USER, Self::PASSWORD]));
        fs::write(directory.path().join("htpasswd"), line).unwrap();
        Self::launch(directory, json!({"auth": {"htpasswd": {"realm": "tests", "path": "htpasswd"}}}))
    }

    /// Starts one that speaks TLS as `127.0.0.1`, `localhost` and `registry.test`. See [`authority`](Self::authority).
    #[track_caller]
    pub fn with_tls() -> Self {
        Self::with_certificates(&format!(
            "{NEW_CERTIFICATE} -subj /CN=authority -keyout ca.key -out ca.pem
            {NEW_CERTIFICATE} {FOR_SERVER} -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
        ))
    }

    /// As [`with_tls`](Self::with_tls), with a certificate that is its own authority.
    #[track_caller]
    pub fn self_signed() -> Self {
        Self::with_certificates(&format!("{NEW_CERTIFICATE} {FOR_SERVER}; cp server.pem ca.pem"))
    }

    #[track_caller]
    fn with_certificates(script: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        host::sh(&directory, script);
        Self::launch(directory, json!({"http": {"tls": {"certificate": "server.pem", "key": "server.key"}}}))
    }

    #[track_caller]
    fn launch(directory: TempDir, settings: Value) -> Self {
        let defaults = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": directory.path().join("storage")}},
            "http": {"addr": "127.0.0.1:0"},
        });
        fs::write(directory.path().join("config.yml"), merged(defaults, settings).to_string()).unwrap();
        let log = File::create(directory.path().join("log")).unwrap();
        let mut command = Command::new(host::checkout().join("target/unpacked/usr/bin/docker-registry"));
        command.args(["serve", "config.yml"]).current_dir(&directory).env_clear();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let child = command.spawn().expect("docker-registry starts (run `make tools`)");
        let mut registry = Self { child, port: 0, directory };
        registry.port = eventually_some("the registry listens", || {
            let log = registry.log();
            assert!(registry.child.try_wait().unwrap().is_none(), "the registry ended:\n{log}");
            log.split_once("listening on 127.0.0.1:")?.1.split_once(['"', ','])?.0.parse().ok()
        });
        registry
    }

    /// Its port on `127.0.0.1`.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The full name of an image in it, from one such as `team/app:1`.
    pub fn name(&self, image: &str) -> String {
        format!("127.0.0.1:{}/{image}", self.port)
    }

    /// The PEM file of the authority that signed its certificate, if it speaks TLS.
    pub fn authority(&self) -> PathBuf {
        self.directory.path().join("ca.pem")
    }

    /// All that it has logged, with a line such as `"GET /v2/app/blobs/sha256:... HTTP/1.1" 200` for each request.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.directory.path().join("log")).unwrap()).into_owned()
    }

    /// Pushes `content` as `image`, such as `team/app:1`, and returns its full name. skopeo compresses the layers.
    #[track_caller]
    pub fn push(&self, image: &str, content: &Image) -> String {
        let archive = tempfile::NamedTempFile::new_in(&self.directory).unwrap();
        fs::write(&archive, content.archive()).unwrap();
        self.push_archive(image, archive.path())
    }

    /// As [`push`](Self::push), from an OCI archive.
    #[track_caller]
    pub fn push_archive(&self, image: &str, archive: &Path) -> String {
        self.copy(&format!("oci-archive:{}", archive.display()), image, &[])
    }

    /// As [`push`](Self::push), from any source of `skopeo copy` and with more of its options.
    #[track_caller]
    pub fn copy(&self, source: &str, image: &str, options: &[&str]) -> String {
        let name = self.name(image);
        host::output(self.skopeo("copy", "dest-").args(options).args([source, &format!("docker://{name}")]));
        name
    }

    /// The digest of the manifest that skopeo finds under `image`.
    #[track_caller]
    pub fn digest(&self, image: &str) -> String {
        let source = format!("docker://{}", self.name(image));
        digest(host::output(self.skopeo("inspect", "").args(["--raw", &source])).as_bytes())
    }

    /// A command of skopeo that is logged in to this registry. `side` is `src-`, `dest-` or empty.
    pub fn skopeo(&self, subcommand: &str, side: &str) -> Command {
        let mut command = Command::new("skopeo");
        // With no home and no proxy, skopeo reads none of this machine's logins and stays on loopback.
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", self.directory.path()).env("XDG_RUNTIME_DIR", self.directory.path());
        command.args(["--insecure-policy", "--tmpdir"]).arg(self.directory.path()).arg(subcommand);
        command.arg(format!("--{side}tls-verify=false"));
        command.arg(format!("--{side}creds={}:{}", Self::USER, Self::PASSWORD));
        command
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
