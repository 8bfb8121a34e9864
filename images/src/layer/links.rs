//! Finding all the names of a file in a finished layer.
//!
//! The index is made when it is first needed, which is seldom, and lies on disk, since a layer may have any number of links.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use isoexec_tree::space::Amount;
use isoexec_tree::stack::Stack;
use isoexec_tree::{self as tree, Meta};

use super::{Charge, DISK_BLOCK_BYTES};

pub struct LinkIndex<'a> {
    stack: &'a Stack,
    /// Gets a file for each inode with several names, which lists them.
    scratch: &'a Path,
    indexed_layers: HashSet<usize>,
}

impl<'a> LinkIndex<'a> {
    pub fn new(stack: &'a Stack, scratch: &'a Path) -> Self {
        Self { stack, scratch, indexed_layers: HashSet::new() }
    }

    /// The paths in `layer` of a file that has several.
    pub fn paths_of(
        &mut self,
        layer: usize,
        file: &Meta,
        charge: Charge<'_>,
    ) -> io::Result<impl Iterator<Item = io::Result<PathBuf>> + use<>> {
        if self.indexed_layers.insert(layer) {
            self.index(&self.stack.0[layer], charge)?;
        }
        let list = tree::if_present(File::open(self.list_of(file)))?;
        let paths = list.into_iter().flat_map(|list| BufReader::new(list).split(0));
        Ok(paths.map(|path| Ok(OsStr::from_bytes(&path?).into())))
    }

    fn list_of(&self, file: &Meta) -> PathBuf {
        self.scratch.join(format!("links-{}-{}", file.inode.0, file.inode.1))
    }

    fn index(&self, root: &OwnedFd, charge: Charge<'_>) -> io::Result<()> {
        let mut unvisited = vec![PathBuf::new()];
        while let Some(path) = unvisited.pop() {
            let directory = tree::open_dir(root, &path)?;
            tree::try_scan(&directory, |name, _| {
                let meta = Meta::at(&directory, name)?;
                if meta.is_dir() {
                    unvisited.push(path.join(name));
                } else if meta.links > 1 {
                    let line = [path.join(name).as_os_str().as_bytes(), b"\0"].concat();
                    let list = self.list_of(&meta);
                    let is_new = !fs::exists(&list)?;
                    let bytes = line.len() as u64 + if is_new { DISK_BLOCK_BYTES } else { 0 };
                    charge(Amount { bytes, inodes: is_new.into() }).map_err(io::Error::other)?;
                    File::options().create(true).append(true).open(list)?.write_all(&line)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
