//! The values here are those that BuildKit's reference states.

use isoexec_protocol::Time;
use serde_json::{Value, json};

use super::*;

/// Every image is the same one, but for `onbuild`.
fn planned(text: impl AsRef<[u8]>, request: &Request) -> Result<Vec<Stage>, Error> {
    let obtain = &mut |name: &Name| {
        let triggers = if name.to_string().starts_with("onbuild") { json!(["RUN x"]) } else { json!(null) };
        let config = json!({"Env": ["PATH=/bin"], "Cmd": ["sh"], "Entrypoint": ["e"], "OnBuild": triggers});
        let (digest, config) =
            (Digest::of(name.to_string()), serde_json::from_str(&config.to_string()).unwrap());
        Ok(Image {
            layers: vec![digest.clone()],
            digest,
            size_bytes: 0,
            config,
            added_at: Time(0),
            is_made_here: false,
        })
    };
    plan(&Dockerfile::parse(text.as_ref())?, request, obtain)
}

/// The target's configuration and actions.
fn meaning(text: impl AsRef<[u8]>) -> (Value, Value) {
    let target = planned(text, &Request::default()).unwrap().pop().unwrap();
    (json!(target.settings.config), target.steps.iter().map(|step| json!(step.action)).collect())
}

fn script(instruction: &str) -> Value {
    meaning(format!("FROM a\n{instruction}\nENV after=1")).1[0]["Run"]["process"]["argv"][2].take()
}

#[test]
fn lines_go_on_past_comments_and_gaps() {
    assert_eq!(script("RUN a \\  \n  # b \\\n\n  c\\\nd # e"), "a   cd # e");
    assert_eq!(script("RUN a \\\\"), "a \\\\");
    assert_eq!(script("RUN [ -e a ] && b"), "[ -e a ] && b");
    let (config, _) = meaning("# syntax=docker/dockerfile:1\n# escape=`\nFROM a\nENV A=c:\\ `\n B=`$b");
    assert_eq!(config["Env"], json!(["PATH=/bin", "A=c:\\", "B=$b"]));
}

#[test]
fn here_documents_are_found_anywhere_in_a_run() {
    for whole in
        ["cat > f <<EOF\n# $a \\\n\nEOF", "a <<A && b 3<<-'B'\n1\nA\n\t2\nB", "cat << \"E\" > f\nRUN\nE"]
    {
        assert_eq!(script(&format!("RUN {whole}")), whole);
    }
    assert_eq!(script("RUN <<-EOF\n\ta\n\tb\n\tEOF"), "a\nb\n");
    assert_eq!(script("RUN <<EOF\n#!/bin/python\nEOF"), "/dev/pipes/EOF");
    for plain in ["echo $((1 << 2))", "cat <<<a", "echo 'a <<EOF'"] {
        assert_eq!(script(&format!("RUN {plain}")), plain);
    }
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let text = "# escape=\\\nFROM a AS b\nENV A=1 \\\n  B=2\nRUN <<EOF\nx\nEOF\nCOPY <<EOF /f\n$A\nEOF\nCMD [\"c\"]\n";
    let lower = ["FROM", "AS", "ENV", "RUN", "COPY", "CMD"]
        .iter()
        .fold(text.into(), |text: String, word| text.replace(word, &word.to_lowercase()));
    let latin = [text.as_bytes(), b"# caf\xe9"].concat();
    for saved in
        [format!("\u{feff}{}", text.replace('\n', "\r\n")).into(), lower.into(), text.trim().into(), latin]
    {
        assert_eq!(meaning(Vec::<u8>::as_slice(&saved)), meaning(text));
    }
}

#[test]
fn arguments_reach_only_the_stages_that_declare_them() {
    let text = "ARG G=g BASE=a\nARG H=$G$G\nFROM $BASE AS One\nARG H OWN=o GIVEN=no UNSET TARGETOS\nFROM ONE\nENV E=$G.$H\nRUN x";
    let arguments = [("GIVEN", "yes"), ("UNDECLARED", "u")].map(|(name, it)| (name.into(), it.into())).into();
    let target = planned(text, &Request { arguments, ..Request::default() }).unwrap().pop().unwrap();
    let seen =
        json!({"E": ".gg", "GIVEN": "yes", "H": "gg", "OWN": "o", "PATH": "/bin", "TARGETOS": "linux"});
    assert_eq!(json!(target.steps[0].action)["Run"]["process"]["variables"], seen);
    assert_eq!(json!(target.settings.config)["Env"], json!(["PATH=/bin", "E=.gg"]));
}

#[test]
fn only_the_stages_that_the_target_needs_are_planned() {
    let text = "FROM a AS one\nFROM onbuild\nONBUILD RUN x\nFROM b AS three\nCOPY --from=0 a b\nFROM s390x";
    let stages = planned(text, &Request { target: Some("THREE".into()), ..Request::default() }).unwrap();
    let bases: Vec<_> = stages.iter().map(|stage| stage.base.clone()).collect();
    assert_eq!(bases, ["a:latest", "b:latest"].map(|name| Root::Image(Digest::of(name))));
}

#[test]
fn an_entrypoint_drops_only_an_inherited_command() {
    let of = |text: &str| meaning(format!("FROM a\n{text}")).0;
    assert_eq!([&of("ENTRYPOINT []")["Entrypoint"], &of("ENTRYPOINT [ ]")["Cmd"]], [&Value::Null; 2]);
    assert_eq!(of("CMD [\"c\"]\nENTRYPOINT x")["Cmd"], json!(["c"]));
    let check =
        of("HEALTHCHECK --interval=1m30.5s --timeout=250ms --retries=0 CMD [\"a\"]")["Healthcheck"].take();
    assert_eq!(check, json!({"Test": ["CMD", "a"], "Interval": 90_500_000_000_u64, "Timeout": 250_000_000}));
}

#[test]
fn a_mode_is_octal_or_symbolic() {
    for (text, before, is_dir, after) in [
        ("4750", 0o644, false, 0o4750),
        ("+x", 0o640, false, 0o751),
        ("u=rwX,go=rX", 0o600, true, 0o755),
        ("a+X,g-r", 0o640, false, 0o600),
    ] {
        assert_eq!(text.parse::<Mode>().unwrap().applied(before, is_dir), after, "{text}");
    }
}

#[test]
fn what_cannot_be_built_is_refused_with_its_line() {
    let doubling = format!("ENV A=12345678\n{}", "ENV A=$A$A\n".repeat(40));
    let tall = "RUN x\n".repeat(127);
    for (rest, line, cause) in [
        ("\n# c\nFOO bar", 4, "unknown instruction"),
        ("RUN a \\\n b\nONBUILD RUN x", 4, "not supported: ONBUILD"),
        ("RUN <<EOF\nx", 2, "\"EOF\" to end"),
        ("RUN --mount=type=secret,id=a x", 2, "type secret"),
        ("RUN --mount=type=cache x", 2, "needs a target"),
        ("RUN --mount=type=cache,target=/a,colour=red x", 2, "colour"),
        ("RUN --network=host x", 2, "--network=host"),
        ("COPY --parents a b", 2, "--parents"),
        ("COPY --chmod=999 a b", 2, "not a mode"),
        ("COPY --from=late a b\nFROM a AS late\nCOPY --from=0 a b", 2, "before this one"),
        ("ADD https://example.invalid/a /a", 2, "URL"),
        ("ENV A", 2, "NAME=value"),
        ("ENV A=1 B", 2, "B is not"),
        ("EXPOSE http", 2, "not a port"),
        ("SHELL /bin/sh", 2, "JSON"),
        ("FROM --platform=linux/s390x a", 2, "this machine is"),
        ("FROM onbuild", 2, "triggers"),
        ("FROM $UNSET", 2, "name"),
        (&doubling, 16, "variables hold over"),
        (&tall, 128, "at most 127 layers"),
    ] {
        let error = planned(format!("FROM a\n{rest}"), &Request::default()).err().expect(rest);
        assert!(error.line == Some(line) && error.failure.message.contains(cause), "{rest:.50}: {error:?}");
    }
    assert!(planned("FROM a\rRUN x\r", &Request::default()).err().unwrap().failure.message.contains("CR"));
    let utf16: Vec<_> = "\u{feff}FROM a".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(planned(utf16, &Request::default()).err().unwrap().failure.message.contains("UTF-8"));
}
