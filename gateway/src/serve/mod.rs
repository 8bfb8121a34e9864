//! `isoexec serve`: the gateway. It owns no session, so it can be killed or replaced at any time.

mod connections;
mod intake;
mod logging;
mod pid1;
mod runtime_files;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use isoexec_protocol::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook_tokio::Signals;
use tokio::net::TcpListener;

pub use self::runtime_files::{read_host, read_image_setup};
use crate::api::{Api, Defaults, Handler, Tokens};
use crate::images::{Images, Setup};
use crate::metrics::Metrics;
use crate::plain::plain_shape;
use crate::probe::{Feature, Findings};
use crate::service::Sessions;
use crate::settings::{Auth, Settings};
use crate::supervisors::{Starter, Table};

/// The gateway only passes messages on. More threads would take the CPUs from the sessions.
const MAX_THREADS: usize = 8;
/// For spares to clear up when the gateway stops.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

const BIND_TRIES: usize = 25;
const BIND_PAUSE: Duration = Duration::from_millis(20);

pub fn main(settings: Settings) -> Result<ExitCode> {
    if std::process::id() == 1 {
        return pid1::main();
    }
    let _log = logging::start(&settings)?;
    if !settings.execd_tables.is_empty() {
        let tables = settings.execd_tables.join(", ");
        tracing::warn!(
            tables,
            "these tables of the settings file are execd's, and have no effect on sessions"
        );
    }
    let threads =
        std::thread::available_parallelism().map_or(1, |cpus| (cpus.get() / 2).clamp(1, MAX_THREADS));
    let mut builder = if threads == 1 {
        tokio::runtime::Builder::new_current_thread()
    } else {
        tokio::runtime::Builder::new_multi_thread()
    };
    let runtime = builder.worker_threads(threads).enable_all().build().cannot("start the event loop")?;
    runtime.block_on(serve(settings)).map(|()| ExitCode::SUCCESS)
}

async fn serve(settings: Settings) -> Result<()> {
    let mut endings = Signals::new([SIGTERM, SIGINT]).cannot("watch signals")?;
    let findings = Findings::assume(&settings.isolation)?;
    let runtime_dir = findings.host.runtime_dir.clone();
    let _lock = runtime_files::lock(&runtime_dir)?;
    let listener = bind(&settings).await?;
    if let Err(failure) = crate::peers::register(&findings.host, true).await {
        tracing::warn!(
            why = failure.message,
            "other gateways' sessions may be able to read this one's state"
        );
    }
    let token_file = (settings.auth == Auth::Generated).then(|| runtime_files::token_file(&runtime_dir));
    let token = match settings.auth {
        Auth::Token(token) => Some(token),
        Auth::Generated => Some(runtime_files::token(&runtime_dir)?),
        Auth::Off => None,
    };

    let findings = findings.verify(&Feature::ALL).await?;
    for (feature, why) in &findings.missing {
        match feature {
            Feature::Isolation => tracing::error!(why, "isolation is unavailable"),
            _ => tracing::warn!(feature = feature.name(), why, "a feature is unavailable"),
        }
    }
    let is_available = findings.has(Feature::Isolation);
    let metrics = Arc::new(Metrics::new());
    let usual = plain_shape(settings.default_limits);
    let launcher = findings.launcher(Starter::Zygote(Default::default()));
    let table = Table::new(launcher, metrics.clone(), settings.spares, usual, settings.max_sessions)?;
    table.recover().await?;
    let image_setup = Setup::new(&findings, &settings.isolation);
    let images = Images::in_gateway(image_setup.clone(), table.clone(), metrics.clone());
    let command_line = images.listen()?;

    let address = listener.local_addr().cannot("find the listening address")?;
    runtime_files::publish(&findings.host, &image_setup, address)?;
    tracing::info!(%address, isolator = findings.isolator().0, token_file = token_file.as_ref().and_then(|path| path.to_str()), "listening");
    let defaults =
        Defaults { upper_max_bytes: findings.host.upper_max_bytes, limits: settings.default_limits };
    let Settings { merge_stderr, execd_url, metrics_token, .. } = settings;
    let api = Api {
        sessions: Sessions::in_gateway(table.clone()),
        images: images.clone(),
        table: table.clone(),
        findings,
        metrics,
        defaults,
        merge_stderr,
        tokens: Tokens { access: token, metrics: metrics_token },
        execd_url,
    };
    tokio::select! {
        () = connections::accept(listener, Handler::new(Arc::new(api))) => {}
        () = table.maintain(), if is_available => {}
        () = images.maintain(command_line) => {}
        _ = endings.next() => {}
    }
    tracing::info!("stopping; sessions go on");
    runtime_files::withdraw(&runtime_dir);
    let _ = tokio::time::timeout(STOP_TIMEOUT, table.spares.dismiss()).await;
    Ok(())
}

async fn bind(settings: &Settings) -> Result<TcpListener> {
    let bind = || {
        let socket = if settings.listen.is_ipv4() {
            tokio::net::TcpSocket::new_v4()
        } else {
            tokio::net::TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.set_nodelay(true)?;
        socket.bind(settings.listen)?;
        socket.listen(4096)
    };
    // A supervisor that the last gateway was just starting holds the port until it has run `exec`.
    for _ in 0..BIND_TRIES {
        match bind() {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
                tokio::time::sleep(BIND_PAUSE).await
            }
            bound => return bound.cannot(format_args!("listen on {}", settings.listen)),
        }
    }
    bind().cannot(format_args!("listen on {}", settings.listen))
}
