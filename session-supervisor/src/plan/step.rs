//! The mounts of a step of a build.

use std::path::Path;

use isoexec_protocol::{Kind, Result, StepMount};

use super::private::Private;
use super::sources::Found;
use super::{Access, BindPlan, BindSource, Role, SkeletonEntry, is_kernels, is_root};
use crate::tree::{self, Root};

/// Adds `mounts` to what a session on `image` has. A mount point that the image lacks goes in the root's skeleton, so
/// that it is no change.
pub fn add_mounts(
    private: &mut Private,
    (container, image): (&Root, &Root),
    mounts: &[StepMount],
) -> Result<()> {
    for StepMount { dest, source, is_writable } in mounts {
        let found = Found::follow(image, "target", dest)?;
        let place = &found.real;
        let is_in_dev =
            place.starts_with("/dev") && place != Path::new("/dev") && !place.starts_with("/dev/shell");
        if is_root(place) || is_kernels(place) && !is_in_dev {
            return Err(Kind::Invalid.because(format!("nothing can be mounted on {dest:?}")));
        }
        let source =
            source.as_deref().map(|source| Found::look_up(container, "source", source)).transpose()?;
        let path = tree::relative(place).into();
        let point = match source.as_ref().is_none_or(Found::is_dir) {
            true => SkeletonEntry::Directory { path, mode: 0o755, owner: (0, 0), is_opaque: false },
            false => SkeletonEntry::File { path, text: String::new() },
        };
        if !found.exists()
            && !is_in_dev
            && let Some(Role::Root { skeleton, .. }) = private.volumes.first_mut().map(|root| &mut root.role)
        {
            skeleton.push(point);
        }
        private.binds.push(BindPlan {
            dest: found.real.into(),
            source: source.map_or(BindSource::Empty, |source| BindSource::Stored(source.real.into())),
            access: if *is_writable { Access::Writable } else { Access::ReadOnly },
        });
    }
    Ok(())
}
