//! Requests and their contexts, which cannot reach outside themselves.

use std::fs;

use isoexec_integration::{context, host, text};

use super::{Built, await_nothing_but, build, builder, gateway, names, request, sh, try_build, with_base};

#[test]
fn no_path_or_link_leads_out_of_a_context() {
    let gateway = gateway();
    let outside = gateway.directory("outside");
    fs::write(outside.join("secret"), "FROM base").unwrap();
    let outside = outside.display();
    let links = format!(
        "ln -s {outside} abs; ln -s ../../../..{outside} up; ln -s loop loop; echo inside > f; ln -s /f top"
    );
    for source in [
        "abs/secret".into(),
        "up/secret".into(),
        format!("../../../..{outside}/secret"),
        format!("{outside}/secret"),
    ] {
        for instruction in [format!("COPY {source} /"), format!("RUN --mount=source={source},target=/m true")]
        {
            try_build(&gateway, "t", &format!("FROM base\n{instruction}"), &links).failure(2, "is not found");
        }
        let ask = request(&gateway, "t", context("FROM base", &links)).query("dockerfile", &source);
        ask.send().expect_error_naming(400, "INVALID_REQUEST_BODY", "dockerfile: ");
    }
    try_build(&gateway, "t", "FROM base\nCOPY loop /", &links).failure(2, "too many links");
    build(
        &gateway,
        "t",
        "FROM base\nCOPY top ../f abs/* /in/\nRUN --mount=target=/m test ! -e /m/abs/secret",
        &links,
    );
    assert_eq!(sh(&gateway, "t", "ls /in; cat /in/top"), "f\ntop\ninside\n");

    let scratch = gateway.directory("tars");
    for (members, cause) in [
        ("--transform s,^f,../f, f".into(), "leaves its directory"),
        (format!("--transform s,^f,{outside}/f, f"), "leaves its directory"),
        ("--transform s,^f,abs/f, abs f".into(), "beneath a link"),
        (format!("--transform s,^f,{outside}/secret,RSh f hard"), "leaves its directory"),
    ] {
        host::sh(
            &scratch,
            &format!(
                "rm -f *; {links}; ln f hard; echo FROM base > Dockerfile; tar -cPf tar Dockerfile {members}"
            ),
        );
        let reply = request(&gateway, "u", fs::read(scratch.join("tar")).unwrap()).send();
        reply.expect_error_naming(400, "INVALID_REQUEST_BODY", cause);
    }
    assert_eq!(host::entries(outside.to_string()), ["secret"]);
}

#[test]
fn the_server_applies_the_ignore_file_that_belongs_to_the_dockerfile() {
    let gateway = gateway();
    let files = r"mkdir -p d/keep sub; touch a b d/x d/keep/y; printf '\xef\xbb\xbfa\r\nd\r\n!d/keep\r\nsub\r\n*ocker*\r\n' > .dockerignore
        cp Dockerfile sub/other; printf '*\n!a' > sub/other.dockerignore";
    let tar = context("FROM base AS all\nCOPY . /c\nFROM base\nRUN false", files);
    for (dockerfile, expected) in [("", "./b ./d ./d/keep ./d/keep/y\n"), ("./sub/other", "./a\n")] {
        let ask = request(&gateway, "t", crate::images::store::gzip(&tar)).query("dockerfile", dockerfile);
        Built::of(ask.query("target", "all").events()).success();
        assert_eq!(sh(&gateway, "t", "cd /c; find . -mindepth 1 | sort | xargs"), expected);
    }
    try_build(&gateway, "t", "FROM base\nCOPY a /", files).failure(2, "is not found");
}

#[test]
fn a_bad_request_is_refused_by_its_status() {
    let gateway = with_base(builder().args(["--image-layer-max-bytes", "4MiB"]));
    let good = context("FROM base", "");
    let refused = |name: &str, body: &[u8], cause| {
        request(&gateway, name, body.into()).send().expect_error_naming(400, "INVALID_REQUEST_BODY", cause)
    };
    refused("UPPER", &good, "name: ");
    refused(&format!("t@{}", isoexec_integration::digest(b"")), &good, "takes a tag");
    refused("t", b"FROM base", "context: ");
    refused("t", b"", "context: ");
    refused("t", &good[..2000], "context: ");
    refused("t", &context("", "rm Dockerfile"), "no file \"Dockerfile\"");
    request(&gateway, "t", good.clone()).query("arg", "A").send().expect_error_naming(
        400,
        "INVALID_REQUEST_BODY",
        "arg: ",
    );
    let large = crate::images::store::gzip(&context("FROM base", "head -c 5M /dev/zero > f"));
    request(&gateway, "t", large).send().expect_error(413, "TOO_LARGE");
    await_nothing_but(&gateway, 0);

    let unnamed = Built::of(gateway.request("POST", "/images/build").body(good).events()).success();
    let name = format!("built@{}", text(&unnamed.last()["digest"]));
    assert_eq!(names(&gateway), ["base:latest", &name]);
    assert_eq!(gateway.capabilities()["build_supported"], true);
}
