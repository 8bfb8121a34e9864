//! A background run: a new shell that starts from the main shell's state.

use isoexec_protocol::{Result, RunSpec};

use super::job::JobFiles;
use super::launcher::{CONTROL, NOWHERE};
use super::script::Script;
use super::{Runner, directory};
use crate::init::messages::Spawn;
use crate::plan::Dialect;

impl Runner {
    /// Writes the run's files, and says what to start.
    pub(super) fn prepare_background(&self, spec: &RunSpec, tag: u64) -> Result<Spawn> {
        let nothing = || Script::new(self.launcher.plan.dialect);
        self.prepare_copy(spec, tag, nothing(), &nothing())
    }

    /// The same for a shell that does `start` before it takes on the state, and `last` just before the code.
    pub(super) fn prepare_copy(
        &self,
        spec: &RunSpec,
        tag: u64,
        mut start: Script,
        last: &Script,
    ) -> Result<Spawn> {
        let launcher = &self.launcher;
        let state = self.state();
        let files = JobFiles::of(tag);
        let mut restore = Script::new(launcher.plan.dialect);
        if launcher.plan.dialect == Dialect::Bash {
            restore.raw("BASH_ARGV0=bash; shopt -s expand_aliases\n");
        }
        restore.change_directory(&state.directory).restore(&state, &launcher.plan.environment);
        // A background run has no `warnings`, so its log tells.
        let lost = format!("isoexec: warning: {}", directory::lost_warning(&state.directory));
        start.builtin(&format!(". {CONTROL}/{} >/dev/null 2>&1\n", files.state));
        if spec.cwd.is_none() {
            start.builtin(&format!("test . -ef {NOWHERE} && ")).builtin("printf '%s\\n' ").word(lost);
        }
        start.raw("\n{\n").settings(spec, &self.workspace);
        start.raw("} && {\n").raw(&last.text).builtin(&format!(". {CONTROL}/{}\n}}\n", files.code));
        launcher.share_libraries()?;
        launcher.write(&files.state, &restore.text)?;
        launcher.write(&files.start, &start.text)?;
        launcher.write(&files.code, spec.code.as_bytes())?;
        launcher.shell_job(&files.start, &launcher.plan.environment, tag)
    }
}
