//! Values that are spelt the same in a flag and in the file.

use std::str::FromStr;

use clap::ValueEnum;
use isoexec_protocol::IsolatorKind;
use serde::Deserialize;
use tracing::Level;

/// A TOML value, to be read as the flag's text would be.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a whole number that is not negative")]
enum Text {
    Number(u64),
    String(String),
}

macro_rules! from_text {
    ($($name:ty),*) => {$(
        impl TryFrom<Text> for $name {
            type Error = String;

            fn try_from(text: Text) -> Result<Self, String> {
                match text {
                    Text::Number(number) => number.to_string().parse(),
                    Text::String(string) => string.parse(),
                }
            }
        }
    )*};
}

from_text!(Size, LogLevel, ExecdUrl);

/// A number of bytes. `K`, `Ki` and `KiB` are 1024, and `KB` is 1000.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Text")]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let (digits, unit) = lower.split_at(lower.find(|c: char| !c.is_ascii_digit()).unwrap_or(lower.len()));
        let factor = match unit.trim_start().as_bytes() {
            b"" | b"b" => Some(1),
            [prefix, rest @ ..] => {
                (1..).zip(b"kmgt").find(|(_, known)| *known == prefix).and_then(|(power, _)| match rest {
                    b"" | b"i" | b"ib" => Some(1024_u64.pow(power)),
                    b"b" => Some(1000_u64.pow(power)),
                    _ => None,
                })
            }
        };
        let bytes = factor.and_then(|factor| digits.parse::<u64>().ok()?.checked_mul(factor));
        bytes.map(Self).ok_or_else(|| format!("{text:?} is not a size such as 1048576 or 512MiB"))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Text")]
pub struct LogLevel(pub Level);

impl FromStr for LogLevel {
    type Err = String;

    /// The numbers are upstream's.
    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<u32>() {
            Ok(0..=3) => Ok(Self(Level::ERROR)),
            Ok(4) => Ok(Self(Level::WARN)),
            Ok(5 | 6) => Ok(Self(Level::INFO)),
            Ok(_) => Ok(Self(Level::DEBUG)),
            Err(_) => {
                text.parse().map(Self).map_err(|_| format!("{text:?} is not error, warn, info or debug"))
            }
        }
    }
}

/// The `host:port` of an `http://` URL.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Text")]
pub struct ExecdUrl(pub String);

impl FromStr for ExecdUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = text
            .parse::<hyper::Uri>()
            .ok()
            .filter(|url| url.scheme_str() == Some("http") && url.path() == "/");
        let address = url.and_then(|url| Some(format!("{}:{}", url.host()?, url.port_u16().unwrap_or(80))));
        address.map(Self).ok_or_else(|| format!("{text:?} is not of the form http://HOST:PORT"))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Debug, Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Isolator {
    Bwrap,
    Native,
}

impl From<Isolator> for IsolatorKind {
    fn from(isolator: Isolator) -> Self {
        match isolator {
            Isolator::Bwrap => Self::Bwrap,
            Isolator::Native => Self::Native,
        }
    }
}

/// The kernel's smallest quota is a hundredth of a CPU.
#[expect(clippy::cast_possible_truncation, reason = "the range is checked")]
pub fn millicpus(cpus: f64) -> Result<u64, &'static str> {
    (0.01..=4096.0)
        .contains(&cpus)
        .then(|| (cpus * 1000.0).round() as u64)
        .ok_or("must be between 0.01 and 4096")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        let parsed = ["7", "8G", "512 MiB", "1Ki", "2kB", "1.5G", "-1", "G", "99999999T"]
            .map(|text| text.parse::<Size>().ok().map(|size| size.0));
        assert_eq!(
            parsed,
            [Some(7), Some(8 << 30), Some(512 << 20), Some(1024), Some(2000), None, None, None, None]
        );
    }
}
