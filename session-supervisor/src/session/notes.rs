//! Having each workspace's witness look at the latest writes.

use std::collections::HashMap;
use std::path::PathBuf;

use isoexec_protocol::{Context, Result};
use tokio::sync::OwnedMutexGuard;

use super::{Live, Session};
use crate::artifacts::{Overlay, Witness};
use crate::log::OrLog;
use crate::plan::{VolumeId, VolumePlan};
use crate::threads::on_thread;

pub type Witnesses = HashMap<VolumeId, Witness>;

impl Session {
    /// A workspace as it is now. It stays the session's only while a guard is held.
    pub fn overlay(&self, id: VolumeId) -> Result<Overlay> {
        let (volume, store) = self.peek(|storage| (storage.volume(id).clone(), storage.store.clone()));
        let spec = &self.plan.spec;
        let spellings = [Some(&volume.plan.dest.0), self.plan.spelt(id)];
        let inside = |dest: &PathBuf| {
            spellings.iter().flatten().find_map(|top| Some(dest.strip_prefix(top).ok()?.into()))
        };
        let dests =
            spec.binds.iter().map(|bind| &bind.dest).chain(spec.workspaces.iter().map(|other| &other.path));
        let hidden = spec.hide.iter().chain(self.plan.hidden.iter().map(|path| &path.0));
        // A workspace that a snapshot has saved is a part of the root, also inside a private directory.
        let saved = volume.plan.saved_workspaces();
        let covers =
            |other: &&VolumePlan| other.has_changes() || !saved.iter().any(|it| it.starts_with(&*other.dest));
        let volumes = self.plan.volumes.iter().filter(covers).map(|other| &other.dest.0);
        // On an image a path may lead elsewhere than it does in the container.
        let planned = self.plan.binds.iter().map(|bind| &bind.dest.0).chain(volumes);
        let mount_points =
            dests.chain(&spec.extra_writable).chain(hidden).chain(planned).filter_map(inside).collect();
        Overlay::new(volume, store, self.plan.spelt(id).cloned(), mount_points)
    }

    /// The same for reading its base too, which must not show what the session never could see.
    pub fn masked_overlay(&self, id: VolumeId) -> Result<Overlay> {
        let mount_points = self.live.as_ref().map(Live::covering_points).unwrap_or_default();
        Ok(self
            .overlay(id)?
            .covered_at(&mount_points, self.host.state.iter().chain(&self.host.private_files)))
    }

    pub async fn witnesses(&self) -> OwnedMutexGuard<Witnesses> {
        self.witnesses.clone().lock_owned().await
    }

    /// Notes what lay beneath the latest writes. A path that has no note is only the more likely to count as a conflict.
    pub async fn take_notes(&self) {
        for workspace in self.plan.volumes.iter().filter(|volume| volume.is_workspace()) {
            let noted = self.note(workspace.id).await;
            // A full disk is the session's to hear of, and the notes are kept until there is room.
            if noted.as_ref().is_err_and(|failure| failure.kind != isoexec_protocol::Kind::Unavailable) {
                noted.or_log(format_args!("note the writes to {:?}", workspace.dest));
            }
        }
    }

    async fn note(&self, id: VolumeId) -> Result<()> {
        let mut witnesses = self.witnesses().await;
        let witness = witnesses.entry(id).or_default();
        let has_news = self.peek(|storage| witness.has_news(storage.volume(id), &storage.store));
        if has_news.cannot("read the upper")? {
            let overlay = self.overlay(id)?;
            on_thread(move || witnesses.entry(id).or_default().record(&overlay).cannot("keep the notes"))
                .await?;
        }
        Ok(())
    }
}
