//! An image's configuration, read as Docker reads it: Go matches a key in any letter case, and the last one counts.
//!
//! What we do not act on stays JSON text, since a tree of values can be a hundred times as large.

use std::fmt;

use isoexec_protocol::{Kind, Result};
use serde::de::{self, DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::ser::{self, SerializeMap};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{from_str, to_string};

use crate::Digest;
use crate::oci::{self, Platform};

/// A `config` is read at every create, and is part of every listing.
const MAX_CONFIG_BYTES: usize = 1 << 20;

/// How an image is to be run: the `config` of its configuration. Docker writes `null` for what is empty.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Config {
    pub user: Option<String>,
    /// Each as `NAME=value`.
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    /// Labels, ports and whatever else it has, as the members of a JSON object without its braces.
    rest: String,
}

/// The whole document, as far as we read it.
pub struct Configuration {
    /// A part that is missing or empty is this machine's.
    pub platform: Platform,
    pub config: Config,
    /// Oldest first.
    pub diff_ids: Vec<Digest>,
}

impl Configuration {
    pub fn parse(json: &[u8]) -> Result<Self> {
        const WHAT: &str = "the image's configuration";
        let invalid = |error| oci::invalid(WHAT, &error);
        let document: Box<RawValue> = oci::parse(WHAT, json)?;
        let (mut platform, mut config, mut diff_ids) = (Platform::host(), "null", None);
        let set = |part: &mut String, value| {
            let given = from_str::<Option<String>>(value)?.filter(|given| !given.is_empty());
            given.into_iter().for_each(|given| *part = given);
            Ok(())
        };
        for_each_member(document.get(), |key, value| {
            match &*key.to_ascii_lowercase() {
                "architecture" => return set(&mut platform.architecture, value.get()),
                "os" => return set(&mut platform.os, value.get()),
                "config" => config = value.get(),
                "rootfs" => for_each_member(value.get(), |key, value| {
                    if key.eq_ignore_ascii_case("diff_ids") {
                        diff_ids = from_str(value.get())?;
                    }
                    Ok(())
                })?,
                _ => {}
            }
            Ok(())
        })
        .map_err(invalid)?;
        if config.len() > MAX_CONFIG_BYTES {
            return Err(Kind::TooLarge.because(format!(
                "the config in {WHAT} has {} bytes, and the most is {MAX_CONFIG_BYTES}",
                config.len()
            )));
        }
        let config = from_str(config).and_then(|Readable| Config::parse(config)).map_err(invalid)?;
        Ok(Self { platform, config, diff_ids: diff_ids.unwrap_or_default() })
    }
}

impl Config {
    /// Sets a variable of `env`, in its place if it has one.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        let env = self.env.get_or_insert_default();
        let is_same = |pair: &&mut String| pair.split_once('=').is_some_and(|(other, _)| other == name);
        match env.iter_mut().rfind(is_same) {
            Some(pair) => *pair = format!("{name}={value}"),
            None => env.push(format!("{name}={value}")),
        }
    }

    /// One of the members that have no field here, such as `Labels`.
    pub fn member<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let rest = format!("{{{}}}", self.rest);
        let mut found = "null";
        let read = for_each_member(&rest, |name, value| {
            found = if name.eq_ignore_ascii_case(key) { value.get() } else { found };
            Ok(())
        });
        read.and_then(|()| from_str(found))
            .map_err(|error| oci::invalid(&format!("the image's {key}"), &error))
    }

    /// Sets or removes such a member.
    pub fn set_member(&mut self, key: &str, value: Option<&impl Serialize>) -> Result<()> {
        let mut members = Vec::new();
        let mut rewrite = || {
            for_each_member(&format!("{{{}}}", self.rest), |name, value| {
                if !name.eq_ignore_ascii_case(key) {
                    members.push(format!("{}:{value}", to_string(name)?));
                }
                Ok(())
            })?;
            value.iter().try_for_each(|value| {
                members.push(format!("{}:{}", to_string(key)?, to_string(value)?));
                Ok(())
            })
        };
        rewrite().map_err(|error| oci::invalid(&format!("the image's {key}"), &error))?;
        self.rest = members.join(",");
        Ok(())
    }

    fn parse(json: &str) -> serde_json::Result<Self> {
        let mut config = Self::default();
        for_each_member(json, |key, value| {
            let value = value.get();
            match &*key.to_ascii_lowercase() {
                "user" => config.user = from_str(value)?,
                "env" => config.env = from_str(value)?,
                "workingdir" => config.working_dir = from_str(value)?,
                "entrypoint" => config.entrypoint = words(value)?,
                "cmd" => config.cmd = words(value)?,
                _ => {
                    let comma = if config.rest.is_empty() { "" } else { "," };
                    // JSON has these only between its tokens.
                    let value = value.replace(['\n', '\r', '\t'], "");
                    config.rest += &format!("{comma}{}:{value}", to_string(key)?);
                }
            }
            Ok(())
        })?;
        Ok(config)
    }
}

/// A string is one word.
fn words(json: &str) -> serde_json::Result<Option<Vec<String>>> {
    if json.starts_with('"') { Ok(Some(vec![from_str(json)?])) } else { from_str(json) }
}

impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        Self::parse(Box::<RawValue>::deserialize(json)?.get()).map_err(de::Error::custom)
    }
}

impl Serialize for Config {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut object = to.serialize_map(None)?;
        object.serialize_entry("User", &self.user)?;
        object.serialize_entry("Env", &self.env)?;
        object.serialize_entry("WorkingDir", &self.working_dir)?;
        object.serialize_entry("Entrypoint", &self.entrypoint)?;
        object.serialize_entry("Cmd", &self.cmd)?;
        for_each_member(&format!("{{{}}}", self.rest), |key, value| {
            object.serialize_entry(key, value).map_err(ser::Error::custom)
        })
        .map_err(ser::Error::custom)?;
        object.end()
    }
}

/// Calls `visit` with each member of an object, in order. `null` has none.
fn for_each_member<'a>(
    object: &'a str,
    visit: impl FnMut(&str, &'a RawValue) -> serde_json::Result<()>,
) -> serde_json::Result<()> {
    struct Members<F>(F);

    impl<'a, F: FnMut(&str, &'a RawValue) -> serde_json::Result<()>> Visitor<'a> for Members<F> {
        type Value = ();

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_unit<E>(self) -> Result<(), E> {
            Ok(())
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<(), A::Error> {
            while let Some((key, value)) = members.next_entry::<String, _>()? {
                self.0(&key, value).map_err(|error| de::Error::custom(format!("{key:.40?}: {error}")))?;
            }
            Ok(())
        }
    }

    serde_json::Deserializer::from_str(object).deserialize_any(Members(visit))
}

/// JSON of which nothing is kept. Unlike raw text, it is checked for its depth, its numbers and its escapes, so that one
/// image cannot make a whole listing unreadable to clients.
struct Readable;

impl<'de> Deserialize<'de> for Readable {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $kind)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for Readable {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Self) = items.next_element()? {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self, A::Error> {
        while let Some((Self, Self)) = members.next_entry()? {}
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with_config(config: &str) -> Result<Config> {
        Configuration::parse(format!(r#"{{"config": {config}}}"#).as_bytes()).map(|it| it.config)
    }

    #[test]
    fn what_docker_runs_is_read_as_docker_reads_it() {
        let config = json!({"user": "1000", "ENV": ["A=b"], "workingdir": "/w", "cmd": "a b", "entryPoint": "e", "L": [1]});
        let document =
            json!({"Architecture": "", "CONFIG": config, "RootFS": {"Diff_IDs": [Digest::of("")]}});
        let read = Configuration::parse(format!("{document:#}").as_bytes()).unwrap();
        assert_eq!((read.platform, read.diff_ids), (Platform::host(), vec![Digest::of("")]));
        let expected = json!({"User": "1000", "Env": ["A=b"], "WorkingDir": "/w", "Cmd": ["a b"], "Entrypoint": ["e"], "L": [1]});
        assert_eq!(json!(read.config), expected);
        assert_eq!(from_str::<Config>(&serde_json::to_string(&read.config).unwrap()).unwrap(), read.config);

        let foreign = Configuration::parse(br#"{"OS": "windows", "ARCHITECTURE": "s390x"}"#).unwrap();
        assert_eq!(foreign.platform.to_string(), "windows/s390x");
        assert_eq!(with_config(r#"{"User": "0", "user": "7"}"#).unwrap().user.unwrap(), "7");
        assert_eq!(with_config("null"), Ok(Config::default()));
    }

    #[test]
    fn the_rest_stays_text_and_is_bounded_and_readable() {
        let rest = |count| format!(r#""X":[{}0]"#, r#"{"":0},"#.repeat(count));
        assert_eq!(with_config(&format!("{{{}}}", rest(100_000))).unwrap().rest, rest(100_000));
        assert_eq!(with_config(&format!("{{{}}}", rest(550_000))).unwrap_err().kind, Kind::TooLarge);
        for value in ["1e999", r#""\ud800""#, &("[".repeat(200) + &"]".repeat(200))] {
            assert_eq!(with_config(&format!(r#"{{"X": {value}}}"#)).unwrap_err().kind, Kind::Invalid);
        }
        assert!(with_config(r#"{"User": 0}"#).unwrap_err().message.contains("User"));
    }
}
