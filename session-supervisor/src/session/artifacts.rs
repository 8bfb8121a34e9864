//! A session's requests about its changes.

use std::path::{Path, PathBuf};

use isoexec_protocol::{
    ArtifactRequest, BytePath, Channel, Commit, Context, Kind, Ledger, Reason, Reply, Result,
};

use super::{Live, PATIENCE, Session};
use crate::artifacts::{Committing, Overlay, Written, apply, diff};
use crate::client::Client;
use crate::run::{Main, Runner};

impl Session {
    pub async fn serve_artifact(
        &self,
        path: Option<BytePath>,
        request: ArtifactRequest,
        client: &mut Client,
    ) -> Result<Reply> {
        let index = self.pick(path.as_deref())?;
        match request {
            ArtifactRequest::Changes => {
                self.share(client, || {
                    Ok(self.overlay(index))
                        .map(|overlay| move |client: &mut Channel| overlay.send_changes(client))
                })
                .await
            }
            ArtifactRequest::Diff => {
                let limit = self.host.diff_max_bytes;
                self.share(client, || {
                    Ok(self.overlay(index))
                        .map(|overlay| move |client: &mut Channel| diff::send(&overlay, limit, client))
                })
                .await
            }
            ArtifactRequest::Apply => self.apply(index, client).await,
            ArtifactRequest::Commit(request) => self.commit(index, request, client).await,
        }
    }

    /// The overlay workspace at `path`, or the first.
    fn pick(&self, path: Option<&Path>) -> Result<usize> {
        let volumes = self.volumes.borrow();
        let is_at = |index: &usize| {
            path.is_none_or(|path| {
                path == volumes[*index].dest
                    || path == self.spec.workspaces[self.workspaces[*index].index].path
            })
        };
        (0..self.workspaces.len()).find(is_at).ok_or_else(|| match path {
            Some(path) => {
                Kind::Invalid.because(format!("workspace: the session keeps no overlay at {path:?}"))
            }
            None => {
                Kind::Invalid.because("the session has no workspace of mode overlay, so it keeps no changes")
            }
        })
    }

    fn overlay(&self, index: usize) -> Overlay {
        let (workspace, volume) = (&self.workspaces[index], self.volumes.borrow()[index].clone());
        let (spec, spelt) = (&self.spec, &self.spec.workspaces[workspace.index].path);
        let dests =
            spec.binds.iter().map(|bind| &bind.dest).chain(spec.workspaces.iter().map(|other| &other.path));
        let inside =
            |dest: &PathBuf| Some(dest.strip_prefix(&volume.dest).or(dest.strip_prefix(spelt)).ok()?.into());
        let mount_points = dests.filter_map(inside).collect();
        Overlay {
            ledger: (*volume.ledger).clone(),
            mount_points,
            volume,
            owners: workspace.owners,
            stamps: self.host.commits_dir(),
        }
    }

    async fn apply(&self, index: usize, client: &mut Client) -> Result<Reply> {
        self.live()?;
        let room = self.room(index).await?;
        // Its last user must be this thread, because the other will lack the rights to clear it away.
        let spool =
            self.stage.new_layer(self.stage.roomiest_pool()).cannot("make a place for the archive")?;
        let prepare = || {
            let (overlay, files) = (self.overlay(index), self.files()?);
            let spool = spool.clone();
            Ok(move |client: &mut Channel| apply::receive(&overlay, &files, &spool, room, client))
        };
        self.share(client, prepare).await
    }

    async fn commit(&self, index: usize, request: Commit, client: &mut Client) -> Result<Reply> {
        let _busy = self.activity.hold();
        let _alone = self.alone(client).await?;
        let Ok(live) = self.live() else { return self.commit_alone(index, request, None, client).await };
        let mut main = live.runner.main.lock().await;
        let shell = Runner::shell_pid(&main);
        live.frozen(shell, self.commit_alone(index, request, Some((live, &mut main)), client)).await
    }

    /// Commits while nothing else can write.
    async fn commit_alone(
        &self,
        index: usize,
        request: Commit,
        live: Option<(&Live, &mut Main)>,
        client: &mut Client,
    ) -> Result<Reply> {
        let (overlay, stage) = (self.overlay(index), self.stage.clone());
        let room = if live.is_some() { self.room(index).await? } else { u64::MAX };
        let writer =
            self.recorder.as_ref().map(|recorder| recorder.ledger_writer(self.workspaces[index].index));
        let work = client.on_thread(move |client| {
            let save = |ledger: &Ledger| writer.as_ref().map_or(Ok(()), |write| write(ledger));
            let mut committing = Committing {
                overlay,
                request: &request,
                stage: &stage,
                client,
                room,
                save: &save,
                written: Written::default(),
            };
            let result = committing.run(PATIENCE);
            Ok((result, committing.overlay, committing.written))
        });
        let (result, Overlay { volume, ledger, .. }, Written { rebuilt, touched, successor }) = work.await?;
        // What the commit did is on record before the reset, which may yet fail.
        self.volumes.borrow_mut()[index] = volume.with_ledger(ledger);
        let mut volumes = self.volumes.borrow().clone();
        if touched || successor.is_some() {
            self.checkpoints
                .borrow_mut()
                .outdate(index, &successor.as_ref().unwrap_or(&volumes[index]).ledger);
            self.note(format!("committed to {:?}", volumes[index].dest));
        }
        let is_reset = successor.map(|successor| volumes[index] = successor).is_some();
        match live {
            Some((live, main)) if is_reset => {
                let change = self.prepare_switch(live, &volumes)?;
                self.kill_all(live, Reason::Interrupted).await?;
                let _old = self.switch(live, change, volumes).await?;
                live.runner.restart(main, live.runner.state()).await?;
            }
            live => {
                self.record(&volumes)?;
                self.volumes.replace(volumes);
                if let Some((live, main)) = live.filter(|_| rebuilt) {
                    live.runner.reenter(main).await?;
                }
            }
        }
        result.map(Reply::Committed)
    }
}
