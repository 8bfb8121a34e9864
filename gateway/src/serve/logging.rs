//! The log. Whatever a user wrote goes in as a string field, which both formats escape.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;

use isoexec_protocol::{Context, Result};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

use crate::settings::{LogFormat, Settings};

/// If nothing reads the log, lines beyond these are dropped, and requests go on.
const MAX_WAITING_LINES: usize = 16_384;

/// The log is written until the guard is dropped.
pub fn start(settings: &Settings) -> Result<WorkerGuard> {
    let (sink, is_terminal): (Box<dyn Write + Send>, _) = match &settings.log_file {
        Some(path) => (
            Box::new(
                File::options()
                    .append(true)
                    .create(true)
                    .mode(0o600)
                    .open(path)
                    .cannot(format_args!("open {path:?}"))?,
            ),
            false,
        ),
        None => (Box::new(io::stderr()), io::stderr().is_terminal()),
    };
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(MAX_WAITING_LINES).finish(sink);
    let log =
        tracing_subscriber::fmt().with_writer(writer).with_max_level(settings.log_level.0).with_target(false);
    match settings.log_format.unwrap_or(if is_terminal { LogFormat::Text } else { LogFormat::Json }) {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
    Ok(guard)
}
