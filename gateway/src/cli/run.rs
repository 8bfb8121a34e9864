//! `run` and `exec`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Args, ValueEnum};
use isoexec_protocol::{
    self as protocol, Context, Create, Failure, Filter, Kind, Preparation, Reason, Result, RunSpec, Stream,
    Uuid, call, new_id,
};
use isoexec_supervisor::shell_text::push_quoted;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag::register_conditional_shutdown;

use super::artifacts::{CommitPolicy, Selection};
use super::finder::resolve;
use super::input;
use super::keeping::{Changes, NotKept, check_writable};
use super::network::NetworkFlags;
use super::roots::RootFlags;
use crate::network::prefer_private;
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
    #[command(flatten)]
    pub root: RootFlags,
    /// The directory to work in [default: the current one, or none on an image]
    #[arg(short, long, value_name = "DIR")]
    workspace: Option<PathBuf>,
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
    #[command(flatten)]
    network: NetworkFlags,
    /// Run as this user
    #[arg(short, long, value_name = "NAME|UID[:GID]")]
    user: Option<String>,
    /// Shell text, or a program and its arguments
    #[arg(required_unless_present = "image", trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(Args)]
pub struct ExecFlags {
    id: String,
    /// Run in a new process, which neither sees nor changes the state of the session's shell
    #[arg(long)]
    fresh: bool,
    /// Run as this user; implies --fresh
    #[arg(short, long, value_name = "NAME|UID[:GID]")]
    user: Option<String>,
    /// Shell text, or a program and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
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
    let Options { root, workspace, mode, diff, commit, selection, policy, network, user, command } = options;
    let network = network.resolve()?;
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
    let names_workspace = workspace.is_some();
    let workspace = workspace.unwrap_or_else(|| if root.image.is_some() { "/" } else { "." }.into());
    let workspace = workspace.canonicalize().cannot(format_args!("find the workspace {workspace:?}"))?;
    if commit && workspace.parent().is_none() {
        return Err(Kind::Invalid
            .because("nothing can be committed to the root directory; use --diff, or --workspace"));
    }
    let mut run = run_spec(command, root.image.is_some(), user);
    let mut spec = plain_spec(workspace, mode, isolation.upper_max_bytes);
    let mut features = vec![Feature::Persist];
    features.extend((root.image.is_some() && network.may_be_private()).then_some(Feature::PrivateNetwork));
    network.apply(&mut spec);
    let findings = Findings::assume(&isolation)?.verify(&features).await?;
    findings.require(needs, needs.name())?;
    if let Err(failure) = crate::peers::register(&findings.host, false).await {
        eprintln!("isoexec: warning: {failure}");
    }

    if root.image.is_some()
        && let Some(warning) = prefer_private(&mut spec, &findings.host)?
    {
        eprintln!("isoexec: {warning}");
    }
    let _image = root.apply((&findings, &isolation), (&mut spec, names_workspace), &mut run).await?;
    let launcher = findings.launcher();
    let mut session = launcher.spare(Preparation::Nothing)?;
    let mut keeps_session = false;
    let work = async {
        let warnings = session.create(Create::transient(spec)).await?.warnings;
        warnings.iter().for_each(|warning| eprintln!("isoexec: {warning}"));
        let sessions = Sessions::standalone(findings.host.runtime_dir.clone(), None);
        session.link.call(call::start_run(run.clone(), 0)).await?;
        let code = stream(&sessions, session.id, &mut session.link, &run).await?;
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
        if let Err(failure) = launcher.collect_if_littered().await {
            eprintln!("isoexec: warning: {failure}");
        }
    }
    code
}

pub async fn exec(
    sessions: &Sessions,
    ExecFlags { id, fresh, user, command }: ExecFlags,
) -> Result<ExitCode> {
    exit_on_signals()?;
    let mut run = run_spec(command, fresh, user);
    let session = resolve(sessions, &id).await?;
    let start = async |run: &RunSpec| {
        let mut link = sessions.link(session).await?;
        link.call(call::start_run(run.clone(), 0)).await.map(|_| link)
    };
    let mut link = match start(&run).await {
        // A supervisor of the first release takes input only with the request.
        Err(failure) if failure.kind == Kind::Conflict && run.is_stdin_open() && !run.fresh => {
            run = RunSpec { stdin: Some(input::read_whole()?), foreground_stdin_open: false, ..run };
            start(&run).await?
        }
        started => started?,
    };
    stream(sessions, session, &mut link, &run).await.map(Into::into)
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

fn run_spec(command: Vec<String>, fresh: bool, user: Option<String>) -> RunSpec {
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
    RunSpec {
        id: new_id(),
        code,
        argv,
        fresh,
        user,
        foreground_stdin_open: input::is_piped(),
        raw: true,
        merge_stderr: outputs_are_one(),
        ..RunSpec::default()
    }
}

/// Whether standard output and error lead to one place. Two pipes from the run would then lose their order.
fn outputs_are_one() -> bool {
    let identity = |output| rustix::fs::fstat(output).ok().map(|stat| (stat.st_dev, stat.st_ino));
    identity(rustix::stdio::stdout()).is_some_and(|out| Some(out) == identity(rustix::stdio::stderr()))
}

/// Connects the standard streams to `run`, which `link` has started, and returns its exit code.
async fn stream(sessions: &Sessions, session: Uuid, link: &mut Link, run: &RunSpec) -> Result<u8> {
    let write = |stream, bytes: &[u8]| match stream {
        Stream::Stdout => io::stdout()
            .write_all(bytes)
            .and_then(|()| io::stdout().flush())
            .cannot("write to standard output"),
        Stream::Stderr => io::stderr().write_all(bytes).cannot("write to standard error"),
    };
    let feed = async {
        match input::forward(sessions, session, run.id).await {
            // The run or its session has stopped reading, and the run's own end says the rest.
            Err(Failure { kind: Kind::Conflict | Kind::NoSession | Kind::Dead, .. }) => Ok(()),
            fed => fed,
        }
    };
    let outcome = tokio::select! {
        biased;
        outcome = link.follow_run(write) => outcome?,
        // The run must not go on as if it had all of its input.
        Err(failure) = feed, if run.is_stdin_open() => return Err(failure),
    };
    if outcome.reason != Reason::Exited {
        eprintln!("isoexec: the run ended: {}", outcome.reason.name());
    }
    Ok(outcome.exit_code)
}
