//! A fresh run: a new process from the session's plan, which owes nothing to the main shell.

use isoexec_protocol::{Result, RunSpec};

use super::Runner;
use super::job::JobFiles;
use super::launcher::CONTROL;
use crate::init::messages::{JobStart, Spawn};
use crate::plan::{Dialect, Environment, ShellPlan};
use crate::rights::Rights;
use crate::user::User;

/// The user that a run names, and the rights to act as that.
pub type Actor = (User, Rights);

impl Runner {
    /// Writes the run's code, if it has any, and says what to start.
    pub(super) fn prepare_fresh(&self, spec: &RunSpec, actor: Option<Actor>, tag: u64) -> Result<Spawn> {
        let plan = &self.launcher.plan;
        let (user, rights) = actor.unzip();
        let rights = rights.unwrap_or_else(|| plan.rights.clone());
        let inherited = user.map_or_else(|| plan.environment.clone(), |user| environment_of(&user, plan));
        let environment = spec.envs.iter().fold(inherited, |all, (name, value)| all.with(name, value));
        let request = match spec.argv.first() {
            Some(program) => {
                self.launcher.request(program.as_str().into(), spec.argv.clone(), &environment, tag)
            }
            None => self.prepare_code(&spec.code, &environment, tag)?,
        };
        let job = JobStart {
            directory: spec
                .cwd
                .as_ref()
                .map_or_else(|| self.workspace.clone(), |cwd| self.workspace.join(cwd))
                .into(),
            // Whoever may name another user may name root, so this gives nothing away.
            enters_as_root: rights.uid != plan.rights.uid && !rights.mapped,
        };
        Ok(Spawn { rights, job: Some(job), ..request })
    }

    /// The code goes in a file, since the kernel passes no argument of more than 128 KiB.
    fn prepare_code(&self, code: &str, environment: &Environment, tag: u64) -> Result<Spawn> {
        let name = JobFiles::of(tag).code;
        let mut request = self.launcher.shell_job(&name, environment, tag)?;
        // Either way `$0` is the shell, as under `-c`. bash would run an `ERR` trap once more for a sourced file.
        match self.launcher.plan.dialect {
            Dialect::Bash => self.launcher.write(&name, ["BASH_ARGV0=bash;", code].concat().as_bytes())?,
            Dialect::Posix => {
                self.launcher.write(&name, code.as_bytes())?;
                request.arguments.truncate(1);
                request.arguments.extend(["-c".into(), format!(". {CONTROL}/{name}")]);
            }
        }
        Ok(request)
    }
}

/// The plan's environment, with what describes the session's user describing `user`.
fn environment_of(user: &User, plan: &ShellPlan) -> Environment {
    let mut environment = plan.environment.clone();
    let is_home_chosen = plan.shape.envs.iter().any(|(name, _)| name == "HOME");
    // On a read-only root, the session's own user has a private home that passwd may not name.
    let has_private_home = plan.shape.root.is_none() && user.uid == plan.rights.uid;
    if !is_home_chosen && !has_private_home {
        environment = environment.with("HOME", user.home.as_deref().unwrap_or("/"));
    }
    let name = user.name.clone().unwrap_or_else(|| user.uid.to_string());
    let named = ["USER", "LOGNAME"].into_iter().filter(|variable| plan.environment.value(variable).is_some());
    named.fold(environment, |all, variable| all.with(variable, &name))
}
