//! The mounts that every session starts from.

/// One base mount. They are mounted in this order, so that no step can erase
/// an earlier one's work. Workspaces and everything else that depends on the request come after these,
/// and are attached to the finished namespace by descriptor. `/dev` and `/proc` are left to `init`: bubblewrap
/// would read the whole mount table for each device and each covered file, which is half of its time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Segment {
    /// The container's whole tree, read-only.
    Root,
    /// An empty file system over the container's `/tmp`.
    Tmp,
    /// An empty file system over the container's `/run`.
    Run,
}

impl Segment {
    /// Where it is mounted.
    pub fn dest(self) -> &'static str {
        match self {
            Self::Root => "/",
            Self::Tmp => "/tmp",
            Self::Run => "/run",
        }
    }

    fn option(self) -> &'static [&'static str] {
        match self {
            Self::Root => &["--ro-bind", "/"],
            Self::Tmp | Self::Run => &["--tmpfs"],
        }
    }
}

/// New mount, PID, UTS and IPC namespaces, and what is mounted in them.
#[derive(Debug)]
pub struct BaseMounts {
    segments: Vec<Segment>,
}

impl BaseMounts {
    /// The host name inside.
    pub const HOSTNAME: &str = "sandbox";

    /// Those for a root that `has_directory` at some paths. A directory that it lacks has nothing to cover.
    pub fn covering(has_directory: impl Fn(&str) -> bool) -> Self {
        let mut segments = vec![Segment::Root];
        segments.extend([Segment::Tmp, Segment::Run].iter().filter(|cover| has_directory(cover.dest())));
        Self { segments }
    }

    /// The steps, in order.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// bubblewrap's arguments for running `command` as PID 1 over these mounts.
    pub fn arguments<'a>(&self, command: &[&'a str]) -> Vec<&'a str> {
        let mut arguments =
            vec!["--unshare-pid", "--unshare-uts", "--unshare-ipc", "--hostname", Self::HOSTNAME];
        arguments.extend(["--as-pid-1", "--die-with-parent"]);
        for segment in &self.segments {
            arguments.extend(segment.option());
            arguments.push(segment.dest());
        }
        arguments.extend(["--chdir", "/", "--"]);
        arguments.extend(command);
        arguments
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_follow_the_segment_order() {
        assert_eq!(
            BaseMounts::covering(|_| true).arguments(&["init"]).join(" "),
            "--unshare-pid --unshare-uts --unshare-ipc --hostname sandbox --as-pid-1 --die-with-parent \
             --ro-bind / / --tmpfs /tmp --tmpfs /run --chdir / -- init"
        );
    }

    #[test]
    fn a_missing_directory_is_not_covered() {
        let mounts = BaseMounts::covering(|_| false);
        assert_eq!(mounts.segments(), [Segment::Root]);
    }
}
