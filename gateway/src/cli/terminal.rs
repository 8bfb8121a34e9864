//! Lending this process's terminal to a run.

use futures_util::StreamExt;
use isoexec_protocol::{Context, Result, RunSpec, Uuid, WindowSize, call};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};
use signal_hook::consts::{SIGHUP, SIGQUIT, SIGWINCH};
use signal_hook_tokio::Signals;

use super::signals::{before_exit, exit_on};
use crate::service::Sessions;

/// For a terminal that does not know its size, such as a serial line.
const USUAL_SIZE: WindowSize = WindowSize { rows: 24, cols: 80 };
/// The types that even a bare image has a description of.
const COMMON_TYPES: [&str; 8] =
    ["dumb", "linux", "screen", "screen-256color", "tmux", "tmux-256color", "vt100", "xterm"];

/// Whether all three streams are a terminal, and this process is not in its background.
pub fn is_ours() -> bool {
    let is_in_background = termios::tcgetpgrp(stdin()).is_ok_and(|group| group != rustix::process::getpgrp());
    [stdin(), stdout(), stderr()].into_iter().all(termios::isatty) && !is_in_background
}

/// Gives `run` a terminal like ours.
pub fn give(run: &mut RunSpec) {
    if let Ok(own) = std::env::var("TERM") {
        let name = if COMMON_TYPES.contains(&&*own) { own } else { "xterm-256color".into() };
        // A later one wins.
        run.envs.insert(0, ("TERM".into(), name));
    }
    // A person is there to end it.
    (run.tty, run.foreground_stdin_open, run.timeout_seconds) = (Some(size()), true, Some(0));
}

fn size() -> WindowSize {
    let WindowSize { rows, cols } = WindowSize::LARGEST;
    match termios::tcgetwinsize(stdin()).or_else(|_| termios::tcgetwinsize(stdout())) {
        Ok(size) if size.ws_row > 0 && size.ws_col > 0 => {
            WindowSize { rows: size.ws_row.min(rows), cols: size.ws_col.min(cols) }
        }
        _ => USUAL_SIZE,
    }
}

/// Keeps the run's terminal at the size of ours. Resolves only if it cannot.
pub async fn follow_size(sessions: &Sessions, session: Uuid, run: Uuid) -> Result<()> {
    let mut changes = Signals::new([SIGWINCH]).cannot("watch the window's size")?;
    loop {
        sessions.link(session).await?.ask(call::resize(run, size())).await?;
        changes.next().await;
    }
}

/// While it lives, every key goes to the run as it is typed, Ctrl-C too.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> Result<Self> {
        let before = termios::tcgetattr(stdin()).cannot("read the terminal's modes")?;
        let mut raw = before.clone();
        raw.make_raw();
        let on_signal = before.clone();
        before_exit(move || restore(&on_signal));
        exit_on([SIGHUP, SIGQUIT])?;
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).cannot("set the terminal's modes")?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore(&self.0);
    }
}

fn restore(modes: &Termios) {
    // This fails only if the terminal has gone.
    let _ = termios::tcsetattr(stdin(), OptionalActions::Now, modes);
}
