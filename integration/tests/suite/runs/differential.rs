//! Generated runs, against one plain bash that is fed the same.
//!
//! `ISOEXEC_TEST_SEED` is the first seed, and `ISOEXEC_TEST_CASES` says how many follow from it.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use fastrand::Rng;
use isoexec_integration::{Gateway, Session, host, json};

use crate::trees::Calls;

const DEFAULT_CASES: u64 = 8;
/// A case mostly waits for its timeouts, so several go at once.
const CASES_AT_ONCE: usize = 8;
const RUNS_PER_CASE: usize = 6;

/// The `BASH_ENV` of every other case.
const STARTUP: &str = "use() { export v0=$1; }; f1() { echo startup; }; v1=startup; alias a1='echo startup'";
const FIRST_RUN: &str = "ROOT=$(pwd -P); mkdir -p 'a b/c' d; shopt -s expand_aliases";

/// `#` stands for a small number, `%` for a value and `^` for a number that falls with each use.
const STATEMENTS: &[&str] = &[
    "v#=%",
    "v#+=%",
    "export v#=%",
    "export -n v#",
    "unset v#",
    ": ${v#:=%}",
    ": $((v# = ^))",
    "printf -v v# -- %",
    "read -r v# <<<%",
    "c=export; $c v#=%",
    "use % 2>/dev/null || :",
    "list#=(% %)",
    "list#[^]=%",
    "declare -gA map#; map#[key]=%",
    "declare -gi number#=^",
    "declare -gn ref#=v#",
    "readonly fixed^=%",
    "IFS=$' \\n:'",
    "unset IFS",
    "FUNCNEST=^",
    "f#() { echo %; }",
    "f#() { cat <<E\n}\nf# () \nE\n}",
    "f#() ( case $1 in a) echo $(echo %) ;; esac ); export -f f#",
    "shopt -s extglob; eval 'f#() { case $1 in +(a)) echo;; esac; }'; shopt -u extglob",
    "unset -f f#",
    "command_not_found_handle() { :; }",
    "alias a#=%",
    "unalias -a",
    "shopt -s nullglob dotglob",
    "shopt -u nullglob sourcepath",
    "shopt -s extglob",
    "umask 0#7",
    "ulimit -Sn ^",
    "ulimit -v ^00000",
    "cd \"$ROOT/a b/c\"",
    "cd \"$ROOT\"",
    "pushd \"$ROOT/d\" >/dev/null",
    "pushd /usr >/dev/null",
    "popd &>/dev/null || :",
    "for ((i = 0; i < 600; i++)); do printf -v many$i $i; done",
];
const VALUES: &[&str] = &["plain", "''", "'trap exit'", r#"'a "b" $c `d` \'"#, r"$'it\'s\n\xff'", "'é ('"];
/// Moves the shell's directory, and perhaps puts another in its place.
const MOVE: &str = "mkdir \"$ROOT/m$n\"; cd \"$ROOT/m$n\"; mv ../m$n ../moved$n; ((n % 2)) || mkdir ../m$n";
/// After a move, a plain bash keeps the old name in `PWD`, from where it would get into `OLDPWD` and the stack.
const AFTER_MOVE: &str = "cd \"$ROOT\"; cd .";
/// Ways to end a run that keep its state. The plain bash does without, since it would not survive them.
const ENDINGS: &[&str] = &[
    "exit 3",
    "set -e; false",
    "trap 'echo bye' EXIT",
    "trap 'echo bye' EXIT; builtin exit 1",
    "trap : ERR; trap : 0; set -e; false",
    "t=tr; ${t}ap : EXIT; set -u; : $missing",
];

const LOOK: &str = r#"(
    here=$(env pwd -P); echo "${here#"$ROOT"} ${OLDPWD#"$ROOT"}"
    for entry in "${DIRSTACK[@]:1}"; do echo "${entry#"$ROOT"}"; done
    declare -p {v,list,map,number,ref}{0..2} IFS FUNCNEST many{0,599}; IFS=' '; declare -p _none "${!fixed@}" | sort
    declare -pf f{0..2} use command_not_found_handle; alias -p; echo "$BASHOPTS"; umask; ulimit -Sn; ulimit -Hv
    env | grep -a '^v[0-2]=' | sort
) 2>/dev/null | cat -v"#;

struct Step {
    /// The content of the file that a run may source.
    file: String,
    code: String,
}

/// The same run for a session and for the plain bash.
struct Pair {
    session: Step,
    plain: Step,
}

fn generate(seed: u64) -> Vec<Pair> {
    let mut rng = Rng::with_seed(seed);
    let mut falling = 900;
    let mut has_moved = false;
    let generate_run = |number| {
        let mut lines: Vec<String> = has_moved.then(|| AFTER_MOVE.into()).into_iter().collect();
        for _ in 0..rng.usize(1..=6) {
            let small = rng.u8(0..3);
            let mut line = String::new();
            for character in STATEMENTS[rng.usize(..STATEMENTS.len())].chars() {
                match character {
                    '#' => line += &small.to_string(),
                    '%' => line += VALUES[rng.usize(..VALUES.len())],
                    '^' => {
                        falling -= 1;
                        line += &falling.to_string();
                    }
                    other => line.push(other),
                }
            }
            lines.push(line);
        }
        has_moved = rng.u8(..5) == 0;
        if has_moved {
            lines.push(format!("n={number}; {MOVE}"));
        }
        let body = lines.join("\n");
        let ending = if rng.bool() { ":" } else { ENDINGS[rng.usize(..ENDINGS.len())] };
        let spelling = rng.u8(..3);
        let spell = |text: String| match spelling {
            0 => Step { file: String::new(), code: text },
            1 => Step { file: text, code: format!(". \"$ROOT/file{number}\"") },
            _ => Step { file: String::new(), code: format!("step() {{\n{text}\n}}\nstep") },
        };
        Pair { session: spell(format!("{body}\n{ending}")), plain: spell(body) }
    };
    (0..RUNS_PER_CASE).map(generate_run).collect()
}

/// What [`LOOK`] shows in a plain bash after each run.
fn expected(directory: &Path, startup: Option<&Path>, runs: &[Pair]) -> Vec<String> {
    let mut script = format!("umask 022; ulimit -Sn 1000; OLDPWD=/\n{FIRST_RUN}\n");
    for (number, run) in runs.iter().enumerate() {
        fs::write(directory.join(format!("file{number}")), &run.plain.file).unwrap();
        fs::write(directory.join(format!("run{number}")), &run.plain.code).unwrap();
        writeln!(script, ". \"$ROOT/run{number}\" &>/dev/null\n{LOOK}\nprintf '\\0'").unwrap();
    }
    fs::write(directory.join("script"), script).unwrap();
    let mut bash = Command::new("bash");
    bash.args(["--norc", "./script"]).current_dir(directory).envs(startup.map(|path| ("BASH_ENV", path)));
    host::output(&mut bash).split_terminator('\0').map(String::from).collect()
}

fn look_in_background(session: &Session) -> String {
    let run = session.background(json!({"code": LOOK}));
    session.wait_for(&run);
    session.logs(&run)
}

fn check(seed: u64) {
    let runs = generate(seed);
    let mut builder = Gateway::builder().args(["--spares", "0"]);
    let workspace = builder.directory("project");
    let startup = (seed % 2 == 1).then(|| workspace.join("startup"));
    if let Some(path) = &startup {
        fs::write(path, STARTUP).unwrap();
        builder = builder.env("BASH_ENV", path);
    }
    let expected = expected(&builder.directory("plain"), startup.as_deref(), &runs);
    assert_eq!(expected.len(), runs.len(), "seed {seed}: the plain bash ended early");
    for (number, run) in runs.iter().enumerate() {
        fs::write(workspace.join(format!("file{number}")), &run.session.file).unwrap();
    }
    let gateway = builder.start();
    let session = gateway.session_over(&workspace, json!({}));
    // A shell may have started before there was a workspace to read `BASH_ENV` from.
    session.run("kill -9 $$");
    session.sh(&format!("ulimit -Sn 1000; OLDPWD=/\n{FIRST_RUN}"));

    let mut history = String::new();
    for (Pair { session: step, .. }, expected) in runs.iter().zip(expected) {
        let run = session.run(&step.code);
        writeln!(history, "--- run\n{}\n{}", step.code, step.file).unwrap();
        assert!(run.completion.get("warnings").is_none(), "seed {seed}: {}\n{history}", run.completion);
        let compare = |place: &str, seen: String| {
            assert!(seen == expected, "seed {seed}: {place} has\n{seen}\nand not\n{expected}\n{history}");
        };
        compare("a background run", look_in_background(&session));
        compare("the live shell", session.sh(LOOK));

        // The rest replace the shell, so they happen in the fork, and the session's own shell gets old.
        let fork = session.fork();
        let checkpoint = fork.checkpoint();
        compare("a fork", fork.sh(LOOK));
        // The shortest timeout will do, since the run is lost however far it has got.
        let spoil = "v0=spoilt; f0() { :; }; cd /; umask 777";
        let timed_out =
            fork.run_with(json!({"code": format!("{spoil}; kill -STOP $$"), "timeout_seconds": 1}));
        assert_eq!(timed_out.ending(), (137, "timeout"));
        compare("the shell after a timeout", fork.sh(LOOK));
        fork.sh(spoil);
        fork.rollback(Some(&checkpoint));
        compare("a rollback", fork.sh(LOOK));
        fork.end();
    }
}

#[test]
fn every_way_to_a_state_gives_that_of_a_plain_bash() {
    let seeds: Vec<_> = host::seeds(DEFAULT_CASES).collect();
    for batch in seeds.chunks(CASES_AT_ONCE) {
        thread::scope(|scope| {
            for &seed in batch {
                scope.spawn(move || check(seed));
            }
        });
    }
}
