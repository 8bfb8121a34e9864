//! The benchmark. Every figure stands beside a baseline measured with it, so that ratios carry from one
//! machine, and one minute, to the next.

mod artifacts;
mod baselines;
mod builds;
mod checkpoints;
mod client;
mod files;
mod footprint;
mod images;
mod neighbours;
mod network;
mod nitrobox;
mod report;
mod runs;
mod sessions;
mod snapshots;
mod tasks;

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use clap::Parser;
use isoexec_integration::{Gateway, TOKEN};

use self::client::{Connection, Result};
use self::report::Report;

/// Measures a server of the Isolated Execution API against baselines on this machine
#[derive(Parser)]
struct Options {
    /// A server on this machine to measure, in place of gateways that the benchmark starts
    #[arg(long)]
    url: Option<String>,
    /// Its token
    #[arg(long, default_value = "")]
    token: String,
    /// Only the groups whose names contain one of these
    #[arg(long, default_value = "", value_delimiter = ',')]
    only: Vec<String>,
    /// A Python that has nitrobox, to measure that too
    #[arg(long)]
    nitrobox: Option<PathBuf>,
    /// Where to write the figures
    #[arg(long, default_value = "target/bench.json")]
    json: PathBuf,
    /// Where to write the plot
    #[arg(long, default_value = "target/bench.svg")]
    plot: PathBuf,
}

/// A server under measurement.
struct Target {
    address: SocketAddr,
    token: String,
    /// `None` for one that was given by URL.
    gateway: Option<Gateway>,
}

impl Target {
    fn connect(&self) -> Result<Connection> {
        Connection::open(self.address, &self.token)
    }

    /// The gateway, for what cannot be measured over HTTP.
    fn own(&self) -> Result<&Gateway> {
        self.gateway.as_ref().ok_or_else(|| "needs a gateway that the benchmark starts".into())
    }
}

struct Bench {
    options: Options,
    scratch: tempfile::TempDir,
    report: Report,
}

impl Bench {
    /// The server at `--url`, or a new gateway with these flags.
    fn target(&self, flags: &[&str]) -> Result<Target> {
        match &self.options.url {
            None => {
                let gateway = Gateway::builder().args(flags).start();
                Ok(Target { address: gateway.address(), token: TOKEN.into(), gateway: Some(gateway) })
            }
            Some(url) if flags.is_empty() => {
                let address =
                    url.trim_start_matches("http://").trim_end_matches('/').to_socket_addrs()?.next();
                Ok(Target {
                    address: address.ok_or("--url has no address")?,
                    token: self.options.token.clone(),
                    gateway: None,
                })
            }
            Some(_) => Err(format!("needs a gateway started with {}", flags.join(" ")).into()),
        }
    }

    /// A new directory that any uid can work in.
    fn directory(&self, name: &str) -> Result<PathBuf> {
        baselines::shell(
            self.scratch.path(),
            &format!("chmod 755 . && rm -rf {name} && mkdir -m 777 {name}"),
        )?;
        Ok(self.scratch.path().join(name))
    }
}

type Group = (&'static str, fn(&mut Bench) -> Result<()>);

const GROUPS: &[Group] = &[
    ("create on an image", sessions::create_on_images),
    ("create over a workspace", sessions::create_over_workspace),
    ("create without spares", sessions::create_cold),
    ("cycle", sessions::cycle),
    ("rollout", checkpoints::rollout),
    ("forks", checkpoints::forks),
    ("runs", runs::pipeline),
    ("output", runs::output),
    ("tools", tasks::tools),
    ("whole task", tasks::whole),
    ("crowd", footprint::crowd),
    ("neighbours", neighbours::quiet_session),
    ("transfer", files::transfer),
    ("network", network::traffic),
    ("diff", artifacts::diff),
    ("commit", artifacts::commit),
    ("snapshot", snapshots::large),
    ("build", builds::task),
    ("import", images::large),
    ("nitrobox", nitrobox::compare),
];

fn main() -> Result<()> {
    let scratch = tempfile::Builder::new().prefix("isoexec-bench").tempdir()?;
    let mut bench = Bench { options: Options::parse(), scratch, report: Report::default() };
    let (mut skipped, started) = (Vec::new(), std::time::Instant::now());
    let only = bench.options.only.clone();
    for (name, group) in GROUPS.iter().filter(|(name, _)| only.iter().any(|word| name.contains(word))) {
        eprintln!("{:3} s: measuring {name}", started.elapsed().as_secs());
        // What an earlier group wrote must not be written back during this one.
        baselines::shell(Path::new("/"), "sync")?;
        if let Err(why) = group(&mut bench) {
            skipped.push(format!("not measured: {name}: {why}"));
        }
    }
    eprintln!("{:3} s: done", started.elapsed().as_secs());
    println!("{}{}", bench.report.table(), skipped.join("\n"));
    std::fs::write(&bench.options.json, serde_json::to_string_pretty(&bench.report.json())?)?;
    std::fs::write(&bench.options.plot, bench.report.plot())?;
    // Another server may lack a feature. Ours may not.
    if skipped.is_empty() || bench.options.url.is_some() { Ok(()) } else { Err("some groups failed".into()) }
}
