//! Which of the daemon's variables a session gets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::Deref;

use isoexec_bwrap::BaseMounts;
use isoexec_images::oci::DEFAULT_PATH;
use isoexec_protocol::{BytePath, EnvPolicy, Shape};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::account::Account;
use super::secrets::is_secret;

/// The daemon's own settings, and what describes the shell that started it.
#[rustfmt::skip]
const NEVER_PASSED: [&str; 12] = [
    "EXECD_ACCESS_TOKEN", "EXECD_ISOLATION_CONFIG", "EXECD_ENVS", "JUPYTER_HOST", "JUPYTER_TOKEN",
    "ISOEXEC_METRICS_TOKEN", "ISOEXEC_PEERS_DIR", "PWD", "OLDPWD", "SHLVL", "SHELLOPTS", "_",
];
/// These name places that a session lacks or cannot write, unless its creator has seen to that.
const ONLY_BY_NAME: [&str; 4] = ["TMPDIR", "TMP", "TEMP", "XDG_RUNTIME_DIR"];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn value(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    pub fn with(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.0.insert(name.into(), value.into());
        self
    }

    /// The variables of a session, if these are the daemon's, and the names that a `deny` policy kept from it.
    pub(super) fn passed(&self, shape: &Shape, account: &Account) -> (Self, Vec<String>) {
        let policy = &shape.env;
        let offered = self.0.clone().into_iter().filter(|(name, _)| is_offered(policy, name));
        let (denied, passed): (BTreeMap<_, _>, _) =
            offered.partition(|(name, value)| is_denied(policy, name, value));
        let mut passed = Self(passed);
        for name in ["USER", "LOGNAME"] {
            passed.0.entry(name.into()).and_modify(|value| *value = account.name.as_str().into());
        }
        // The container's `PATH` says nothing of an image.
        let path = if shape.image().is_some() { passed.value("PATH") } else { self.value("PATH") };
        let path = path.filter(|path| !path.is_empty()).unwrap_or(DEFAULT_PATH.as_ref()).to_owned();
        let mut passed = passed.with("HOME", account.home()).with("PATH", path);
        // `docker run` sets this, and BuildKit does not.
        if shape.image().is_some() && shape.step().is_none() {
            passed = passed.with("HOSTNAME", BaseMounts::HOSTNAME);
        }
        passed.0.extend(shape.envs.iter().map(|(name, value)| (name.into(), value.into())));
        let removed = denied.keys().filter(|name| !passed.contains_key(*name));
        let removed = removed.map(|name| name.to_string_lossy().into_owned()).collect();
        (passed, removed)
    }
}

fn is_listed(names: &[impl AsRef<str>], name: &OsStr) -> bool {
    names.iter().any(|listed| name == listed.as_ref())
}

fn is_offered(policy: &EnvPolicy, name: &OsStr) -> bool {
    !is_listed(&NEVER_PASSED, name)
        && match policy {
            EnvPolicy::Allow(names) => is_listed(names, name),
            EnvPolicy::Everything | EnvPolicy::Deny(_) => !is_listed(&ONLY_BY_NAME, name),
        }
}

fn is_denied(policy: &EnvPolicy, name: &OsStr, value: &OsStr) -> bool {
    let EnvPolicy::Deny(names) = policy else { return false };
    is_listed(names, name) || is_secret(&name.to_string_lossy(), &value.to_string_lossy())
}

impl Deref for Environment {
    type Target = BTreeMap<OsString, OsString>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T: Into<OsString>> FromIterator<(T, T)> for Environment {
    fn from_iter<I: IntoIterator<Item = (T, T)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

/// As pairs of [`BytePath`]s, the one form in which any bytes survive JSON.
impl Serialize for Environment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|(name, value)| [name, value].map(BytePath::from)))
    }
}

impl<'de> Deserialize<'de> for Environment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let pairs = Vec::<[BytePath; 2]>::deserialize(deserializer)?;
        Ok(pairs.into_iter().map(|[name, value]| (name.0, value.0)).collect())
    }
}
