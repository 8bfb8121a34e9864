//! COPY, ADD and WORKDIR where buildah is no guide. The values are BuildKit's, unless a test says otherwise.

use super::{build, gateway, sh, try_build};

#[test]
fn owners_and_times_are_dockers() {
    let gateway = gateway();
    let dockerfile = "FROM base
        COPY --chown=app f /a/b/f
        COPY --chown=77 --chmod=u+x,go= --link f /home/c/
        COPY none* f /root/
        COPY none* /root/
        USER app
        WORKDIR /lib/w/x
        COPY f .";
    build(&gateway, "t", dockerfile, "touch -d @1000 f");
    let seen = sh(
        &gateway,
        "t",
        "stat -c '%n %u:%g %a' /a /a/b/f /home /home/c /home/c/f /usr/lib /usr/lib/w . f; stat -c %Y f",
    );
    let expected = "/a 1000:1000 755\n/a/b/f 1000:1000 644\n/home 0:0 755\n/home/c 77:77 755\n/home/c/f 77:77 700\n\
        /usr/lib 0:0 755\n/usr/lib/w 1000:1000 755\n. 1000:1000 755\nf 0:0 644\n1000\n";
    assert_eq!(seen, expected);
}

/// BuildKit refuses the first of these, and the older builder replaces the link.
#[test]
fn links_of_the_image_are_followed_and_stay_inside_it() {
    let gateway = gateway();
    let outside = gateway.directory("outside");
    let dockerfile = format!(
        "FROM base\nCOPY root /\nCOPY f /etc-link\nRUN ln -s {0} /abs; ln -s ../../../..{0} /up\nCOPY f /abs/1\nCOPY f /up/2",
        outside.display()
    );
    build(&gateway, "t", &dockerfile, "mkdir -p root/lib; echo n > root/lib/new; echo f > f");
    let code = format!("readlink /lib; cat /usr/lib/new /usr/lib/old; ls {}", outside.display());
    assert_eq!(sh(&gateway, "t", &code), "usr/lib\nn\nf\n1\n2\n");
    assert_eq!(outside.read_dir().unwrap().count(), 0);
}

#[test]
fn archives_are_told_by_their_content_and_holes_survive() {
    let gateway = gateway();
    let script =
        "truncate -s 3M s; echo end >> s; tar -cSf - s | zstd > data.bin; echo BZh, said he > text.tar.bz2";
    build(
        &gateway,
        "t",
        "FROM base\nADD --chown=5:6 data.bin text.tar.bz2 s /in/\nADD data.bin /x\nCOPY data.bin /in/",
        script,
    );
    let seen =
        sh(&gateway, "t", "ls /in; cmp /in/s /x/s; stat -c '%u %s' /in/s; test $(stat -c %b /x/s) -lt 100");
    assert_eq!(seen, "data.bin\ns\ntext.tar.bz2\n5 3145732\n");
}

#[test]
fn what_cannot_be_copied_is_an_error() {
    let gateway = gateway();
    let script =
        "mkdir -p d/usr e; touch f e/usr d/.wh.x; seq 9999 > n; tar -czf whole n; head -c 3000 whole > cut
        tar -cPf up --transform s,^,../, f; ln -s none dangling; tar -g list -cf listed e; zstd n; head -c 40 n.zst > z";
    for (instruction, cause) in [
        ("COPY --chown=nobody f /", "\"nobody\" is not in the image's /etc/passwd"),
        ("COPY --from=base /none /", "\"/none\" is not found"),
        ("COPY f /bin/busybox/x", "not a directory"),
        ("COPY f n /new", "must end with /"),
        ("COPY [fn] /new", "must end with /"),
        ("COPY e /", "\"/usr\" is a directory"),
        ("COPY d /", "means a deletion"),
        ("COPY dangling /", "\"/dangling\" leads to \"/none\", which is not found"),
        ("ADD cut /", "\"cut\""),
        ("ADD z /", "\"z\": cannot read the archive"),
        ("ADD listed /", "unknown type 'D'"),
        ("FROM ${UNSET}", "it is empty"),
        ("ADD up /x/", "leaves the root"),
        ("WORKDIR /bin/sh", "not a directory"),
    ] {
        let built = try_build(&gateway, "t", &format!("FROM base\n{instruction}"), script).failure(2, cause);
        assert_eq!(built.last()["code"], "BUILD_FAILED", "{instruction}");
    }
}
