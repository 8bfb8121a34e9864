//! What an image adds to a spec: its user, its variables, its first directory and its command, and for a
//! snapshot its masks and its shell's state.

use std::collections::BTreeMap;

use isoexec_images::{Image, Name, Snapshot};
use isoexec_protocol::{
    EnvPolicy, ImageRef, Kind, Profile, Result, Resume, RunSpec, Spec, UidMode, Workspace, WritableRoot,
    new_id,
};
use isoexec_tree::from_root;

use crate::plain::plain_root;

/// Which of the user's ids a request has named, in any of its fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Named {
    Nothing,
    Group,
    User,
}

/// What a request has said that its spec no longer tells from a default.
#[derive(Debug, Clone, Copy)]
pub struct Asked {
    pub named: Named,
    pub names_uid_mode: bool,
    /// Whether it has `/` among its workspaces.
    pub lists_root: bool,
}

/// Makes `spec` one on `image`. What the request has set wins over the image, as with `docker run`.
pub fn put_on_image(spec: &mut Spec, (name, image): (&Name, &Image), asked: Asked) -> Result<()> {
    let refuse = |what: &str| Kind::Invalid.because(format!("image: {what} of {name} holds a NUL"));
    let Spec { shape, workspaces, hide, .. } = spec;
    let config = &image.config;
    let snapshot = Snapshot::of(config)?.unwrap_or_default();
    let takes_directory = shape.cwd.is_none() && workspaces.first().is_some_and(Workspace::is_root);
    let root =
        shape.root.as_mut().ok_or_else(|| Kind::Internal.because("the spec has no root for the image"))?;
    let stored = Some(ImageRef { name: name.to_string(), digest: image.digest.to_string() });
    if !snapshot.over_container {
        root.image = stored;
    } else if image.is_made_here || asked.lists_root {
        root.snapshot = stored;
        // Its own `/tmp` is to show.
        shape.profile = Profile::Strict;
    } else {
        return Err(Kind::Invalid.because(format!(
            "image: {name} came from elsewhere, and is a snapshot that lies over the container's root; to let it \
             see that, list {{\"path\": \"/\"}} in overlays"
        )));
    }
    root.resume = snapshot.has_shell_state.then(|| Resume {
        keeps_directory: takes_directory,
        overridden: shape.envs.iter().map(|(name, _)| name.clone()).collect(),
    });
    // The supervisor tells these from the request's own by their place at the end.
    hide.extend(snapshot.hide);
    if snapshot.is_mapped && !asked.names_uid_mode {
        shape.uid_mode = UidMode::Userns;
    }

    let user = config.user.as_deref().filter(|user| !user.is_empty()).unwrap_or("0");
    match asked.named {
        Named::Nothing => shape.user = Some(user.into()),
        Named::Group => {
            shape.user = Some(format!("{}:{}", user.split(':').next().unwrap_or(user), shape.gid))
        }
        Named::User => {}
    }

    let is_passed =
        |name: &str| matches!(&shape.env, EnvPolicy::Allow(names) if names.iter().any(|one| one == name));
    let own = config.env.iter().flatten().filter_map(|pair| pair.split_once('='));
    let own = own.filter(|(name, _)| !name.is_empty() && !is_passed(name));
    let own = own.map(|(name, value)| (name.to_owned(), value.to_owned()));
    let envs: BTreeMap<_, _> = own.chain(shape.envs.iter().cloned()).collect();
    if envs.iter().any(|(name, value)| name.contains('\0') || value.contains('\0')) {
        return Err(refuse("a variable"));
    }
    shape.envs = envs.into_iter().collect();

    let directory = config.working_dir.as_deref().unwrap_or_default();
    if directory.contains('\0') {
        return Err(refuse("the working directory"));
    } else if takes_directory {
        shape.cwd = Some(from_root(directory.as_ref()));
    }
    Ok(())
}

/// Gives `spec` the writable root that an image needs, unless it lists `/` already.
pub fn add_root(spec: &mut Spec, max_size_bytes: u64) {
    if spec.shape.root.is_none() {
        let workspace = plain_root(max_size_bytes);
        spec.shape.root = Some(WritableRoot::over_container(&workspace));
        spec.workspaces.push(workspace);
    }
}

/// The background run of an image's ENTRYPOINT and CMD, for a spec that has been put on it.
pub fn entrypoint(spec: &Spec, (name, image): (&Name, &Image)) -> Result<RunSpec> {
    let argv: Vec<_> =
        [&image.config.entrypoint, &image.config.cmd].into_iter().flatten().flatten().cloned().collect();
    // The session may start in a workspace, but the image's command was written for the image's directory.
    let directory = from_root(image.config.working_dir.as_deref().unwrap_or_default().as_ref());
    let cwd = spec.shape.cwd.is_none().then(|| directory.to_string_lossy().into_owned());
    match argv.is_empty() {
        true => Err(Kind::Invalid.because(format!("entrypoint: {name} has neither ENTRYPOINT nor CMD"))),
        false => Ok(RunSpec { id: new_id(), background: true, fresh: true, argv, cwd, ..RunSpec::default() }),
    }
}
