//! Carrying out a plan: each step is found in the cache, or awaited from another build, or run.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use isoexec_protocol::Result;

use super::destination::Destination;
use super::dockerfile::Dockerfile;
use super::files::{self, Files, Layers, Node, Selected};
use super::mounts::Mounts;
use super::plan::{self, Action, CopySource, MountKind, Root, Run, Stage, Step};
use super::{AtLine, Build, Error, Execution, Host, Notice, Process, Status, copy, key};
use crate::store::Turn;
use crate::{Digest, Held, Name, NewLayer, NewMembers, Recipe};

/// Of an instruction, in events and in the image's history.
const MAX_SHOWN_LETTERS: usize = 1000;
/// Arguments that reach every RUN without an ARG, in both letter cases. They are in no cache key.
const PROXY_VARIABLES: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

pub fn build(build: &Build, host: &mut dyn Host) -> Result<(Name, Held), Error> {
    let file = Dockerfile::parse(&build.dockerfile)?;
    let mut builder = Builder { build, host, images: HashMap::new(), stages: Vec::new(), used: Vec::new() };
    let stages = plan::plan(&file, &build.request, &mut |name| Ok(builder.obtain(name)?.image().clone()))?;
    // A file that the context lacks is told of before anything runs.
    for step in stages.iter().flat_map(|stage| &stage.steps) {
        builder.taken_from_context(&step.action).at(step.line)?;
    }
    let built = stages.iter().try_for_each(|stage| builder.stage(stage));
    // A step is of no use without those before it, so these are to be evicted after it.
    builder.used.iter().rev().for_each(|image| build.store.mark_used(image));
    built?;

    let (target, files) = stages.last().zip(builder.stages.last()).expect("a plan has its target");
    let settings = &target.settings;
    let recipe = Recipe {
        base: Some(files),
        config: settings.config.clone(),
        created_by: "isoexec build",
        author: settings.author.as_deref(),
        layer: None,
    };
    Ok(build.store.name_built(build.request.name.as_ref(), recipe, build.limits)?)
}

fn has_directory(image: &Held, path: &Path) -> Result<bool> {
    let layers = Layers::of(image)?;
    Ok(files::resolve(path, |path| layers.node(path))?.1 == Some(Node::Directory))
}

struct Builder<'a> {
    build: &'a Build,
    host: &'a mut dyn Host,
    /// Those that the Dockerfile names.
    images: HashMap<Name, Rc<Held>>,
    /// The files of each stage of the plan that is done.
    stages: Vec<Rc<Held>>,
    /// The images of the steps so far.
    used: Vec<Digest>,
}

impl Builder<'_> {
    /// A name means one image for the whole build, wherever it moves meanwhile.
    fn obtain(&mut self, name: &Name) -> Result<Rc<Held>> {
        let store = &self.build.store;
        if !self.images.contains_key(name) {
            let held = store.find(name)?.map_or_else(|| store.hold(&self.host.pull(name)?), Ok)?;
            self.images.insert(name.clone(), Rc::new(held));
        }
        Ok(self.images[name].clone())
    }

    fn root(&self, root: &Root) -> Result<Rc<Held>> {
        let Build { store, limits, .. } = self.build;
        match root {
            Root::Stage(place) => Ok(self.stages[*place].clone()),
            Root::Image(digest) => store.hold(digest).map(Rc::new),
            Root::Scratch => {
                let key = key::of_scratch();
                let make =
                    || store.keep_step(&key, store.derive_unnamed(Recipe::step(None, "", None), *limits)?);
                store.cached_step(&key)?.map_or_else(make, Ok).map(Rc::new)
            }
        }
    }

    fn stage(&mut self, stage: &Stage) -> Result<(), Error> {
        let mut image = self.root(&stage.base)?;
        for step in &stage.steps {
            image = self.step(image, step).at(step.line)?;
            self.used.push(image.image().digest.clone());
        }
        self.stages.push(image);
        Ok(())
    }

    /// For each of the action's sources in the context, what it names.
    fn taken_from_context(&self, action: &Action) -> Result<Vec<Vec<Selected>>> {
        let context = &self.build.context;
        let mut taken = Vec::new();
        match action {
            Action::Copy(copy) if copy.from.is_none() => {
                for source in &copy.sources {
                    if let CopySource::Path(path) = source {
                        taken.push(files::select(context, path));
                    }
                }
            }
            Action::Run(run) => {
                for mount in &run.mounts {
                    if let MountKind::Bind { from: None, source } = &mount.kind {
                        taken.push(Selected::at(context, source).map(|selected| vec![selected]));
                    }
                }
            }
            _ => {}
        }
        let taken: Result<_> = taken.into_iter().collect();
        taken.map_err(|failure| failure.kind.because(format!("context: {failure}")))
    }

    fn key(&self, parent: &Held, action: &Action) -> Result<Digest> {
        let mut inputs = Vec::new();
        for from in action.sources() {
            inputs.push(match from {
                Some(root) => self.root(root)?.image().digest.clone(),
                None => Digest::of("context"),
            });
        }
        for selection in self.taken_from_context(action)? {
            inputs.push(key::of_content(&self.build.context, &selection)?);
        }
        key::of_step(&parent.image().digest, action, &inputs)
    }

    fn step(&mut self, parent: Rc<Held>, step: &Step) -> Result<Rc<Held>> {
        let Build { store, request, .. } = self.build;
        if let Action::Workdir { path, .. } = &step.action
            && has_directory(&parent, path)?
        {
            return Ok(parent);
        }
        let key = self.key(&parent, &step.action)?;
        let text = format!("{:.MAX_SHOWN_LETTERS$}", step.text);
        let notice = |status| Notice { line: step.line, text: text.clone(), status };
        let turn = match request.no_cache {
            true => None,
            false => Some(store.await_step(&key, || self.host.notify(notice(Status::Waiting)))?),
        };
        if let Some(Turn::Cached(cached)) = turn {
            return self.host.notify(notice(Status::Cached)).map(|()| Rc::new(*cached));
        }
        self.host.notify(notice(Status::Running))?;
        let made = self.perform(&parent, &step.action, &text)?;
        store.keep_step(&key, made).map(Rc::new)
    }

    fn perform(&mut self, parent: &Held, action: &Action, text: &str) -> Result<Held> {
        let Build { store, limits, .. } = self.build;
        let derive = |write: &mut dyn FnMut(&Layers, &mut NewMembers) -> Result<()>| {
            let base = Layers::of(parent)?;
            let layer = NewLayer {
                borrowed: Vec::new(),
                write: &mut |members| write(&base, members),
                go_on: &|| Ok(()),
            };
            store.derive_unnamed(Recipe::step(Some(parent), text, Some(layer)), *limits)
        };
        match action {
            Action::Run(run) => self.run(parent, run, text),
            Action::Copy(copy) => self.with_files(copy.from.as_ref(), |source| {
                derive(&mut |base, members| copy::write(copy, source, base, members))
            }),
            Action::Workdir { path, owner } => derive(&mut |base, members| {
                let owner = owner.as_deref().map_or(Ok((0, 0)), |owner| copy::owner_in(base, owner))?;
                Destination::new(base, members, owner).make_directories(path).map(drop)
            }),
        }
    }

    /// `None` is the context.
    fn with_files<T>(&self, from: Option<&Root>, work: impl FnOnce(&dyn Files) -> Result<T>) -> Result<T> {
        match from {
            Some(root) => work(&Layers::of(&*self.root(root)?)?),
            None => work(&self.build.context),
        }
    }

    /// `image` with the process's working directory, if it lacks that. BuildKit too makes it as WORKDIR does.
    fn with_directory_of(&mut self, process: &Process, image: &Held, text: &str) -> Result<Option<Held>> {
        let path = plan::from_root("", &process.directory);
        if has_directory(image, &path)? {
            return Ok(None);
        }
        let owner = Some(process.user.clone()).filter(|user| !user.is_empty());
        self.perform(image, &Action::Workdir { path, owner }, text).map(Some)
    }

    fn run(&mut self, parent: &Held, run: &Run, text: &str) -> Result<Held> {
        let Build { store, limits, request, .. } = self.build;
        let mended = self.with_directory_of(&run.process, parent, text)?;
        let parent = mended.as_ref().unwrap_or(parent);
        let mut mounts = Mounts::new(store, *limits);
        for mount in &run.mounts {
            match &mount.kind {
                MountKind::Bind { from, source } => {
                    self.with_files(from.as_ref(), |files| mounts.add_copy(mount, files, source))?;
                }
                MountKind::Script(text) => mounts.add_script(mount, text)?,
                MountKind::Tmpfs => mounts.add_tmpfs(mount),
                MountKind::Cache(_) => {}
            }
        }
        mounts.add_caches(&run.mounts)?;
        let mut process = run.process.clone();
        for (name, value) in
            request.arguments.iter().filter(|(name, _)| PROXY_VARIABLES.contains(&&*name.to_uppercase()))
        {
            for name in [name.to_uppercase(), name.to_lowercase()] {
                let given = request.arguments.get(&name).unwrap_or(value);
                process.variables.entry(name).or_insert_with(|| given.clone());
            }
        }
        let image = parent.image().digest.clone();
        let execution = Execution { image, process, mounts: mounts.listed(), text: text.into() };
        let made = self.host.run(execution, &|| mounts.check_room()).and_then(|digest| store.hold(&digest));
        let released = mounts.release();
        made.and_then(|made| released.map(|()| made))
    }
}
