//! A patch for a person at a terminal.

const BOLD: &str = "\x1b[1m";
const RED: &str = "\x1b[31m";
const GREEN: &str = "\x1b[32m";
const CYAN: &str = "\x1b[36m";
const PLAIN: &str = "\x1b[m";

/// Gives lines git's colours. The files are the session's, so their own control characters are replaced.
pub struct Painter {
    is_coloured: bool,
    /// In a hunk, `---` starts a removed line and not a file's name.
    is_in_hunk: bool,
    unfinished: Vec<u8>,
}

impl Painter {
    pub fn new() -> Self {
        let is_declined = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self { is_coloured: !is_declined && !is_dumb, is_in_hunk: false, unfinished: Vec::new() }
    }

    /// The lines that `bytes` complete. A patch ends with a whole line.
    pub fn paint(&mut self, bytes: &[u8]) -> String {
        let whole = memchr::memrchr(b'\n', bytes).map_or(0, |at| self.unfinished.len() + at + 1);
        self.unfinished.extend(bytes);
        let lines: Vec<_> = self.unfinished.drain(..whole).collect();
        String::from_utf8_lossy(&lines).split_terminator('\n').map(|line| self.line(line)).collect()
    }

    fn line(&mut self, line: &str) -> String {
        self.is_in_hunk = line.starts_with('@') || (self.is_in_hunk && !line.starts_with("diff "));
        let colour = match line.chars().next() {
            _ if !self.is_coloured => None,
            _ if !self.is_in_hunk => Some(BOLD),
            Some('@') => Some(CYAN),
            Some('+') => Some(GREEN),
            Some('-') => Some(RED),
            _ => None,
        };
        let line = line.replace(|letter: char| letter.is_control() && letter != '\t', "\u{fffd}");
        colour.map_or_else(|| format!("{line}\n"), |colour| format!("{colour}{line}{PLAIN}\n"))
    }
}
