//! The settings of the store of images, and of registries.

use std::ffi::OsString;
use std::path::{Path, PathBuf, absolute};

use clap::Args;
use isoexec_images::{Limits, registry};

use super::file::File;
use super::non_empty;
use super::values::Size;

const DEFAULT_LAYER_BYTES: u64 = 32 << 30;

// They are global so that they may follow a subcommand of `image`.
#[derive(Debug, Args)]
pub struct ImageFlags {
    /// Evict unused pulled images and build cache to keep the store under this; 0 is no limit [default: 0]
    #[arg(long, global = true, env = "ISOEXEC_IMAGE_STORE_MAX_BYTES", value_name = "SIZE")]
    image_store_max_bytes: Option<Size>,
    /// The most that one layer may hold, unpacked; 0 is no limit [default: 32GiB]
    #[arg(long, global = true, env = "ISOEXEC_IMAGE_LAYER_MAX_BYTES", value_name = "SIZE")]
    image_layer_max_bytes: Option<Size>,
    /// Allow plain HTTP to this registry
    #[arg(
        long,
        global = true,
        env = "ISOEXEC_INSECURE_REGISTRY",
        value_delimiter = ',',
        value_name = "HOST"
    )]
    insecure_registry: Vec<String>,
    /// Try this before Docker Hub
    #[arg(long, global = true, env = "ISOEXEC_REGISTRY_MIRROR", value_delimiter = ',', value_name = "URL")]
    registry_mirror: Vec<String>,
    /// Trust the authorities in this PEM file, beside the system's
    #[arg(long, global = true, env = "ISOEXEC_REGISTRY_CA", value_delimiter = ',', value_name = "FILE")]
    registry_ca: Vec<String>,
}

impl ImageFlags {
    pub fn over(self, file: &File) -> (Limits, registry::Settings) {
        let size = |flag: Option<Size>, in_file, default| flag.or(in_file).map_or(default, |size| size.0);
        let limits = Limits {
            store_bytes: size(self.image_store_max_bytes, file.image_store_max_bytes, 0),
            layer_bytes: size(self.image_layer_max_bytes, file.image_layer_max_bytes, DEFAULT_LAYER_BYTES),
        };
        let named =
            non_empty(&std::env::var_os("DOCKER_CONFIG")).map(|directory| directory.join("config.json"));
        let in_home = || {
            non_empty(&std::env::home_dir().map(OsString::from)).map(|home| home.join(".docker/config.json"))
        };
        let registries = registry::Settings {
            insecure: list(self.insecure_registry, &file.insecure_registries),
            mirrors: list(self.registry_mirror, &file.registry_mirrors),
            authorities: list(self.registry_ca, &file.registry_cas).into_iter().map(from_root).collect(),
            docker_config: named.or_else(|| file.docker_config.clone()).or_else(in_home).map(from_root),
        };
        (limits, registries)
    }
}

/// An empty variable, as manifests often leave one, counts as unset.
fn list<T: From<String> + Clone>(flags: Vec<String>, in_file: &[T]) -> Vec<T> {
    let given = flags.iter().map(|flag| flag.trim()).filter(|flag| !flag.is_empty());
    let given: Vec<T> = given.map(|flag| flag.to_owned().into()).collect();
    if given.is_empty() { in_file.to_vec() } else { given }
}

/// The command line reads a gateway's paths from another directory.
fn from_root(path: PathBuf) -> PathBuf {
    absolute(&path).unwrap_or(path)
}

/// Whether sessions need a mask on Docker's `config.json`. Each mask costs every session time.
pub fn must_hide(docker_config: &Path, shown_secrets: &[PathBuf]) -> bool {
    let Ok(real) = docker_config.canonicalize() else { return false };
    let is_shown = |shown: &PathBuf| shown.canonicalize().is_ok_and(|shown| real.starts_with(shown));
    !shown_secrets.iter().any(is_shown)
}
