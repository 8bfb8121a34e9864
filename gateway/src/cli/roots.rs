//! The root of the session that `run` or `create` makes.

use clap::Args;
use isoexec_images::{Held, Name};
use isoexec_protocol::{Kind, Mode, Result, RunSpec, Spec, WritableRoot};

use super::bars::Bars;
use crate::images::{Images, Pull, Setup};
use crate::on_image::{Asked, Named, add_root, entrypoint, put_on_image};
use crate::probe::Findings;
use crate::settings::Isolation;

#[derive(Args)]
pub struct RootFlags {
    /// Work on this image, copy-on-write
    #[arg(long, value_name = "NAME")]
    pub image: Option<String>,
    /// When to pull the image [default: missing]
    #[arg(long, requires = "image", value_name = "WHEN")]
    pull: Option<Pull>,
}

/// An image, which stays in the store for as long as this does.
pub struct OnImage(Name, Held);

impl RootFlags {
    /// Gives `spec` its root. `names_workspace` says that the spec's was asked for.
    pub async fn apply(
        self,
        (findings, isolation): (&Findings, &Isolation),
        spec: &mut Spec,
        names_workspace: bool,
    ) -> Result<Option<OnImage>> {
        if let Some(root) = spec.workspaces.iter().find(|workspace| workspace.is_root()) {
            if root.mode != Mode::Overlay {
                return Err(Kind::Invalid.because("the root directory takes only --mode overlay"));
            }
            spec.shape.root = Some(WritableRoot::over_container(root));
        }
        let Some(name) = self.image.as_deref().map(str::parse::<Name>).transpose()? else { return Ok(None) };
        let images = Images::standalone(Setup::new(findings, isolation), isolation.runtime_dir.clone());
        let mut bars = Bars::default();
        let held =
            images.obtain_showing(&name, self.pull.unwrap_or_default(), |step| bars.show(step)).await?;
        let lists_root = names_workspace && spec.shape.root.is_some();
        add_root(spec, isolation.upper_max_bytes);
        spec.shape.env = isoexec_protocol::EnvPolicy::Allow(Vec::new());
        let named = if spec.shape.user.is_some() { Named::User } else { Named::Nothing };
        put_on_image(spec, (&name, held.image()), Asked { named, names_uid_mode: false, lists_root })?;
        Ok(Some(OnImage(name, held)))
    }
}

impl OnImage {
    /// Gives `run` the image's command if it has none.
    pub fn complete(&self, spec: &Spec, run: &mut RunSpec) -> Result<()> {
        if run.code.is_empty() && run.argv.is_empty() {
            let RunSpec { argv, cwd, .. } = entrypoint(spec, (&self.0, self.1.image()))?;
            (run.argv, run.cwd) = (argv, cwd);
        } else if is_only_a_path(&run.code) {
            // The image may have no shell.
            run.argv = vec![std::mem::take(&mut run.code)];
        }
        Ok(())
    }
}

fn is_only_a_path(text: &str) -> bool {
    text.starts_with('/') && text.chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter))
}
