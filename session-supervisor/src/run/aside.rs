//! A run that steps aside: it was meant for the main shell, which is busy or cannot give it a terminal.
//!
//! It gets a new shell in the main one's state, as a background run does. That shell dumps its state before and after
//! the run. If the two differ, the main shell takes on the second, unless it has itself moved on.

use std::sync::Arc;

use isoexec_protocol::{Context, Result, RunSpec, ShellState, Watched};
use tokio::io::Interest;

use super::dump::Dump;
use super::job::JobFiles;
use super::launcher::CONTROL;
use super::reports::{DUMP_PIPE_BYTES, DumpReader, open_fifo};
use super::script::Script;
use super::{Main, Run, Runner};
use crate::init::messages::Spawn;
use crate::plan::Dialect;

/// The dumps of such a run's shell.
pub(super) struct Dumps {
    fifo: Watched,
    reader: DumpReader,
    began_in: Arc<ShellState>,
    first: Option<Box<Dump>>,
    last: Option<Box<Dump>>,
}

/// What a run has made of its copy of the state.
pub struct StateChange {
    from: Arc<ShellState>,
    to: Box<Dump>,
}

impl Dumps {
    /// Never resolves, and may be cancelled.
    pub async fn read_on(&mut self) {
        loop {
            match self.fifo.readable().await {
                Ok(mut ready) => ready.clear_ready(),
                Err(_) => std::future::pending().await,
            }
            self.read();
        }
    }

    fn read(&mut self) {
        self.reader.read(self.fifo.get_ref());
        while let Some(dump) = self.reader.take() {
            *(if self.first.is_none() { &mut self.first } else { &mut self.last }) = Some(dump);
        }
    }

    /// For when the shell has ended.
    pub fn into_change(mut self) -> Option<StateChange> {
        self.read();
        let (first, last) = self.first.zip(self.last)?;
        (!last.is_same_state(&first)).then_some(StateChange { from: self.began_in, to: last })
    }
}

impl Runner {
    /// Writes the run's files, and says what to start.
    pub(super) fn prepare_aside(&self, spec: &RunSpec, tag: u64) -> Result<(Spawn, Dumps)> {
        let (launcher, files, state) = (&self.launcher, JobFiles::of(tag), self.state());
        let dialect = launcher.plan.dialect;
        let fifo = open_fifo(launcher, &files.dump, DUMP_PIPE_BYTES);
        let fifo = fifo.and_then(|fifo| Watched::new(fifo, Interest::READABLE)).cannot("make a FIFO")?;
        launcher.write_saving_to(&files.saving, &files.dump)?;

        let mut first = Script::new(dialect);
        first.raw(format!(". {CONTROL}/{}\n", files.saving));
        let mut last = Script::new(dialect);
        // On a terminal, bash sets these two after every command.
        last.undo_later(spec, &state, &["LINES", "COLUMNS"]);
        last.raw(match dialect {
            Dialect::Bash => "(\\builtin eval \"$__isoexec_save\") &>/dev/null\n",
            Dialect::Posix => "(__isoexec_dump) >/dev/null 2>&1\n",
        });
        let mut request = self.prepare_copy(spec, tag, first, &last)?;
        if spec.tty.is_some() {
            launcher.write_library(&files.leader, include_str!("leader.sh"))?;
            let mut leader = launcher.shell_job(&files.leader, &launcher.plan.environment, tag)?;
            leader.arguments.insert(leader.arguments.len() - 1, "-m".into());
            leader.arguments.append(&mut request.arguments);
            request = leader;
        }
        Ok((request, Dumps { fifo, reader: DumpReader::default(), began_in: state, first: None, last: None }))
    }

    /// Makes `change` the main shell's, and says so, unless that has changed its state too.
    pub async fn take_on(&self, main: &mut Main, run: &Run, spec: &RunSpec, change: StateChange) -> bool {
        let is_unchanged = self.state() == change.from;
        if is_unchanged {
            self.save(main, run, *change.to, spec).await;
            // A new shell would not have the jobs and the open files of this one.
            let take_on = |script: &mut Script, state: &ShellState| script.replace_state(&change.from, state);
            if self.enter_after(main, Some(take_on)).await.is_err() {
                self.drop_shell(main).await;
            }
        }
        is_unchanged
    }
}
