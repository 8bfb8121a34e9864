//! What the gateway needs to know and prepare before it starts a supervisor.

pub mod kernel;

use std::io;
use std::path::Path;

pub use crate::cgroup::claim as claim_cgroup;
use crate::record::Records;
pub use isoexec_bwrap::{VERSION as BWRAP_VERSION, extract as extract_bwrap};
pub use isoexec_seccomp::Filter;

/// Makes the directories that supervisors expect under the upper root, for root alone.
pub fn prepare_upper_root(upper_root: &Path) -> io::Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    let directories = [crate::tree::pins::pool(upper_root), Records::under(upper_root).directory().into()];
    directories
        .iter()
        .try_for_each(|directory| std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory))
}
