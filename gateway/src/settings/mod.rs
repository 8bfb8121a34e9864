//! The gateway's settings. A flag beats the environment, which beats the TOML file.

mod file;
mod images;
mod values;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use clap::Args;
use isoexec_images::registry;
use isoexec_protocol::{IsolatorKind, Limits, RuntimeDir};

use self::file::File;
use self::images::ImageFlags;
pub use self::images::must_hide;
pub use self::values::{ExecdUrl, LogFormat, LogLevel, millicpus};
use self::values::{Isolator, Size};
use crate::images::Setup;

const DEFAULT_PORT: u16 = 44772;
pub const DEFAULT_RUNTIME_DIR: &str = "/run/isoexec";
/// Replaces the built-in filter if it exists.
const DEFAULT_SECCOMP_FILE: &str = "/etc/execd/seccomp.bpf";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {0:?}: {1}")]
    Read(PathBuf, std::io::Error),
    #[error("{0:?}: {1}")]
    Parse(PathBuf, String),
    #[error("{0}")]
    Invalid(String),
}

/// The flags of every command that makes sessions.
#[derive(Debug, Args)]
pub struct IsolationFlags {
    /// TOML file of settings
    #[arg(long, global = true, env = "EXECD_ISOLATION_CONFIG", value_name = "FILE")]
    isolation_config: Option<std::ffi::OsString>,
    /// Where sessions' writes and images are kept [default: /var/lib/execd/isolation]
    #[arg(long, global = true, env = "ISOEXEC_UPPER_ROOT", value_name = "DIR")]
    isolation_upper_root: Option<PathBuf>,
    /// The most that a session may write; 0 is no limit [default: 8GiB]
    #[arg(long, env = "ISOEXEC_UPPER_MAX_BYTES", value_name = "SIZE")]
    isolation_upper_max_bytes: Option<Size>,
    /// The most that a diff may hold; 0 is no limit [default: 4GiB]
    #[arg(long, env = "ISOEXEC_DIFF_MAX_BYTES", value_name = "SIZE")]
    isolation_diff_max_bytes: Option<Size>,
    /// Allow workspaces only under these directories
    #[arg(long, value_name = "DIR")]
    isolation_allowed_workspace: Vec<PathBuf>,
    /// Allow binds and extra_writable paths under this directory
    #[arg(long, value_name = "DIR")]
    isolation_allowed_writable: Vec<PathBuf>,
    /// Allow this device, or the devices in this directory
    #[arg(long, value_name = "PATH")]
    isolation_allowed_device: Vec<PathBuf>,
    /// Let sessions read this mounted Secret, or these credentials in their home
    #[arg(long, value_name = "PATH")]
    show_secret: Vec<PathBuf>,
    /// Where the container's gateways list their state, to hide it from each other [default: /run/isoexec/peers]
    #[arg(long, env = "ISOEXEC_PEERS_DIR", value_name = "DIR")]
    peers_dir: Option<PathBuf>,
    /// What makes the namespaces [default: bwrap]
    #[arg(long, env = "ISOEXEC_ISOLATOR")]
    isolator: Option<Isolator>,
    /// A compiled BPF program in place of the built-in filter [default: /etc/execd/seccomp.bpf, if it exists]
    #[arg(long, value_name = "FILE")]
    seccomp_file: Option<PathBuf>,
    #[command(flatten)]
    images: ImageFlags,
}

#[derive(Debug, Args)]
pub struct ServeFlags {
    /// Where to listen [default: 127.0.0.1:44772]
    #[arg(long, env = "ISOEXEC_LISTEN", value_name = "ADDR:PORT")]
    listen: Option<SocketAddr>,
    /// Listen on this port, on all IPv4 addresses unless --listen names one
    #[arg(long)]
    port: Option<u16>,
    /// The token that clients must send [default: made once and kept in <runtime-dir>/token]
    #[arg(long, env = "EXECD_ACCESS_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    access_token: Option<String>,
    /// A second token, which can only read the metrics
    #[arg(long, env = "ISOEXEC_METRICS_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    metrics_token: Option<String>,
    /// Serve without a token, though sessions can reach the API too
    #[arg(long)]
    no_auth: bool,
    /// Sessions to keep ready when idle; 0 never keeps any [default: 4]
    #[arg(long, env = "ISOEXEC_SPARES", value_name = "N")]
    spares: Option<u16>,
    /// Refuse to create more sessions than this [default: 4096]
    #[arg(long, env = "ISOEXEC_MAX_SESSIONS", value_name = "N")]
    max_sessions: Option<u32>,
    /// Memory limit for sessions that name none
    #[arg(long, value_name = "SIZE")]
    default_memory_bytes: Option<Size>,
    /// CPU limit for sessions that name none
    #[arg(long, value_name = "N")]
    default_cpus: Option<f64>,
    /// Process limit for sessions that name none
    #[arg(long, value_name = "N")]
    default_pids: Option<u64>,
    /// Send stderr as stdout unless a run says otherwise
    #[arg(long)]
    merge_stderr: bool,
    /// Forward every route that is not ours to this daemon
    #[arg(long, env = "ISOEXEC_EXECD_URL", value_name = "URL")]
    execd_url: Option<ExecdUrl>,
    /// [default: text on a terminal, else json]
    #[arg(long, env = "ISOEXEC_LOG_FORMAT")]
    log_format: Option<LogFormat>,
    /// error, warn, info, debug, or 0 to 7 [default: info]
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<LogLevel>,
    /// Log here and not to standard error
    #[arg(long, env = "EXECD_LOG_FILE", value_name = "FILE")]
    log_file: Option<std::ffi::OsString>,
    #[command(flatten)]
    isolation: IsolationFlags,
}

/// What the operator wants of sessions, before the probes say what is possible.
#[derive(Debug, Clone)]
pub struct Isolation {
    pub runtime_dir: RuntimeDir,
    pub upper_root: PathBuf,
    pub upper_max_bytes: u64,
    pub diff_max_bytes: u64,
    pub allowed_workspaces: Vec<PathBuf>,
    pub allowed_writable: Vec<PathBuf>,
    pub allowed_devices: Vec<PathBuf>,
    pub isolator: IsolatorKind,
    pub seccomp: Seccomp,
    /// Files of the daemon's that sessions must not read.
    pub private_files: Vec<PathBuf>,
    pub shown_secrets: Vec<PathBuf>,
    pub peers_dir: PathBuf,
    pub image_limits: isoexec_images::Limits,
    pub registries: registry::Settings,
}

#[derive(Debug, Clone)]
pub enum Seccomp {
    Builtin,
    File(PathBuf),
    Deny(Vec<String>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Auth {
    Token(String),
    /// The one in the runtime directory.
    Generated,
    Off,
}

#[derive(Debug)]
pub struct Settings {
    pub isolation: Isolation,
    pub listen: SocketAddr,
    pub auth: Auth,
    pub metrics_token: Option<String>,
    /// The tables of the file that only execd acts on.
    pub execd_tables: Vec<&'static str>,
    pub spares: usize,
    pub max_sessions: usize,
    pub default_limits: Limits,
    pub merge_stderr: bool,
    pub execd_url: Option<ExecdUrl>,
    pub log_format: Option<LogFormat>,
    pub log_level: LogLevel,
    pub log_file: Option<PathBuf>,
}

/// An empty variable, as manifests often leave one, counts as unset.
fn non_empty(path: &Option<std::ffi::OsString>) -> Option<PathBuf> {
    path.as_ref().filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn runtime_dir_over(file: &File, flag: Option<PathBuf>) -> RuntimeDir {
    RuntimeDir(flag.or_else(|| file.runtime_dir.clone()).unwrap_or(DEFAULT_RUNTIME_DIR.into()))
}

impl IsolationFlags {
    pub fn resolve(self, runtime_dir: Option<PathBuf>) -> Result<Isolation, Error> {
        let file = File::load(non_empty(&self.isolation_config).as_deref())?;
        Ok(self.over(&file, runtime_dir))
    }

    /// Like [`IsolationFlags::resolve`], but what a gateway has `published` in the runtime directory beats the file.
    pub fn resolve_beside_gateway(
        self,
        runtime_dir: Option<PathBuf>,
        published: impl FnOnce(&RuntimeDir) -> Option<Setup>,
    ) -> Result<(Isolation, Option<Setup>), Error> {
        let mut file = File::load(non_empty(&self.isolation_config).as_deref())?;
        let published = published(&runtime_dir_over(&file, runtime_dir.clone()));
        if let Some(setup) = &published {
            file.yield_to(setup.clone());
        }
        Ok((self.over(&file, runtime_dir), published))
    }

    fn over(self, file: &File, runtime_dir: Option<PathBuf>) -> Isolation {
        let list = |flags: Vec<PathBuf>, in_file: &Vec<PathBuf>| {
            if flags.is_empty() { in_file.clone() } else { flags }
        };
        let default_filter =
            || Some(PathBuf::from(DEFAULT_SECCOMP_FILE)).filter(|path| path.symlink_metadata().is_ok());
        let seccomp = match (self.seccomp_file.or_else(|| file.seccomp_file.clone()), &file.seccomp.deny) {
            (Some(path), _) => Seccomp::File(path),
            (None, Some(names)) => Seccomp::Deny(names.clone()),
            (None, None) => default_filter().map_or(Seccomp::Builtin, Seccomp::File),
        };
        let shown_secrets = list(self.show_secret, &file.shown_secrets);
        let (image_limits, registries) = self.images.over(file);
        let docker_config = registries.docker_config.clone().filter(|path| must_hide(path, &shown_secrets));
        Isolation {
            runtime_dir: runtime_dir_over(file, runtime_dir),
            upper_root: self
                .isolation_upper_root
                .or_else(|| file.upper_root.clone().filter(|path| !path.as_os_str().is_empty()))
                .unwrap_or("/var/lib/execd/isolation".into()),
            upper_max_bytes: self
                .isolation_upper_max_bytes
                .or(file.upper_max_bytes)
                .map_or(8 << 30, |size| size.0),
            diff_max_bytes: self
                .isolation_diff_max_bytes
                .or(file.diff_max_bytes)
                .map_or(4 << 30, |size| size.0),
            allowed_workspaces: list(self.isolation_allowed_workspace, &file.allowed_workspaces),
            allowed_writable: list(self.isolation_allowed_writable, &file.allowed_writable),
            allowed_devices: list(self.isolation_allowed_device, &file.allowed_devices),
            isolator: self.isolator.or(file.isolator).map_or(IsolatorKind::Bwrap, Into::into),
            seccomp,
            private_files: non_empty(&self.isolation_config).into_iter().chain(docker_config).collect(),
            shown_secrets,
            image_limits,
            registries,
            peers_dir: self
                .peers_dir
                .or_else(|| file.peers_dir.clone())
                .unwrap_or_else(|| PathBuf::from(DEFAULT_RUNTIME_DIR).join("peers")),
        }
    }
}

impl ServeFlags {
    pub fn resolve(self, runtime_dir: Option<PathBuf>) -> Result<Settings, Error> {
        let file = File::load(non_empty(&self.isolation.isolation_config).as_deref())?;
        let address = |listen: Option<SocketAddr>, port: Option<u16>| match (listen, port) {
            (listen, Some(port)) => {
                Some(SocketAddr::new(listen.map_or(Ipv4Addr::UNSPECIFIED.into(), |listen| listen.ip()), port))
            }
            (listen, None) => listen,
        };
        // A token from a Secret or a file often ends in a line break, which no header can hold.
        let trimmed = |token: &Option<String>| {
            token.as_deref().map(str::trim).filter(|token| !token.is_empty()).map(str::to_owned)
        };
        let auth = |off: bool, token| if off { Some(Auth::Off) } else { trimmed(token).map(Auth::Token) };
        let auth = auth(self.no_auth, &self.access_token).or(auth(file.no_auth, &file.access_token));
        let metrics_token = trimmed(&self.metrics_token).or(trimmed(&file.metrics_token));
        if metrics_token.is_some() && metrics_token.clone().map(Auth::Token) == auth {
            return Err(Error::Invalid("the metrics token must differ from the access token".into()));
        }
        let cpus = self.default_cpus.or(file.limits.cpus).map(millicpus).transpose();
        let default_limits = Limits {
            memory_bytes: self
                .default_memory_bytes
                .or(file.limits.memory_bytes)
                .map(|size| size.0)
                .filter(|&bytes| bytes > 0),
            millicpus: cpus.map_err(|why| Error::Invalid(format!("the default of cpus {why}")))?,
            pids: self.default_pids.or(file.limits.pids).filter(|&pids| pids > 0),
        };
        let log_file = non_empty(&self.log_file).or_else(|| file.log_file.clone());
        let mut isolation = self.isolation.over(&file, runtime_dir);
        isolation.registries.check().map_err(|failure| Error::Invalid(failure.message))?;
        isolation.private_files.extend(log_file.clone());
        Ok(Settings {
            isolation,
            listen: address(self.listen, self.port)
                .or(address(file.listen, file.port))
                .unwrap_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into()),
            auth: auth.unwrap_or(Auth::Generated),
            metrics_token,
            execd_tables: file.execd_tables(),
            spares: self.spares.or(file.spares).unwrap_or(4).into(),
            max_sessions: self.max_sessions.or(file.max_sessions).unwrap_or(4096) as usize,
            default_limits,
            merge_stderr: self.merge_stderr || file.merge_stderr,
            execd_url: self.execd_url.or(file.execd_url),
            log_format: self.log_format.or(file.log_format),
            log_level: self.log_level.or(file.log_level).unwrap_or(LogLevel(tracing::Level::INFO)),
            log_file,
        })
    }
}
