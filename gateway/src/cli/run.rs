//! `run`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use isoexec_protocol::{Context, Filter, Kind, Result, RunSpec, Uuid, call};

use super::artifacts::{CommitPolicy, Selection};
use super::attach::{StreamFlags, attach};
use super::keeping::{Changes, NotKept, check_writable};
use super::making::{Mode, SessionFlags};
use super::signals::{before_exit, catch_one, exit_on_signals};
use super::summary::Summary;
use crate::service::Sessions;
use crate::settings::{Isolation, IsolationFlags};

#[derive(Args)]
pub struct RunFlags {
    #[command(flatten)]
    pub options: Options,
    #[command(flatten, next_help_heading = "Settings, as for serve")]
    pub isolation: IsolationFlags,
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    aftermath: Aftermath,
    /// Run as this user
    #[arg(short, long, value_name = "NAME|UID[:GID]")]
    user: Option<String>,
    #[command(flatten)]
    streams: StreamFlags,
    /// Shell text, or a program and its arguments
    #[arg(required_unless_present = "image", trailing_var_arg = true)]
    command: Vec<String>,
}

// What becomes of the changes.
#[derive(Args)]
struct Aftermath {
    /// Leave the session, to look at its changes and commit them; `rm` ends it
    #[arg(long)]
    keep: bool,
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
    /// Do not sum up the changes
    #[arg(short, long)]
    quiet: bool,
}

impl Options {
    /// Whether its image, or the session itself, has to be where a gateway would look.
    pub fn shares_state(&self) -> bool {
        self.session.root.image.is_some() || self.aftermath.keep
    }
}

pub async fn run(isolation: Isolation, options: Options) -> Result<ExitCode> {
    exit_on_signals()?;
    let Options { session, aftermath, mut user, streams, command } = options;
    let (workspace, mode, is_on_image) = (session.workspace(), session.mode, session.root.image.is_some());
    let workspace = workspace.canonicalize().cannot(format_args!("find the workspace {workspace:?}"))?;
    aftermath.check(mode, workspace.parent().is_none())?;
    let is_sessions_user = is_on_image || session.own;
    let order = session.order(&isolation, workspace, user.take_if(|_| is_sessions_user)).await?;
    let mut run = streams.run_spec(command, is_on_image, user);
    run.fresh |= run.tty.is_some();
    if let Some(image) = &order.image {
        image.complete(&order.spec, &mut run)?;
    }

    let sessions = Sessions::standalone(order.launcher.host.runtime_dir.clone(), None);
    let session = order.make().await?;
    let id = session.id;
    let session = if aftermath.keep {
        session.keep();
        before_exit(move || eprint!("{}", kept_note(id)));
        None
    } else {
        Some(session)
    };
    let ended = tokio::select! {
        biased;
        signal = catch_one(), if aftermath.diff.is_some() => Ok(u8::try_from(128 + signal).unwrap_or(u8::MAX)),
        ended = carry_out(&sessions, id, &run) => ended,
    };
    let result = match ended {
        Err(failure) if aftermath.diff.is_none() => Err(NotKept { failure, needs_session: false }),
        // The diff is wanted however the command ended.
        ended => {
            let changes = Changes { sessions: &sessions, session: id };
            let settled = aftermath.settle(&changes, mode, matches!(ended, Ok(0))).await;
            settled.and(ended.map(Into::into).map_err(|failure| NotKept { failure, needs_session: false }))
        }
    };
    match session {
        None => eprint!("{}", kept_note(id)),
        Some(session) if matches!(result, Err(NotKept { needs_session: true, .. })) => drop(session.keep()),
        Some(session) => order.end(session).await,
    }
    result.map_err(|not_kept| not_kept.failure)
}

async fn carry_out(sessions: &Sessions, session: Uuid, run: &RunSpec) -> Result<u8> {
    let mut link = sessions.link(session).await?;
    link.call(call::start_run(run.clone(), 0)).await?;
    attach(sessions, session, &mut link, run).await
}

fn kept_note(id: Uuid) -> String {
    let short = &id.to_string()[..8];
    format!(
        "isoexec: kept session {id}\n  \
        isoexec diff {short} --patch      shows the changes\n  \
        isoexec commit {short}            writes them, or with --path some of them\n  \
        isoexec rm {short}                ends it\n"
    )
}

impl Aftermath {
    /// Refuses now what would otherwise fail after the work has been done.
    fn check(&self, mode: Mode, is_root: bool) -> Result<()> {
        let is_taken = self.commit || self.diff.is_some();
        let fault = if mode != Mode::Overlay && is_taken {
            "--diff and --commit need --mode overlay"
        } else if self.policy.is_given() && !self.commit {
            "--strategy and --keep-special-bits need --commit"
        } else if self.selection.is_given() && !is_taken {
            "--path and --exclude need --diff or --commit"
        } else if self.commit && is_root {
            "nothing can be committed to the root directory; use --diff, or --workspace"
        } else {
            let check = |path| check_writable(path).cannot(format_args!("write {path:?}"));
            return self.diff.as_deref().map_or(Ok(()), check);
        };
        Err(Kind::Invalid.because(fault))
    }

    /// Saves or commits the changes as asked, and sums them up.
    async fn settle(self, changes: &Changes<'_>, mode: Mode, has_succeeded: bool) -> Result<(), NotKept> {
        let is_summed_up = mode == Mode::Overlay && !self.quiet;
        // A commit takes them off the list.
        let summary = if is_summed_up { Some(Summary::fetch(changes).await) } else { None };
        let fate = self.fate(has_succeeded);
        let filter = Filter::from(self.selection);
        let commit = (self.commit && has_succeeded).then(|| self.policy.request(filter.clone()));
        changes.keep(self.diff.as_deref(), filter, commit).await?;
        match summary {
            Some(Ok(summary)) => eprint!("{}", summary.text(&fate)),
            Some(Err(failure)) => eprintln!("isoexec: warning: cannot list the changes: {failure}"),
            None => {}
        }
        Ok(())
    }

    fn fate(&self, has_succeeded: bool) -> String {
        let which = if self.selection.is_given() { "those chosen were " } else { "" };
        match &self.diff {
            _ if self.commit && has_succeeded => format!("{which}committed"),
            Some(path) => format!("{which}saved in {path:?}"),
            None if self.keep => "not committed".into(),
            None if self.commit => "discarded, since the command failed".into(),
            None => "discarded; --keep would have kept them".into(),
        }
    }
}
