//! Messages about runs.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Time, appended};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum RunRequest {
    Start {
        run: Box<RunSpec>,
        after: u64,
    },
    Follow {
        id: Uuid,
        after: u64,
    },
    Status(Uuid),
    List,
    Interrupt {
        id: Uuid,
        signal: i32,
    },
    Log {
        id: Uuid,
        cursor: u64,
        #[serde(default, with = "appended::log_wait")]
        wait: Duration,
    },
    Input {
        id: Uuid,
        close: bool,
    },
    Resize {
        id: Uuid,
        size: WindowSize,
    },
    Screen(Uuid),
}

/// The size of a terminal, in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub cols: u16,
}

impl WindowSize {
    /// These bound the memory that a screen takes.
    pub const LARGEST: Self = Self { rows: 300, cols: 1000 };
}

/// What a terminal shows.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Screen {
    /// A line for each row, without the blanks that end a row or the screen.
    pub text: String,
    /// Counted from 0.
    pub cursor_row: u64,
    pub cursor_col: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RunSpec {
    pub id: Uuid,
    /// Whether the caller chose the id, so that the run outlives its connection.
    pub durable: bool,
    pub background: bool,
    pub code: String,
    pub cwd: Option<String>,
    /// Sorted by name.
    pub envs: Vec<(String, String)>,
    /// `None` is the session's default, and zero is no limit.
    pub timeout_seconds: Option<u64>,
    pub stdin: Option<Vec<u8>>,
    /// For a background run. [`RunSpec::is_stdin_open`] answers for any.
    pub stdin_open: bool,
    /// Whether output is passed on as it arrives, and not in whole lines.
    pub raw: bool,
    pub merge_stderr: bool,
    /// Whether it is a new process from the session's plan. It must be set with `argv` and with `user`.
    #[serde(default, with = "appended::fresh")]
    pub fresh: bool,
    /// Unless empty, a program and its arguments, in place of `code`.
    #[serde(default, with = "appended::argv")]
    pub argv: Vec<String>,
    /// A name or `uid[:gid]` of the session's root.
    #[serde(default, with = "appended::run_user")]
    pub user: Option<String>,
    /// For both streams together.
    #[serde(default, with = "appended::max_output_bytes")]
    pub max_output_bytes: Option<u64>,
    /// In place of `timeout_seconds`, where that cannot say it.
    #[serde(default, with = "appended::fractional_timeout")]
    pub fractional_timeout: Option<Duration>,
    /// In place of `stdin_open`, which the first release ignores on any but a background run. This it refuses.
    #[serde(default, with = "appended::foreground_stdin_open")]
    pub foreground_stdin_open: bool,
    /// A terminal for all three streams. It needs `fresh` or `steps_aside`.
    #[serde(default, with = "appended::tty")]
    pub tty: Option<WindowSize>,
    /// Whether it takes a new shell in the same state, if the main one is busy or it has a terminal.
    #[serde(default, with = "appended::steps_aside")]
    pub steps_aside: bool,
}

impl RunSpec {
    /// Whether it has a process of its own, and so takes no turn in the session's shell.
    pub fn is_job(&self) -> bool {
        self.background || self.fresh || self.steps_aside
    }

    /// Whether requests may add to its input.
    pub fn is_stdin_open(&self) -> bool {
        self.stdin_open || self.foreground_stdin_open
    }

    /// Whether it reads anything but `/dev/null`.
    pub fn has_input(&self) -> bool {
        self.stdin.is_some() || self.is_stdin_open()
    }

    /// `None` is the session's default, and zero is no limit.
    pub fn timeout(&self) -> Option<Duration> {
        self.fractional_timeout.or(self.timeout_seconds.map(Duration::from_secs))
    }
}

/// Announces a stretch of a log as data, which `Reply::Done` follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogSpan {
    pub next_cursor: u64,
    /// How many bytes after the cursor are no longer kept.
    pub skipped: u64,
}

/// The id of the event that opens a stream. Output is numbered on from it.
pub const FIRST_EVENT_ID: u64 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum RunEvent {
    /// Followed by one data frame.
    Output { id: u64, stream: Stream },
    /// These events, both ends included, are no longer kept.
    Gap { from: u64, to: u64 },
    /// The last. `next_id` is the first id that output did not use.
    Finished {
        next_id: u64,
        started_at: Time,
        outcome: Outcome,
        /// What the caller should know beyond the outcome, such as state that could not be saved.
        #[serde(default, with = "appended::warnings")]
        warnings: Vec<String>,
        /// Whether output past `max_output_bytes` was dropped.
        #[serde(default, with = "appended::stream_truncated")]
        truncated: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RunStatus {
    pub id: Uuid,
    pub background: bool,
    pub raw: bool,
    /// When it was queued, until it starts.
    pub started_at: Time,
    pub state: RunState,
    pub log_truncated: bool,
    /// Whether output past `max_output_bytes` was dropped.
    #[serde(default, with = "appended::run_truncated")]
    pub truncated: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RunState {
    Queued,
    Running,
    Finished(Outcome),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub exit_code: u8,
    pub reason: Reason,
    pub finished_at: Time,
    pub usage: Usage,
}

impl Outcome {
    /// What a shell reports for SIGKILL.
    pub const KILLED: u8 = 137;
    /// What it reports for a command that cannot be executed.
    pub const CANNOT_START: u8 = 126;
    /// What it reports for a command that is not there.
    pub const NOT_FOUND: u8 = 127;

    /// The outcome of a run that was ended just now, with nothing known of its use.
    pub fn killed(reason: Reason) -> Self {
        Self { exit_code: Self::KILLED, reason, finished_at: Time::now(), usage: Usage::default() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Reason {
    Exited,
    Timeout,
    Interrupted,
    OutOfMemory,
    UpperLimit,
    SessionEnded,
}

impl Reason {
    /// Its name in the API and in logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Exited => "exited",
            Self::Timeout => "timeout",
            Self::Interrupted => "interrupted",
            Self::OutOfMemory => "out_of_memory",
            Self::UpperLimit => "upper_limit",
            Self::SessionEnded => "session_ended",
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_ms: u64,
    pub wall_ms: u64,
    pub peak_memory_bytes: Option<u64>,
}

/// What a shell said of itself, mostly as text that a shell reads back.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShellState {
    pub directory: Vec<u8>,
    pub umask: Vec<u8>,
    pub variables: Vec<u8>,
    pub functions: Vec<u8>,
    pub aliases: Vec<u8>,
    /// The names of the functions and aliases. Only the first release reads them.
    pub commands: Vec<Vec<u8>>,
    /// `None` unless bash reported the whole state, so that what is not listed is known not to exist.
    #[serde(default, with = "appended::bash_state")]
    pub bash: Option<BashState>,
}

/// The part of a shell's state that only bash reports.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BashState {
    /// What `pushd` has stacked, newest first.
    pub directory_stack: Vec<Vec<u8>>,
    /// The arguments of `ulimit` for each limit, such as `-Sv 2000000`. Soft limits come first.
    pub limits: Vec<String>,
}
