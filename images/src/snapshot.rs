//! The label by which an image says that it is a saved session.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use isoexec_protocol::{BytePath, Context, Kind, Result};
use serde::{Deserialize, Serialize};

use crate::oci::{self, Config};

const LABELS: &str = "Labels";
const LABEL: &str = "io.isoexec.snapshot";
const VERSION: u32 = 1;
/// Each costs a session a mount.
const MAX_PATHS: usize = 1024;

/// What a session on the image needs to know, beyond its files and its `Config`. Like all of an image it is not
/// trusted, so nothing here gives a session more than its create asked for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    /// Whether its layers are no whole root, but changes to the container's.
    pub over_container: bool,
    /// Whether it holds the state of a shell, at [`Snapshot::SHELL_STATE`].
    pub has_shell_state: bool,
    /// Whether its files were written under `uid_mode` `userns`, so that root owns the user's.
    pub is_mapped: bool,
    /// What the session had masked.
    pub hide: Vec<PathBuf>,
    /// Over the container's root, the directories that it holds whole.
    pub workspaces: Vec<BytePath>,
}

#[derive(Serialize)]
struct Versioned<'a> {
    version: u32,
    #[serde(flatten)]
    snapshot: &'a Snapshot,
}

#[derive(Deserialize)]
struct Version {
    version: u32,
}

fn labels_of(config: &Config) -> BTreeMap<String, Option<String>> {
    config.member(LABELS).ok().flatten().unwrap_or_default()
}

fn is_plain(path: &Path) -> bool {
    path.is_absolute()
        && path.file_name().is_some()
        && path.components().all(|part| part != Component::ParentDir)
        && !path.as_os_str().as_encoded_bytes().contains(&0)
}

impl Snapshot {
    /// Relative to the image's root. Every runtime mounts something over it.
    pub const SHELL_STATE: &str = "dev/shell/state.json";

    /// `None` for an ordinary image.
    pub fn of(config: &Config) -> Result<Option<Self>> {
        let Some(json) = labels_of(config).remove(LABEL).flatten() else { return Ok(None) };
        let what = format!("the label {LABEL}");
        let Version { version } = oci::parse(&what, json.as_bytes())?;
        if version != VERSION {
            return Err(Kind::Invalid.because(format!(
                "the image is a snapshot of version {version}, and this release reads version {VERSION}"
            )));
        }
        let snapshot: Self = oci::parse(&what, json.as_bytes())?;
        snapshot.check().map(|()| Some(snapshot))
    }

    fn check(&self) -> Result<()> {
        let mut paths = self.hide.iter().chain(self.workspaces.iter().map(|path| &path.0));
        let why = if self.hide.len() + self.workspaces.len() > MAX_PATHS {
            format!("lists more than {MAX_PATHS} paths")
        } else if let Some(odd) = paths.find(|path| !is_plain(path)) {
            format!("lists {:.200}, which is no plain, absolute path", format!("{odd:?}"))
        } else {
            return Ok(());
        };
        Err(Kind::Invalid.because(format!("the label {LABEL} {why}")))
    }

    /// Labels `config` as this snapshot's.
    pub fn mark(&self, config: &mut Config) -> Result<()> {
        self.check()?;
        let json = serde_json::to_string(&Versioned { version: VERSION, snapshot: self });
        let mut labels = labels_of(config);
        labels.insert(LABEL.into(), Some(json.cannot("write the snapshot's label")?));
        config.set_member(LABELS, Some(&labels))
    }

    /// Makes `config` that of an ordinary image.
    pub fn unmark(config: &mut Config) -> Result<()> {
        let mut labels = labels_of(config);
        match labels.remove(LABEL) {
            Some(_) => config.set_member(LABELS, Some(&labels).filter(|labels| !labels.is_empty())),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn labelled(text: &str) -> Config {
        serde_json::from_str(&json!({"labels": {"a": "b", LABEL: text}}).to_string()).unwrap()
    }

    #[test]
    fn a_label_of_version_1_is_read_and_written_as_it_was() {
        let text = r#"{"version":1,"over_container":true,"has_shell_state":true,"is_mapped":false,"hide":["/a"],"workspaces":["/w\udcff"]}"#;
        let snapshot = Snapshot::of(&labelled(text)).unwrap().unwrap();
        assert_eq!(snapshot.workspaces, [BytePath::from_bytes(b"/w\xff".into())]);
        let mut config = labelled(text);
        Snapshot::unmark(&mut config).unwrap();
        assert_eq!((Snapshot::of(&config), &json!(config)["Labels"]), (Ok(None), &json!({"a": "b"})));
        snapshot.mark(&mut config).unwrap();
        assert_eq!(json!(config)["Labels"], json!({"a": "b", LABEL: text}));
    }

    #[test]
    fn an_odd_label_is_refused_with_its_cause() {
        for (text, cause) in [
            (r#"{"version":2,"hide":7}"#, "version 2"),
            (r#"{"version":1,"hide":["a"]}"#, "absolute"),
            (r#"{"version":1,"workspaces":["/"]}"#, "absolute"),
            (r#"{"version":1,"workspaces":["/a/../b"]}"#, "absolute"),
            ("yes", "not valid"),
        ] {
            let failure = Snapshot::of(&labelled(text)).unwrap_err();
            assert!(failure.kind == Kind::Invalid && failure.message.contains(cause), "{failure}");
        }
    }
}
