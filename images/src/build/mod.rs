//! Building an image from a Dockerfile.
//!
//! The [text](dockerfile) becomes a [plan](plan) of steps. Each step makes an image from the one before, which the store
//! keeps under the step's [key](key). Those images have only files; the last of all gets the configuration and the name.
//! Whatever needs a registry or a namespace is asked of a [`Host`].

mod copy;
mod destination;
mod dockerfile;
mod execute;
mod files;
mod ignore;
mod key;
mod mounts;
mod pattern;
mod plan;

use std::collections::BTreeMap;
use std::io::Read;

use isoexec_protocol::{Failure, Result, StepMount};
use serde::{Deserialize, Serialize};

use self::files::Context;
pub use self::files::LocalContext;
use crate::{Digest, Held, Limits, Name, Store};

/// What to build.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Request {
    /// With `None`, the image is called `built`, with its digest.
    pub name: Option<Name>,
    /// Its path in the context.
    pub dockerfile: Option<String>,
    /// The stage to build, if not the last.
    pub target: Option<String>,
    /// The values of ARGs.
    pub arguments: BTreeMap<String, String>,
    /// Whether every step is to run, and replace what is cached for it.
    pub no_cache: bool,
}

/// What a RUN starts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Process {
    pub argv: Vec<String>,
    pub variables: BTreeMap<String, String>,
    /// As USER spells it. Empty is root.
    pub user: String,
    pub directory: String,
    pub has_network: bool,
}

/// A RUN that is ready for a session.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Execution {
    pub image: Digest,
    pub process: Process,
    pub mounts: Vec<StepMount>,
    /// The instruction, for the image's history.
    pub text: String,
}

/// A step that the build has come to.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Notice {
    pub line: usize,
    /// The start of its instruction.
    pub text: String,
    pub status: Status,
}

/// How a step is served.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// From the cache.
    Cached,
    /// Another build is at it. One of the other two follows.
    Waiting,
    /// By this build.
    Running,
}

/// What a build cannot do for itself. An image whose digest is returned must stay in the store until the next call.
pub trait Host {
    /// Brings an image that the store lacks.
    fn pull(&mut self, name: &Name) -> Result<Digest>;

    /// Runs a step in a session, and makes an image of the root that it leaves. `go_on` is to be asked meanwhile.
    fn run(&mut self, execution: Execution, go_on: &dyn Fn() -> Result<()>) -> Result<Digest>;

    /// Tells whoever asked for the build.
    fn notify(&mut self, notice: Notice) -> Result<()>;
}

/// Why a build failed.
#[derive(Debug)]
pub struct Error {
    /// That of the instruction to blame, if there is one.
    pub line: Option<usize>,
    /// Its message does not name the line.
    pub failure: Failure,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self { line: None, failure }
    }
}

trait AtLine<T> {
    /// Blames `line`, unless a line in a stage that it needs is to blame.
    fn at(self, line: usize) -> Result<T, Error>;
}

impl<T, E: Into<Error>> AtLine<T> for Result<T, E> {
    fn at(self, line: usize) -> Result<T, Error> {
        self.map_err(Into::into).map_err(|error| Error { line: error.line.or(Some(line)), ..error })
    }
}

/// A build that has its context and its Dockerfile.
pub struct Build {
    store: Store,
    limits: Limits,
    request: Request,
    context: Context,
    dockerfile: Vec<u8>,
}

impl Build {
    /// Reads all of `context`, which is a tar.
    pub fn receive(
        store: Store,
        limits: Limits,
        request: Request,
        context: impl Read + Send,
    ) -> Result<Self> {
        let mut context = Context::read(&store, context, limits)?;
        let dockerfile = context.take_dockerfile(request.dockerfile.as_deref())?;
        Ok(Self { store, limits, request, context, dockerfile })
    }

    /// Returns the image, which is on the disk by then, and its name.
    pub fn run(&self, host: &mut dyn Host) -> Result<(Name, Held), Error> {
        execute::build(self, host)
    }
}
