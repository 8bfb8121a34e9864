//! A progress bar for each layer of an image.

use std::collections::HashMap;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use isoexec_images::{Digest, Progress};

use super::images::SHORT_DIGITS;

/// Shows on standard error, if that is a terminal, until it is dropped.
#[derive(Default)]
pub struct Bars {
    bars: HashMap<Digest, ProgressBar>,
    all: MultiProgress,
}

impl Bars {
    /// Shows another bar among them.
    pub fn add(&self, bar: ProgressBar) -> ProgressBar {
        self.all.add(bar)
    }

    pub fn show(&mut self, Progress { digest, done_bytes, total_bytes, .. }: Progress) {
        let bar = self.bars.entry(digest).or_insert_with_key(|digest| {
            let style = ProgressStyle::with_template("{prefix} {wide_bar} {bytes:>11} / {total_bytes:<11}");
            let bar = ProgressBar::hidden().with_style(style.expect("our templates are valid"));
            let prefix = digest.hex()[..SHORT_DIGITS].to_owned();
            self.all.add(bar.with_prefix(prefix).with_finish(ProgressFinish::AndClear))
        });
        bar.update(|state| {
            state.set_len(total_bytes);
            state.set_pos(done_bytes);
        });
    }
}
