//! Saving a session as an image. Its supervisor does the work, since only that can reach all of its layers.

use isoexec_images::{Digest, Name};
use isoexec_protocol::{Result, SaveAs, Uuid, call};
use serde::Serialize;
use utoipa::ToSchema;

use super::{Images, check_has_tag};
use crate::service::Sessions;

/// An image that was made from a session.
#[derive(Serialize, ToSchema)]
pub struct Snapshot {
    /// In its shortest spelling, with its tag.
    #[schema(value_type = String)]
    pub name: Name,
    /// That of its manifest in this store.
    #[schema(value_type = String)]
    pub digest: Digest,
    /// What the image does not hold, though the session showed it.
    pub warnings: Vec<String>,
}

impl Images {
    /// Saves a checkpoint of `session`, or its present state, and takes `name` from any image that has it.
    pub async fn snapshot(
        &self,
        (sessions, session): (&Sessions, Uuid),
        checkpoint: Option<Uuid>,
        name: Name,
    ) -> Result<Snapshot> {
        check_has_tag(&name)?;
        let link = sessions.link_or_retained(session).await?;
        self.store()?;
        self.allow_evictions(None).await?;
        let limits = self.setup.limits;
        let request = SaveAs {
            name: name.to_string(),
            checkpoint,
            store_bytes: limits.store_bytes,
            layer_bytes: limits.layer_bytes,
        };
        let saved = link.ask(call::snapshot(request)).await;
        if saved.is_err() {
            // A supervisor that was killed has left a draft.
            self.collect_soon().await;
        }
        let saved = saved?;
        self.note_evictions(&saved.evicted);
        tracing::info!(%session, image = %name, digest = saved.digest, "session saved");
        Ok(Snapshot { name, digest: saved.digest.parse()?, warnings: saved.warnings })
    }
}
