//! What a worker is told and what it answers, in the protocol's frames on its standard input.
//!
//! It gets one [`Job`], and for an import or a build then the archive as data, which an empty frame ends. It sends
//! [`Report::Progress`], for an export the archive as data, and last [`Report::Done`]. It holds an image that it has
//! added until the connection closes. Both ends are one executable, so these messages are free to change.

use isoexec_images::registry::Credentials;
use isoexec_images::{Digest, Name, Progress, Pruned, build};
use isoexec_protocol::Result;
use serde::{Deserialize, Serialize};

use super::{Setup, builds};

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub setup: Setup,
    pub task: Task,
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    Pull(Name, Option<Credentials>),
    Push(Named, Option<Credentials>),
    Import(Option<Name>),
    Export(Named),
    Tag(Named),
    Remove(Name),
    Prune,
    Collect,
    Build(build::Request),
}

impl Task {
    /// What `ps` shows of it.
    pub fn title(&self) -> (&'static str, Option<&Name>) {
        match self {
            Self::Pull(name, _) => ("pull", Some(name)),
            Self::Push(image, _) => ("push", Some(&image.name)),
            Self::Import(name) => ("import", name.as_ref()),
            Self::Export(image) => ("export", Some(&image.name)),
            Self::Tag(image) => ("tag", Some(&image.name)),
            Self::Remove(name) => ("rm", Some(name)),
            Self::Prune => ("prune", None),
            Self::Collect => ("collect", None),
            Self::Build(request) => ("build", request.name.as_ref()),
        }
    }
}

/// An image, by one of its names.
#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = NamedImage)]
pub struct Named {
    /// In its shortest spelling, with its tag.
    #[schema(value_type = String)]
    pub name: Name,
    /// That of its manifest.
    #[schema(value_type = String)]
    pub digest: Digest,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Progress(Progress),
    Build(builds::Message),
    Done(Result<Outcome>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The image that a pull, an import or a build added to the store, or a push to a registry.
    pub added: Option<Named>,
    /// What was removed, or evicted for that image.
    pub pruned: Pruned,
}
