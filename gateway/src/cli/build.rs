//! `image build`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use isoexec_images::build::{LocalContext, Request, Status};
use isoexec_protocol::{Limits, Result};

use super::bars::Bars;
use super::bodies::produced;
use super::network::NetworkFlags;
use super::output::printable;
use crate::images::{BuildEvent, Images, Named, Patron, Steps};
use crate::network::AskedNetwork;
use crate::probe::{Feature, Findings};
use crate::settings::Isolation;
use crate::supervisors::{Launcher, Starter};

#[derive(Args)]
pub struct Flags {
    /// The context
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// What to call the image [default: built, with its digest]
    #[arg(short, long, visible_alias = "name", value_name = "NAME")]
    tag: Option<String>,
    /// The Dockerfile, or - for standard input [default: DIR/Dockerfile]
    #[arg(short, long, visible_alias = "dockerfile", value_name = "FILE")]
    file: Option<PathBuf>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Set an ARG; a name alone takes that variable of this command
    #[arg(long, visible_alias = "arg", value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// Run every step anew
    #[arg(long)]
    no_cache: bool,
    #[command(flatten)]
    network: NetworkFlags,
}

pub async fn build(images: &Arc<Images>, isolation: Isolation, flags: Flags) -> Result<Named> {
    let Flags { directory, tag, file, target, build_arg, no_cache, network } = flags;
    let network = network.resolve()?;
    let argument = |text: &String| match text.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((text.clone(), std::env::var(text).ok()?)),
    };
    let request = Request {
        name: tag.as_deref().map(str::parse).transpose()?,
        dockerfile: Some(LocalContext::DOCKERFILE.into()),
        target,
        arguments: build_arg.iter().filter_map(argument).collect(),
        no_cache,
    };
    let file =
        file.as_deref().map(|file| if file == Path::new("-") { Path::new("/dev/stdin") } else { file });
    let context = LocalContext::open(&directory, file)?;
    let build = images.begin_build(request, produced(move |sink| context.pack(sink))?).await?;
    let mut terminal =
        Terminal { isolation, network, launcher: None, bars: Bars::default(), is_mid_line: false };
    let built = build.finish(&mut terminal).await;
    terminal.end_line();
    built.map_err(|error| error.failure)
}

/// Shows a build on standard error, so that standard output has only its result.
struct Terminal {
    isolation: Isolation,
    network: AskedNetwork,
    launcher: Option<Arc<Launcher>>,
    bars: Bars,
    is_mid_line: bool,
}

impl Terminal {
    fn print(&mut self, text: &str) {
        self.is_mid_line = !text.ends_with('\n');
        // A build is worth finishing even if no one reads along.
        io::stderr().write_all(text.as_bytes()).ok();
    }

    fn end_line(&mut self) {
        if self.is_mid_line {
            self.print("\n");
        }
    }
}

impl Patron for Terminal {
    async fn sessions(&mut self) -> Result<Steps> {
        let launcher = match self.launcher.take() {
            Some(launcher) => launcher,
            None => {
                let features = [Feature::Persist, Feature::PrivateNetwork];
                let findings = Findings::assume(&self.isolation)?.verify(&features).await?;
                findings.require(Feature::Persist, "RUN").map(|()| findings.launcher(Starter::Exec))?
            }
        };
        let launcher = self.launcher.insert(launcher).clone();
        Ok(Steps { launcher, limits: Limits::default(), network: self.network.clone() })
    }

    async fn show(&mut self, event: BuildEvent) -> Result<()> {
        self.offer(event);
        Ok(())
    }

    fn offer(&mut self, event: BuildEvent) {
        match event {
            BuildEvent::Progress(progress) => self.bars.show(progress),
            BuildEvent::Output(text) => self.print(&text),
            BuildEvent::Step(notice) => {
                self.bars = Bars::default();
                self.end_line();
                let status = match notice.status {
                    Status::Cached => " (cached)",
                    Status::Waiting => " (another build is running it)",
                    Status::Running => "",
                };
                self.print(&format!("[line {}] {}{status}\n", notice.line, printable(&notice.text)));
            }
        }
    }
}
