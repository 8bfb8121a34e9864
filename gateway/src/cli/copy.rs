//! `cp`, which names its source and its destination as `docker cp` does.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use clap::Args;
use isoexec_protocol::{
    BytePath, Call, Context, Failure, FileInfo, FileKind, Kind, Part, Permissions, Result, Uuid, call,
};

use super::bodies::{receive_all, send_all};
use super::finder::resolve;
use super::landing;
use super::output::print;
use crate::service::Sessions;
use crate::supervisors::Link;

#[derive(Args)]
pub struct CopyFlags {
    /// A file or directory here, or ID:PATH in a session; DIR/. is what DIR holds
    source: PathBuf,
    /// The new name, or an existing directory to copy into; - is standard output
    dest: PathBuf,
    /// Act in the session as this user
    #[arg(short, long, value_name = "NAME|UID[:GID]")]
    user: Option<String>,
}

pub async fn copy(sessions: &Sessions, CopyFlags { source, dest, user }: CopyFlags) -> Result<()> {
    let open =
        async |prefix| Ok::<_, Failure>(Files { sessions, session: resolve(sessions, prefix).await?, user });
    match (in_session(&source), in_session(&dest)) {
        (None, Some((prefix, dest))) => open(prefix).await?.copy_in(&source, dest).await,
        (Some((prefix, source)), None) => open(prefix).await?.copy_out(source, &dest).await,
        _ => Err(Kind::Invalid.because("one path must be ID:PATH, and the other local")),
    }
}

/// Splits `ID:PATH`. A local name with a colon is told by a slash before that.
fn in_session(text: &Path) -> Option<(&str, &Path)> {
    let bytes = text.as_os_str().as_bytes();
    let (prefix, path) = bytes.split_at(memchr::memchr(b':', bytes)?);
    let path = if path == b":" { b"." } else { &path[1..] };
    let prefix = str::from_utf8(prefix).ok().filter(|prefix| !prefix.contains('/'))?;
    Some((prefix, OsStr::from_bytes(path).as_ref()))
}

/// Where `source` goes, given whether it and `dest` are directories.
fn target(source: &Path, dest: &Path, [is_tree, is_into]: [bool; 2]) -> Result<PathBuf> {
    let ends_with = |path: &Path, end: &[u8]| path.as_os_str().as_bytes().ends_with(end);
    match source.file_name() {
        Some(name) if is_into && !ends_with(source, b"/.") => Ok(dest.join(name)),
        _ if !is_tree && ends_with(dest, b"/") => Err(Kind::NoFile.because(format!("no directory {dest:?}"))),
        _ => Ok(dest.into()),
    }
}

struct Files<'a> {
    sessions: &'a Sessions,
    session: Uuid,
    user: Option<String>,
}

impl Files<'_> {
    async fn open<A>(&self, call: Call<A>) -> Result<(Link, Call<A>)> {
        Ok((self.sessions.link(self.session).await?, call.by(self.user.clone())))
    }

    async fn info(&self, path: &Path) -> Result<Option<FileInfo>> {
        let (link, call) = self.open(call::file_info(vec![path.into()])).await?;
        let mut found = None;
        match link.gather(call, |mut batch| found = batch.pop()).await {
            Err(Failure { kind: Kind::NoFile | Kind::NotADirectory, .. }) => Ok(None),
            result => result.map(|()| found),
        }
    }

    /// A last slash has a link followed.
    async fn is_directory(&self, path: &Path) -> Result<bool> {
        Ok(self.info(&path.join("")).await?.is_some_and(|info| info.kind == FileKind::Directory))
    }

    async fn copy_in(&self, source: &Path, dest: &Path) -> Result<()> {
        let meta = fs::metadata(source).cannot(format_args!("read {source:?}"))?;
        let dest = BytePath::from(target(source, dest, [meta.is_dir(), self.is_directory(dest).await?])?);
        let (what, source) = (format!("{source:?}"), source.to_owned());
        if meta.is_dir() {
            let (link, call) = self.open(call::unpack(dest)).await?;
            send_all(link, call, &what, move |sink| {
                let mut archive = tar::Builder::new(sink);
                archive.follow_symlinks(false);
                archive.append_dir_all(".", source).and_then(|()| archive.finish())
            })
            .await
        } else {
            let permissions =
                Permissions { mode: Some(meta.permissions().mode() & 0o777), ..Permissions::default() };
            let (link, call) = self.open(call::upload(dest, permissions)).await?;
            send_all(link, call, &what, move |sink| io::copy(&mut File::open(source)?, sink).map(drop)).await
        }
    }

    async fn copy_out(&self, source: &Path, dest: &Path) -> Result<()> {
        let is_tree = self.is_directory(source).await?;
        let mut link = self.sessions.link(self.session).await?;
        if is_tree {
            link.call(call::pack(source.into()).by(self.user.clone())).await?;
        } else {
            link.call(call::download(source.into(), Part::Whole).by(self.user.clone())).await?;
        }
        if dest == Path::new("-") {
            while let Some(bytes) = link.data().await? {
                print(bytes)?;
            }
            return Ok(());
        }
        let is_into = dest.is_dir();
        let target = target(source, dest, [is_tree, is_into])?;
        if !is_tree {
            // The mode of what a link leads to is not known.
            let file = self.info(source).await?.filter(|info| info.kind == FileKind::File);
            let mode = file.map_or(0o600, |info| info.mode);
            return receive_all(link, move |content| landing::write_file(content, &target, mode)).await;
        }
        // The caller has named all of the way to `parent`, and the session what lies beneath it.
        let parent = if is_into { dest } else { dest.parent().unwrap_or(dest) };
        let name: PathBuf = target.strip_prefix(parent).unwrap_or(&target).components().collect();
        let parent = Path::new(".").join(parent);
        receive_all(link, move |archive| landing::write_tree(archive, &parent, &name)).await
    }
}
