//! Which of the daemon's variables a session gets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::Deref;

use isoexec_protocol::{BytePath, EnvPolicy};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::account::Account;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SECRET_SUFFIXES: [&str; 4] = ["_API_KEY", "_TOKEN", "_SECRET", "_PASSWORD"];
const SECRET_PREFIXES: [&str; 5] = ["AWS_", "ALI_", "ALIYUN_", "K8S_", "KUBE_"];
/// The daemon's own settings, and what describes the shell that started it.
#[rustfmt::skip]
const NEVER_PASSED: [&str; 11] = [
    "EXECD_ACCESS_TOKEN", "EXECD_ISOLATION_CONFIG", "EXECD_ENVS", "JUPYTER_HOST", "JUPYTER_TOKEN",
    "ISOEXEC_PEERS_DIR", "PWD", "OLDPWD", "SHLVL", "SHELLOPTS", "_",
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

    /// What a session of `account` gets of the daemon's.
    pub(super) fn passed(&self, policy: &EnvPolicy, account: &Account) -> Self {
        let mut passed: Self = self.0.clone().into_iter().filter(|(name, _)| passes(policy, name)).collect();
        for name in ["USER", "LOGNAME"] {
            passed.0.entry(name.into()).and_modify(|value| *value = account.name.as_str().into());
        }
        let path = self.value("PATH").filter(|path| !path.is_empty()).unwrap_or(DEFAULT_PATH.as_ref());
        passed.with("HOME", account.home()).with("PATH", path)
    }
}

fn passes(policy: &EnvPolicy, name: &OsStr) -> bool {
    let is_listed = |names: &[String]| names.iter().any(|listed| name == listed.as_str());
    let upper = name.to_string_lossy().to_ascii_uppercase();
    let is_secret = SECRET_SUFFIXES.iter().any(|suffix| upper.ends_with(suffix))
        || SECRET_PREFIXES.iter().any(|prefix| upper.starts_with(prefix));
    NEVER_PASSED.iter().all(|never| name != *never)
        && match policy {
            EnvPolicy::Allow(names) => is_listed(names),
            _ if ONLY_BY_NAME.iter().any(|other| name == *other) => false,
            EnvPolicy::Everything => true,
            EnvPolicy::Deny(names) => !is_secret && !is_listed(names),
        }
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
