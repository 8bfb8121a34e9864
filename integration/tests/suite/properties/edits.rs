//! Random edits, chosen by looking at the plain directory so that each one succeeds.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use isoexec_integration::{Gateway, Session, encode, json};

use super::Trial;
use crate::trees::Place;

/// Few names, so that edits keep meeting what earlier ones left.
const NAMES: [&str; 4] = ["a", "b", "c", "é"];

/// What the plain directory holds, in name order.
#[derive(Default)]
struct Listing {
    all: Vec<String>,
    files: Vec<String>,
    directories: Vec<String>,
}

impl Listing {
    fn add(&mut self, root: &Path, directory: &str) {
        for path in NAMES.map(|name| format!("{directory}/{name}")) {
            let Ok(meta) = fs::symlink_metadata(root.join(&path)) else { continue };
            self.all.push(path.clone());
            if meta.is_file() {
                self.files.push(path);
            } else if meta.is_dir() {
                self.directories.push(path.clone());
                self.add(root, &path);
            }
        }
    }
}

/// The same edit as a call of a file route, which a session may make instead.
enum Call {
    Move(String, String),
    Delete(String),
    Upload(String, String),
}

struct Edit {
    call: Option<(Call, String)>,
    /// What follows the call, or is the whole edit.
    script: String,
}

fn are_apart(one: &str, other: &str) -> bool {
    !Path::new(one).starts_with(other) && !Path::new(other).starts_with(one)
}

impl Trial {
    /// A new directory with a random tree in it.
    pub(super) fn random_workspace(&mut self, gateway: &Gateway) -> PathBuf {
        let workspace = gateway.workspace();
        workspace.edit("for f in a/a a/b/a a/b/c b/a b/c/a/b c; do put $f; touch -d @1000000000 $f; done");
        for _ in 0..4 {
            self.edit(&workspace, None);
        }
        self.note("(the workspace is ready)");
        workspace
    }

    /// Makes one random edit in `plain`, and the same in `session`.
    pub(super) fn edit(&mut self, plain: &Path, session: Option<&Session>) {
        let mut listing = Listing::default();
        listing.add(plain, ".");
        let Edit { call, script } =
            std::iter::repeat_with(|| self.propose(plain, &listing)).flatten().next().unwrap();
        let whole =
            call.iter().map(|(_, in_shell)| &**in_shell).chain([&*script]).collect::<Vec<_>>().join("; ");
        let call = call.filter(|_| self.rng.u8(..3) == 0);
        self.note(format!("  {whole}{}", if call.is_some() { " # by a file route" } else { "" }));
        plain.edit(&whole);
        let Some(session) = session else { return };
        let reply = match call {
            Some((Call::Move(src, dest), _)) => {
                session.post("/files/mv", json!([{"src": src, "dest": dest}]))
            }
            Some((Call::Delete(path), _)) => session.delete(&format!("/directories?path={}", encode(path))),
            Some((Call::Upload(path, content), _)) => session.upload(&path, content),
            None => return drop(session.edit(&whole)),
        };
        reply.expect(200);
        session.edit(&script);
    }

    /// None if the tree has nothing to which the chosen kind of edit applies.
    fn propose(&mut self, plain: &Path, listing: &Listing) -> Option<Edit> {
        let mut parents = vec![".".to_owned()];
        parents.extend(listing.directories.iter().filter(|path| path.matches('/').count() < 4).cloned());
        let place = format!("{}/{}", self.pick(&parents), self.pick(&NAMES));
        let is_free = !listing.all.contains(&place);
        let [any, other, file, directory] =
            [&listing.all, &listing.all, &listing.files, &listing.directories]
                .map(|paths| self.rng.choice(paths).cloned());
        let text = self.rng.u16(100..1000).to_string();
        // Few times, so that a file often changes while its size and time stay the same.
        let stamp = format!("touch -hd @{}", 1_000_000_000 + self.rng.u32(..2));
        let routed = |call, in_shell, script| Some(Edit { call: Some((call, in_shell)), script });

        let script = match self.rng.u8(..20) {
            0..=2 if is_free => {
                let write = format!("printf {text} > {place}");
                return routed(Call::Upload(place.clone(), text), write, format!("{stamp} {place}"));
            }
            3..=6 if is_free => {
                let from = if self.rng.bool() { directory } else { any };
                let from = from.filter(|from| are_apart(from, &place))?;
                return routed(
                    Call::Move(from.clone(), place.clone()),
                    format!("mv -T {from} {place}"),
                    ":".into(),
                );
            }
            7 => {
                return any.and_then(|path| {
                    routed(Call::Delete(path.clone()), format!("rm -r {path}"), ":".into())
                });
            }
            8 | 9 => format!("rm -rf {place}; put {place}/a {text}; {stamp} {place}/a"),
            10 => format!("rm -rf {place}; mkdir {place}"),
            11 => format!("rm -rf {place}; put {place} {text}; {stamp} {place}"),
            12 => format!(
                "rm -rf {place}; ln -s {} {place}; {stamp} {place}",
                self.pick(&["a", "../b", "no/where"])
            ),
            13 if is_free => format!("ln {} {place}", file?),
            14 | 15 => {
                let (one, other) = directory.zip(other).filter(|(one, other)| are_apart(one, other))?;
                format!("mv -T {one} swap; mv -T {other} {one}; mv -T swap {other}")
            }
            16 => self.change_of_attributes(&directory?, &["700", "755", "1777", "555"]),
            17.. => {
                let file = file?;
                let change = match self.rng.u8(..5) {
                    0 => format!("printf {text} >> {file}"),
                    1 => format!("printf {text} > {file}"),
                    2 => format!("truncate -s {} {file}", self.pick(&["0", "2", "70K"])),
                    _ => self.change_of_attributes(&file, &["600", "755", "4755", "444"]),
                };
                // On an overlay, a write separates a name from its hard links in lower layers: separate it in both.
                let is_shared = fs::metadata(plain.join(&file)).unwrap().nlink() > 1;
                let separate =
                    if is_shared { format!("cp -a {file} copy; mv copy {file}; ") } else { String::new() };
                format!("{separate}{change}; {stamp} {file}")
            }
            _ => return None,
        };
        Some(Edit { call: None, script })
    }

    fn change_of_attributes(&mut self, path: &str, modes: &[&str]) -> String {
        match self.rng.u8(..3) {
            // tmpfs has user attributes only from Linux 6.6.
            0 if self.is_on_disk() => {
                format!("xattr {path} user.{} {}", self.pick(&["x", "y"]), self.rng.u8(..))
            }
            1 => format!("chown {}:{} {path}", self.rng.u8(..3), self.rng.u8(..3)),
            _ => format!("chmod {} {path}", self.pick(modes)),
        }
    }
}
