//! What a RUN asks for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use isoexec_protocol::Result;
use isoexec_tree::parse_id;
use serde::Serialize;

use super::{Planner, Root, Settings, from_root, invalid, unknown_flag};
use crate::build::dockerfile::{Command, Flag, HereDocument};
use crate::build::{Error, Process};
use crate::store::{Cache, Sharing};

/// Where BuildKit puts a here-document that names its interpreter.
const SCRIPTS: &str = "dev/pipes";
const MAX_MOUNTS: usize = 64;

#[derive(Debug, PartialEq, Serialize)]
pub struct Run {
    pub process: Process,
    pub mounts: Vec<Mount>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Mount {
    /// Relative to the root.
    pub target: PathBuf,
    pub is_writable: bool,
    pub kind: MountKind,
}

#[derive(Debug, PartialEq, Serialize)]
pub enum MountKind {
    Bind {
        /// `None` is the context.
        #[serde(skip)]
        from: Option<Root>,
        source: PathBuf,
    },
    Cache(Cache),
    Tmpfs,
    Script(String),
}

impl Planner<'_> {
    pub(super) fn run(
        &mut self,
        stage: usize,
        flags: &[Flag],
        (command, documents): (&Command, &[HereDocument]),
        settings: &Settings,
    ) -> Result<Run, Error> {
        let mut mounts = Vec::new();
        let mut has_network = true;
        for (name, value) in flags {
            match (&**name, &*self.expander.word(value, &settings.variables)?) {
                ("mount", _) if mounts.len() == MAX_MOUNTS => {
                    return Err(invalid(format!("a RUN has at most {MAX_MOUNTS} mounts")).into());
                }
                ("mount", options) => mounts.push(self.mount(stage, Options::of(options), settings)?),
                ("network", mode @ ("default" | "none")) => has_network = mode == "default",
                ("security", "sandbox") => {}
                ("network" | "security", value) => {
                    return Err(unknown_flag(&format!("{name}={value}")).into());
                }
                _ => return Err(unknown_flag(name).into()),
            }
        }
        let argv = match (command, documents) {
            (_, [script]) if command.is_only_an_opening() && script.content().starts_with("#!") => {
                let name = script.name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
                let target = Path::new(SCRIPTS).join(name);
                let text = format!("/{}", target.display());
                mounts.push(Mount { target, is_writable: false, kind: MountKind::Script(script.content()) });
                settings.argv(&Command::Shell(text))
            }
            (_, [script]) if command.is_only_an_opening() => settings.argv(&Command::Shell(script.content())),
            (Command::Shell(text), _) => {
                let bodies: String = documents.iter().map(|it| format!("\n{}{}", it.body, it.name)).collect();
                settings.argv(&Command::Shell(format!("{text}{bodies}")))
            }
            (Command::Exec(_), _) => settings.argv(command),
        }?;
        let process = Process {
            argv,
            variables: settings.variables.clone(),
            user: settings.config.user.clone().unwrap_or_default(),
            directory: format!("/{}", from_root("", settings.directory()).display()),
            has_network,
        };
        Ok(Run { process, mounts })
    }

    fn mount(&mut self, stage: usize, mut options: Options, settings: &Settings) -> Result<Mount, Error> {
        let kind = options.take(&["type"]).unwrap_or("bind".into()).to_lowercase();
        if !["bind", "cache", "tmpfs"].contains(&&*kind) {
            return Err(invalid(format!("a mount of type {kind:.100} is not supported")).into());
        }
        let target = options.take(&["target", "dst", "destination"]).filter(|target| !target.is_empty());
        let target =
            from_root(settings.directory(), &target.ok_or_else(|| invalid("a mount needs a target"))?);
        if target.as_os_str().is_empty() {
            return Err(invalid("a mount cannot be on the root directory").into());
        }
        let is_read_only = options.switch(&["ro", "readonly"])?;
        let is_writable = options.switch(&["rw", "readwrite"])?.or(is_read_only.map(|it| !it));
        let is_writable = is_writable.unwrap_or(kind != "bind");
        let kind = match &*kind {
            "bind" => MountKind::Bind {
                from: options.take(&["from"]).map(|name| self.source(stage, &name)).transpose()?,
                source: from_root("", &options.take(&["source", "src"]).unwrap_or_default()),
            },
            "cache" => MountKind::Cache(options.cache(&target)?),
            _ => {
                // The session's own bound on memory applies in its place.
                options.take(&["size"]);
                MountKind::Tmpfs
            }
        };
        match options.0.pop_first() {
            Some((key, _)) => {
                Err(invalid(format!("the option {key:.100} is not supported in this mount")).into())
            }
            None => Ok(Mount { target, is_writable, kind }),
        }
    }
}

/// The options of a mount that have not been read yet.
struct Options(BTreeMap<String, String>);

impl Options {
    fn of(text: &str) -> Self {
        let pairs = text.split(',').map(|option| option.split_once('=').unwrap_or((option, "true")));
        Self(pairs.map(|(key, value)| (key.to_lowercase(), value.into())).collect())
    }

    fn take(&mut self, spellings: &[&str]) -> Option<String> {
        spellings.iter().fold(None, |found, key| self.0.remove(*key).or(found))
    }

    fn parsed<T>(&mut self, spellings: &[&str], parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let refuse = |value| invalid(format!("a mount's {} cannot be {value:.100}", spellings[0]));
        self.take(spellings)
            .map(|value| parse(&value.to_lowercase()).ok_or_else(|| refuse(value)))
            .transpose()
    }

    fn switch(&mut self, spellings: &[&str]) -> Result<Option<bool>> {
        self.parsed(spellings, |value| match value {
            "true" | "1" => Some(true),
            "false" | "0" => Some(false),
            _ => None,
        })
    }

    fn cache(&mut self, target: &Path) -> Result<Cache> {
        let mode = |value: &str| u32::from_str_radix(value, 8).ok().filter(|&mode| mode <= 0o7777);
        let sharing = |value: &str| match value {
            "shared" => Some(Sharing::Shared),
            "private" => Some(Sharing::Private),
            "locked" => Some(Sharing::Locked),
            _ => None,
        };
        Ok(Cache {
            id: self
                .take(&["id"])
                .filter(|id| !id.is_empty())
                .unwrap_or_else(|| format!("/{}", target.display())),
            mode: self.parsed(&["mode"], mode)?.unwrap_or(0o755),
            owner: (
                self.parsed(&["uid"], parse_id)?.unwrap_or(0),
                self.parsed(&["gid"], parse_id)?.unwrap_or(0),
            ),
            sharing: self.parsed(&["sharing"], sharing)?.unwrap_or(Sharing::Shared),
        })
    }
}
