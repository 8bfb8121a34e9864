//! The part of a plan that says who the shell is and what surrounds it, whatever it works on.

use std::ffi::OsStr;
use std::path::PathBuf;

use isoexec_protocol::{BytePath, Host, Kind, Result, Shape};
use rustix::fs::{self, OFlags};
use serde::{Deserialize, Serialize};

use super::account::Account;
use super::private::{self, Private};
use super::{BindPlan, Environment, Sources, VolumePlan};
use crate::rights::Rights;
use crate::tree::{self, Meta, Root};
use crate::user::User;

/// A fork takes its parent's as it is, whoever asks for the fork and whatever has changed since.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ShellPlan {
    /// What it was resolved from. The network and the limits need no resolving.
    pub shape: Shape,
    pub rights: Rights,
    pub environment: Environment,
    /// The names of the daemon's variables that a `deny` policy removed.
    #[serde(default)]
    pub env_removed: Vec<String>,
    /// The shell. `None` for a step of a build, and for an image that has none, where only `argv` runs.
    pub program: Option<BytePath>,
    pub dialect: Dialect,
    /// A writable root, and the private directories.
    pub volumes: Vec<VolumePlan>,
    pub binds: Vec<BindPlan>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dialect {
    Bash,
    Posix,
}

impl ShellPlan {
    /// `daemon` is the daemon's environment.
    pub fn resolve(host: &Host, sources: &Sources, daemon: &Environment, shape: &Shape) -> Result<Self> {
        let (container, root) = (&*sources.root, sources.session_root());
        if sources.image.is_some() != shape.image().is_some() {
            return Err(Kind::Invalid
                .because("image: this is a snapshot over the container's root, and no root of its own"));
        }
        let account = Account::resolve(host, sources, shape, daemon.value("HOME"))?;
        let (environment, env_removed) = daemon.passed(shape, &account);
        let (program, dialect) = match find_shell(root, &environment).filter(|_| shape.step().is_none()) {
            Some((program, dialect)) => (Some(program.into()), dialect),
            None if shape.image().is_some() => (None, Dialect::Posix),
            None => return Err(Kind::Unavailable.because("the image has neither bash nor sh")),
        };
        let cwd = shape.cwd.as_deref();
        let usual = || private::resolve(host, container, shape.profile, &account);
        let mut private = match &shape.root {
            None => usual()?,
            Some(asked) if asked.image.is_some() => {
                super::root::on_image(host, (container, root), asked, cwd)?
            }
            Some(asked) => super::root::on_container(host, container, asked, cwd, usual()?)?,
        };
        if let Some(mounts) = shape.step() {
            super::step::add_mounts(&mut private, (container, root), mounts)?;
        } else if let Some(stored) = sources.stored() {
            super::root::resume(&mut private, stored);
        }
        let (Private { volumes, binds }, shape) = (private, shape.clone());
        Ok(Self { shape, rights: account.rights, environment, env_removed, program, dialect, volumes, binds })
    }

    /// The same, with the network that `shape` asks for.
    pub fn on_network_of(&self, shape: &Shape) -> Self {
        let mut plan = self.clone();
        plan.shape.set_network(shape.network());
        plan.shape.allow.clone_from(&shape.allow);
        plan.rights.has_own_network = !shape.share_net;
        plan
    }

    /// The home of a user that a run or a file call names. As in Docker, a `HOME` that was set wins, and a uid that has
    /// no home gets `/`.
    pub fn home_of<'a>(&'a self, user: &'a User) -> &'a OsStr {
        let is_set = self.shape.envs.iter().any(|(name, _)| name == "HOME");
        // In the container, the session's own user has a home that passwd may not name.
        let is_own = self.shape.image().is_none() && user.uid == self.rights.uid;
        let planned = self.environment.value("HOME").filter(|_| is_set || is_own);
        planned.unwrap_or(user.home.as_deref().unwrap_or("/").as_ref())
    }
}

fn find_shell(root: &Root, environment: &Environment) -> Option<(PathBuf, Dialect)> {
    let is_executable = |path: &PathBuf| {
        root.follow(path, OFlags::PATH).is_ok_and(|file| {
            Meta::of(&file).is_ok_and(|meta| meta.is_file())
                && fs::access(tree::path_of(&file), fs::Access::EXEC_OK).is_ok()
        })
    };
    let find = |(name, dialect)| {
        let on_path = std::env::split_paths(environment.value("PATH").unwrap_or_default());
        let directories = ["/bin", "/usr/bin"].map(PathBuf::from).into_iter().chain(on_path);
        let mut candidates = directories.filter(|path| path.is_absolute()).map(|path| path.join(name));
        Some((candidates.find(is_executable)?, dialect))
    };
    [("bash", Dialect::Bash), ("sh", Dialect::Posix)].into_iter().find_map(find)
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;
    use std::os::unix::ffi::OsStringExt;
    use std::path::Path;

    use super::*;
    use crate::plan::{BindSource, SkeletonEntry, VolumeId};
    use crate::testing::{host, root_with, shape};

    fn resolve(script: &str, daemon: &Environment, uid: u32) -> ShellPlan {
        let (_scratch, root) =
            root_with(&format!("mkdir -p bin etc; touch bin/sh; chmod +x bin/sh; {script}"));
        ShellPlan::resolve(&host(), &Sources::new(root, None), daemon, &Shape { uid, ..shape() }).unwrap()
    }

    #[test]
    fn links_are_followed_inside_the_root_and_never_out_of_it() {
        let uid = shape().uid;
        let script = format!(
            "mkdir -p data/me; ln -s /data home; ln -s /../../data/users etc/passwd; ln -s /bin/bash bin/bash
             echo me:x:{uid}:0::/home/me:/bin/sh > data/users"
        );
        let plan =
            resolve(&script, &Environment::default().with("USER", "daemon").with("HOME", "/root"), uid);
        assert_eq!((plan.program.as_deref(), plan.dialect), (Some(Path::new("/bin/sh")), Dialect::Posix));
        assert_eq!(plan.environment.value("USER").unwrap(), "me");
        assert_eq!(plan.environment.value("HOME").unwrap(), "/data/me");
        let home = plan.volumes.iter().find(|volume| volume.id == VolumeId::Home).unwrap();
        assert_eq!(home.base, Some("/data/me".into()));
    }

    #[test]
    fn an_unknown_uid_gets_a_name_and_a_home_under_run() {
        let plan = resolve("echo sandbox:x:1:1::/:/bin/sh > etc/passwd", &Environment::default(), 54_321);
        let BindSource::Text(users) = &plan.binds[0].source else { panic!("{:?}", plan.binds) };
        let line = format!("sandbox54321:x:54321:{}::/run/home:/bin/sh", shape().gid);
        assert_eq!(*users, format!("sandbox:x:1:1::/:/bin/sh\n{line}\n"));
        let run = plan.volumes.iter().find(|volume| volume.id == VolumeId::Run).unwrap();
        assert!(run.skeleton().iter().any(|entry| **entry.path() == *Path::new("home")));
    }

    #[test]
    fn a_resolver_under_run_is_copied() {
        let script =
            "mkdir -p run/dns; echo nameserver ::1 > run/dns/conf; ln -s ../run/dns/conf etc/resolv.conf";
        let plan = resolve(script, &Environment::default(), 54_321);
        let copy = SkeletonEntry::File { path: "dns/conf".into(), text: "nameserver ::1\n".into() };
        let run = plan.volumes.iter().find(|volume| volume.id == VolumeId::Run).unwrap();
        assert_eq!(run.skeleton().last(), Some(&copy));
    }

    #[test]
    fn any_environment_survives_json() {
        let daemon = Environment::default().with("A.B", OsString::from_vec(b"x//\xff/".to_vec()));
        let plan = resolve(":", &daemon, 54_321);
        assert_eq!(serde_json::from_str::<ShellPlan>(&serde_json::to_string(&plan).unwrap()).unwrap(), plan);
    }
}
