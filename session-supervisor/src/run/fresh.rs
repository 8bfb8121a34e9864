//! A fresh run: a new process from the session's plan, which owes nothing to the main shell.

use isoexec_protocol::{Result, RunSpec};

use super::Runner;
use super::job::JobFiles;
use crate::init::messages::{JobStart, Spawn};
use crate::plan::{Dialect, Environment, ShellPlan};
use crate::rights::Rights;
use crate::user::User;

/// The user that a run names, and the rights to act as that.
pub type Login = (User, Rights);

impl Runner {
    /// Writes the run's code, if it has any, and says what to start.
    pub(super) fn prepare_fresh(&self, spec: &RunSpec, actor: Option<Login>, tag: u64) -> Result<Spawn> {
        let plan = &self.launcher.plan;
        let (user, rights) = actor.unzip();
        let rights = rights.unwrap_or_else(|| plan.rights.clone());
        let inherited = user.map_or_else(|| plan.environment.clone(), |user| environment_of(&user, plan));
        let environment = spec.envs.iter().fold(inherited, |all, (name, value)| all.with(name, value));
        let request = match spec.argv.first() {
            Some(program) => {
                self.launcher.request(program.as_str().into(), spec.argv.clone(), &environment, tag)
            }
            None => self.prepare_code(&spec.code, &rights, &environment, tag)?,
        };
        let job = JobStart {
            directory: spec
                .cwd
                .as_ref()
                .map_or_else(|| self.workspace.clone(), |cwd| self.workspace.join(cwd))
                .into(),
            // Whoever may name another user may name root, so this gives nothing away.
            enters_as_root: rights.uid != plan.rights.uid,
            has_terminal: false,
        };
        Ok(Spawn { rights, job: Some(job), ..request })
    }

    /// The code goes in a file, since the kernel passes no argument of more than 128 KiB.
    fn prepare_code(
        &self,
        code: &str,
        rights: &Rights,
        environment: &Environment,
        tag: u64,
    ) -> Result<Spawn> {
        let name = JobFiles::of(tag).code;
        let mut request = self.launcher.shell_job(&name, environment, tag)?;
        let write = |text: &str| self.launcher.write_for(rights, &name, text.as_bytes());
        request.arguments.pop();
        // Either way `$0` is the shell, as under `-c`. bash would run an `ERR` trap once more for a sourced file.
        match self.launcher.plan.dialect {
            Dialect::Bash => request.arguments.push(write(&["BASH_ARGV0=bash;", code].concat())?),
            Dialect::Posix => request.arguments.extend(["-c".into(), format!(". {}", write(code)?)]),
        }
        Ok(request)
    }
}

/// The plan's environment, with what describes the session's user describing `user`.
fn environment_of(user: &User, plan: &ShellPlan) -> Environment {
    let environment = plan.environment.clone().with("HOME", plan.home_of(user));
    let name = user.name.clone().unwrap_or_else(|| user.uid.to_string());
    let named = ["USER", "LOGNAME"].into_iter().filter(|variable| plan.environment.value(variable).is_some());
    named.fold(environment, |all, variable| all.with(variable, &name))
}
