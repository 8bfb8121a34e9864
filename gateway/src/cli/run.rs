//! `run` and `exec`.

use std::io::{self, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Args, ValueEnum};
use isoexec_protocol::{
    self as protocol, Context, Create, Filter, Kind, Preparation, Reason, Result, RunSpec, Stream, new_id,
};
use isoexec_supervisor::shell_text::push_quoted;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag::register_conditional_shutdown;

use super::artifacts::{CommitPolicy, Selection};
use super::finder::resolve;
use super::keeping::{Changes, NotKept, check_writable};
use crate::api::MAX_TEXT_BYTES;
use crate::plain::plain_spec;
use crate::probe::{Feature, Findings};
use crate::service::Sessions;
use crate::settings::{Isolation, IsolationFlags};
use crate::supervisors::Link;

#[derive(Args)]
pub struct RunFlags {
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub isolation: IsolationFlags,
}

#[derive(Args)]
pub struct Options {
    /// The directory to work in
    #[arg(short, long, default_value = ".", value_name = "DIR")]
    workspace: PathBuf,
    /// Where writes to it go
    #[arg(long, default_value = "overlay")]
    mode: Mode,
    /// Save the changes as a tar.gz
    #[arg(long, value_name = "FILE")]
    diff: Option<PathBuf>,
    /// Write the changes to the directory, if the command succeeds
    #[arg(long)]
    commit: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    policy: CommitPolicy,
    /// Shell text, or a program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    Overlay,
    Rw,
    Ro,
}

pub async fn run(isolation: Isolation, options: Options) -> Result<ExitCode> {
    exit_on_signals()?;
    let Options { workspace, mode, diff, commit, selection, policy, command } = options;
    let filter = Filter::from(selection);
    if mode != Mode::Overlay && (commit || diff.is_some()) {
        return Err(Kind::Invalid.because("--diff and --commit need --mode overlay"));
    }
    if policy.is_given() && !commit {
        return Err(Kind::Invalid.because("--strategy and --keep-special-bits need --commit"));
    }
    if filter != Filter::default() && !commit && diff.is_none() {
        return Err(Kind::Invalid.because("--path and --exclude need --diff or --commit"));
    }
    // Better refused now than after the work has been done.
    if let Some(path) = &diff {
        check_writable(path).cannot(format_args!("write {path:?}"))?;
    }
    let (mode, needs) = match mode {
        Mode::Overlay => (protocol::Mode::Overlay, Feature::Overlay),
        Mode::Rw => (protocol::Mode::Rw, Feature::Isolation),
        Mode::Ro => (protocol::Mode::Ro, Feature::Isolation),
    };
    let workspace = workspace.canonicalize().cannot(format_args!("find the workspace {workspace:?}"))?;
    let run = run_spec(&command)?;
    let findings = Findings::assume(&isolation)?.verify(&[Feature::Persist]).await?;
    findings.require(needs, needs.name())?;
    if let Err(failure) = crate::peers::register(&findings.host, false).await {
        eprintln!("isoexec: warning: {failure}");
    }

    let spec = plain_spec(workspace, mode, isolation.upper_max_bytes);
    let mut session = findings.launcher().spare(Preparation::Nothing)?;
    let mut keeps_session = false;
    let work = async {
        let warnings = session.create(Create { spec, parent: None, is_lenient: true }).await?.warnings;
        warnings.iter().for_each(|warning| eprintln!("isoexec: {warning}"));
        let code = stream(&mut session.link, run).await?;
        let sessions = Sessions::standalone(findings.host.runtime_dir.clone(), None);
        let changes = Changes { sessions: &sessions, session: session.id };
        let request = (commit && code == 0).then(|| policy.request(filter.clone()));
        if let Err(NotKept { failure, needs_session }) = changes.keep(diff.as_deref(), filter, request).await
        {
            keeps_session = needs_session;
            return Err(failure);
        }
        Ok(code)
    };
    let code = work.await.map(ExitCode::from);
    if keeps_session {
        session.keep();
    } else {
        session.end().await;
    }
    code
}

pub async fn exec(sessions: &Sessions, prefix: &str, command: &[String]) -> Result<ExitCode> {
    exit_on_signals()?;
    let run = run_spec(command)?;
    let mut link = sessions.link(resolve(sessions, prefix).await?).await?;
    stream(&mut link, run).await.map(Into::into)
}

/// Ends this process at once, even in a blocked write, with the code that a shell would give. The run ends with its
/// connection, and a session of our own does too.
fn exit_on_signals() -> Result<()> {
    [SIGINT, SIGTERM].into_iter().try_for_each(|signal| {
        register_conditional_shutdown(signal, 128 + signal, Arc::new(true.into()))
            .map(drop)
            .cannot("watch signals")
    })
}

fn run_spec(command: &[String]) -> Result<RunSpec> {
    let code = match command {
        [text] => text.clone(),
        words => {
            let mut code = Vec::new();
            for word in words {
                push_quoted(&mut code, word.as_bytes());
                code.push(b' ');
            }
            String::from_utf8_lossy(&code).into_owned()
        }
    };
    let merge_stderr = outputs_are_one();
    Ok(RunSpec { id: new_id(), code, stdin: piped_input()?, raw: true, merge_stderr, ..RunSpec::default() })
}

/// Whether standard output and error lead to one place. Two pipes from the run would then lose their order.
fn outputs_are_one() -> bool {
    let identity = |output| rustix::fs::fstat(output).ok().map(|stat| (stat.st_dev, stat.st_ino));
    identity(rustix::stdio::stdout()).is_some_and(|out| Some(out) == identity(rustix::stdio::stderr()))
}

fn piped_input() -> Result<Option<Vec<u8>>> {
    if !std::fs::metadata("/proc/self/fd/0").is_ok_and(|input| input.is_file() || input.file_type().is_fifo())
    {
        return Ok(None);
    }
    let mut input = Vec::new();
    match io::stdin().take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut input).cannot("read standard input")? {
        0..=MAX_TEXT_BYTES => Ok(Some(input)),
        _ => Err(Kind::TooLarge.because("standard input is over 8 MiB; put it in a file")),
    }
}

async fn stream(link: &mut Link, run: RunSpec) -> Result<u8> {
    let write = |stream, bytes: &[u8]| match stream {
        Stream::Stdout => io::stdout()
            .write_all(bytes)
            .and_then(|()| io::stdout().flush())
            .cannot("write to standard output"),
        Stream::Stderr => io::stderr().write_all(bytes).cannot("write to standard error"),
    };
    let outcome = link.run(run, write).await?;
    if outcome.reason != Reason::Exited {
        eprintln!("isoexec: the run ended: {}", outcome.reason.name());
    }
    Ok(outcome.exit_code)
}
