//! Pulling: finding a source and the manifest for this machine. The store then asks for the blobs that it lacks.

use isoexec_protocol::{Failure, Kind, Result};
use ureq::http::Method;

use super::reply::Reply;
use super::repository::{Access, Repository};
use super::retry::{Fault, retry};
use super::{Credentials, Settings};
use crate::oci::{self, Index};
use crate::{Blobs, Digest, Held, Name, Version};

const ACCEPTED_TYPES: [&str; 4] = [
    oci::MANIFEST_TYPE,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
];

/// Gives `add` the manifest and the blobs of each source in turn, until that works.
pub fn pull(
    name: &Name,
    (settings, credentials): (&Settings, Option<&Credentials>),
    add: impl Fn(&[u8], &dyn Blobs) -> Result<Held>,
) -> Result<Held> {
    let pull_from = |repository: Repository| {
        let added =
            find_manifest(&repository, name.version()).and_then(|manifest| add(&manifest, &repository));
        // What is invalid here came from the registry, and not from our caller.
        added.map_err(|failure| match failure.kind {
            Kind::Invalid => {
                Kind::Registry.because(format!("{} sent no usable image: {failure}", repository.host()))
            }
            _ => failure,
        })
    };
    // A mirror is asked for a repository without its host, so it can stand for one registry only. Were it asked for
    // others, whoever owns `team/app` on Docker Hub could supply `registry.example/team/app`.
    let mirrors = if name.is_on_docker_hub() { settings.mirror_urls()? } else { Vec::new() };
    let mut passed_over = String::new();
    for mirror in mirrors {
        match Repository::mirrored(name, mirror.clone(), settings).and_then(pull_from) {
            Err(failure) if matches!(failure.kind, Kind::Registry | Kind::NoImage | Kind::Denied) => {
                passed_over += &format!("; nor from the mirror {mirror}: {failure}");
            }
            outcome => return outcome,
        }
    }
    let outcome = Repository::open(name, Access::Pull, (settings, credentials)).and_then(pull_from);
    outcome.map_err(|failure| Failure { message: format!("{failure}{passed_over}"), ..failure })
}

/// The manifest of `version` for this machine.
fn find_manifest(repository: &Repository, version: &Version) -> Result<Vec<u8>> {
    let first = read_verified(repository, version)?;
    oci::find_manifest(first, |entry| read_verified(repository, &Version::Digest(entry.digest.clone())))
}

/// A manifest or an index.
fn read_verified(repository: &Repository, version: &Version) -> Result<Vec<u8>> {
    let (reply, document) = retry(|| fetch(repository, version))?;
    // This comes first because the digest of a signed manifest of schema 1 is not that of its bytes.
    if oci::parse::<Index>("its manifest", &document)?.schema_version == Some(1) {
        return Err(
            reply.failure("has it only in Docker's retired schema 1; push it again with a current tool")
        );
    }
    let expected = match version {
        Version::Digest(digest) => Some(digest.clone()),
        Version::Tag(_) => reply.stated_digest(),
    };
    let actual = Digest::of(&document);
    match expected.filter(|expected| *expected != actual) {
        Some(expected) => {
            Err(reply.failure(&format!("sent a manifest whose digest is {actual}, not {expected}")))
        }
        None => Ok(document),
    }
}

fn fetch(repository: &Repository, version: &Version) -> Result<(Reply, Vec<u8>), Fault> {
    let request =
        repository.manifest_request(Method::GET, version).header("accept", ACCEPTED_TYPES.join(", "));
    let mut reply = repository.send(&request)?;
    if reply.status() == 404 {
        return Err(repository.refusal_as(Kind::NoImage, reply));
    } else if !reply.is_success() {
        return Err(repository.refusal(reply));
    }
    let document = reply.document("a manifest", oci::MAX_DOCUMENT_BYTES)?;
    Ok((reply, document))
}
