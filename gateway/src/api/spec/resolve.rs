//! Checking a create body, and filling in the defaults of its form.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, Path, PathBuf};

use isoexec_images::Name;
use isoexec_protocol::{
    self as protocol, EnvPolicy, Kind, Limits, Mode, Profile, Provenance, Shape, Spec, Upper, WritableRoot,
};
use isoexec_supervisor::shell_text::is_variable_name;

use super::{
    Bind, DEFAULT_RETAIN_SECONDS, Defaults, EnvMode, EnvPassthrough, Persist, Retention, SessionLimits,
    SessionSettings, Workspace,
};
use crate::api::error::{Result, abridged, invalid};
use crate::api::wire::MAX_USER_BYTES;
use crate::images::Pull;
use crate::on_image::{Asked, Named, add_root};
use crate::plain::plain_shape;
use crate::settings::millicpus;

const MAX_WORKSPACES: usize = 16;
const MAX_LISTED: usize = 64;
/// The kernel takes no longer variable, and they travel in each status.
const MAX_ENVS_BYTES: usize = 128 << 10;
/// Ten years. Any more is a mistake, and would overflow a clock.
const MAX_SECONDS: u64 = 10 * 366 * 24 * 3600;
/// Less, and not even the shell starts.
const MIN_MEMORY_BYTES: u64 = 4 << 20;
/// The kernel's `PID_MAX_LIMIT`.
const MAX_PIDS: u64 = 4 << 20;

fn absolute(field: impl fmt::Display, text: &str) -> Result<PathBuf> {
    let path = Path::new(text);
    let fault = if text.len() >= 4096 {
        return Err(invalid(field, "is too long"));
    } else if text.contains('\0') {
        "holds a NUL"
    } else if !path.is_absolute() {
        "is not absolute"
    } else if path.components().any(|component| component == Component::ParentDir) {
        "holds `..`"
    } else {
        return Ok(path.components().collect());
    };
    Err(invalid(field, format_args!("{text:?} {fault}")))
}

pub fn seconds(field: &str, seconds: Option<u64>) -> Result<Option<u64>> {
    match seconds {
        Some(seconds) if seconds > MAX_SECONDS => Err(invalid(field, "is over ten years")),
        seconds => Ok(seconds),
    }
}

fn each<T, U>(field: &str, list: Option<Vec<T>>, check: impl Fn(String, T) -> Result<U>) -> Result<Vec<U>> {
    match list.unwrap_or_default() {
        list if list.len() > MAX_LISTED => {
            Err(invalid(field, format_args!("has more than {MAX_LISTED} entries")))
        }
        list => list
            .into_iter()
            .enumerate()
            .map(|(index, item)| check(format!("{field}[{index}]"), item))
            .collect(),
    }
}

/// Whether a process can be given a variable of this name.
pub fn is_environment_name(name: &str) -> bool {
    !name.is_empty() && !name.contains(['=', '\0'])
}

fn checked_envs(envs: Option<BTreeMap<String, String>>) -> Result<Vec<(String, String)>> {
    let envs = envs.unwrap_or_default();
    for (name, value) in &envs {
        if !is_environment_name(name) {
            return Err(invalid("envs", format_args!("{name:?} is not a variable name")));
        } else if value.contains('\0') {
            return Err(invalid(format_args!("envs.{name}"), "holds a NUL"));
        }
    }
    match envs.iter().map(|(name, value)| name.len() + value.len() + 2).sum() {
        ..=MAX_ENVS_BYTES => Ok(envs.into_iter().collect()),
        _ => Err(invalid("envs", format_args!("hold over {MAX_ENVS_BYTES} bytes; put them in a file"))),
    }
}

/// The image that a create asks for, which its spec has yet to be put on.
pub struct Wanted {
    pub name: Name,
    pub pull: Pull,
    pub starts_entrypoint: bool,
    pub asked: Asked,
}

/// All that a create asks for.
pub struct Asking {
    pub spec: Spec,
    pub image: Option<Wanted>,
    pub provenance: Provenance,
}

impl SessionSettings {
    pub fn into_spec(mut self, defaults: Defaults) -> Result<Asking> {
        match self.isolation.take() {
            None => self.resolve(false, defaults),
            Some(_) if self != Self::default() => {
                Err(invalid("isolation", "cannot be mixed with fields at the top level"))
            }
            Some(inner) if inner.isolation.is_some() => Err(invalid("isolation.isolation", "unknown field")),
            Some(inner) => inner.resolve(true, defaults),
        }
    }

    fn wanted_image(&self) -> Result<Option<Wanted>> {
        let named = match (&self.user, self.uid, self.gid) {
            (None, None, None) => Named::Nothing,
            (None, None, Some(_)) => Named::Group,
            (None, Some(_), _) => Named::User,
            (Some(user), None, None) if (1..=MAX_USER_BYTES).contains(&user.len()) => Named::User,
            (Some(_), None, None) => return Err(invalid("user", "must be a name or uid[:gid]")),
            (Some(_), ..) => return Err(invalid("user", "cannot be given with uid or gid")),
        };
        let starts_entrypoint = self.entrypoint.unwrap_or(false);
        match &self.image {
            Some(name) => {
                let name = name.parse().map_err(|failure| invalid("image", failure))?;
                let asked = Asked { named, names_uid_mode: self.uid_mode.is_some(), lists_root: false };
                Ok(Some(Wanted { name, pull: self.pull.unwrap_or_default(), starts_entrypoint, asked }))
            }
            None if self.pull.is_some() => Err(invalid("pull", "needs an image")),
            None if starts_entrypoint => Err(invalid("entrypoint", "needs an image")),
            None => Ok(None),
        }
    }

    fn resolve(self, is_wrapped: bool, defaults: Defaults) -> Result<Asking> {
        let mut image = self.wanted_image()?;
        let profile = match self.profile.as_deref() {
            None | Some("strict") => Profile::Strict,
            Some("balanced") => Profile::Balanced,
            Some(other) => {
                return Err(Kind::NotAllowed
                    .because(abridged(format_args!("profile: {other:?} is not strict or balanced")))
                    .into());
            }
        };
        let is_open = is_wrapped && profile == Profile::Balanced;
        let mode = if is_open { Mode::Rw } else { Mode::Overlay };
        let upper = if is_wrapped { Upper::Memory } else { Upper::PreferDisk };
        let first = self
            .workspace
            .map(|workspace| workspace.resolve("workspace", mode, upper, defaults))
            .transpose()?;
        let more = each("overlays", self.overlays, |field, workspace| {
            workspace.resolve(&field, mode, upper, defaults)
        })?;
        let workspaces: Vec<_> = first.into_iter().chain(more).collect();
        match workspaces.len() {
            0 if image.is_none() => {
                return Err(invalid(
                    "workspace",
                    "is required, unless overlays lists one or there is an image",
                ));
            }
            0..=MAX_WORKSPACES => {}
            _ => {
                return Err(invalid(
                    "overlays",
                    format_args!("a session has at most {MAX_WORKSPACES} workspaces"),
                ));
            }
        }

        let plain = plain_shape(defaults.limits);
        let id = |field, id: Option<u32>| {
            if id == Some(u32::MAX) { Err(invalid(field, "is not a valid id")) } else { Ok(id) }
        };
        let shape = Shape {
            profile,
            env: match self.env_passthrough {
                // An image gets only what is asked for by name.
                env if image.is_some() && env.as_ref().is_none_or(|env| env.mode != Some(EnvMode::Allow)) => {
                    env.map(|env| env.resolve(false)).transpose().map(|_| EnvPolicy::Allow(Vec::new()))?
                }
                Some(env) => env.resolve(is_open)?,
                None if is_open => EnvPolicy::Everything,
                None => plain.env,
            },
            uid: id("uid", self.uid)?.unwrap_or(plain.uid),
            gid: id("gid", self.gid)?.unwrap_or(plain.gid),
            uid_mode: self.uid_mode.unwrap_or(plain.uid_mode),
            limits: self.limits.unwrap_or_default().resolve(defaults.limits)?,
            own_groups: self.uid.is_some() && self.gid.is_none(),
            root: workspaces.iter().find(|workspace| workspace.is_root()).map(WritableRoot::over_container),
            user: self.user,
            cwd: self.cwd.map(|cwd| absolute("cwd", &cwd)).transpose()?,
            envs: checked_envs(self.envs)?,
            ..plain
        };
        let paths = |field, list| each(field, list, |field, text: String| absolute(field, &text));
        let mut spec = Spec {
            shape,
            workspaces,
            extra_writable: paths("extra_writable", self.extra_writable)?,
            binds: each("binds", self.binds, |field, Bind { source, dest, readonly }| {
                let source = absolute(format_args!("{field}.source"), &source)?;
                let dest =
                    dest.map_or(Ok(source.clone()), |dest| absolute(format_args!("{field}.dest"), &dest))?;
                Ok(protocol::Bind { source, dest, readonly: readonly.unwrap_or(false) })
            })?,
            hide: paths("hide", self.hide)?,
            devices: paths("devices", self.devices)?,
            idle_timeout_seconds: seconds("idle_timeout_seconds", self.idle_timeout_seconds)?
                .unwrap_or(if is_wrapped { 1800 } else { 0 }),
            run_timeout_seconds: if is_wrapped { 300 } else { 0 },
            names_network: false,
            needs_keepalive: self.keepalive.unwrap_or(false),
        };
        if spec.needs_keepalive && spec.idle_timeout_seconds == 0 {
            return Err(invalid("keepalive", "needs an idle_timeout_seconds"));
        }
        self.network.unwrap_or_default().resolve(self.share_net)?.apply(&mut spec);
        if let Some(Wanted { asked, .. }) = &mut image {
            asked.lists_root = spec.shape.root.is_some();
            add_root(&mut spec, defaults.upper_max_bytes);
        }
        Ok(Asking { spec, image, provenance: Provenance::new(self.labels.unwrap_or_default(), None)? })
    }
}

impl Workspace {
    fn resolve(
        self,
        field: &str,
        default_mode: Mode,
        default_upper: Upper,
        defaults: Defaults,
    ) -> Result<protocol::Workspace> {
        let path = absolute(format_args!("{field}.path"), &self.path)?;
        let is_root = path.parent().is_none();
        let (default_mode, default_upper) = match is_root {
            true => (Mode::Overlay, Upper::PreferDisk),
            false => (default_mode, default_upper),
        };
        let mode = self.mode.unwrap_or(default_mode);
        if is_root && (mode != Mode::Overlay || self.own == Some(true)) {
            return Err(invalid(
                format_args!("{field}.path"),
                "\"/\" is the root directory, which takes only mode overlay, without own",
            ));
        }
        let most = defaults.upper_max_bytes;
        let (upper, max_size_bytes, needs_overlay) = match self.persist {
            None => (default_upper, most, false),
            Some(Persist::OnDisk(on_disk)) => (if on_disk { Upper::Disk } else { Upper::Memory }, most, true),
            Some(Persist::Retention(Retention { enabled, retain_seconds, max_size_bytes })) => {
                let retain_seconds = seconds(&format!("{field}.persist.retain_seconds"), retain_seconds)?;
                let size = max_size_bytes.filter(|&size| size > 0);
                if most > 0 && size.is_some_and(|size| size > most) {
                    return Err(invalid(
                        format_args!("{field}.persist.max_size_bytes"),
                        format_args!("is over the limit of {most}"),
                    ));
                }
                match enabled {
                    Some(true) => (
                        Upper::Retained(retain_seconds.unwrap_or(DEFAULT_RETAIN_SECONDS)),
                        size.unwrap_or(defaults.persist_bytes()),
                        true,
                    ),
                    // Whoever names a retention counts on it.
                    None if retain_seconds.is_some() => {
                        return Err(invalid(
                            format_args!("{field}.persist.enabled"),
                            "is required with retain_seconds",
                        ));
                    }
                    _ => (Upper::Memory, size.unwrap_or(most), false),
                }
            }
        };
        let own = self.own.unwrap_or(false);
        match [("persist", needs_overlay), ("own", own)]
            .into_iter()
            .find(|(_, is_set)| *is_set && mode != Mode::Overlay)
        {
            Some((name, _)) => Err(invalid(format_args!("{field}.{name}"), "needs mode overlay")),
            None => Ok(protocol::Workspace { path, mode, upper, max_size_bytes, own }),
        }
    }
}

impl EnvPassthrough {
    fn resolve(self, is_open: bool) -> Result<EnvPolicy> {
        let keys = self.keys.unwrap_or_default();
        match self.mode {
            None if is_open && keys.is_empty() => return Ok(EnvPolicy::Everything),
            Some(EnvMode::Allow) if keys == ["*"] => return Ok(EnvPolicy::Everything),
            _ => {}
        }
        match keys.iter().find(|key| !is_variable_name(key.as_bytes())) {
            Some(key) => Err(invalid("env_passthrough.keys", format_args!("{key:?} is not a variable name"))),
            None if self.mode == Some(EnvMode::Allow) => Ok(EnvPolicy::Allow(keys)),
            None => Ok(EnvPolicy::Deny(keys)),
        }
    }
}

impl SessionLimits {
    fn resolve(self, defaults: Limits) -> Result<Limits> {
        if self.memory_bytes.is_some_and(|bytes| bytes < MIN_MEMORY_BYTES) {
            return Err(invalid("limits.memory_bytes", format_args!("must be at least {MIN_MEMORY_BYTES}")));
        }
        if self.pids.is_some_and(|pids| !(1..=MAX_PIDS).contains(&pids)) {
            return Err(invalid("limits.pids", format_args!("must be between 1 and {MAX_PIDS}")));
        }
        Ok(Limits {
            memory_bytes: self.memory_bytes.or(defaults.memory_bytes),
            millicpus: self
                .cpus
                .map(millicpus)
                .transpose()
                .map_err(|why| invalid("limits.cpus", why))?
                .or(defaults.millicpus),
            pids: self.pids.or(defaults.pids),
        })
    }
}
