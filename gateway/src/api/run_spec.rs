//! The body that starts a run, and the checks that turn it into a spec.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use isoexec_protocol::{Kind, RunSpec, Uuid, WindowSize};
use isoexec_supervisor::shell_text::is_variable_name;
use serde::Deserialize;
use serde::de::IgnoredAny;
use utoipa::ToSchema;

use super::error::{Result, invalid};
use super::spec::{is_environment_name, seconds};

pub const MAX_TEXT_BYTES: usize = 8 << 20;
/// The kernel passes a program no longer string than 128 KiB, name included.
const MAX_ENV_VALUE_BYTES: usize = 127 << 10;
const MAX_PATH_BYTES: usize = 4095;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRun {
    /// Shell text. Either this or `argv` is required.
    code: Option<String>,
    /// A program and its arguments, run with no shell. Implies `fresh`.
    #[schema(min_items = 1)]
    argv: Option<Vec<String>>,
    /// Runs in a new process, which neither sees nor changes the shell's state, and overlaps other runs.
    fresh: Option<bool>,
    /// A name or `uid[:gid]` of the session's root. Implies `fresh`.
    user: Option<String>,
    /// Gives the run a terminal of this size, whose input is open by default. Implies `fresh`.
    tty: Option<TerminalSize>,
    /// For this run only.
    envs: Option<BTreeMap<String, Option<String>>>,
    /// For this run only. A relative one starts at the workspace.
    cwd: Option<String>,
    /// Zero is none.
    #[schema(minimum = 0)]
    timeout_seconds: Option<f64>,
    /// Text for standard input.
    stdin: Option<String>,
    /// Bytes for standard input, in place of `stdin`.
    #[schema(content_encoding = "base64")]
    stdin_base64: Option<String>,
    /// Keeps the input open for the `stdin` route.
    stdin_open: Option<bool>,
    output: Option<Output>,
    merge_stderr: Option<bool>,
    /// For stdout and stderr together. Output past it is dropped, and the run goes on.
    max_output_bytes: Option<u64>,
    /// Makes the run durable: it survives its connection, and the same id never runs twice.
    run_id: Option<Uuid>,
    background: Option<bool>,
    /// Ignored.
    #[serde(rename = "hooks")]
    #[schema(value_type = Option<Object>)]
    _hooks: Option<IgnoredAny>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object with rows and cols")]
pub struct TerminalSize {
    #[schema(minimum = 1, maximum = 300)]
    rows: u64,
    #[schema(minimum = 1, maximum = 1000)]
    cols: u64,
}

impl TerminalSize {
    pub fn check(self) -> Result<WindowSize> {
        let within = |field, count: u64, most: u16| {
            let count = count.try_into().ok().filter(|count| (1..=most).contains(count));
            count.ok_or_else(|| invalid(field, format_args!("must be from 1 to {most}")))
        };
        let most = WindowSize::LARGEST;
        Ok(WindowSize {
            rows: within("rows", self.rows, most.rows)?,
            cols: within("cols", self.cols, most.cols)?,
        })
    }
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Output {
    Text,
    Raw,
}

impl NewRun {
    pub fn into_spec(self, merge_by_default: bool) -> Result<RunSpec> {
        let needs_fresh = self.argv.is_some() || self.user.is_some() || self.tty.is_some();
        if needs_fresh && self.fresh == Some(false) {
            return Err(invalid("fresh", "cannot be false with argv, user or tty"));
        }
        let (code, argv) = command(self.code, self.argv)?;
        if self.user.as_deref() == Some("") {
            return Err(invalid("user", "is empty"));
        }
        for (field, text, most) in
            [("cwd", &self.cwd, MAX_PATH_BYTES), ("user", &self.user, super::wire::MAX_USER_BYTES)]
        {
            if text.as_ref().is_some_and(|text| text.contains('\0') || text.len() > most) {
                return Err(invalid(field, "holds a NUL, or is too long"));
            }
        }
        let background = self.background.unwrap_or(false);
        let is_stdin_open = self.stdin_open.unwrap_or(self.tty.is_some());
        let timeout = self.timeout_seconds.map(timeout).transpose()?;
        let is_whole = timeout.is_some_and(|timeout| timeout.subsec_nanos() == 0);
        let fresh = needs_fresh || self.fresh == Some(true);
        Ok(RunSpec {
            id: self.run_id.unwrap_or_else(isoexec_protocol::new_id),
            durable: self.run_id.is_some(),
            background,
            fresh,
            code,
            argv,
            user: self.user,
            cwd: self.cwd.filter(|cwd| !cwd.is_empty()),
            envs: variables(self.envs.unwrap_or_default(), fresh)?,
            timeout_seconds: timeout.filter(|_| is_whole).map(|timeout| timeout.as_secs()),
            fractional_timeout: timeout.filter(|_| !is_whole),
            stdin: input(self.stdin, self.stdin_base64)?,
            stdin_open: is_stdin_open && background,
            foreground_stdin_open: is_stdin_open && !background,
            raw: self.output == Some(Output::Raw),
            merge_stderr: self.merge_stderr.unwrap_or(merge_by_default),
            max_output_bytes: self.max_output_bytes,
            tty: self.tty.map(TerminalSize::check).transpose()?,
            steps_aside: false,
        })
    }
}

fn check_size(field: &str, bytes: usize, remedy: &str) -> Result<()> {
    if bytes > MAX_TEXT_BYTES {
        return Err(Kind::TooLarge.because(format!("{field}: is over the limit of 8 MiB; {remedy}")).into());
    }
    Ok(())
}

/// The code and the arguments, of which exactly one is not empty.
fn command(code: Option<String>, argv: Option<Vec<String>>) -> Result<(String, Vec<String>)> {
    let (field, words) = match (&code, &argv) {
        (Some(code), None) => ("code", std::slice::from_ref(code)),
        (None, Some(argv)) => ("argv", &argv[..]),
        (Some(_), Some(_)) => return Err(invalid("argv", "cannot be given with code")),
        (None, None) => return Err(invalid("code", "is required, unless there is argv")),
    };
    check_size(field, words.iter().map(String::len).sum(), "upload it as a file")?;
    if words.first().is_none_or(String::is_empty) {
        return Err(invalid(field, if argv.is_some() { "names no program" } else { "is empty" }));
    }
    if words.iter().any(|word| word.contains('\0')) {
        return Err(invalid(field, "holds a NUL"));
    }
    Ok((code.unwrap_or_default(), argv.unwrap_or_default()))
}

/// A new process takes names that no shell could assign to.
fn variables(envs: BTreeMap<String, Option<String>>, is_fresh: bool) -> Result<Vec<(String, String)>> {
    let check = |(name, value): (String, String)| {
        let is_name = if is_fresh { is_environment_name(&name) } else { is_variable_name(name.as_bytes()) };
        if !is_name || name.len() > 1000 {
            Err(invalid("envs", format_args!("{name:?} is not a variable name")))
        } else if value.contains('\0') || value.len() > MAX_ENV_VALUE_BYTES {
            Err(invalid(format_args!("envs.{name}"), "holds a NUL, or is over 127 KiB"))
        } else {
            Ok((name, value))
        }
    };
    envs.into_iter().filter_map(|(name, value)| Some((name, value?))).map(check).collect()
}

fn input(text: Option<String>, encoded: Option<String>) -> Result<Option<Vec<u8>>> {
    let (field, bytes) = match (text, encoded) {
        (None, None) => return Ok(None),
        (Some(text), None) => ("stdin", text.into_bytes()),
        (None, Some(mut encoded)) => {
            // `base64` and MIME encoders break their lines.
            encoded.retain(|character| !character.is_ascii_whitespace());
            let malformed = |error| invalid("stdin_base64", format_args!("is not base64: {error}"));
            ("stdin_base64", BASE64.decode(encoded).map_err(malformed)?)
        }
        (Some(_), Some(_)) => return Err(invalid("stdin_base64", "cannot be given with stdin")),
    };
    check_size(field, bytes.len(), "send it to the stdin route, with stdin_open")?;
    Ok(Some(bytes))
}

fn timeout(given: f64) -> Result<Duration> {
    if given < 0.0 {
        return Err(invalid("timeout_seconds", "is negative"));
    }
    let timeout = Duration::try_from_secs_f64(given).unwrap_or(Duration::MAX);
    seconds("timeout_seconds", Some(timeout.as_secs()))?;
    // Zero is no limit, so nothing else may round to it.
    Ok(if given > 0.0 { timeout.max(Duration::from_nanos(1)) } else { timeout })
}
