//! A layer's journal: lines about its entries that travel with it through checkpoints, forks and records.

use std::io::{self, Read, Seek, Write};

use isoexec_protocol::Time;
use rustix::fs::OFlags;

use super::Layer;
use super::usage::Held;
use crate::tree::space::Amount;
use crate::tree::{self, Meta};

const JOURNAL: &str = "journal";

impl Layer {
    pub fn journal_bytes(&self) -> u64 {
        self.entry(JOURNAL).map_or(0, |meta| meta.size)
    }

    pub fn journal_held(&self, since: Time) -> Held {
        let held = |meta: Meta| Held::new(Amount::bytes(meta.size), meta.changed >= since);
        self.entry(JOURNAL).map_or(Held::default(), held)
    }

    /// The journal from `offset` on. A line that a crash or a full disk cut short stays a line of its own.
    pub fn read_journal(&self, offset: u64) -> io::Result<Vec<u8>> {
        let mut lines = Vec::new();
        if let Some(mut file) = tree::if_present(tree::open_file(self.directory()?, JOURNAL))? {
            file.seek(io::SeekFrom::Start(offset))?;
            file.read_to_end(&mut lines)?;
        }
        Ok(lines)
    }

    pub fn append_to_journal(&self, lines: &[u8]) -> io::Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND;
        std::fs::File::from(tree::create(self.directory()?, JOURNAL, flags, 0o600)?)
            .write_all(&[b"\n", lines].concat())
    }

    pub fn sync_journal(&self) -> io::Result<()> {
        tree::if_present(tree::open_file(self.directory()?, JOURNAL))?
            .iter()
            .try_for_each(|file| file.sync_all())
    }
}
