//! Contexts for builds, and buildah to compare builds with.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::{Image, host};

/// A tar of `dockerfile` and of what `script` leaves beside it.
#[track_caller]
pub fn context(dockerfile: &str, script: &str) -> Vec<u8> {
    let write = format!("cat > Dockerfile <<'THE END'\n{dockerfile}\nTHE END\n{script}");
    Image::default().layer(&write).layers.remove(0)
}

/// buildah with storage of its own. It never pulls.
pub struct Buildah(TempDir);

impl Buildah {
    /// Its storage lies in `parent`, and has `base` under that name.
    #[track_caller]
    pub fn with_base(parent: &Path, base: &Image) -> Self {
        let buildah = Self(tempfile::tempdir_in(parent).unwrap());
        let archive = buildah.0.path().join("base.tar");
        fs::write(&archive, base.archive()).unwrap();
        let id = buildah.run(["pull", "--quiet", &format!("oci-archive:{}", archive.display())]);
        buildah.run(["tag", id.trim(), "base"]);
        buildah
    }

    #[track_caller]
    fn run<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> String {
        let at = |name| self.0.path().join(name);
        let mut command = Command::new("buildah");
        command
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("TMPDIR", self.0.path());
        command.args(["--storage-driver", "vfs", "--root"]).arg(at("root")).arg("--runroot").arg(at("run"));
        host::output(command.args(arguments))
    }

    /// Builds the context in `directory`, as Docker's kind of image.
    #[track_caller]
    pub fn build(&self, directory: &Path, name: &str, flags: &[&str]) {
        let usual =
            "build --quiet --isolation chroot --pull-never --format docker --identity-label=false --tag";
        self.run(usual.split(' ').chain([name]).chain(flags.iter().copied()).chain(directory.to_str()));
    }

    /// Where the files of an image can be read, and its whole configuration.
    #[track_caller]
    pub fn open(&self, name: &str) -> (PathBuf, Value) {
        let container = self.run(["from", "--pull-never", name]);
        let mut facts: Value = serde_json::from_str(&self.run(["inspect", "--type", "image", name])).unwrap();
        (self.run(["mount", container.trim()]).trim().into(), facts["Docker"].take())
    }
}
