//! Storage on plain directories. Tests write where the kernel would: in the `upper` of a top.

use std::fs;
use std::path::Path;

use isoexec_protocol::new_id;
use tempfile::TempDir;

use super::*;
use crate::id_map::IdMap;
use crate::layers::stack_of;
use crate::plan::{Role, SkeletonEntry};
use crate::testing::{root_with, shape};
use crate::threads::finish_chores;

const WORK: VolumeId = VolumeId::Workspace(0);
const HOME: VolumeId = VolumeId::Home;

struct Fixture {
    scratch: TempDir,
    sources: Sources,
    plans: [VolumePlan; 2],
    storage: Storage,
}

impl Fixture {
    /// A workspace that the session sees elsewhere than the host has it, and a private directory with a skeleton.
    fn new() -> Self {
        let (scratch, root) = root_with("mkdir commits store layers project; echo base > project/file");
        let store = LayerStore::open(
            new_id(),
            scratch.path().join("store"),
            Some(scratch.path().join("layers")),
            scratch.path().join("commits"),
        );
        let workspace = Role::Workspace { limit: 0, is_durable: true, owners: IdMap::default() };
        let locks = SkeletonEntry::Directory {
            path: "lock".into(),
            mode: 0o700,
            owner: (shape().uid, shape().gid),
            is_opaque: false,
        };
        let private = Role::Private { owner: None, mode: 0o755, skeleton: vec![locks] };
        let plans = [
            VolumePlan {
                is_resumed: false,
                id: WORK,
                dest: "/work".into(),
                base: Some("/project".into()),
                pool: Pool::Disk,
                role: workspace,
            },
            VolumePlan {
                id: HOME,
                dest: "/home".into(),
                base: None,
                pool: Pool::Scratch,
                role: private,
                is_resumed: false,
            },
        ];
        let sources = Sources::new(root, None);
        let storage = Storage::empty(Arc::new(store.unwrap())).provide(&plans, &sources, &[]).unwrap();
        Self { scratch, sources, plans, storage }
    }

    fn in_top(&self, id: VolumeId, name: &str) -> PathBuf {
        Path::new(&tree::path_of(&self.storage.volume(id).top.directory().unwrap())).join("upper").join(name)
    }

    fn write(&self, id: VolumeId, name: &str, text: &str) {
        fs::write(self.in_top(id, name), text).unwrap();
    }

    fn checkpoint(&mut self) -> Vec<Chain> {
        let written = self.storage.written(&[]).unwrap();
        let seals: Vec<_> = written.into_iter().map(|volume| Seal { volume, compact_above: None }).collect();
        self.storage = self.storage.sealed(&seals).unwrap();
        self.storage.sealed_chains()
    }

    fn restore(&mut self, chains: &[Chain]) {
        self.storage = self.storage.restored(chains, &[], Time::now()).unwrap();
    }
}

/// The files at the root of a volume's layers, as `name=text`.
fn files(storage: &Storage, id: VolumeId) -> Vec<String> {
    let root = stack_of(&storage.volume(id).layers()).unwrap().find(Path::new("")).unwrap();
    let files = root.entries().unwrap().into_iter().filter(|(_, (_, meta))| meta.is_file());
    files
        .map(|(name, (part, _))| {
            let text = io::read_to_string(tree::open_file(&root.parts[part].directory, &name).unwrap());
            format!("{}={}", name.display(), text.unwrap())
        })
        .collect()
}

#[test]
fn only_a_written_top_is_sealed() {
    let mut fixture = Fixture::new();
    fs::create_dir(fixture.in_top(HOME, "mounted")).unwrap();
    assert_eq!(fixture.storage.written(&["/home/mounted".into()]).unwrap(), []);
    fs::remove_dir(fixture.in_top(HOME, "mounted")).unwrap();

    fixture.write(WORK, "a", "1");
    let lengths: Vec<_> =
        fixture.checkpoint().iter().map(|chain| (chain.volume, chain.layers.len())).collect();
    assert_eq!(lengths, [(WORK, 1), (HOME, 0)]);
    assert_eq!(fixture.storage.written(&[]).unwrap(), []);
    assert_eq!(files(&fixture.storage, WORK), ["a=1"]);
}

#[test]
fn every_checkpoint_of_a_long_chain_reads_as_it_did() {
    let mut fixture = Fixture::new();
    let mut taken = Vec::new();
    for step in 0..80 {
        fixture.write(WORK, &format!("file{}", step % 7), &step.to_string());
        taken.push((fixture.checkpoint(), files(&fixture.storage, WORK)));
        assert!(fixture.storage.volume(WORK).sealed.len() <= 24);
    }
    for (chains, expected) in taken {
        fixture.write(WORK, "stray", "");
        fixture.restore(&chains);
        assert_eq!(files(&fixture.storage, WORK), expected);
    }
}

#[test]
fn a_merge_keeps_a_path_that_is_too_long_to_name() {
    let fixture = Fixture::new();
    let names = vec!["n".repeat(250); 20];
    let mut directory = fixture.storage.volume(WORK).top.upper().unwrap();
    for name in &names {
        tree::ensure_dir(&directory, name, 0o755).unwrap();
        directory = tree::open_dir(&directory, name).unwrap();
    }
    tree::create_file(&directory, "deep", 0o644).unwrap();
    let merged = fixture.storage.sealed(&[Seal { volume: WORK, compact_above: Some(0) }]).unwrap();
    let root = merged.volume(WORK).sealed[0].upper().unwrap();
    let directory = names.iter().fold(root, |parent, name| tree::open_dir(parent, name).unwrap());
    assert!(tree::Meta::at(directory, "deep").unwrap().is_file());
}

#[test]
fn a_copied_top_does_not_follow_later_writes() {
    let mut fixture = Fixture::new();
    fixture.write(WORK, "log", "early");
    let chains =
        fixture.storage.copied_chains(&[(Seal { volume: WORK, compact_above: None }, u64::MAX)]).unwrap();
    fixture.write(WORK, "log", "late");
    fixture.restore(&chains);
    assert_eq!(files(&fixture.storage, WORK), ["log=early"]);
}

#[test]
fn a_skeleton_that_was_removed_comes_back() {
    let mut fixture = Fixture::new();
    let chains = fixture.checkpoint();
    let shown_at = fixture.storage.store.file_time().unwrap();
    fs::remove_dir(fixture.in_top(HOME, "lock")).unwrap();
    fixture.storage = fixture.storage.restored(&chains, &[], shown_at).unwrap();
    assert!(fixture.in_top(HOME, "lock").is_dir());
}

#[test]
fn a_fork_shares_the_sealed_layers_and_not_the_top() {
    let mut fixture = Fixture::new();
    fixture.write(WORK, "shared", "1");
    fixture.write(HOME, "profile", "2");
    let chains = fixture.checkpoint();
    let fork = Storage::empty(fixture.storage.store.clone())
        .provide(&fixture.plans, &fixture.sources, &chains)
        .unwrap();
    fixture.write(WORK, "later", "3");
    assert_eq!([WORK, HOME].map(|id| files(&fork, id)), [["shared=1"], ["profile=2"]]);
    assert_eq!(fork.volume(WORK).ledger, fixture.storage.volume(WORK).ledger);
}

#[test]
fn a_base_is_found_by_its_path_on_the_host() {
    let fixture = Fixture::new();
    let base = fixture.storage.volume(WORK).base.as_deref().unwrap();
    assert!(base.is_in_place().unwrap());
    fs::rename(fixture.scratch.path().join("project"), fixture.scratch.path().join("work")).unwrap();
    assert!(!base.is_in_place().unwrap());
}

#[test]
fn a_layer_goes_with_its_last_user() {
    let mut fixture = Fixture::new();
    let origin = fixture.checkpoint();
    fixture.write(WORK, "a", "1");
    let checkpoint = fixture.checkpoint();
    let layer = fixture.scratch.path().join("layers").join(checkpoint[0].layers[0].name());
    let _turn = crate::testing::hold_off_children();
    fixture.restore(&origin);
    finish_chores();
    assert!(layer.exists());
    drop(checkpoint);
    finish_chores();
    assert!(!layer.exists());
}
