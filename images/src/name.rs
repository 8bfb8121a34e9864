//! Names of images, by Docker's rules.

use std::fmt;
use std::str::FromStr;

use isoexec_protocol::{Failure, Kind};
use serde::{Deserialize, Serialize};

use crate::Digest;

/// The registry of a name that has none.
const DOCKER_HUB: &str = "docker.io";
/// Where Docker Hub keeps a repository whose name has no slash.
const OFFICIAL: &str = "library/";
const MAX_REPOSITORY_BYTES: usize = 255;
const MAX_TAG_BYTES: usize = 128;

/// A name with its defaults filled in, so that two spellings of it are equal. It is shown in its shortest one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Name {
    registry: String,
    repository: String,
    version: Version,
}

/// Which image of a repository.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Version {
    /// Whichever has this tag now.
    Tag(String),
    /// The one whose manifest or index has this digest.
    Digest(Digest),
}

impl Name {
    /// A host and perhaps a port, such as `docker.io`.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    /// Such as `library/python`.
    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// A digest wins over a tag.
    pub fn version(&self) -> &Version {
        &self.version
    }

    /// Whether its registry is Docker Hub.
    pub fn is_on_docker_hub(&self) -> bool {
        self.registry == DOCKER_HUB
    }
}

/// Whether the first part of a name is a registry, and not a part of its repository.
fn names_a_host(first: &str) -> bool {
    first == "localhost" || first.contains(['.', ':']) || first.contains(char::is_uppercase)
}

fn is_host(text: &str) -> bool {
    let host = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) if port.parse::<u16>().is_ok() && !port.starts_with('+') => host,
        Some(_) => return false,
        None => text,
    };
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    }
}

/// Lower-case letters and digits, joined by `.`, `_`, `__` or dashes.
fn is_component(text: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    let is_joint = |joint: &str| matches!(joint, "." | "_" | "__") || joint.bytes().all(|byte| byte == b'-');
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.split(is_plain).all(is_joint)
}

fn is_tag(text: &str) -> bool {
    (1..=MAX_TAG_BYTES).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

impl FromStr for Name {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        let refuse = |why: &str| {
            let start: String = text.chars().take(MAX_REPOSITORY_BYTES).collect();
            Kind::Invalid.because(format!("{start:?} is not the name of an image: {why}"))
        };
        let (rest, digest) = text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest)));
        let (path, tag) =
            rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((rest, "latest"));
        let (registry, repository) =
            path.split_once('/').filter(|(first, _)| names_a_host(first)).unwrap_or((DOCKER_HUB, path));
        if text.is_empty() {
            return Err(refuse("it is empty"));
        } else if text.contains("://") {
            return Err(refuse("leave out the scheme"));
        } else if path.len() > MAX_REPOSITORY_BYTES {
            return Err(refuse("it is too long"));
        } else if !is_host(registry) {
            return Err(refuse("its registry is not a host"));
        } else if !repository.split('/').all(is_component) {
            return Err(refuse("its repository must be lower-case letters and digits, joined by . _ - or /"));
        } else if !is_tag(tag) {
            return Err(refuse(
                "its tag must be 1 to 128 letters, digits and _ . -, and not begin with . or -",
            ));
        }
        let version = match digest {
            Some(digest) => {
                Version::Digest(digest.parse().map_err(|failure: Failure| refuse(&failure.message))?)
            }
            None => Version::Tag(tag.into()),
        };
        let registry = match registry {
            "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB,
            other => other,
        };
        let namespace = if registry == DOCKER_HUB && !repository.contains('/') { OFFICIAL } else { "" };
        Ok(Self { registry: registry.into(), repository: format!("{namespace}{repository}"), version })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let official = self.repository.strip_prefix(OFFICIAL).filter(|rest| !rest.contains('/'));
        let is_ambiguous = self.repository.split_once('/').is_some_and(|(first, _)| names_a_host(first));
        match self.is_on_docker_hub() && !is_ambiguous {
            true => formatter.write_str(official.unwrap_or(&self.repository))?,
            false => write!(formatter, "{}/{}", self.registry, self.repository)?,
        }
        match &self.version {
            Version::Tag(tag) => write!(formatter, ":{tag}"),
            Version::Digest(digest) => write!(formatter, "@{digest}"),
        }
    }
}

impl TryFrom<String> for Name {
    type Error = Failure;

    fn try_from(text: String) -> Result<Self, Failure> {
        text.parse()
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gets_dockers_defaults_and_is_shown_without_them() {
        let digest = Digest::of("");
        for (text, registry, repository, shown) in [
            ("python", "docker.io", "library/python", "python:latest"),
            ("index.docker.io/library/python:3.12", "docker.io", "library/python", "python:3.12"),
            (
                "swebench/sweb.eval.x86_64.a__b-1",
                "docker.io",
                "swebench/sweb.eval.x86_64.a__b-1",
                "swebench/sweb.eval.x86_64.a__b-1:latest",
            ),
            ("docker.io/a.b/c:1", "docker.io", "a.b/c", "docker.io/a.b/c:1"),
            ("localhost:5000", "docker.io", "library/localhost", "localhost:5000"),
            ("localhost/a", "localhost", "a", "localhost/a:latest"),
            ("[::1]:5000/a/b:V_1", "[::1]:5000", "a/b", "[::1]:5000/a/b:V_1"),
            (&format!("ghcr.io/a:1@{digest}"), "ghcr.io", "a", &format!("ghcr.io/a@{digest}")),
        ] {
            let name: Name = text.parse().unwrap();
            assert_eq!(
                (name.registry(), name.repository(), &*name.to_string()),
                (registry, repository, shown)
            );
            assert_eq!(shown.parse(), Ok(name));
        }
    }

    #[test]
    fn what_docker_refuses_is_refused() {
        let long = "a".repeat(256);
        for text in [
            "",
            "A",
            "a/../b",
            "a//b",
            "a:",
            "a:-1",
            "a b",
            "a\n",
            "a___b",
            "a@sha256:0",
            "h:x/a",
            "http://h/a",
            &long,
        ] {
            assert_eq!(text.parse::<Name>().unwrap_err().kind, Kind::Invalid, "{text:?}");
        }
    }
}
