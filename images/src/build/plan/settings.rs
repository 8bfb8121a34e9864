//! The instructions that change only the image's configuration.

use std::collections::BTreeMap;

use isoexec_protocol::Result;
use serde_json::{Value, json};

use super::{invalid, unknown_flag};
use crate::Snapshot;
use crate::build::dockerfile::words::{self, Expander, Variables};
use crate::build::dockerfile::{Body, Command, Flag, Instruction};
use crate::oci::{Config, DEFAULT_PATH};

/// As much as a create may give a session.
const MAX_VARIABLE_BYTES: usize = 128 << 10;
/// Every port of two protocols.
const MAX_PORTS: usize = 2 << 16;

/// A stage's configuration so far, and what its next instruction sees.
#[derive(Clone)]
pub struct Settings {
    pub config: Config,
    /// Those of ENV and ARG. As in BuildKit, the later of two with one name counts.
    pub variables: Variables,
    pub author: Option<String>,
    has_own_cmd: bool,
}

pub fn check_name(name: &str) -> Result<()> {
    match name.is_empty() || name.contains('=') {
        true => Err(invalid(format!("{name:?} is not a variable name"))),
        false => Ok(()),
    }
}

pub fn check_size(variables: &Variables) -> Result<()> {
    match variables.iter().map(|(name, value)| name.len() + value.len() + 2).sum() {
        ..=MAX_VARIABLE_BYTES => Ok(()),
        _ => Err(invalid(format!("the variables hold over {MAX_VARIABLE_BYTES} bytes"))),
    }
}

impl Settings {
    /// For a stage that starts from an image.
    pub fn over(mut config: Config) -> Result<Self> {
        if let Some([first, ..]) = config.member::<Vec<String>>("OnBuild")?.as_deref() {
            return Err(invalid(format!(
                "the image has ONBUILD {first:.100}, and triggers are not supported"
            )));
        }
        Snapshot::unmark(&mut config)?;
        let pairs = config.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        let mut settings = Self { config, variables, author: None, has_own_cmd: false };
        if !settings.variables.contains_key("PATH") {
            settings.set_env("PATH".into(), DEFAULT_PATH.into())?;
        }
        Ok(settings)
    }

    /// For a stage that starts from this one.
    pub fn inherited(&self) -> Self {
        Self { has_own_cmd: false, ..self.clone() }
    }

    pub fn directory(&self) -> &str {
        self.config.working_dir.as_deref().unwrap_or_default()
    }

    /// The program and its arguments.
    pub fn argv(&self, command: &Command) -> Result<Vec<String>> {
        match command {
            Command::Exec(argv) => Ok(argv.clone()),
            Command::Shell(text) => {
                let shell = self.config.member::<Vec<String>>("Shell")?.filter(|shell| !shell.is_empty());
                Ok([shell.unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]), vec![text.clone()]]
                    .concat())
            }
        }
    }

    pub fn apply(&mut self, instruction: &Instruction, expander: &Expander) -> Result<()> {
        let word = |text: &String| expander.word(text, &self.variables);
        match &instruction.body {
            Body::Env(text) => {
                for (name, value) in self.pairs(text, expander)? {
                    self.set_env(name, value)?;
                }
                check_size(&self.variables)?;
            }
            Body::Label(text) => {
                let labels = self.pairs(text, expander)?;
                self.extend("Labels", labels.into_iter().map(|(name, value)| (name, value.into())))?;
                // A session would take that label's word for what the image holds.
                Snapshot::unmark(&mut self.config)?;
            }
            Body::User(text) => self.config.user = Some(word(text)?),
            Body::Shell(argv) => self.config.set_member("Shell", Some(argv))?,
            Body::Cmd(command) => {
                self.config.cmd = Some(self.argv(command)?).filter(|argv| !argv.is_empty());
                self.has_own_cmd = true;
            }
            Body::Entrypoint(command) => {
                self.config.entrypoint = Some(self.argv(command)?).filter(|argv| !argv.is_empty());
                self.config.cmd.take_if(|_| !self.has_own_cmd);
            }
            Body::Expose(words) => {
                let ports = ports(&words.iter().map(word).collect::<Result<Vec<_>>>()?.join(" "))?;
                self.extend("ExposedPorts", ports.into_iter().map(|port| (port, json!({}))))?;
            }
            Body::Volume(words) => {
                let paths = words.iter().map(word).collect::<Result<Vec<_>>>()?;
                if paths.iter().any(String::is_empty) {
                    return Err(invalid("a VOLUME cannot be empty"));
                }
                self.extend("Volumes", paths.into_iter().map(|path| (path, json!({}))))?;
            }
            Body::Healthcheck(command) => {
                self.config
                    .set_member("Healthcheck", Some(&healthcheck(command.as_ref(), &instruction.flags)?))?;
            }
            Body::Stopsignal(text) => self.config.set_member("StopSignal", Some(&word(text)?))?,
            Body::Maintainer(name) => self.author = Some(name.clone()),
            _ => {
                return Err(invalid(format!("this instruction is not supported: {:.100}", instruction.text)));
            }
        }
        Ok(())
    }

    /// `a=1 b=2`, or the older `a 1`. Each sees the variables as they were before the instruction.
    fn pairs(&self, text: &str, expander: &Expander) -> Result<Vec<(String, String)>> {
        let words = words::split(text, expander.escape);
        let pairs = match words.first().is_some_and(|first| first.contains('=')) {
            true => words.iter().map(|word| word.split_once('=').ok_or(*word)).collect(),
            false => {
                let pair = text.split_once(char::is_whitespace).map(|(name, rest)| (name, rest.trim_start()));
                vec![pair.ok_or(text)]
            }
        };
        let expand = |pair: Result<(&str, &str), &str>| {
            let (name, value) = pair.map_err(|word| invalid(format!("{word:.100} is not NAME=value")))?;
            Ok((expander.word(name, &self.variables)?, expander.word(value, &self.variables)?))
        };
        pairs.into_iter().map(expand).collect()
    }

    fn set_env(&mut self, name: String, value: String) -> Result<()> {
        check_name(&name)?;
        self.config.set_variable(&name, &value);
        self.variables.insert(name, value);
        Ok(())
    }

    /// Adds to a member of the configuration that is an object.
    fn extend(&mut self, key: &str, more: impl Iterator<Item = (String, Value)>) -> Result<()> {
        let mut all: BTreeMap<String, Value> = self.config.member(key)?.unwrap_or_default();
        all.extend(more);
        self.config.set_member(key, Some(&all))
    }
}

/// Each as `80/tcp`. `text` may have ranges, and ports of a host, which mean nothing here.
fn ports(text: &str) -> Result<Vec<String>> {
    let mut ports = Vec::new();
    for word in text.to_lowercase().split_whitespace() {
        let (numbers, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
        let numbers = numbers.rsplit(':').next().unwrap_or(numbers);
        let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
        match (first.parse::<u16>(), last.parse::<u16>(), protocol) {
            _ if ports.len() > MAX_PORTS => return Err(invalid("too many ports are exposed")),
            (Ok(first), Ok(last), "tcp" | "udp" | "sctp") if first <= last => {
                ports.extend((first..=last).map(|port| format!("{port}/{protocol}")));
            }
            _ => return Err(invalid(format!("{word:.100} is not a port"))),
        }
    }
    Ok(ports)
}

fn healthcheck(command: Option<&Command>, flags: &[Flag]) -> Result<Value> {
    let test = match command {
        None => vec!["NONE".into()],
        Some(Command::Exec(argv)) => [&["CMD".into()], &argv[..]].concat(),
        Some(Command::Shell(text)) => vec!["CMD-SHELL".into(), text.clone()],
    };
    let mut check = json!({"Test": test});
    for (name, value) in flags {
        let value = value.trim_matches(['"', '\'']);
        let (key, number) = match &**name {
            "interval" => ("Interval", nanoseconds(value)),
            "timeout" => ("Timeout", nanoseconds(value)),
            "start-period" => ("StartPeriod", nanoseconds(value)),
            "start-interval" => ("StartInterval", nanoseconds(value)),
            "retries" => ("Retries", value.parse().ok()),
            _ => return Err(unknown_flag(name)),
        };
        if let number @ 1.. = number.ok_or_else(|| invalid(format!("--{name} cannot be {value:.100}")))? {
            check[key] = number.into();
        }
    }
    Ok(check)
}

/// A duration as Go writes one, such as `1m30s` or `0.5h`.
fn nanoseconds(mut text: &str) -> Option<u64> {
    const UNITS: [(&str, f64); 7] =
        [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let mut seconds = 0.0;
    while !matches!(text, "" | "0") {
        let (number, rest) = text.split_at(text.find(char::is_alphabetic)?);
        let (rest, unit) = UNITS.iter().find_map(|(name, unit)| Some((rest.strip_prefix(name)?, unit)))?;
        seconds += number.parse::<f64>().ok()? * unit;
        text = rest;
    }
    std::time::Duration::try_from_secs_f64(seconds).ok()?.as_nanos().try_into().ok()
}
