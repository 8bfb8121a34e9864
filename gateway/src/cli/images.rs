//! `image` and its subcommands.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use clap::{Args, Subcommand};
use futures_util::StreamExt;
use futures_util::{TryStreamExt, stream};
use indicatif::{HumanBytes, HumanDuration};
use isoexec_images::{Name, Origin};
use isoexec_protocol::{Context, Kind, Result, Time};
use isoexec_tree::CHUNK_BYTES;
use serde_json::value::RawValue;
use signal_hook::consts::SIGINT;
use signal_hook_tokio::Signals;

use super::bars::Bars;
use super::output::{Output, progress, table};
use crate::images::{Entry, Images, Named, Removed, Setup, Transfer};
use crate::probe::{Feature, Findings};
use crate::settings::{Isolation, IsolationFlags};

/// As many digits as Docker shows of a digest.
pub const SHORT_DIGITS: usize = 12;

#[derive(Args)]
pub struct Flags {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub isolation: IsolationFlags,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the stored images
    Ls,
    /// Show an image's digest, layers and configuration
    Inspect { name: String },
    /// Pull an image from its registry
    Pull { name: String },
    /// Push an image to the registry that its name names
    Push { name: String },
    /// Import an OCI archive, a `docker save` archive or a plain root tar
    Import {
        /// The archive, or - for standard input
        #[arg(default_value = "-")]
        file: PathBuf,
        /// What to call it [default: the name that the archive has]
        name: Option<String>,
    },
    /// Write an image as an OCI archive
    Export {
        name: String,
        /// Write here and not to standard output
        #[arg(short, long, value_name = "FILE", default_value = "-", hide_default_value = true)]
        output: PathBuf,
    },
    /// Build an image from a Dockerfile
    Build(super::build::Flags),
    /// Give an image one more name
    Tag { source: String, name: String },
    /// Remove names, and the images that have no other
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Remove the pulled and unnamed images that no session uses, and the build cache
    Prune,
}

/// `published` is the last gateway's, whose trial of its upper root stands.
async fn service(isolation: Isolation, published: Option<Setup>) -> Result<Arc<Images>> {
    let setup = match published.filter(|published| published.upper_root == isolation.upper_root) {
        Some(published) => {
            Setup { limits: isolation.image_limits, registries: isolation.registries, ..published }
        }
        None => {
            let findings = Findings::assume(&isolation)?.verify(&[Feature::Persist]).await?;
            if let Err(failure) = crate::peers::register(&findings.host, false).await {
                eprintln!("isoexec: warning: {failure}");
            }
            Setup::new(&findings, &isolation)
        }
    };
    Ok(Images::standalone(setup, isolation.runtime_dir))
}

pub async fn execute(
    isolation: Isolation,
    published: Option<Setup>,
    command: Command,
    output: Output,
) -> Result<()> {
    let images = service(isolation.clone(), published).await?;
    let named = match command {
        Command::Ls => return list(images.list(None).await?, output),
        Command::Inspect { name } => return inspect(&images.list(Some(&name.parse()?)).await?[0], output),
        Command::Export { name, output } => return export(&images, &name.parse()?, &output).await,
        Command::Rm { names } => return remove(&images, &names, output).await,
        Command::Prune => return show_removed(&images.prune().await?, output),
        Command::Pull { name } => follow(name.parse()?, |name| images.pull(name, None)).await?,
        Command::Push { name } => follow(name.parse()?, |name| images.push(name, None)).await?,
        Command::Import { file, name } => {
            import(&images, &file, name.as_deref().map(str::parse).transpose()?).await?
        }
        Command::Build(flags) => super::build::build(&images, isolation, flags).await?,
        Command::Tag { source, name } => images.tag(&source.parse()?, name.parse()?).await?,
    };
    output.show(&named, || format!("{} {}\n", named.name, named.digest))
}

fn origin_name(origin: Origin) -> String {
    let name = match origin {
        Origin::Pulled => "pulled",
        Origin::Kept => "kept",
        Origin::Built => "built",
    };
    name.into()
}

fn list(entries: Vec<Entry>, output: Output) -> Result<()> {
    output.show(&entries, || {
        let rows = entries.iter().map(|entry| {
            [
                entry.name.to_string(),
                entry.digest.hex()[..SHORT_DIGITS].into(),
                HumanBytes(entry.size_bytes).to_string(),
                entry.layers.len().to_string(),
                entry.sessions.to_string(),
                origin_name(entry.origin),
                format!("{:#}", HumanDuration(Time::now().since(entry.added_at.0))),
            ]
        });
        let heads = ["NAME", "DIGEST", "SIZE", "LAYERS", "SESSIONS", "ORIGIN", "AGE"].map(String::from);
        table([heads].into_iter().chain(rows))
    })
}

fn inspect(entry: &Entry, output: Output) -> Result<()> {
    output.show(entry, || {
        let facts = [
            ("name", entry.name.to_string()),
            ("digest", entry.digest.to_string()),
            ("size", HumanBytes(entry.size_bytes).to_string()),
            ("sessions", entry.sessions.to_string()),
            ("origin", origin_name(entry.origin)),
            ("added_at", entry.added_at.to_string()),
        ];
        let layers = entry.layers.iter().map(|layer| [format!("  {layer}")]);
        let config: BTreeMap<String, Box<RawValue>> = serde_json::to_string(&entry.config)
            .and_then(|json| serde_json::from_str(&json))
            .unwrap_or_default();
        let set = config.iter().filter(|(_, value)| value.get() != "null");
        format!(
            "{}\nlayers\n{}\nconfig\n{}",
            table(facts.map(|(name, value)| [name.into(), value])),
            table(layers),
            table(set.map(|(key, value)| [format!("  {key:.100}"), value.to_string()]))
        )
    })
}

async fn follow(name: Name, start: impl FnOnce(&Name) -> Result<Transfer>) -> Result<Named> {
    let mut bars = Bars::default();
    let arrived = start(&name)?.finish(|progress| bars.show(progress)).await?;
    Ok(Named { name, digest: arrived.digest })
}

async fn import(images: &Images, file: &Path, name: Option<Name>) -> Result<Named> {
    let source: Box<dyn Read> = match file == Path::new("-") {
        true if io::stdin().is_terminal() => {
            return Err(
                Kind::Invalid.because("standard input is a terminal; name an archive, or pipe one in")
            );
        }
        true => Box::new(io::stdin()),
        false => Box::new(File::open(file).cannot(format_args!("read {file:?}"))?),
    };
    let mut bars = Bars::default();
    let mut source = bars.add(progress("{spinner} import: {bytes} ({bytes_per_sec})")).wrap_read(source);
    let next_piece = || {
        let mut piece = Vec::with_capacity(CHUNK_BYTES);
        let read = (&mut source).take(CHUNK_BYTES as u64).read_to_end(&mut piece);
        read.cannot(format_args!("read {file:?}"))
            .map(|length| (length > 0).then(|| Bytes::from(piece)))
            .transpose()
    };
    images.import(name, stream::iter(std::iter::from_fn(next_piece)), |progress| bars.show(progress)).await
}

async fn export(images: &Images, name: &Name, file: &Path) -> Result<()> {
    let write_to = async |sink: &File| {
        if sink.is_terminal() {
            return Err(Kind::Invalid.because("an image is a tar; pass -o FILE, or redirect it"));
        }
        let mut archive = images.export(name).await?;
        let mut sink = progress("{spinner} export: {bytes} ({bytes_per_sec})").wrap_write(sink);
        while let Some(piece) = archive.try_next().await? {
            sink.write_all(&piece).cannot("write the archive")?;
        }
        Ok(())
    };
    let step = format!("write {file:?}");
    if file == Path::new("-") {
        let stdout = rustix::io::fcntl_dupfd_cloexec(io::stdout(), 0).cannot("use standard output")?;
        return write_to(&stdout.into()).await;
    } else if file.metadata().is_ok_and(|found| !found.is_file()) {
        return write_to(&File::options().write(true).open(file).cannot(step)?).await;
    }
    // A file gets its name only once it is whole, and one that was there stays until then.
    let file = file.canonicalize().or_else(|_| std::path::absolute(file)).cannot(&step)?;
    let draft =
        tempfile::NamedTempFile::with_prefix_in(".isoexec-", file.parent().unwrap_or(&file)).cannot(&step)?;
    let mut interrupts = Signals::new([SIGINT]).cannot("watch signals")?;
    tokio::select! {
        written = write_to(draft.as_file()) => written?,
        _ = interrupts.next() => return Err(Kind::Unavailable.because("interrupted")),
    }
    draft.persist(file).map(drop).cannot(step)
}

/// Goes on after a name that cannot be removed, as `rm` does.
async fn remove(images: &Images, names: &[String], output: Output) -> Result<()> {
    let names = names.iter().map(|name| name.parse()).collect::<Result<Vec<Name>>>()?;
    let mut all = Removed::default();
    let mut failures = Vec::new();
    for name in &names {
        match images.remove(name).await {
            Ok(Removed { names, freed_bytes }) => {
                all.names.extend(names);
                all.freed_bytes += freed_bytes;
            }
            Err(failure) => failures.push(failure.message),
        }
    }
    if !all.names.is_empty() {
        show_removed(&all, output)?;
    }
    if failures.is_empty() { Ok(()) } else { Err(Kind::Conflict.because(failures.join("; "))) }
}

fn show_removed(removed: &Removed, output: Output) -> Result<()> {
    output.show(removed, || {
        let names: String = removed.names.iter().map(|name| format!("removed {name}\n")).collect();
        format!("{names}freed {}\n", HumanBytes(removed.freed_bytes))
    })
}
