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

/// A task as benchmarks ship them, on the Debian that `make target/debian` gathers.
pub struct DebianTask;

impl DebianTask {
    const DOCKERFILE: &str = r"FROM base
        ARG DEBIAN_FRONTEND=noninteractive
        ENV LANG=C.UTF-8
        RUN apt-get update && apt-get install -y --no-install-recommends python3-pytest sudo curl \
            && rm -rf /var/lib/apt/lists/*
        RUN useradd --create-home dev
        WORKDIR /app
        COPY --chown=dev:dev . .
        RUN chown dev: /app
        USER dev
        RUN python3 -m compileall -q toolz";

    /// It holds its own package repository, so that a build needs no network.
    pub fn base() -> Image {
        let gathered = host::checkout().join("target/debian");
        let repository = format!(
            "cp -r {:?} packages; mkdir -p etc/apt/sources.list.d etc/dpkg/dpkg.cfg.d
            touch etc/apt/sources.list.d/.wh..wh..opq; echo 'deb [trusted=yes] copy:/packages ./' > etc/apt/sources.list
            echo force-unsafe-io > etc/dpkg/dpkg.cfg.d/speed",
            gathered.join("packages")
        );
        Image::default().tar(fs::read(gathered.join("root.tar")).unwrap()).layer(&repository)
    }

    /// The Dockerfile, beside the source of a Python library.
    pub fn context() -> Vec<u8> {
        let source = host::checkout().join("target/debian/project.tar.gz");
        context(Self::DOCKERFILE, &format!("tar -xf {source:?} --strip-components=1"))
    }
}

/// buildah with storage of its own. It never pulls.
pub struct Buildah {
    home: TempDir,
    driver: &'static str,
}

impl Buildah {
    /// Its storage lies in `parent`, and has `base` under that name. The `driver` `overlay` is the faster, and only
    /// with `vfs` can an image be [opened](Self::open).
    #[track_caller]
    pub fn with_base(parent: &Path, driver: &'static str, base: &Image) -> Self {
        let buildah = Self { home: tempfile::tempdir_in(parent).unwrap(), driver };
        let archive = buildah.home.path().join("base.tar");
        fs::write(&archive, base.archive()).unwrap();
        let id = buildah.run(["pull", "--quiet", &format!("oci-archive:{}", archive.display())]);
        buildah.run(["tag", id.trim(), "base"]);
        buildah
    }

    /// In a mount namespace of its own, so that it can leave no mount behind.
    #[track_caller]
    fn run<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> String {
        let home = self.home.path();
        let mut command = Command::new("unshare");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("TMPDIR", home);
        command.args(["--mount", "buildah", "--storage-driver", self.driver]);
        command.arg("--root").arg(home.join("root")).arg("--runroot").arg(home.join("run"));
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
