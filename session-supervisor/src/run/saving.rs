//! Turning a dump into the saved state, and telling the run what could not be saved.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use isoexec_protocol::{RunSpec, ShellState};

use super::dump::{Dump, Extent};
use super::functions::{self, Definition};
use super::launcher::NOWHERE;
use super::script::{declarations, is_shells_own, named_lines, value_in};
use super::{Main, Run, Runner};
use crate::log::OrLog;
use crate::plan::Dialect;

/// A state goes to a fork in one frame of at most 32 MiB, which these three must fit with the names.
const MAX_VARIABLE_BYTES: usize = 20 << 20;
const MAX_FUNCTION_BYTES: usize = 6 << 20;
const MAX_ALIAS_BYTES: usize = 1 << 20;
/// Above this many variables and functions, it is quicker for bash to fork than to list them all.
const MANY_NAMES: usize = 500;
const MAX_NAMES_IN_WARNING: usize = 10;

/// What the next dump need not work out again.
#[derive(Default)]
pub struct LastDump {
    /// For the text of each function, whether bash reads it back.
    verdicts: HashMap<Vec<u8>, bool>,
    /// Whether the shell has been left its names to dump by.
    has_many_names: bool,
}

impl Runner {
    /// What to ask of the next dump. It is only a guess: one that turns out too brief is taken again.
    pub(super) fn likely_extent(&self, last: &LastDump) -> Extent {
        let is_plain = self.state.borrow().functions.is_empty() && !last.has_many_names;
        if is_plain { Extent::Brief } else { Extent::Whole }
    }

    /// Makes `dump`, which followed `run`, the session's state.
    pub(super) async fn save(&self, main: &mut Main, run: &Run, mut dump: Dump, spec: &RunSpec) {
        let before = self.state();
        if dump.is_brief() {
            dump.function_names.clear();
            if let (Some(now), Some(before)) = (&mut dump.bash, &before.bash) {
                now.limits.clone_from(&before.limits);
            }
        }
        let (mut variables, variable_names) = match dump.lacks(b'V') {
            true => {
                run.warn(
                    "the shell's variables are too large to save; a new shell gets those of an earlier run"
                        .into(),
                );
                (before.variables.clone(), Vec::new())
            }
            false => variables(run, &dump, self.launcher.plan.dialect),
        };
        if let Some(mended) = without_envs(spec, &variables, &before.variables) {
            variables = mended;
            self.drop_shell(main).await;
        }
        let definitions = definitions(run, &dump);
        let functions = self.readable_functions(&mut main.last_dump, run, &definitions).await;
        let function_names: Vec<_> = definitions.iter().flat_map(|each| each.names.clone()).collect();
        self.leave_names(&mut main.last_dump, &variable_names, &function_names);

        let mut aliases = &dump.aliases[..];
        if dump.lacks(b'A') || aliases.len() > MAX_ALIAS_BYTES {
            run.warn("the shell's aliases are too large to save; a new shell has none".into());
            aliases = &[];
        }
        let commands = function_names.into_iter().chain(named_lines(aliases).map(|(name, _)| name));
        let directory = match &dump.directory[..] {
            _ if spec.cwd.is_some() => &before.directory,
            absolute @ [b'/', ..] => absolute,
            _ => NOWHERE.as_bytes(),
        };
        if dump.is_directory_gone {
            run.warn(format!(
                "the shell's directory has been removed; a new shell would start in the empty {NOWHERE}"
            ));
        }
        self.state.replace(Arc::new(ShellState {
            directory: directory.to_vec(),
            umask: dump.umask.clone(),
            variables,
            functions,
            aliases: aliases.to_vec(),
            commands: commands.map(<[u8]>::to_vec).collect(),
            bash: dump.bash.clone(),
        }));
        self.hold_directory();
    }

    /// The text of those `definitions` that a new shell can be given.
    async fn readable_functions(
        &self,
        last: &mut LastDump,
        run: &Run,
        definitions: &[Definition<'_>],
    ) -> Vec<u8> {
        let new: Vec<_> = definitions.iter().filter(|each| !last.verdicts.contains_key(each.text)).collect();
        if !new.is_empty() {
            match functions::check(&self.launcher, self.foreground_tag.get(), &new).await {
                Ok(verdicts) => {
                    let judged = || new.iter().zip(verdicts.iter().copied());
                    let misprinted = judged().filter(|(_, is_readable)| !is_readable);
                    let names: Vec<_> = misprinted.flat_map(|(each, _)| each.names.clone()).collect();
                    warn_unsaved(run, "bash cannot read back its own listing of these functions", &names);
                    last.verdicts.extend(judged().map(|(each, verdict)| (each.text.to_vec(), verdict)));
                }
                Err(failure) => run.warn(format!("new functions were saved without a check: {failure}")),
            }
        }
        if last.verdicts.len() > definitions.len() {
            let current: HashSet<_> = definitions.iter().map(|each| each.text).collect();
            last.verdicts.retain(|text, _| current.contains(&text[..]));
        }
        let mut text = Vec::new();
        for definition in definitions.iter().filter(|each| last.verdicts.get(each.text) != Some(&false)) {
            definition.push_to(&mut text);
        }
        text
    }

    /// Leaves a shell with many names the lists by which `__isoexec_dump` stays quick. They are only hints.
    fn leave_names(&self, last: &mut LastDump, variables: &[&[u8]], functions: &[&[u8]]) {
        let launcher = &self.launcher;
        if variables.len() + functions.len() > MANY_NAMES && launcher.plan.dialect == Dialect::Bash {
            // Given no name at all, `declare` would list everything.
            let list = |names: &[&[u8]]| [&[&b"__isoexec_none"[..]], names].concat().join(&b'\n');
            last.has_many_names = true;
            let written = launcher.write("functions", &list(functions));
            written
                .and_then(|()| launcher.write("variables", &list(variables)))
                .or_log("list the shell's names");
        } else if std::mem::take(&mut last.has_many_names) {
            launcher.remove("variables");
            launcher.remove("functions");
        }
    }
}

/// The declarations that fit in a state, and the names of all that are the user's.
fn variables<'a>(run: &Run, dump: &'a Dump, dialect: Dialect) -> (Vec<u8>, Vec<&'a [u8]>) {
    let mut all: Vec<_> = dump.saved_variables().collect();
    if dialect == Dialect::Bash && dump.variables.len() > 1 {
        let mut seen = HashSet::new();
        all.retain(|(name, _)| seen.insert(*name));
    }
    let names = all.iter().map(|(name, _)| *name).filter(|name| !is_shells_own(name)).collect();
    let dropped = drop_largest(&mut all, MAX_VARIABLE_BYTES, |(_, line)| line.len());
    let dropped: Vec<_> = dropped.into_iter().map(|(name, _)| name).collect();
    warn_unsaved(run, "these variables are too large", &dropped);
    (all.into_iter().map(|(_, line)| line).collect::<Vec<_>>().concat(), names)
}

/// `variables` with the run's own `envs` as they were `before`, if the shell could not take some back. `readonly` does that.
fn without_envs(spec: &RunSpec, variables: &[u8], before: &[u8]) -> Option<Vec<u8>> {
    let has = |listing, (name, value): &(String, String)| {
        let mut lines = declarations(listing).filter(|(other, _)| *other == name.as_bytes());
        lines.any(|(_, line)| value_in(line).is_some_and(|held| held == value.as_bytes()))
    };
    let stuck = spec.envs.iter().filter(|pair| has(variables, pair) && !has(before, pair));
    let stuck: HashSet<_> = stuck.map(|(name, _)| name.as_bytes()).collect();
    (!stuck.is_empty()).then(|| {
        let others = declarations(variables).filter(|(name, _)| !stuck.contains(name));
        let earlier = declarations(before).filter(|(name, _)| stuck.contains(name));
        others.chain(earlier).flat_map(|(_, line)| line).copied().collect()
    })
}

/// The user's functions that fit in a state.
fn definitions<'a>(run: &Run, dump: &'a Dump) -> Vec<Definition<'a>> {
    if dump.lacks(b'N') || dump.lacks(b'F') {
        run.warn("the shell's functions are too large to save; a new shell has none".into());
        return Vec::new();
    }
    let parts = dump.function_names.iter().zip(&dump.functions);
    let mut all: Vec<_> = parts.flat_map(|(names, listing)| functions::split(names, listing)).collect();
    let mut seen = HashSet::new();
    all.retain(|each| !each.is_ours() && seen.insert(each.text));
    let dropped = drop_largest(&mut all, MAX_FUNCTION_BYTES, |each| each.text.len());
    let dropped: Vec<_> = dropped.into_iter().flat_map(|each| each.names).collect();
    warn_unsaved(run, "these functions are too large", &dropped);
    all
}

/// Takes the largest `items` out until the rest have at most `limit` bytes.
fn drop_largest<T>(items: &mut Vec<T>, limit: usize, size: impl Fn(&T) -> usize) -> Vec<T> {
    if items.iter().map(&size).sum::<usize>() <= limit {
        return Vec::new();
    }
    items.sort_by_key(&size);
    let mut total = 0;
    let fitting = items.iter().take_while(|item| {
        total += size(item);
        total <= limit
    });
    items.split_off(fitting.count())
}

fn warn_unsaved(run: &Run, cause: &str, names: &[&[u8]]) {
    if names.is_empty() {
        return;
    }
    let shown =
        names.iter().take(MAX_NAMES_IN_WARNING).map(|name| format!("{:.100}", String::from_utf8_lossy(name)));
    let mut list = shown.collect::<Vec<_>>().join(", ");
    if names.len() > MAX_NAMES_IN_WARNING {
        list = format!("{list} and {} more", names.len() - MAX_NAMES_IN_WARNING);
    }
    run.warn(format!(
        "{cause}, so a fork, a checkpoint, a background run or a new shell will lack them: {list}"
    ));
}
