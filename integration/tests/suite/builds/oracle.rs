//! Our trees and configurations are buildah's, both in a session and as umoci unpacks an export.
//!
//! Debian's buildah predates here-documents, and is not BuildKit. Where that shows, it is given another Dockerfile that
//! Docker's reference says is the same.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use isoexec_integration::{Buildah, Value, context, host, json};

use super::{Built, base, gateway, request};
use crate::images::store::oracle::{describe, root_of};

const FILES: &str = "mkdir -p dir/sub/empty 'a b' tree/usr/lib; echo 1 > one.txt; echo 2 > two.txt; echo s > 'a b/c d'
    echo x > dir/x; chmod 4750 dir/x; ln dir/x dir/sub/hard; ln -s ../x dir/sub/soft; ln -s /nowhere dir/dangling
    chmod 700 dir/sub; chown -hR 7:8 dir one.txt; echo new > tree/usr/lib/new; ln -s one.txt link; echo h > dir/.hidden";

#[derive(Default)]
struct Case<'a> {
    dockerfile: &'a str,
    /// For buildah, if it needs another.
    equivalent: Option<&'a str>,
    /// Adds to [`FILES`].
    script: &'a str,
    arguments: &'a [&'a str],
}

/// Without what is empty, and with the variables in order.
fn essence(config: &Value) -> Value {
    let keys = "User Env WorkingDir Entrypoint Cmd Labels ExposedPorts Volumes Healthcheck StopSignal Shell"
        .split(' ');
    let mut essence: Value = keys.map(|key| (key, config[key].clone())).collect();
    essence
        .as_object_mut()
        .unwrap()
        .retain(|_, value| ![json!(null), json!(""), json!([]), json!({})].contains(value));
    essence["Env"].as_array_mut().unwrap().sort_by_key(Value::to_string);
    essence
}

#[track_caller]
fn assert_same_tree(ours: &Path, theirs: &Path) {
    let (ours, mut theirs) = (describe(ours), describe(theirs));
    // buildah leaves the points on which it mounts.
    theirs.retain(|path, _| {
        ours.contains_key(path) || !["run", "run/.containerenv", "etc"].map(Path::new).contains(&&**path)
    });
    let [ours, theirs] = [ours, theirs]
        .map(|tree| BTreeSet::from_iter(tree.into_iter().skip(1).map(|(path, it)| (path, it.0))));
    assert!(ours == theirs, "ours: {:#?}\nbuildah's: {:#?}", &ours - &theirs, &theirs - &ours);
}

#[track_caller]
fn check(Case { dockerfile, equivalent, script, arguments }: Case<'_>) {
    let gateway = gateway();
    let context = context(dockerfile, &format!("{FILES}\n{script}"));
    let ask = request(&gateway, "ours", context.clone());
    Built::of(arguments.iter().fold(ask, |ask, pair| ask.query("arg", pair)).events()).success();

    let scratch = gateway.directory("oracle");
    fs::write(scratch.join("context.tar"), context).unwrap();
    fs::write(scratch.join("ours.tar"), gateway.export("ours")).unwrap();
    let unpack = "umask 022; mkdir context oci; tar -xf context.tar -C context; tar -xf ours.tar -C oci
        umoci raw unpack --image oci:$(umoci ls --layout oci) ours";
    host::sh(&scratch, unpack);
    if let Some(equivalent) = equivalent {
        fs::write(scratch.join("context/Dockerfile"), equivalent).unwrap();
    }
    let buildah = Buildah::with_base(&scratch, "vfs", &base());
    let flags: Vec<_> = arguments.iter().flat_map(|pair| ["--build-arg", pair]).collect();
    buildah.build(&scratch.join("context"), "theirs", &flags);
    let (root, theirs) = buildah.open("theirs");

    assert_same_tree(&scratch.join("ours"), &root);
    if root.join("bin/busybox").exists() {
        assert_same_tree(&root_of(&gateway.create(json!({"image": "ours", "user": "0"}))), &root);
    }
    let listed = gateway.get("/images?name=ours").expect(200).json();
    assert_eq!(essence(&listed["images"][0]["config"]), essence(&theirs["config"]));
    let author =
        host::sh(&scratch, r#"grep -aho '"author":"[^"]*"' oci/blobs/*/* | head -1 | cut -d '"' -f 4"#);
    assert_eq!(author.trim(), theirs["author"].as_str().unwrap_or_default());
}

#[test]
fn settings_and_variables() {
    let dockerfile = r#"ARG BASE=base
        ARG GLOBAL=g
        from $BASE
        MAINTAINER the tests
        ARG GLOBAL
        ARG GIVEN=default
        ARG OWN="a b"
        ENV A=1 B="two words" C=back\ slash D='$A' \
            # a comment
            E=${GLOBAL}-$GIVEN
        ENV LEGACY some  "quoted" text
        ENV A=2 F=$A G=${NONE:-d} H=${A:+s} PATH=/opt:$PATH
        LABEL one=1 "two words"="x $A"
        EXPOSE 80 53/udp
        VOLUME ["/data"]
        STOPSIGNAL SIGINT
        HEALTHCHECK --interval=1m30s --timeout=3s --retries=2 CMD test -e /ok
        WORKDIR /data
        WORKDIR ../srv/$A
        RUN echo "$GLOBAL|$GIVEN|$OWN|$A|$B|$C|$D|$E|$F|$G|$H|$LEGACY|$KEPT|$HOME|$(pwd)|$(umask)" > seen
        USER app:staff
        ENTRYPOINT ["run", "$A"]
        CMD echo $A"#;
    check(Case { dockerfile, arguments: &["GIVEN=x=y z"], ..Case::default() });
}

#[test]
fn runs() {
    let dockerfile = r#"FROM base
        RUN mkdir -p /a/b && echo 1 > /a/b/f && ln /a/b/f /a/b/g && ln -s b /a/l && mkfifo /a/p && chmod 2755 /a
        RUN ["sh", "-c", "mv /a/b /a/c; rm /usr/lib/old /bin/vi; chown -h 5:6 /a/l; echo $0 > /tmp/zero", "$HOME"]
        RUN rm -r /home/app && mkdir /home/app && chown app /home/app
        USER app
        RUN echo "$(id -u) $(id -g) $HOME" > ~/me
        USER root
        SHELL ["/bin/env", "BY=shell", "sh", "-ec"]
        RUN echo $BY > /by
        RUN --mount=type=bind,source=dir,target=/in --mount=type=cache,target=/cache cp /in/x /x; touch /cache/c
        ENTRYPOINT ["e"]"#;
    check(Case { dockerfile, ..Case::default() });
}

#[test]
fn copies() {
    let dockerfile = r#"FROM base
        COPY one.txt /plain
        COPY one.txt two.txt /many/deep/
        COPY one.txt /tmp
        COPY *.txt d?r/su[a-c] /globs/
        COPY dir /dir
        COPY ["a b/c d", "/a b/"]
        COPY link /followed
        COPY one.txt /lib/through-link
        COPY tree/ /
        COPY --chown=app:staff dir /owned/
        COPY --chown=12:13 --chmod=640 two.txt /usr/lib/old
        WORKDIR /work
        COPY two.txt .
        COPY two.txt sub/renamed
        COPY . all
        ADD one.txt plain.gz /added/
        ADD a.tar /tar/
        ADD a.tgz a.txz /both/
        ADD a.tbz /usr"#;
    let script = "tar -cf a.tar dir; tar -czf a.tgz one.txt; tar -cJf a.txz two.txt; tar -cf - -C tree/usr lib | busybox bzip2 > a.tbz
        gzip < one.txt > plain.gz; printf '%s\\n' Dockerfile '**/soft' 'tree' '!tree/usr/lib/new' > .dockerignore";
    check(Case { dockerfile, script, ..Case::default() });
}

#[test]
fn archives_that_are_odd_or_replace_directories() {
    let dockerfile = "FROM base
        RUN mkdir -p /x/linked/in /x/filed/in /x/twice/in && touch /x/file /x/twice/old
        ADD padded.tgz cut.gz /x/
        ADD first.tar second.tar /x/";
    let script = "{ tar -cz one.txt; head -c 1000 /dev/zero; } > padded.tgz; seq 9999 | gzip > whole.gz
        head -c 30 whole.gz > cut.gz; ln -s /tmp linked; touch filed twice; mkdir file; tar -cf first.tar linked filed twice file
        rm twice; mkdir -p twice/in; touch twice/in/new; tar -cf second.tar --no-recursion twice twice/in/new";
    check(Case { dockerfile, script, ..Case::default() });
}

#[test]
fn stages() {
    let dockerfile = "FROM base AS first
        COPY --chown=3:4 dir /out/dir
        RUN rm /out/dir/.hidden && echo built > /out/file && chown app /out/file
        FROM first AS second
        RUN mv /out/dir /out/moved
        FROM base AS unused
        RUN false
        FROM scratch
        ENV PATH=/bin
        COPY --from=second /out /second
        COPY --from=0 /out/f* /etc-link /first/
        COPY --from=base /etc/passwd /lib/old /image/";
    check(Case { dockerfile, ..Case::default() });
}

#[test]
fn here_documents() {
    let dockerfile = "FROM base\nARG A=1
RUN <<EOF\necho $A > /script\n# a comment\necho 2 >> /script\nEOF
RUN cat <<ONE > /one && cat <<-'TWO' > /two\n$A\nONE\n\t$A\n\tTWO
RUN <<EOF\n#!/bin/awk -f\nBEGIN { print \"awk\" > \"/shebang\" }\nEOF
COPY <<EOF /expanded\n\"$A\" \\$A\nEOF
COPY --chmod=755 <<'a' <<-b /files/\n$A\na\n\t$A\n\tb";
    let equivalent = r#"FROM base
        RUN printf '1\n2\n' > /script; echo 1 > /one; echo '$A' > /two; echo awk > /shebang; echo '"1" $A' > /expanded
        RUN mkdir /files; echo '$A' > /files/a; echo 1 > /files/b; chmod 755 /files/*"#;
    check(Case { dockerfile, equivalent: Some(equivalent), ..Case::default() });
}
