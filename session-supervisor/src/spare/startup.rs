//! Whether a fork's shell can wait for its first run.
//!
//! A spare's shell has started on the pristine root, while a late one starts among the fork's own files. No result may
//! depend on which of them a fork gets, so a shell is late only if all that it loads is the same in both.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::layers::Layer;
use crate::plan::{ShellPlan, VolumeId, is_root};
use crate::storage::Manifest;
use crate::tree::{self, Root};

/// Where programs, libraries and locales lie.
const SYSTEM_DIRECTORIES: [&str; 6] = ["/bin", "/lib", "/lib32", "/lib64", "/sbin", "/usr"];
/// The dynamic linker's files here have names that start with `ld`.
const SETTINGS: &str = "/etc";

/// Errs toward `false`, which costs only a shell that may not be needed.
pub fn can_wait(shell: &ShellPlan, inherited: &Manifest, pristine: &Root) -> bool {
    let Some(program) = shell.program.as_deref() else { return true };
    let names_more_to_load = |name: &OsStr| name == "BASH_ENV" || name.as_bytes().starts_with(b"LD_");
    if shell.environment.keys().any(|name| names_more_to_load(name)) {
        return false;
    }
    // A shell from elsewhere, such as `/nix` or `/opt`, has its libraries there too.
    let spellings = [Some(program.to_path_buf()), pristine.real(program)];
    let homes = spellings.iter().flatten().map(|program| program.iter().take(2).collect());
    let directories: Vec<PathBuf> = SYSTEM_DIRECTORIES.iter().map(PathBuf::from).chain(homes).collect();
    let is_loaded_from = |place: &Path| match place.strip_prefix(SETTINGS).map(Path::as_os_str) {
        Ok(name) => name.is_empty() || name.as_bytes().starts_with(b"ld"),
        Err(_) => directories.iter().any(|directory| place.starts_with(directory)),
    };

    let plan = &inherited.plan;
    let volumes = plan.volumes.iter().map(|volume| &volume.dest).filter(|dest| !is_root(dest));
    let mut mounts = volumes.chain(plan.binds.iter().map(|bind| &bind.dest)).chain(&plan.hidden);
    !mounts.any(|dest| is_loaded_from(dest))
        && inherited.layers(VolumeId::Root).iter().all(|layer| {
            places_written(layer).is_ok_and(|places| !places.iter().any(|place| is_loaded_from(place)))
        })
}

/// The entries at the top of a root's `layer`, with those of [`SETTINGS`] in place of that.
fn places_written(layer: &Layer) -> io::Result<Vec<PathBuf>> {
    let upper = layer.upper()?;
    let inside = |place: &str| -> io::Result<Vec<PathBuf>> {
        let entries = tree::entries(tree::open_dir(&upper, tree::relative(place.as_ref()))?)?;
        Ok(entries.iter().map(|(name, _)| Path::new(place).join(name)).collect())
    };
    let mut places = inside("/")?;
    if let Some(index) = places.iter().position(|place| place == Path::new(SETTINGS)) {
        places.splice(index..=index, inside(SETTINGS)?);
    }
    Ok(places)
}
