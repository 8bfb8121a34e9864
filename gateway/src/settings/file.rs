//! The TOML file. Upstream's keys are among its own.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Error;
use super::values::{ExecdUrl, Isolator, LogFormat, LogLevel, Size};
use crate::images::Setup;

const MAX_BYTES: u64 = 1 << 20;
const PIPE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub listen: Option<SocketAddr>,
    pub port: Option<u16>,
    pub access_token: Option<String>,
    pub metrics_token: Option<String>,
    pub no_auth: bool,
    pub runtime_dir: Option<PathBuf>,
    pub upper_root: Option<PathBuf>,
    pub upper_max_bytes: Option<Size>,
    pub diff_max_bytes: Option<Size>,
    pub allowed_workspaces: Vec<PathBuf>,
    pub allowed_writable: Vec<PathBuf>,
    pub allowed_devices: Vec<PathBuf>,
    pub shown_secrets: Vec<PathBuf>,
    pub peers_dir: Option<PathBuf>,
    pub isolator: Option<Isolator>,
    pub spares: Option<u16>,
    pub max_sessions: Option<u32>,
    pub limits: Limits,
    pub merge_stderr: bool,
    pub execd_url: Option<ExecdUrl>,
    pub seccomp_file: Option<PathBuf>,
    pub seccomp: Seccomp,
    pub log_format: Option<LogFormat>,
    pub log_level: Option<LogLevel>,
    pub log_file: Option<PathBuf>,
    pub image_store_max_bytes: Option<Size>,
    pub image_layer_max_bytes: Option<Size>,
    pub insecure_registries: Vec<String>,
    pub registry_mirrors: Vec<String>,
    pub registry_cas: Vec<PathBuf>,
    /// No key of the file: only [`File::yield_to`] sets it.
    #[serde(skip)]
    pub docker_config: Option<PathBuf>,
    // These three govern execd's own commands, and are passed over so that both daemons can read one file.
    hardening: Option<IgnoredAny>,
    landlock: Option<IgnoredAny>,
    ebpf: Option<IgnoredAny>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub memory_bytes: Option<Size>,
    pub cpus: Option<f64>,
    pub pids: Option<u64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seccomp {
    pub deny: Option<Vec<String>>,
}

impl File {
    /// A file that is not there means the defaults, as it does upstream.
    pub fn load(path: Option<&Path>) -> Result<Self, Error> {
        let Some(path) = path else { return Ok(Self::default()) };
        match if path.is_file() { read(path) } else { read_in_time(path) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            Err(error) => Err(Error::Read(path.into(), error)),
            Ok(bytes) => Self::parse(&bytes).map_err(|why| Error::Parse(path.into(), why)),
        }
    }

    /// Takes a gateway's settings about images in place of its own, which that gateway's flags may have beaten.
    pub fn yield_to(&mut self, Setup { upper_root, limits, registries, .. }: Setup) {
        self.upper_root = Some(upper_root);
        self.image_store_max_bytes = Some(Size(limits.store_bytes));
        self.image_layer_max_bytes = Some(Size(limits.layer_bytes));
        self.insecure_registries = registries.insecure;
        self.registry_mirrors = registries.mirrors;
        self.registry_cas = registries.authorities;
        self.docker_config = registries.docker_config;
    }

    /// The tables in it that only execd acts on.
    pub fn execd_tables(&self) -> Vec<&'static str> {
        let tables = [("hardening", self.hardening), ("landlock", self.landlock), ("ebpf", self.ebpf)];
        tables.into_iter().filter_map(|(name, table)| table.map(|_| name)).collect()
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() as u64 > MAX_BYTES {
            return Err("the file is over 1 MiB".into());
        }
        let text = str::from_utf8(bytes)
            .ok()
            .filter(|text| !text.contains('\0'))
            .ok_or("the file is not UTF-8; save it as that")?;
        // The library's own message quotes the line, which may hold the token.
        let describe = |error: &toml::de::Error| {
            let line =
                error.span().map_or(1, |span| bytes[..span.start].split(|&byte| byte == b'\n').count());
            format!("line {line}: {}", error.message())
        };
        let document = toml::Deserializer::parse(text).map_err(|error| describe(&error))?;
        serde_path_to_error::deserialize(document)
            .map_err(|error| format!("{}: {}", error.path(), describe(error.inner())))
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A pipe, as `<(...)` gives, may never have a writer, or never end.
fn read_in_time(path: &Path) -> io::Result<Vec<u8>> {
    path.metadata()?;
    let (sender, receiver) = mpsc::channel();
    let path = path.to_owned();
    std::thread::Builder::new().spawn(move || sender.send(read(&path)))?;
    let stalled = |_| Err(io::Error::other("it is not a regular file, and did not end in time"));
    receiver.recv_timeout(PIPE_TIMEOUT).unwrap_or_else(stalled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_is_read() {
        let file =
            File::parse("\u{feff}upper_max_bytes = \"2 GiB\"\r\nlog_level = 7\r\n".as_bytes()).unwrap();
        assert_eq!(
            (file.upper_max_bytes, file.log_level),
            (Some(Size(2 << 30)), Some(LogLevel(tracing::Level::DEBUG)))
        );
    }

    #[test]
    fn an_error_names_the_key_and_does_not_quote_the_token() {
        assert!(File::parse(b"\n[limits]\npids = -1").unwrap_err().starts_with("limits.pids: line 3"));
        assert!(!File::parse(b"access_token = \"hunter2").unwrap_err().contains("hunter2"));
    }
}
