//! Counting evictions: the pulled names that go while an image is being added, and that no one removed.

use std::collections::BTreeSet;
use std::sync::Mutex;

use isoexec_images::{Name, Origin, Store};
use prometheus_client::metrics::counter::Counter;

use crate::lock;

pub struct Evictions {
    count: Counter,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    pulled: BTreeSet<Name>,
    watchers: usize,
}

/// Counts when it is dropped. Those that overlap count each eviction once between them.
pub struct Watch<'a>(&'a Evictions, &'a Store);

impl Evictions {
    pub fn new(count: Counter) -> Self {
        Self { count, stock: Mutex::default() }
    }

    pub fn watch<'a>(&'a self, store: &'a Store) -> Watch<'a> {
        let mut stock = lock(&self.stock);
        self.take_stock(&mut stock, store);
        stock.watchers += 1;
        Watch(self, store)
    }

    /// These were removed on request.
    pub fn forget(&self, names: &[Name]) {
        lock(&self.stock).pulled.retain(|name| !names.contains(name));
    }

    fn take_stock(&self, stock: &mut Stock, store: &Store) {
        // The job that is being watched meets the same failure, and reports it.
        let Ok(listed) = store.list() else { return };
        for (name, ..) in &listed {
            stock.pulled.remove(name);
        }
        if stock.watchers > 0 {
            self.count.inc_by(stock.pulled.len() as u64);
            stock.pulled.iter().for_each(|name| tracing::info!(image = %name, "image evicted"));
        }
        let pulled = listed.into_iter().filter(|(_, origin, _)| *origin == Origin::Pulled);
        stock.pulled = pulled.map(|(name, ..)| name).collect();
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let mut stock = lock(&self.0.stock);
        self.0.take_stock(&mut stock, self.1);
        stock.watchers -= 1;
    }
}
