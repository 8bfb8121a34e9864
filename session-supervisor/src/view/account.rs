//! Who the session is: its name, its home and its environment.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use isoexec_protocol::{EnvPolicy, Host, Shape};
use rustix::fs::{self, Mode, OFlags, ResolveFlags};

use crate::rights::Rights;

/// The home of a uid that has none in the image.
pub const SPARE_HOME: &str = "/run/home";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SECRET_SUFFIXES: [&str; 4] = ["_API_KEY", "_TOKEN", "_SECRET", "_PASSWORD"];
const SECRET_PREFIXES: [&str; 5] = ["AWS_", "ALI_", "ALIYUN_", "K8S_", "KUBE_"];
/// The daemon's own settings, and what describes the shell that started it.
#[rustfmt::skip]
const NEVER_PASSED: [&str; 10] = [
    "EXECD_ACCESS_TOKEN", "EXECD_ISOLATION_CONFIG", "EXECD_ENVS", "JUPYTER_HOST", "JUPYTER_TOKEN",
    "PWD", "OLDPWD", "SHLVL", "SHELLOPTS", "_",
];
/// These name places that a session lacks or cannot write, unless its creator has seen to that.
const ONLY_BY_NAME: [&str; 4] = ["TMPDIR", "TMP", "TEMP", "XDG_RUNTIME_DIR"];

/// `/etc/passwd` or `/etc/group`, read directly: libc's lookups do not work in a static executable.
pub struct Database(String);

impl Database {
    /// Reads `etc/<name>` as seen from `root`. A missing file is empty.
    pub fn read(root: impl AsFd, name: &str) -> Self {
        const MOST_BYTES: u64 = 16 << 20;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut bytes = Vec::with_capacity(4096);
        if let Ok(file) =
            fs::openat2(root, format!("etc/{name}"), flags, Mode::empty(), ResolveFlags::IN_ROOT)
        {
            let _ = std::fs::File::from(file).take(MOST_BYTES).read_to_end(&mut bytes);
        }
        Self(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The given field of the first line with this id.
    fn field(&self, id: u32, field: usize) -> Option<&str> {
        let line = self
            .0
            .lines()
            .find(|line| line.split(':').nth(2).is_some_and(|field| field.parse() == Ok(id)))?;
        line.split(':').nth(field)
    }

    pub fn name(&self, id: u32) -> Option<&str> {
        self.field(id, 0)
    }

    /// The id with this name, or that this number is.
    pub fn id(&self, name: &str) -> Option<u32> {
        let line = self.0.lines().find(|line| line.split(':').next() == Some(name));
        line.map_or(Some(name), |line| line.split(':').nth(2))?.parse().ok().filter(|&id| id != u32::MAX)
    }

    /// A name for an id that has none.
    fn new_name(&self, id: u32) -> String {
        match (id, self.id("sandbox")) {
            (0, _) => "root".into(),
            (_, None) => "sandbox".into(),
            (_, Some(_)) => format!("sandbox{id}"),
        }
    }

    fn with_line(&self, line: String) -> String {
        self.0.lines().chain([line.as_str()]).flat_map(|line| [line, "\n"]).collect()
    }
}

pub struct Account {
    pub rights: Rights,
    /// Its home in the image, free of links, if it has one and an overlay can cover it.
    pub own_home: Option<PathBuf>,
    /// Files that the session gets in place of the image's, so that its ids have names.
    pub databases: Vec<(&'static str, String)>,
    pub environment: BTreeMap<OsString, OsString>,
}

impl Account {
    pub fn new(host: &Host, shape: &Shape, root: impl AsFd) -> Self {
        let rights @ Rights { uid, gid, .. } = Rights::of(shape);
        let (users, groups) = (Database::read(&root, "passwd"), Database::read(&root, "group"));

        // Another uid's home may hold what its mode keeps from this one, so only an own one is shown.
        let candidates =
            [std::env::var_os("HOME").map(PathBuf::from), users.field(uid, 5).map(PathBuf::from)];
        let own_home =
            candidates.into_iter().flatten().filter_map(|home| home.canonicalize().ok()).find(|home| {
                let is_own =
                    home.metadata().is_ok_and(|meta| meta.is_dir() && meta.uid() == rights.real_ids().0);
                let is_state = host.state.iter().any(|state| home.starts_with(state));
                host.overlay
                    && is_own
                    && !is_state
                    && !["/", "/tmp", "/run", "/dev", "/var/tmp"]
                        .iter()
                        .any(|shared| home == Path::new(shared))
            });
        let home = own_home.as_deref().unwrap_or(Path::new(SPARE_HOME));

        let name = users.name(uid).map_or_else(|| users.new_name(uid), str::to_owned);
        let mut databases = Vec::new();
        if users.name(uid).is_none() {
            let home = home.to_str().filter(|home| !home.contains([':', '\n'])).unwrap_or(SPARE_HOME);
            databases.push(("/etc/passwd", users.with_line(format!("{name}:x:{uid}:{gid}::{home}:/bin/sh"))));
        }
        if groups.name(gid).is_none() {
            databases.push(("/etc/group", groups.with_line(format!("{}:x:{gid}:", groups.new_name(gid)))));
        }

        let mut environment: BTreeMap<_, _> =
            std::env::vars_os().filter(|(key, _)| passes(&shape.env, key)).collect();
        environment.insert("HOME".into(), home.into());
        environment.insert(
            "PATH".into(),
            std::env::var_os("PATH").filter(|path| !path.is_empty()).unwrap_or(DEFAULT_PATH.into()),
        );
        for key in ["USER", "LOGNAME"] {
            environment.entry(key.into()).and_modify(|value| *value = name.as_str().into());
        }
        Self { rights, own_home, databases, environment }
    }
}

fn passes(policy: &EnvPolicy, key: &OsStr) -> bool {
    let is_listed = |keys: &[String]| keys.iter().any(|listed| key == listed.as_str());
    let upper = key.to_string_lossy().to_ascii_uppercase();
    let is_secret = SECRET_SUFFIXES.iter().any(|suffix| upper.ends_with(suffix))
        || SECRET_PREFIXES.iter().any(|prefix| upper.starts_with(prefix));
    NEVER_PASSED.iter().all(|never| key != *never)
        && match policy {
            EnvPolicy::Allow(keys) => is_listed(keys),
            _ if ONLY_BY_NAME.iter().any(|name| key == *name) => false,
            EnvPolicy::Everything => true,
            EnvPolicy::Deny(keys) => !is_secret && !is_listed(keys),
        }
}
