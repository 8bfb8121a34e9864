//! What a session knows of the file systems that it writes to, and what it has taken from the disk's floor.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use isoexec_protocol::Time;
use tokio::sync::Mutex;

use crate::layers::Pool;
use crate::layers::usage::Held;
use crate::plan::{VolumeId, VolumePlan};
use crate::storage::Storage;
use crate::tree::space::{Amount, Space};

/// One file system.
#[derive(Default, Clone, Copy)]
struct Level {
    space: Option<Space>,
    /// The sum of its falls from one look to the next, so that what others free later hides nothing.
    filled: Amount,
}

/// The session's use of the disk when all of it was last measured.
#[derive(Default, Clone, Copy)]
struct Balance {
    held: Amount,
    /// What [`Level::filled`] was then.
    mark: Amount,
    /// How much the session has grown since the disk became short.
    taken: Amount,
}

#[derive(Default)]
pub struct Books {
    disk: Cell<Level>,
    memory: Cell<Level>,
    /// For each volume, how far its file system had filled when it was last measured.
    marks: RefCell<HashMap<VolumeId, u64>>,
    balance: Cell<Balance>,
    /// When a run last ended with room on the disk. No later time would do, since a long `write` stamps its file only
    /// as it begins.
    settled_at: Cell<Time>,
    /// While the session is paused, it is others who fill the disk.
    pub(super) is_paused: Cell<bool>,
    /// Keeps an earlier measurement from replacing a later one.
    pub(super) measuring: Mutex<()>,
    /// Held from the decision to stop the session until it has given back what it can.
    pub(super) stopping: Mutex<()>,
}

impl Books {
    pub fn open(storage: &Storage) -> Self {
        let books = Self::default();
        books.settled_at.set(Time::now());
        books.look(storage);
        books
    }

    fn level(&self, pool: Pool) -> &Cell<Level> {
        if pool == Pool::Disk { &self.disk } else { &self.memory }
    }

    /// Takes one `statfs` of each file system.
    pub(super) fn look(&self, storage: &Storage) {
        for pool in [Pool::Disk, Pool::Memory] {
            let volume = storage.volumes().iter().find(|volume| volume.plan.pool == pool);
            let Some(space) = volume.and_then(|volume| volume.top.directory().and_then(Space::of).ok())
            else {
                continue;
            };
            self.level(pool).update(|level| {
                let before = level.space.filter(|_| !self.is_paused.get()).unwrap_or(space);
                Level { space: Some(space), filled: level.filled + (before.unused - space.unused) }
            });
        }
        if let Some(disk) = self.disk() {
            self.balance.update(|balance| Balance { taken: disk.short_part(balance.taken), ..balance });
        }
    }

    /// The disk at the last look, if the session has a volume there.
    pub(super) fn disk(&self) -> Option<Space> {
        self.disk.get().space
    }

    pub(super) fn filled(&self, pool: Pool) -> Amount {
        self.level(pool).get().filled
    }

    pub(super) fn note_measured(&self, volume: VolumeId, mark: Amount) {
        self.marks.borrow_mut().insert(volume, mark.bytes);
    }

    pub(super) fn filled_since_measured(&self, volume: &VolumePlan) -> u64 {
        match volume.pool {
            Pool::Scratch => 0,
            pool => self.filled(pool).bytes - self.marks.borrow().get(&volume.id).unwrap_or(&0),
        }
    }

    pub(super) fn settled_at(&self) -> Time {
        self.settled_at.get()
    }

    /// A run has ended. If the last look found room, nothing that it wrote is held against the session.
    pub(super) fn note_run_ended(&self) {
        if self.disk().is_some_and(|disk| !disk.is_short()) {
            self.settled_at.set(Time::now());
        }
    }

    /// Enters a measurement of all that the session has on disk, begun when the disk had filled to `mark`.
    pub(super) fn settle(&self, held: Held, mark: Amount) {
        let before = self.balance.get();
        // Either bound alone would blame a bystander: one for what it wrote just before the disk became short, and
        // the other for a line that it adds to a large file.
        let grown = (held.all - before.held).min(held.recent);
        let taken = self.disk().map_or(Amount::default(), |disk| {
            disk.short_part(disk.still_counting(before.taken, grown) + grown - (before.held - held.all))
        });
        self.balance.set(Balance { held: held.all, mark, taken });
    }

    /// Forgives what a session that was stopped had taken, since it can go on only by giving up its tops.
    pub(super) fn forgive(&self) {
        self.balance.update(|balance| Balance { taken: Amount::default(), ..balance });
    }

    pub(super) fn taken(&self) -> Amount {
        self.balance.get().taken
    }

    /// Whether the session could have taken too much since it was measured, or the disk has come half-way to its
    /// floor. Measuring then keeps what the session wrote while there was room from being held against it later.
    pub(super) fn is_due(&self) -> bool {
        let Balance { taken, mark, .. } = self.balance.get();
        let filled = self.filled(Pool::Disk) - mark;
        self.disk().is_some_and(|disk| {
            disk.is_overdrawn_by(taken + filled)
                || filled.bytes > disk.bytes.room()
                || filled.inodes > disk.inodes.room()
        })
    }
}
