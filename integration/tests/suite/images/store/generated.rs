//! Random images that umoci can unpack.
//!
//! The names are few, so that members often meet. A rough model of the tree only keeps a member from having a file for
//! its parent or a link from having no target. What the tree must be is for umoci to say.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use isoexec_integration::Image;
use tar::EntryType;

use super::layer::{self, Member};

/// `cap_dac_override` and `cap_fowner`, whose bits together are the byte of a line break.
const CAPABILITIES: &[u8] = b"\x01\0\0\x02\n\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

#[derive(Clone, PartialEq)]
enum Node {
    Directory,
    Symlink(PathBuf),
    Other,
}

struct Generator {
    rng: Rng,
    nodes: BTreeMap<PathBuf, Node>,
    /// What the present layer has made.
    own: BTreeSet<PathBuf>,
}

/// An image of `layers` layers with up to `members` members each. The last layer has a shell.
pub fn image(seed: u64, layers: usize, members: usize) -> Image {
    let mut generator = Generator { rng: Rng::with_seed(seed), nodes: BTreeMap::new(), own: BTreeSet::new() };
    let mut image = Image::default();
    while image.layers.len() < layers - 1 {
        generator.own.clear();
        image = match generator.rng.u8(..16) {
            0 => image.tar(layer::tar([])),
            // Its paths have no parents, so it can be unpacked over anything.
            1 | 2 => {
                image.tar(layer::tar([layer::file("again", "and again"), layer::hard_link("twice", "again")]))
            }
            _ => image.tar(layer::tar((0..members).filter_map(|_| generator.member()))),
        };
    }
    image.tar(layer::shell())
}

impl Generator {
    fn path(&mut self) -> PathBuf {
        let long = "long \u{e9}\n".repeat(30);
        let names = ["a", "a", "b", "b", "c", &long];
        (0..self.rng.usize(1..=4)).map(|_| self.rng.choice(names).unwrap()).collect()
    }

    /// The directory that `path` leads to, which need not exist yet.
    fn resolve(&self, from: &Path, path: &Path, links_left: usize) -> Option<PathBuf> {
        path.iter().try_fold(from.to_owned(), |place, name| {
            match (name.to_str()?, self.nodes.get(&place.join(name))) {
                ("/", _) => Some(PathBuf::new()),
                ("..", _) => place.parent().map(Path::to_owned),
                (_, Some(Node::Symlink(target))) => self.resolve(&place, target, links_left.checked_sub(1)?),
                (_, Some(Node::Other)) => None,
                _ => Some(place.join(name)),
            }
        })
    }

    fn place_of(&self, path: &Path) -> Option<PathBuf> {
        Some(self.resolve(Path::new(""), path.parent()?, 2)?.join(path.file_name()?))
    }

    fn member(&mut self) -> Option<Member> {
        let path = self.path();
        let place = self.place_of(&path)?;
        let name = format!("{}{}", self.rng.choice(["", "./", "/"])?, path.display());
        let (member, node) = match self.rng.u8(..40) {
            0..9 => (layer::directory(&name), Node::Directory),
            9 => return Some(self.with_attributes(layer::directory("./"))),
            10..20 => (layer::file(&name, "content ".repeat(self.rng.usize(..700))), Node::Other),
            20 => (layer::sparse(&name, 1 << 20, &[self.rng.u64(..1 << 18), 1 << 19]), Node::Other),
            21 => (Member::new(EntryType::Fifo, &name), Node::Other),
            22..26 => {
                let to_root =
                    if self.rng.bool() { "/".into() } else { "../".repeat(place.iter().count() - 1) };
                let target = format!("{to_root}{}", self.path().display());
                (layer::symlink(&name, &target), Node::Symlink(target.into()))
            }
            26..32 => {
                let linkable = self
                    .nodes
                    .iter()
                    .filter(|(at, node)| **node != Node::Directory && !at.starts_with(&place));
                let (target, node) = self.rng.choice(linkable.collect::<Vec<_>>())?;
                (layer::hard_link(&name, target.to_str()?), node.clone())
            }
            32..37 => {
                self.nodes.retain(|at, _| !at.starts_with(&place) || self.own.contains(at));
                let whiteout = path.with_file_name(format!(".wh.{}", path.file_name()?.display()));
                return Some(layer::file(whiteout.to_str()?, ""));
            }
            _ => return self.opaque_marker(path.parent()?, place.parent()?),
        };
        if node != Node::Directory {
            self.nodes.retain(|at, _| !at.starts_with(&place));
        }
        for at in place.ancestors().filter(|at| *at != Path::new("")) {
            self.nodes.insert(at.into(), Node::Directory);
            self.own.insert(at.into());
        }
        self.nodes.insert(place, node);
        Some(self.with_attributes(member))
    }

    fn opaque_marker(&mut self, path: &Path, place: &Path) -> Option<Member> {
        // One on the root leaves little of the layers beneath to be compared.
        if place == Path::new("") && self.rng.u8(..8) > 0 {
            return None;
        }
        self.nodes.retain(|at, _| at == place || !at.starts_with(place) || self.own.contains(at));
        Some(layer::file(path.join(".wh..wh..opq").to_str()?, ""))
    }

    fn with_attributes(&mut self, mut member: Member) -> Member {
        let rng = &mut self.rng;
        let special = rng.choice([0, 0, 0o1000, 0o2000, 0o4000]).unwrap();
        member.mode = rng.choice([0o755, 0o751, 0o555, 0o777]).unwrap() | special;
        member.owner = rng.choice([(0, 0), (1000, 50), (70_000, 0)]).unwrap();
        member.modified = rng.u64(1..1 << 30);
        if (member.kind.is_file() || member.kind.is_dir()) && rng.u8(..3) == 0 {
            member = member.xattr(&format!("user.{}", rng.u8(..3)), [rng.u8(..), b'\n', b'\n', 0]);
        }
        if member.kind.is_file() && rng.u8(..4) == 0 {
            member = member.xattr("security.capability", CAPABILITIES);
        }
        member
    }
}
