//! A command as a run, connected to this process's standard streams.

use std::io::{self, IsTerminal, Write};

use clap::Args;
use isoexec_protocol::{Context, Failure, Kind, Reason, Result, RunSpec, Stream, Uuid, new_id};
use isoexec_supervisor::shell_text::{is_variable_name, push_quoted};

use super::terminal::RawMode;
use super::{input, terminal};
use crate::service::Sessions;
use crate::supervisors::Link;

#[derive(Args)]
pub struct StreamFlags {
    /// Set this variable for the command
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Give it a terminal even if a stream is redirected
    #[arg(short, long)]
    tty: bool,
    /// Give it no terminal, even if this is run at one
    #[arg(short = 'T', long, conflicts_with = "tty")]
    no_tty: bool,
    /// Pass on what is typed even if it has no terminal
    #[arg(short, long)]
    interactive: bool,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| is_variable_name(name.as_bytes()));
    pair.map(|(name, value)| (name.into(), value.into()))
        .ok_or("it must be NAME=VALUE, with a name that a shell takes")
}

impl StreamFlags {
    /// One word is shell text. Several are a program and its arguments, which only a `fresh` run starts with no shell.
    pub fn run_spec(self, command: Vec<String>, fresh: bool, user: Option<String>) -> RunSpec {
        let fresh = fresh || user.is_some();
        let (code, argv) = match &command[..] {
            [text] => (text.clone(), Vec::new()),
            _ if fresh => (String::new(), command),
            words => {
                let mut code = Vec::new();
                for word in words {
                    push_quoted(&mut code, word.as_bytes());
                    code.push(b' ');
                }
                (String::from_utf8_lossy(&code).into_owned(), Vec::new())
            }
        };
        let mut run = RunSpec {
            id: new_id(),
            code,
            argv,
            fresh,
            user,
            envs: self.env,
            foreground_stdin_open: self.interactive || input::is_piped(),
            raw: true,
            merge_stderr: outputs_are_one(),
            ..RunSpec::default()
        };
        if self.tty || (!self.no_tty && terminal::is_ours()) {
            terminal::give(&mut run);
        }
        run
    }
}

/// Whether standard output and error lead to one place. Two pipes from the run would then lose their order.
fn outputs_are_one() -> bool {
    let identity = |output| rustix::fs::fstat(output).ok().map(|stat| (stat.st_dev, stat.st_ino));
    identity(rustix::stdio::stdout()).is_some_and(|out| Some(out) == identity(rustix::stdio::stderr()))
}

/// Connects the standard streams to `run`, which `link` has started, and returns its exit code.
pub async fn attach(sessions: &Sessions, session: Uuid, link: &mut Link, run: &RunSpec) -> Result<u8> {
    let raw_mode = (run.tty.is_some() && io::stdin().is_terminal()).then(RawMode::enter).transpose()?;
    // All that a run writes to its terminal is output. The rest is ours, and waits until lines end as usual again.
    let mut warnings = Vec::new();
    let write = |stream, bytes: &[u8]| match stream {
        Stream::Stdout => io::stdout()
            .write_all(bytes)
            .and_then(|()| io::stdout().flush())
            .cannot("write to standard output"),
        Stream::Stderr if run.tty.is_some() => warnings.write_all(bytes).cannot("keep a warning"),
        Stream::Stderr => io::stderr().write_all(bytes).cannot("write to standard error"),
    };
    let unless_over = |result| match result {
        // The run or its session has ended or stopped reading, and the run's own end says the rest.
        Err(Failure { kind: Kind::Conflict | Kind::NoSession | Kind::Dead, .. }) => Ok(()),
        result => result,
    };
    let feed = async { unless_over(input::forward(sessions, session, run.id).await) };
    let resize = async { unless_over(terminal::follow_size(sessions, session, run.id).await) };
    let outcome = tokio::select! {
        biased;
        outcome = link.follow_run(write) => outcome?,
        // The run must not go on as if it had all of its input.
        Err(failure) = feed, if run.is_stdin_open() => return Err(failure),
        Err(failure) = resize, if run.tty.is_some() => return Err(failure),
    };
    drop(raw_mode);
    io::stderr().write_all(&warnings).cannot("write to standard error")?;
    if outcome.reason != Reason::Exited {
        eprintln!("isoexec: the run ended: {}", outcome.reason.name());
    }
    Ok(outcome.exit_code)
}
