//! `create`, and the session that `run` makes. Neither needs a gateway.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use clap::{Args, ValueEnum};
use isoexec_protocol::{self as protocol, Context, Create, Kind, Preparation, Provenance, Result, Spec};
use serde_json::json;

use super::labels::LabelFlags;
use super::network::NetworkFlags;
use super::output::{Output, printable};
use super::roots::{OnImage, RootFlags};
use super::signals::exit_on_signals;
use crate::network::prefer_private;
use crate::plain::plain_spec;
use crate::probe::{Feature, Findings};
use crate::settings::{Isolation, IsolationFlags};
use crate::supervisors::{Launched, Launcher, Starter};

#[derive(Args)]
pub struct SessionFlags {
    #[command(flatten)]
    pub root: RootFlags,
    /// The directory to work in [default: the current one, or none on an image]
    #[arg(short, long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Where writes to it go
    #[arg(long, default_value = "overlay")]
    pub mode: Mode,
    /// Show its files as the session's user's own
    #[arg(long)]
    pub own: bool,
    #[command(flatten)]
    network: NetworkFlags,
    #[command(flatten)]
    labels: LabelFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    Overlay,
    Rw,
    Ro,
}

/// A session that is ready to be made.
pub struct Order {
    pub spec: Spec,
    pub image: Option<OnImage>,
    pub launcher: Arc<Launcher>,
    provenance: Provenance,
}

impl SessionFlags {
    pub fn workspace(&self) -> &Path {
        self.workspace.as_deref().unwrap_or(if self.root.image.is_some() { "/" } else { "." }.as_ref())
    }

    /// Checks the flags and the host, and fetches the image. `workspace` is absolute, and `user` is the session's.
    pub async fn order(
        self,
        isolation: &Isolation,
        workspace: PathBuf,
        user: Option<String>,
    ) -> Result<Order> {
        let (network, provenance) = (self.network.resolve()?, Provenance::new(self.labels.into(), None)?);
        let (mode, needs) = match self.mode {
            Mode::Overlay => (protocol::Mode::Overlay, Feature::Overlay),
            Mode::Rw => (protocol::Mode::Rw, Feature::Isolation),
            Mode::Ro => (protocol::Mode::Ro, Feature::Isolation),
        };
        let is_on_image = self.root.image.is_some();
        let mut spec = plain_spec(workspace, mode, isolation.upper_max_bytes);
        if self.own && (mode != protocol::Mode::Overlay || spec.workspaces[0].is_root()) {
            return Err(Kind::Invalid.because("--own needs a workspace of --mode overlay"));
        }
        (spec.shape.user, spec.workspaces[0].own) = (user, self.own);
        let mut features = vec![Feature::Persist];
        features.extend((is_on_image && network.may_be_private()).then_some(Feature::PrivateNetwork));
        network.apply(&mut spec);
        let findings = Findings::assume(isolation)?.verify(&features).await?;
        findings.require(needs, needs.name())?;
        if let Err(failure) = crate::peers::register(&findings.host, false).await {
            eprintln!("isoexec: warning: {failure}");
        }
        if is_on_image && let Some(warning) = prefer_private(&mut spec, &findings.host)? {
            eprintln!("isoexec: {warning}");
        }
        let image = self.root.apply((&findings, isolation), &mut spec, self.workspace.is_some()).await?;
        Ok(Order { spec, image, launcher: findings.launcher(Starter::Exec), provenance })
    }
}

impl Order {
    /// Makes the session, which ends with its connection until it is kept.
    pub async fn make(&self) -> Result<Launched> {
        let mut session = self.launcher.spare(Preparation::Nothing)?;
        let create = Create { provenance: self.provenance.clone(), ..Create::transient(self.spec.clone()) };
        match session.create(create).await {
            Ok(created) => {
                created.warnings.iter().for_each(|warning| eprintln!("isoexec: {}", printable(warning)));
                Ok(session)
            }
            Err(failure) => {
                self.end(session).await;
                Err(failure)
            }
        }
    }

    pub async fn end(&self, session: Launched) {
        session.end().await;
        if let Err(failure) = self.launcher.collect_if_littered().await {
            eprintln!("isoexec: warning: {failure}");
        }
    }
}

#[derive(Args)]
pub struct CreateFlags {
    #[command(flatten)]
    pub options: CreateOptions,
    #[command(flatten, next_help_heading = "Settings, as for serve")]
    pub isolation: IsolationFlags,
}

#[derive(Args)]
pub struct CreateOptions {
    #[command(flatten)]
    session: SessionFlags,
    /// The session's user
    #[arg(short, long, value_name = "NAME|UID[:GID]")]
    user: Option<String>,
    /// End the session after this long without a run [default: never]
    #[arg(long, value_name = "SECONDS")]
    idle_timeout: Option<u32>,
}

pub async fn create(isolation: Isolation, options: CreateOptions, output: Output) -> Result<()> {
    exit_on_signals()?;
    let CreateOptions { session, user, idle_timeout } = options;
    let workspace = real_or_new(session.workspace())?;
    let mut order = session.order(&isolation, workspace, user).await?;
    order.spec.idle_timeout_seconds = idle_timeout.unwrap_or(0).into();
    let session = order.make().await?;
    let id = session.id;
    session.keep();
    output.show(&json!({"session_id": id}), || format!("{id}\n"))
}

/// The absolute form of a path that need not exist.
fn real_or_new(path: &Path) -> Result<PathBuf> {
    let find = |path: &Path| path.canonicalize().cannot(format_args!("find the workspace {path:?}"));
    let absolute = std::path::absolute(path).cannot(format_args!("find the workspace {path:?}"))?;
    let existing = absolute.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(&absolute);
    let missing = absolute.strip_prefix(existing).unwrap_or(path);
    if missing.components().any(|name| name == Component::ParentDir) {
        return Err(
            Kind::Invalid.because(format!("the workspace {path:?} climbs out of what does not exist"))
        );
    }
    Ok(find(existing)?.components().chain(missing.components()).collect())
}
