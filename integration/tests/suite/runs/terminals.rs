//! Runs with a terminal.

use isoexec_integration::{Gateway, Image, Session, Value, eventually, json, merged};

use crate::fixtures::{interrupt, one_session};

fn on_terminal(fields: Value) -> Value {
    merged(json!({"tty": {"rows": 10, "cols": 40}}), fields)
}

/// A background run on a terminal.
struct Program<'a>(&'a Session, String);

impl<'a> Program<'a> {
    fn start(session: &'a Session, fields: Value) -> Self {
        Self(session, session.background(on_terminal(fields)))
    }

    fn press(&self, keys: &str) {
        self.0.request("POST", &format!("/runs/{}/stdin", self.1)).body(keys).send().expect(200);
    }

    fn screen(&self) -> String {
        self.0.get(&format!("/runs/{}/screen", self.1)).expect(200).text()
    }

    #[track_caller]
    fn shows(&self, text: &str) {
        eventually(&format!("the screen shows {text:?}"), || self.screen().contains(text));
    }
}

#[test]
fn a_terminal_is_the_runs_own_for_any_user() {
    let gateway = Gateway::start();
    gateway.import("image", Image::busybox().archive());
    let on_image = gateway.create(json!({"image": "image"}));
    let mapped = gateway.session_with(json!({"uid": 1000, "uid_mode": "userns"}));
    let code =
        "echo ${SEEN-fresh} $TERM $(stty size); echo a >&2; echo b > /dev/tty; echo c > $(tty); printf end";
    for (session, user) in [(gateway.session(), None), (on_image, Some("app")), (mapped, None)] {
        session.sh("export SEEN=yes");
        let run = session.run_with(on_terminal(json!({"code": code, "user": user})));
        assert_eq!((&*run.stdout, &*run.stderr), ("fresh xterm 10 40\r\na\r\nb\r\nc\r\nend", ""));
        assert_eq!(
            session.get(&format!("/runs/{}/screen", run.id)).text(),
            "fresh xterm 10 40\na\nb\nc\nend\n"
        );
        let own = session.run_with(on_terminal(json!({"code": "echo $TERM", "envs": {"TERM": "vt100"}})));
        assert_eq!(own.success(), "vt100\r\n");
        eventually("the terminals are closed", || session.sh("ls /dev/pts") == "ptmx\n");
    }
}

#[test]
fn a_prompt_arrives_at_once_and_no_output_is_lost_or_split() {
    let (_gateway, session) = one_session();
    let mut asking =
        session.stream(on_terminal(json!({"code": "read -p 'name? ' name; echo \"hi $name\"; cat"})));
    let id = asking.run_id();
    asking.until_output("name? ");
    session.request("POST", &format!("/runs/{id}/stdin")).body("you\r").send().expect(200);
    asking.until_output("hi you");
    session.request("POST", &format!("/runs/{id}/stdin?close=true")).send().expect(200);
    assert_eq!(asking.finish().success(), "name? you\r\nhi you\r\n");

    for lines in [1, 700, 3000, 40_000] {
        let run = session.run_with(on_terminal(json!({"code": format!("yes €uro | head -n {lines}")})));
        assert!(run.success() == "€uro\r\n".repeat(lines), "{lines} lines");
    }
}

#[test]
fn the_screen_is_what_a_person_would_see() {
    let (_gateway, session) = one_session();
    let draw = r"seq 30; printf '\e[2J\e[H\e[1;31mred\e[m 10%%\b\b\b99%%\e[3;5H漢字'; read -s; printf '\e[?1049h\e[Hother'; read -s";
    let program = Program::start(&session, json!({"code": draw}));
    program.shows("漢字");
    let reply = session.get(&format!("/runs/{}/screen", program.1)).expect(200);
    assert_eq!(reply.text(), "red 99%\n\n    漢字\n");
    let cursor = ["row", "col"].map(|axis| reply.header(&format!("execd-isolated-cursor-{axis}")));
    assert_eq!(cursor, [Some("2"), Some("8")]);
    program.press("\r");
    eventually("the other screen shows", || program.screen() == "other\n");
    assert!(session.logs(&program.1).starts_with("1\r\n2\r\n"));
}

#[test]
fn an_editor_is_driven_by_keys_and_survives_a_resize_and_a_checkpoint() {
    let (_gateway, session) = one_session();
    let vim = Program::start(&session, json!({"argv": ["vim", "-u", "NONE", "-N", "-n", "note"]}));
    vim.shows("~");
    vim.press("ihello\x1b");
    vim.shows("hello");
    session.post("/checkpoints", json!({})).expect(201);
    let resize = |size| session.post(&format!("/runs/{}/resize", vim.1), size);
    resize(json!({"rows": 20, "cols": 60})).expect(200);
    eventually("vim fills the new rows", || vim.screen().matches('~').count() == 18);
    vim.press(":wq\r");
    assert_eq!(session.wait_for(&vim.1)["exit_code"], 0);
    assert_eq!(session.sh("cat note"), "hello\n");
    resize(json!({"rows": 5, "cols": 5})).expect_error_naming(409, "CONFLICT", "ended");
}

#[test]
fn ctrl_c_a_timeout_and_a_rollback_end_a_run_on_a_terminal() {
    let (_gateway, session) = one_session();
    let start = || {
        let program = Program::start(&session, json!({"code": "echo up; exec sleep 1000"}));
        program.shows("up");
        program
    };
    let typed = start();
    typed.press("\x03");
    assert_eq!(session.wait_for(&typed.1)["exit_code"], 130);
    let rolled_back = start();
    session.post("/rollback", json!({})).expect(200);
    assert_eq!(session.wait_for(&rolled_back.1)["reason"], "interrupted");
    let slow = session.run_with(on_terminal(json!({"code": "cat", "timeout_seconds": 0.1})));
    assert_eq!(slow.ending(), (137, "timeout"));
}

#[test]
fn any_bytes_leave_the_screen_within_its_size() {
    let (_gateway, session) = one_session();
    let noise = r#"
import random, sys
random.seed(17)
ends = "@ABCDEFGHJKLMPSTXZ`abdefghlmrstu"
number = lambda: random.choice(["", "0", "1", "4", "6", "7", "39", "1049", "99999"])
parts = [lambda: f"\x1b[{random.choice(['', '?'])}{number()};{number()}{random.choice(ends)}",
         lambda: random.choice(["漢", "\u0301", "x", "\t", "\b", "\n", "\x1bM", "\x1b7", "\x1b8", "\x1b#8"])]
sys.stdout.write("".join(random.choice(parts)() for _ in range(4000)))
"#;
    for (rows, cols) in [(1, 1), (2, 3), (10, 40)] {
        let run =
            session.run_with(json!({"argv": ["python3", "-c", noise], "tty": {"rows": rows, "cols": cols}}));
        assert_eq!(run.exit_code, 0);
        let screen = session.get(&format!("/runs/{}/screen", run.id)).expect(200).text();
        assert!(
            screen.lines().count() <= rows && screen.lines().all(|row| row.chars().count() <= cols),
            "{screen}"
        );
    }
}

#[test]
fn a_screen_that_is_redrawn_without_end_holds_up_nothing_else() {
    let (_gateway, session) = one_session();
    let flood = json!({"code": r"echo up; yes $'\e#8' | tr -d '\n'", "tty": {"rows": 300, "cols": 1000}});
    let program = Program::start(&session, flood);
    program.shows("EEEE");
    assert_eq!(session.sh("echo served"), "served\n");
    interrupt(&session, &program.1, json!({})).expect(200);
    assert_eq!(session.run_status(&program.1)["reason"], "interrupted");
}

#[test]
fn what_makes_no_sense_for_a_terminal_is_refused_by_name() {
    let (_gateway, session) = one_session();
    let refusals = [
        (json!({"tty": {"rows": 0}}), "rows"),
        (json!({"tty": {"cols": 1001}}), "cols"),
        (json!({"tty": true}), "tty"),
        (json!({"fresh": false}), "fresh"),
    ];
    for (fields, culprit) in refusals {
        let body = on_terminal(merged(json!({"code": "true"}), fields));
        session.post("/run", body).expect_error_naming(400, "INVALID_REQUEST_BODY", culprit);
    }
    let plain = session.run("true").id;
    session.get(&format!("/runs/{plain}/screen")).expect_error_naming(
        400,
        "INVALID_REQUEST_BODY",
        "no terminal",
    );
}
