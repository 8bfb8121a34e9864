//! What only a session with a namespace has, and the one way to hold its processes still.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;

use isoexec_protocol::{Kind, Result, Time};

use super::Alone;
use crate::init::messages::Call;
use crate::log::OrLog;
use crate::network::Network;
use crate::rights::Rights;
use crate::run::{Main, Runner};
use crate::sandbox::Sandbox;
use crate::user::User;
use crate::view::Shown;

pub struct Live {
    pub runner: Runner,
    pub network: Network,
    pub shown: RefCell<Shown>,
    /// When the view last changed, on the clock that stamps files.
    pub shown_at: Cell<Time>,
}

/// Proof that the session is had alone, and that none of its processes can write.
pub struct Still<'a> {
    pub live: &'a Live,
    pub main: &'a mut Main,
    /// Whether anything but the idle shell's directory could keep a volume's mount in use.
    pub has_other_users: bool,
}

impl Live {
    pub fn sandbox(&self) -> &Sandbox {
        &self.runner.launcher.sandbox
    }

    /// The user that a run or a file call names, as the session's root knows it now, and the rights to act as that.
    pub fn act_as(&self, text: &str) -> Result<(User, Rights)> {
        let plan = &self.runner.launcher.plan;
        let own = &plan.rights;
        let user = User::find(self.sandbox().root(), text)?;
        let is_own = user.uid == own.uid && (user.gid == own.gid || !text.contains(':'));
        // Mapped ids all stand for the same real one, so another user would have the session's own rights.
        match !own.mapped && (plan.shape.image().is_some() || own.uid == 0) {
            true => Ok((user.clone(), own.for_user(&user))),
            false if is_own => Ok((user, own.clone())),
            false => Err(Kind::Denied.because(format!(
                "user: this session of uid {} cannot act as {text:?}; that takes uid 0 or an image, and uid_mode setpriv",
                own.uid
            ))),
        }
    }

    pub fn mount_points(&self) -> Vec<PathBuf> {
        self.shown.borrow().layout.dests().cloned().collect()
    }

    /// Those beneath which an overlay around them can have no changes.
    pub fn covering_points(&self) -> Vec<PathBuf> {
        self.shown.borrow().layout.covering_dests().cloned().collect()
    }

    /// Does `work` with every process but the idle shell stopped.
    pub async fn hold_still<T>(
        &self,
        alone: &mut Alone<'_>,
        work: impl AsyncFnOnce(&mut Still<'_>) -> Result<T>,
    ) -> Result<T> {
        let main = alone.guarded();
        let mut still = Still { live: self, has_other_users: self.runner.has_other_users(main)?, main };
        if !still.has_other_users {
            return work(&mut still).await;
        }
        let result = match self.freeze(still.main.shell_pid()).await {
            Ok(()) => work(&mut still).await,
            Err(failure) => Err(failure),
        };
        self.thaw().await;
        result
    }

    pub(super) async fn freeze(&self, except: Option<u32>) -> Result<()> {
        self.sandbox().call_unless_lost(Call::Freeze { except }).await
    }

    pub(super) async fn thaw(&self) {
        self.sandbox().call_unless_lost(Call::Thaw).await.or_log("let the session's processes go on");
    }
}
