//! A few lines on what a session has changed.

use isoexec_protocol::{Change, ChangeKind, Filter, Result, call};

use super::artifacts::{name_of, verb_of};
use super::keeping::Changes;
use super::output::table;
use crate::api::ChangeEntry;

const KINDS: [ChangeKind; 3] = [ChangeKind::Added, ChangeKind::Modified, ChangeKind::Deleted];
const MAX_NAMED: usize = 10;

#[derive(Default)]
pub struct Summary {
    /// For each of [`KINDS`].
    counts: [usize; 3],
    /// The first changes, each with how many more lie beneath it.
    named: Vec<(ChangeEntry, usize)>,
}

impl Summary {
    pub async fn fetch(Changes { sessions, session }: &Changes<'_>) -> Result<Self> {
        let mut summary = Self::default();
        let add = |batch: Vec<Change>| batch.into_iter().for_each(|change| summary.add(change.into()));
        sessions.link(*session).await?.gather(call::changes(None, Filter::default()), add).await?;
        Ok(summary)
    }

    fn add(&mut self, entry: ChangeEntry) {
        for (kind, count) in KINDS.iter().zip(&mut self.counts) {
            *count += usize::from(*kind == entry.change);
        }
        // A directory that came or went stands for all that it holds.
        let holds = |whole: &ChangeEntry| {
            whole.change != ChangeKind::Modified
                && whole.change == entry.change
                && entry.path.starts_with(&*whole.path)
        };
        if let Some((_, beneath)) = self.named.iter_mut().find(|(whole, _)| holds(whole)) {
            *beneath += 1;
        } else if self.named.len() < MAX_NAMED {
            self.named.push((entry, 0));
        }
    }

    /// Empty if nothing has changed. `fate` says what has become of the changes.
    pub fn text(&self, fate: &str) -> String {
        let counted = KINDS.into_iter().zip(self.counts).filter(|(_, count)| *count > 0);
        let counted: Vec<_> = counted.map(|(kind, count)| format!("{count} {}", verb_of(kind))).collect();
        if counted.is_empty() {
            return String::new();
        }
        let rows = table(self.named.iter().map(|(entry, beneath)| {
            let more = if *beneath > 0 { format!(" and {beneath} in it") } else { String::new() };
            [format!("  {}", verb_of(entry.change)), name_of(entry) + &more]
        }));
        let told: usize = self.named.iter().map(|(_, beneath)| 1 + beneath).sum();
        let rest = match self.counts.iter().sum::<usize>() - told {
            0 => String::new(),
            rest => format!("  and {rest} more\n"),
        };
        format!("isoexec: {} ({fate})\n{rows}{rest}", counted.join(", "))
    }
}
