//! A run's terminal: a pseudo-terminal of the session's own, and a model of what it shows.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, Kind, Result, Screen, WindowSize};
use rustix::fs::{self, OFlags, Uid};
use rustix::pty;
use rustix::termios::{self, InputModes, OptionalActions, Winsize};

use super::lines::whole_characters;
use crate::tree;

/// The model keeps what scrolls off until it has read a whole piece, and eight bytes can print 65,535 characters.
const PIECE_BYTES: usize = 64;
/// For the model to keep the event loop, and for it to take in one read. Ordinary output needs microseconds.
const LONGEST_STRETCH: Duration = Duration::from_millis(5);
const SHOW_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Terminal(RefCell<State>);

enum State {
    Open(Box<Open>),
    /// What it showed when its run ended.
    Closed(Screen),
}

struct Open {
    model: avt::Terminal,
    /// The start of a character whose end is yet to come.
    unfinished: Vec<u8>,
    /// `None` until the run starts.
    master: Option<OwnedFd>,
}

impl Terminal {
    pub fn new(WindowSize { rows, cols }: WindowSize) -> Self {
        let model = avt::Terminal::new(cols.max(1).into(), rows.max(1).into()).expect("neither is zero");
        Self(RefCell::new(State::Open(Box::new(Open { model, unfinished: Vec::new(), master: None }))))
    }

    /// Makes the device under the session's `root`, for `uid`. Returns our end, which does not block, and the run's.
    pub fn connect(&self, root: &OwnedFd, uid: u32) -> io::Result<(OwnedFd, OwnedFd)> {
        let State::Open(open) = &mut *self.0.borrow_mut() else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let access = OFlags::RDWR | OFlags::NOCTTY;
        let master = tree::open(root, "dev/pts/ptmx", access | OFlags::NONBLOCK)?;
        pty::unlockpt(&master)?;
        let name = pty::ptsname(&master, Vec::new())?;
        let path = Path::new(std::ffi::OsStr::from_bytes(name.as_bytes()));
        let slave = tree::open(root, tree::relative(path), access)?;
        // Programs open it again by its name, as tmux and `/dev/stdin` do.
        fs::fchown(&slave, Some(Uid::from_raw(uid)), None)?;
        let mut modes = termios::tcgetattr(&slave)?;
        modes.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
        open.master = Some(master.try_clone()?);
        open.tell_size().map(|()| (master, slave))
    }

    /// Feeds the model. A few bytes can redraw the whole screen, so this rests for as long as it works, and in the end
    /// gives up.
    pub async fn show(&self, bytes: &[u8]) {
        let give_up = Instant::now() + SHOW_TIMEOUT;
        let mut resumed = Instant::now();
        for piece in bytes.chunks(PIECE_BYTES) {
            if let State::Open(open) = &mut *self.0.borrow_mut() {
                open.feed(piece);
            }
            if resumed.elapsed() > LONGEST_STRETCH {
                tokio::time::sleep(resumed.elapsed()).await;
                resumed = Instant::now();
                if resumed > give_up {
                    return;
                }
            }
        }
    }

    pub fn resize(&self, WindowSize { rows, cols }: WindowSize) -> Result<()> {
        let State::Open(open) = &mut *self.0.borrow_mut() else {
            return Err(Kind::Conflict.because("the run has ended, and its terminal with it"));
        };
        open.model.resize(cols.max(1).into(), rows.max(1).into());
        open.tell_size().cannot("resize the terminal")
    }

    pub fn screen(&self) -> Screen {
        match &*self.0.borrow() {
            State::Open(open) => open.screen(),
            State::Closed(screen) => screen.clone(),
        }
    }

    /// Lets go of the device and the model, and keeps the last screen.
    pub fn close(&self) {
        self.0.replace(State::Closed(self.screen()));
    }

    /// How much the last screen takes.
    pub fn kept_bytes(&self) -> u64 {
        match &*self.0.borrow() {
            State::Open(_) => 0,
            State::Closed(screen) => screen.text.len() as u64,
        }
    }

    pub fn forget_screen(&self) {
        self.0.replace(State::Closed(Screen::default()));
    }
}

impl Open {
    fn feed(&mut self, piece: &[u8]) {
        self.unfinished.extend(piece);
        let whole = whole_characters(&self.unfinished);
        self.model.feed(&*String::from_utf8_lossy(&self.unfinished[..whole]));
        self.unfinished.drain(..whole);
    }

    /// The kernel sends SIGWINCH if the size is new.
    fn tell_size(&self) -> io::Result<()> {
        let (cols, rows) = self.model.size();
        let [ws_row, ws_col] = [rows, cols].map(|count| count.try_into().unwrap_or(u16::MAX));
        let size = Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(self.master.iter().try_for_each(|master| termios::tcsetwinsize(master, size))?)
    }

    fn screen(&self) -> Screen {
        let mut rows: Vec<_> = self.model.screen().visible_rows().map(|row| row.text()).collect();
        while rows.pop_if(|row| row.trim_end_matches(' ').is_empty()).is_some() {}
        let cursor = self.model.cursor();
        Screen {
            text: rows.iter().flat_map(|row| [row.trim_end_matches(' '), "\n"]).collect(),
            cursor_row: cursor.row as u64,
            cursor_col: cursor.col as u64,
        }
    }
}
