//! What a Dockerfile means: the steps of the stages that its target needs, and the configuration of the result.
//!
//! All of that follows from the text, the arguments and the base images, so it is known before any step runs.

mod copy;
mod mode;
mod run;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Failure, Kind, Result};
use isoexec_tree as tree;
use serde::Serialize;

pub use self::copy::{Copy, CopySource};
pub use self::mode::Mode;
pub use self::run::{Mount, MountKind, Run};
use self::settings::Settings;
use super::dockerfile::words::{self, Expander, Variables};
use super::dockerfile::{self, Body, Dockerfile, Instruction};
use super::{AtLine, Error, Request};
use crate::oci::Platform;
use crate::store::MAX_LAYERS;
use crate::{Digest, Image, Name, Snapshot};

/// In all the stages of one build.
const MAX_STEPS: usize = 1024;

pub struct Stage {
    pub base: Root,
    pub steps: Vec<Step>,
    pub settings: Settings,
    /// How many layers it has at least.
    layers: usize,
}

/// What a stage starts from, or a step takes files from.
#[derive(Debug, Clone, PartialEq)]
pub enum Root {
    Scratch,
    Image(Digest),
    /// By its place in the plan.
    Stage(usize),
}

/// An instruction that may change files.
pub struct Step {
    pub line: usize,
    pub text: String,
    pub action: Action,
}

/// As JSON, it is the instruction's part of a cache key.
#[derive(Debug, PartialEq, Serialize)]
pub enum Action {
    Run(Run),
    Copy(Copy),
    Workdir { path: PathBuf, owner: Option<String> },
}

impl Action {
    /// What it takes files from. `None` is the context.
    pub fn sources(&self) -> Vec<Option<&Root>> {
        match self {
            Self::Copy(copy) => vec![copy.from.as_ref()],
            Self::Run(run) => {
                let binds = run.mounts.iter().filter_map(|mount| match &mount.kind {
                    MountKind::Bind { from, .. } => Some(from.as_ref()),
                    _ => None,
                });
                binds.collect()
            }
            Self::Workdir { .. } => Vec::new(),
        }
    }
}

/// Each stage comes after those that it needs, and the target is last. `obtain` brings an image.
pub fn plan(
    file: &Dockerfile,
    request: &Request,
    obtain: &mut dyn FnMut(&Name) -> Result<Image>,
) -> Result<Vec<Stage>, Error> {
    let target = match &request.target {
        Some(name) => find(&file.stages, name)
            .ok_or_else(|| invalid(format!("target: the Dockerfile has no stage called {name:?}")))?,
        None => file.stages.len() - 1,
    };
    let mut planner = Planner {
        file,
        arguments: &request.arguments,
        expander: Expander::new(file.escape),
        globals: predefined(file.stages[target].name.as_deref(), &request.arguments),
        obtain,
        stages: Vec::new(),
        places: HashMap::new(),
        steps: 0,
    };
    for Instruction { line, body, .. } in &file.globals {
        if let Body::Arg(text) = body {
            planner.globals = planner.declared(text, planner.globals.clone()).at(*line)?;
        }
    }
    planner.stage(target)?;
    Ok(planner.stages)
}

fn invalid(why: impl Into<String>) -> Failure {
    Kind::Invalid.because(why)
}

fn unknown_flag(name: &str) -> Failure {
    invalid(format!("the flag --{name:.100} is not supported here"))
}

fn find(stages: &[dockerfile::Stage], name: &str) -> Option<usize> {
    let name = name.to_lowercase();
    stages.iter().rposition(|stage| stage.name.as_ref() == Some(&name))
}

/// `path` as seen from `directory`, relative to the root, which `..` does not leave.
pub fn from_root(directory: &str, path: &str) -> PathBuf {
    tree::relative(&tree::from_root(&Path::new(directory).join(path))).into()
}

fn predefined(target: Option<&str>, arguments: &Variables) -> Variables {
    let host = Platform::host();
    let platform = host.to_string();
    let parts = [
        ("PLATFORM", &*platform),
        ("OS", &host.os),
        ("OSVERSION", ""),
        ("ARCH", &host.architecture),
        ("VARIANT", ""),
    ];
    let of = |side| parts.map(|(part, value)| (format!("{side}{part}"), value));
    let all = of("BUILD")
        .into_iter()
        .chain(of("TARGET"))
        .chain([("TARGETSTAGE".into(), target.unwrap_or("default"))]);
    all.map(|(name, value)| (name.clone(), arguments.get(&name).map_or(value, |given| given).into()))
        .collect()
}

struct Planner<'a> {
    file: &'a Dockerfile,
    arguments: &'a Variables,
    expander: Expander,
    globals: Variables,
    obtain: &'a mut dyn FnMut(&Name) -> Result<Image>,
    stages: Vec<Stage>,
    /// Where each stage of the file is in `stages`.
    places: HashMap<usize, usize>,
    steps: usize,
}

impl Planner<'_> {
    /// Plans the file's stage `index`, unless that is done, and returns its place.
    fn stage(&mut self, index: usize) -> Result<usize, Error> {
        if let Some(&place) = self.places.get(&index) {
            return Ok(place);
        }
        let written = &self.file.stages[index];
        let mut stage = self.start(index).at(written.line)?;
        for instruction @ Instruction { line, text, .. } in &written.instructions {
            let Some(action) = self.apply(index, instruction, &mut stage.settings).at(*line)? else {
                continue;
            };
            stage.layers += usize::from(!matches!(action, Action::Workdir { .. }));
            self.steps += 1;
            if stage.layers > MAX_LAYERS {
                let why = format!(
                    "an image has at most {MAX_LAYERS} layers, and this step would make one more; join some RUNs"
                );
                return Err(invalid(why)).at(*line);
            } else if self.steps > MAX_STEPS {
                return Err(invalid(format!("a build has at most {MAX_STEPS} steps"))).at(*line);
            }
            stage.steps.push(Step { line: *line, text: text.clone(), action });
        }
        self.places.insert(index, self.stages.len());
        self.stages.push(stage);
        Ok(self.stages.len() - 1)
    }

    /// What FROM gives.
    fn start(&mut self, index: usize) -> Result<Stage, Error> {
        let written = &self.file.stages[index];
        for (name, value) in &written.flags {
            match &**name {
                "platform" => check_platform(&self.expander.word(value, &self.globals)?)?,
                _ => return Err(unknown_flag(name).into()),
            }
        }
        let name = self.expander.word(&written.base, &self.globals)?;
        let (base, settings, layers) = if let Some(earlier) = find(&self.file.stages[..index], &name) {
            let place = self.stage(earlier)?;
            (Root::Stage(place), self.stages[place].settings.inherited(), self.stages[place].layers)
        } else if name == "scratch" {
            (Root::Scratch, Settings::over(Default::default())?, 0)
        } else {
            let Image { digest, config, layers, .. } = self.image(&name)?;
            (Root::Image(digest), Settings::over(config)?, layers.len())
        };
        Ok(Stage { base, steps: Vec::new(), settings, layers })
    }

    fn image(&mut self, name: &str) -> Result<Image> {
        let image = (self.obtain)(&name.parse()?)?;
        match Snapshot::of(&image.config)? {
            Some(snapshot) if snapshot.over_container => Err(invalid(format!(
                "{name} is a snapshot that lies over the container's root, and no root of its own"
            ))),
            _ => Ok(image),
        }
    }

    /// What a `--from` in the file's stage `index` names.
    fn source(&mut self, index: usize, name: &str) -> Result<Root, Error> {
        let stages = &self.file.stages;
        match name.parse().ok().or_else(|| find(&stages[..index], name)).or_else(|| find(stages, name)) {
            Some(earlier) if earlier < index => Ok(Root::Stage(self.stage(earlier)?)),
            Some(_) => Err(invalid(format!("there is no stage {name:?} before this one")).into()),
            None if name == "scratch" => Ok(Root::Scratch),
            None => Ok(Root::Image(self.image(name)?.digest)),
        }
    }

    /// `variables` and those that the ARG `text` gives a value.
    fn declared(&self, text: &str, mut variables: Variables) -> Result<Variables> {
        for word in words::split(text, self.expander.escape) {
            let (name, default) = word.split_once('=').map_or((word, None), |(name, it)| (name, Some(it)));
            let name = self.expander.word(name, &variables)?;
            let value = match (self.arguments.get(&name), default) {
                (Some(given), _) => Some(given.clone()),
                (None, Some(default)) => Some(self.expander.word(default, &variables)?),
                (None, None) => self.globals.get(&name).cloned(),
            };
            settings::check_name(&name)?;
            variables.extend(value.map(|value| (name, value)));
        }
        settings::check_size(&variables).map(|()| variables)
    }

    fn apply(
        &mut self,
        index: usize,
        instruction: &Instruction,
        settings: &mut Settings,
    ) -> Result<Option<Action>, Error> {
        let Instruction { flags, body, .. } = instruction;
        match body {
            Body::Arg(text) => settings.variables = self.declared(text, settings.variables.clone())?,
            Body::Run(command, documents) => {
                return Ok(Some(Action::Run(self.run(index, flags, (command, documents), settings)?)));
            }
            Body::Copy { is_add, sources, destination } => {
                let copy = self.copy(index, flags, (*is_add, sources, destination), settings)?;
                return Ok(Some(Action::Copy(copy)));
            }
            Body::Workdir(text) => {
                let path = from_root(settings.directory(), &self.expander.word(text, &settings.variables)?);
                settings.config.working_dir = Some(format!("/{}", path.display()));
                let owner = settings.config.user.clone().filter(|user| !user.is_empty());
                return Ok(Some(Action::Workdir { path, owner }));
            }
            _ => settings.apply(instruction, &self.expander)?,
        }
        Ok(None)
    }
}

fn check_platform(text: &str) -> Result<()> {
    let lower = text.to_lowercase();
    let mut parts = lower.split('/');
    let (os, architecture) = match (parts.next().unwrap_or_default(), parts.next()) {
        ("" | "linux", None) => return Ok(()),
        (architecture, None) => ("linux", architecture),
        (os, Some(architecture)) => (os, architecture),
    };
    match (Platform { os: os.into(), architecture: architecture.into(), variant: None }).runs_here() {
        true => Ok(()),
        false => {
            Err(invalid(format!("the platform is {text:.100}, and this machine is {}", Platform::host())))
        }
    }
}
