//! `exec`.

use std::process::ExitCode;

use clap::Args;
use isoexec_protocol::{Kind, Result, RunSpec, call};

use super::attach::{StreamFlags, attach};
use super::finder::resolve;
use super::input;
use super::signals::exit_on_signals;
use crate::service::Sessions;

#[derive(Args)]
pub struct ExecFlags {
    id: String,
    /// Run in a new process, which neither sees nor changes the state of the session's shell
    #[arg(long)]
    fresh: bool,
    /// Run as this user; implies --fresh
    #[arg(short, long, value_name = "NAME|UID[:GID]")]
    user: Option<String>,
    #[command(flatten)]
    streams: StreamFlags,
    /// Shell text, or a program and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<String>,
}

pub async fn exec(sessions: &Sessions, flags: ExecFlags) -> Result<ExitCode> {
    let ExecFlags { id, fresh, user, streams, command } = flags;
    exit_on_signals()?;
    let mut run = streams.run_spec(command, fresh, user);
    run.steps_aside = !run.fresh;
    let session = resolve(sessions, &id).await?;
    let start = async |run: &RunSpec| {
        let mut link = sessions.link(session).await?;
        link.call(call::start_run(run.clone(), 0)).await.map(|_| link)
    };
    let mut link = match start(&run).await {
        // A supervisor of the first release has only its shell, and takes input only with the request.
        Err(failure) if failure.kind == Kind::Conflict && !run.fresh => {
            let stdin = input::is_piped().then(input::read_whole).transpose()?;
            run = RunSpec { stdin, foreground_stdin_open: false, steps_aside: false, tty: None, ..run };
            start(&run).await?
        }
        started => started?,
    };
    attach(sessions, session, &mut link, &run).await.map(Into::into)
}
