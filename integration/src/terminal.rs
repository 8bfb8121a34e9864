//! A command at a terminal, as a person would use it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::Instant;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use crate::{eventually_some, progress_timeout};

/// A terminal of 24 rows and 80 columns. Dropping it kills its command.
pub struct Terminal {
    master: File,
    /// Keeps the terminal, and so its modes, after the command has ended.
    slave: OwnedFd,
    child: Child,
    /// All that it has shown, and how much of that [`Terminal::expect`] has passed.
    shown: Vec<u8>,
    passed: usize,
}

impl Terminal {
    /// Starts `command` with this as its controlling terminal and all three of its streams.
    pub fn start(mut command: Command) -> Self {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&master).unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let access = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let slave =
            rustix::fs::open(pty::ptsname(&master, Vec::new()).unwrap(), access, Mode::empty()).unwrap();
        set_size(&slave, 24, 80);
        let copy = || slave.try_clone().unwrap();
        command.env("TERM", "xterm").stdin(copy()).stdout(copy()).stderr(copy());
        let take_terminal = || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        let child = unsafe { command.pre_exec(take_terminal) }.spawn().unwrap();
        Self { master: master.into(), slave, child, shown: Vec::new(), passed: 0 }
    }

    /// The command's process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Types `keys`.
    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.master.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Changes the window's size.
    pub fn resize(&mut self, rows: u16, cols: u16) -> &mut Self {
        set_size(&self.slave, rows, cols);
        self
    }

    /// Waits until `text` shows, after whatever was last expected.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> &mut Self {
        let deadline = Instant::now() + progress_timeout();
        loop {
            self.read();
            let mut windows = self.shown[self.passed..].windows(text.len());
            if let Some(at) = windows.position(|window| window == text.as_bytes()) {
                self.passed += at + text.len();
                return self;
            }
            let events =
                isoexec_protocol::wait_for(&self.master, rustix::event::PollFlags::IN, Some(deadline));
            assert!(!events.unwrap().is_empty(), "{text:?} does not show: {}", self.shown.escape_ascii());
        }
    }

    fn read(&mut self) {
        // This ends, with an error, when there is no more for now.
        let _ = self.master.read_to_end(&mut self.shown);
    }

    /// Waits for the command's end, checks that it left the terminal usable, and gives its code and all that was shown.
    #[track_caller]
    pub fn finish(&mut self) -> (Option<i32>, String) {
        let status = eventually_some("the command ends", || {
            self.read();
            self.child.try_wait().unwrap()
        });
        self.read();
        let modes = termios::tcgetattr(&self.slave).unwrap().local_modes;
        assert!(
            modes.contains(LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG),
            "left in {modes:?}"
        );
        (status.code(), String::from_utf8_lossy(&self.shown).replace("\r\n", "\n"))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn set_size(terminal: &OwnedFd, ws_row: u16, ws_col: u16) {
    termios::tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}
