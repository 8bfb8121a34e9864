//! Finding out what this host can do, by making real sessions.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::join_all;
use isoexec_protocol::{
    Context, Create, Host, IsolatorKind, Kind, Limits, Mode, NetworkMode, Peers, Preparation, Result,
    RunSpec, Spec, UidMode, Upper,
};
use isoexec_supervisor::probe::{
    BWRAP_VERSION, Filter, claim_cgroup, extract_bwrap, kernel, prepare_upper_root,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::plain::plain_spec;
use crate::settings::{Isolation, Seccomp};
use crate::supervisors::{Launcher, Starter};

/// The uid of `nobody`.
const OTHER_UID: u32 = 65534;
/// Asked for, since a trial session would not tell: without `KILL` it hangs, and without `FSETID` it passes,
/// though commit then drops set-group-id bits.
const NEEDED: [CapabilitySet; 9] = [
    CapabilitySet::CHOWN,
    CapabilitySet::DAC_OVERRIDE,
    CapabilitySet::FOWNER,
    CapabilitySet::FSETID,
    CapabilitySet::KILL,
    CapabilitySet::SETGID,
    CapabilitySet::SETPCAP,
    CapabilitySet::SYS_ADMIN,
    CapabilitySet::SYS_CHROOT,
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    /// Sessions at all.
    Isolation,
    Overlay,
    Persist,
    Setpriv,
    Userns,
    /// A network with only loopback.
    OwnNetwork,
    /// The same, with a way out.
    PrivateNetwork,
    Own,
    Limits,
}

impl Feature {
    pub const ALL: [Self; 9] = [
        Self::Isolation,
        Self::Overlay,
        Self::Persist,
        Self::Setpriv,
        Self::Userns,
        Self::OwnNetwork,
        Self::PrivateNetwork,
        Self::Own,
        Self::Limits,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Isolation => "isolation",
            Self::Overlay => "overlay",
            Self::Persist => "persist",
            Self::Setpriv => "setpriv",
            Self::Userns => "userns",
            Self::OwnNetwork => "share_net",
            Self::PrivateNetwork => "private_network",
            Self::Own => "own",
            Self::Limits => "limits",
        }
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::Isolation => {
                "use Linux 5.15 or newer, and seccomp and AppArmor profiles that allow unshare, mount and pivot_root"
            }
            Self::Overlay => "use a kernel with overlayfs, or workspaces of mode rw or ro",
            Self::Persist => "mount an emptyDir or another real file system at --isolation-upper-root",
            Self::Setpriv => "keep CAP_SETUID",
            Self::Userns => {
                "allow user namespaces (user.max_user_namespaces, the seccomp profile), or use uid_mode setpriv"
            }
            Self::OwnNetwork => "add CAP_NET_ADMIN, or allow user namespaces",
            Self::PrivateNetwork => {
                "allow user namespaces, and use a kernel with the modules nf_tables, nft_chain_nat, nft_redir, nft_compat, xt_NFQUEUE and \
                 nfnetlink_queue"
            }
            Self::Own => {
                "use Linux 5.19 or newer, allow user namespaces, and keep workspaces on ext4, XFS or Btrfs"
            }
            Self::Limits => {
                "one session can use up the memory and PIDs of all until the gateway runs in a container, or alone in a \
                 writable cgroup, with cgroup v2's memory, cpu and pids controllers"
            }
        }
    }

    /// A session that needs it, over a plain one.
    fn demand(self, spec: &mut Spec) {
        let shape = &mut spec.shape;
        let workspace = &mut spec.workspaces[0];
        match self {
            Self::Isolation => {}
            Self::Overlay => workspace.mode = Mode::Overlay,
            Self::Persist => (workspace.mode, workspace.upper) = (Mode::Overlay, Upper::Disk),
            Self::Setpriv => (shape.uid, shape.gid) = (OTHER_UID, OTHER_UID),
            Self::Userns => (shape.uid, shape.uid_mode) = (OTHER_UID, UidMode::Userns),
            Self::OwnNetwork => shape.set_network(NetworkMode::None),
            Self::PrivateNetwork => shape.set_network(NetworkMode::Private),
            Self::Own => (workspace.mode, workspace.own, shape.uid) = (Mode::Overlay, true, OTHER_UID),
            Self::Limits => {
                shape.limits = Limits { memory_bytes: Some(1 << 30), millicpus: Some(1000), pids: Some(100) }
            }
        }
    }
}

/// What the probes found.
pub struct Findings {
    pub host: Host,
    pub seccomp_digest: String,
    /// Each missing feature's cause and remedy.
    pub missing: BTreeMap<Feature, String>,
}

pub fn make_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The path without links, as far as it exists.
fn real(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let existing = path
        .ancestors()
        .find_map(|ancestor| Some((ancestor.canonicalize().ok()?, path.strip_prefix(ancestor).ok()?)));
    existing.map_or_else(|| path.clone(), |(real, rest)| real.components().chain(rest.components()).collect())
}

/// Sessions get their variables from this process's.
fn launcher_for(host: Host, starter: Starter) -> Arc<Launcher> {
    Launcher::new(
        host,
        std::env::vars_os().filter(|(name, _)| name != "EXECD_ACCESS_TOKEN").collect(),
        starter,
    )
}

/// Raises this process's limit on descriptors, and returns what it was.
pub fn raise_open_files() -> u64 {
    let before = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: before.maximum, ..before });
    before.current.unwrap_or(1024)
}

/// The names of the [`NEEDED`] capabilities that this process lacks.
fn lacking_capabilities() -> Result<Vec<String>> {
    let held = capabilities(None).cannot("read our capabilities")?.effective;
    let lacking = CapabilitySet::from_iter(NEEDED) - held;
    Ok(lacking.iter_names().map(|(name, _)| format!("CAP_{name}")).collect())
}

impl Findings {
    /// Makes the directories and gathers what supervisors need, on the assumption that everything works.
    pub fn assume(isolation: &Isolation) -> Result<Self> {
        let mut runtime_dir = isolation.runtime_dir.clone();
        for directory in [runtime_dir.sessions(), runtime_dir.store()] {
            make_private_dir(&directory)
                .cannot(format_args!("make {directory:?}; run as root, or pass --runtime-dir"))?;
        }
        runtime_dir.0 = real(&runtime_dir.0);
        let prepared = prepare_upper_root(&isolation.upper_root);
        let upper_root = real(&isolation.upper_root);
        // A log may go to a terminal or a pipe.
        let private_files = isolation.private_files.iter().filter(|path| path.is_file() || !path.exists());
        let peers = real(&isolation.peers_dir);
        let mut state = vec![runtime_dir.0.clone(), upper_root.clone()];
        state.extend((!peers.starts_with(&runtime_dir.0)).then(|| peers.clone()));
        let all_real = |paths: &[PathBuf]| paths.iter().map(|path| real(path)).collect();
        let host = Host {
            state,
            private_files: private_files
                .map(std::path::absolute)
                .collect::<io::Result<_>>()
                .cannot("find our files")?,
            shown_secrets: all_real(&isolation.shown_secrets),
            peers: Some(Peers(peers)),
            runtime_dir,
            upper_root: Some(upper_root),
            isolator: isolation.isolator,
            seccomp: Vec::new(),
            overlay: true,
            no_private_network: None,
            allowed_workspaces: all_real(&isolation.allowed_workspaces),
            allowed_writable: all_real(&isolation.allowed_writable),
            allowed_devices: all_real(&isolation.allowed_devices),
            upper_max_bytes: isolation.upper_max_bytes,
            diff_max_bytes: isolation.diff_max_bytes,
            cgroup: None,
            open_files: raise_open_files(),
        };
        let mut findings = Self { host, seccomp_digest: String::new(), missing: BTreeMap::new() };
        if let lacking @ [_, ..] = &lacking_capabilities()?[..] {
            let why = format!("missing {}; run as root, and grant each to the container", lacking.join(", "));
            findings.missing.insert(Feature::Isolation, why);
        }
        if let Some(why) = kernel::lack() {
            findings.missing.entry(Feature::Isolation).or_insert(why);
        }
        if let Err(error) = prepared {
            findings.rule_out(Feature::Persist, &format!("cannot use {:?}: {error}", isolation.upper_root));
        }
        let filter = match &isolation.seccomp {
            Seccomp::Builtin => Ok(Filter::builtin()),
            Seccomp::File(path) => Filter::load(path),
            Seccomp::Deny(names) => Filter::denying(names),
        };
        match filter {
            Ok(filter) => {
                findings.seccomp_digest = filter.digest();
                findings.host.seccomp = filter.into_bytes();
            }
            Err(error) => {
                findings.missing.insert(Feature::Isolation, error.to_string());
            }
        }
        if isolation.isolator == IsolatorKind::Bwrap
            && let Err(failure) = extract_bwrap().cannot("extract bwrap")
        {
            findings.missing.insert(Feature::Isolation, format!("{failure}; try --isolator native"));
        }
        // bubblewrap builds its tree on this directory, which the barest images lack.
        if !Path::new("/tmp").exists() {
            let _ = std::fs::create_dir("/tmp").and_then(|()| {
                std::fs::set_permissions("/tmp", std::os::unix::fs::PermissionsExt::from_mode(0o1777))
            });
        }
        Ok(findings)
    }

    fn rule_out(&mut self, feature: Feature, cause: &str) {
        let why = self.missing.entry(feature).or_insert_with(|| format!("{cause}; {}", feature.remedy()));
        match feature {
            Feature::PrivateNetwork => self.host.no_private_network = Some(why.clone()),
            Feature::Overlay => self.host.overlay = false,
            Feature::Persist => self.host.upper_root = None,
            Feature::Limits => self.host.cgroup = None,
            _ => {}
        }
    }

    /// Tries `features` and all that they rest on.
    pub async fn verify(mut self, features: &[Feature]) -> Result<Self> {
        if self.has(Feature::Isolation)
            && let Err(failure) = self.attempt(Feature::Overlay).await
        {
            self.rule_out(Feature::Overlay, &failure.message);
            if let Err(failure) = self.attempt(Feature::Isolation).await {
                self.missing.extend(kernel::obstacle().map(|why| (Feature::Isolation, why)));
                self.rule_out(Feature::Isolation, &failure.message);
            }
        }
        if self.has(Feature::Isolation) {
            match claim_cgroup() {
                Ok(cgroup) => self.host.cgroup = Some(cgroup),
                Err(cause) => self.rule_out(Feature::Limits, &cause),
            }
        }
        // Every session gets a cgroup, so one that does not work would fail the other trials too.
        if self.has(Feature::Limits)
            && let Err(failure) = self.attempt(Feature::Limits).await
        {
            self.rule_out(Feature::Limits, &failure.message);
        }
        let open: Vec<_> = features
            .iter()
            .copied()
            .filter(|&feature| feature > Feature::Overlay && feature != Feature::Limits && self.has(feature))
            .collect();
        for (feature, result) in
            open.iter().zip(join_all(open.iter().map(|&feature| self.attempt(feature))).await)
        {
            match result {
                // A full disk passes, and the uppers that it holds must stay in sight meanwhile.
                Err(failure) if *feature == Feature::Persist && failure.kind == Kind::Unavailable => {}
                Err(failure) => self.rule_out(*feature, &failure.message),
                Ok(()) => {}
            }
        }
        let commits = self.host.commits_dir();
        make_private_dir(&commits).cannot(format_args!("make {commits:?}")).map(|()| self)
    }

    /// Why `feature` cannot be had, if it cannot.
    pub fn lack(&self, feature: Feature) -> Option<&String> {
        self.missing.get(&Feature::Isolation).or(self.missing.get(&feature))
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.lack(feature).is_none()
    }

    pub fn require(&self, feature: Feature, field: &str) -> Result<()> {
        self.lack(feature).map_or(Ok(()), |why| {
            Err(Kind::Unsupported.because(format!("{field} is not supported here: {why}")))
        })
    }

    pub fn isolator(&self) -> (&'static str, &'static str) {
        match self.host.isolator {
            IsolatorKind::Bwrap => ("bwrap", BWRAP_VERSION),
            IsolatorKind::Native => ("native", env!("CARGO_PKG_VERSION")),
        }
    }

    pub fn launcher(&self, starter: Starter) -> Arc<Launcher> {
        launcher_for(self.host.clone(), starter)
    }

    /// Makes a session that needs `feature`, runs a command in it and ends it.
    async fn attempt(&self, feature: Feature) -> Result<()> {
        // Workspaces are more likely to be on the upper root's kind of file system than on that of `/run`.
        let near = self
            .host
            .upper_root
            .as_ref()
            .filter(|_| feature == Feature::Own)
            .unwrap_or(&self.host.runtime_dir.0);
        let workspace = near.join("probe");
        let mut spec = plain_spec(workspace.clone(), Mode::Ro, 0);
        spec.workspaces[0].upper = Upper::Memory;
        feature.demand(&mut spec);
        make_private_dir(&workspace).cannot(format_args!("make {workspace:?}"))?;

        let mut host =
            Host { state: Vec::new(), peers: None, allowed_workspaces: Vec::new(), ..self.host.clone() };
        // Private directories would go there, and an upper root that is full or unfit must fail only its own trial.
        host.upper_root.take_if(|_| spec.workspaces[0].upper == Upper::Memory);
        let mut spare = launcher_for(host, Starter::Exec).spare(Preparation::Nothing)?;
        let run = async {
            spare.create(Create::transient(spec)).await?;
            let run = RunSpec { code: "(:)".into(), timeout_seconds: Some(60), ..RunSpec::default() };
            let mut said = Vec::new();
            match spare
                .link
                .run(run, |_, bytes| said.write_all(bytes).cannot("keep the output"))
                .await?
                .exit_code
            {
                0 => Ok(()),
                code => Err(Kind::Unavailable
                    .because(format!("a trial run ended with {code}: {:?}", String::from_utf8_lossy(&said)))),
            }
        };
        let result = run.await;
        spare.end().await;
        result
    }
}
