//! Fields that a message gained after its first release.
//!
//! bincode writes fields by position, so a released struct cannot grow in place. A later field is marked
//! `#[serde(default, with = "appended::NAME")]`. It takes no room in the message's body, and travels by name in an
//! *appendix*. While it has its default value it is not sent at all, so an earlier release gets the very bytes that
//! it knows. In JSON it is an ordinary field.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::ChannelError;
use crate::frame::{decode_exactly, encode_into};

/// For each field's name, its encoded values in the order that they occur in the message. An empty one is the default.
pub(crate) type Appendix = BTreeMap<String, VecDeque<Vec<u8>>>;

thread_local! {
    /// The appendix of the message being encoded or decoded. serde has no way to pass one down to a field.
    static CURRENT: RefCell<Appendix> = const { RefCell::new(BTreeMap::new()) };
}

/// Declares a module for `#[serde(with)]` for each name. A name is never used for two fields.
macro_rules! fields {
    ($($name:ident),* $(,)?) => {$(
        pub(crate) mod $name {
            use serde::{Deserializer, Serializer};

            pub fn serialize<T: super::Field, S: Serializer>(value: &T, to: S) -> Result<S::Ok, S::Error> {
                super::serialize(stringify!($name), value, to)
            }

            pub fn deserialize<'de, T: super::Field, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
                super::deserialize(stringify!($name), from)
            }
        }
    )*};
}

fields!(access, bash_state, cleared, exclude, failures, filter, keep_special_bits, warnings);
fields!(env_removed, own_gid, own_groups);
fields!(own_uid, root, session_cwd, session_envs, session_user);
fields!(argv, foreground_stdin_open, fractional_timeout, fresh, max_output_bytes, run_user);
fields!(resume, root_snapshot, step);
fields!(since);
fields!(log_wait, run_truncated, stream_truncated);
fields!(allow, is_relayed, names_network);
fields!(kept_alive_at, needs_keepalive, provenance);
fields!(steps_aside, tty);
fields!(commits_dir, socket_time);

pub(crate) trait Field: Serialize + DeserializeOwned + Default + PartialEq {}

impl<T: Serialize + DeserializeOwned + Default + PartialEq> Field for T {}

/// Runs `work` with `appendix` as the current one, and returns what is left of it that is not all defaults.
pub(crate) fn with<T>(appendix: Appendix, work: impl FnOnce() -> T) -> (T, Appendix) {
    let outer = CURRENT.replace(appendix);
    let result = work();
    let mut left = CURRENT.replace(outer);
    left.retain(|_, values| values.iter().any(|value| !value.is_empty()));
    (result, left)
}

fn serialize<T: Field, S: Serializer>(name: &str, value: &T, to: S) -> Result<S::Ok, S::Error> {
    if to.is_human_readable() {
        return value.serialize(to);
    }
    let encoded = encode_value(value).map_err(ser::Error::custom)?;
    CURRENT.with_borrow_mut(|appendix| appendix.entry(name.into()).or_default().push_back(encoded));
    to.serialize_unit()
}

fn deserialize<'de, T: Field, D: Deserializer<'de>>(name: &str, from: D) -> Result<T, D::Error> {
    if from.is_human_readable() {
        return T::deserialize(from);
    }
    <()>::deserialize(from)?;
    let encoded = CURRENT.with_borrow_mut(|appendix| appendix.get_mut(name)?.pop_front());
    decode_value(&encoded.unwrap_or_default()).map_err(de::Error::custom)
}

/// A value has an appendix of its own, so that its type can grow too.
fn encode_value<T: Field>(value: &T) -> Result<Vec<u8>, ChannelError> {
    let mut encoded = Vec::new();
    if *value != T::default() {
        let mut body = Vec::new();
        let (written, appendix) = with(Appendix::new(), || encode_into(value, &mut body));
        written?;
        encode_into(&appendix, &mut encoded)?;
        encoded.extend(body);
    }
    Ok(encoded)
}

fn decode_value<T: Field>(encoded: &[u8]) -> Result<T, ChannelError> {
    if encoded.is_empty() {
        return Ok(T::default());
    }
    let (appendix, body) = crate::frame::decode_first(encoded)?;
    let (value, unknown) = with(appendix, || decode_exactly(body));
    // Whether an unknown field is an error is decided once, for the whole message.
    CURRENT.with_borrow_mut(|outer| {
        outer.extend(unknown.into_iter().map(|(name, values)| (format!("inner {name}"), values)));
    });
    value
}

#[cfg(test)]
mod tests {
    use serde::{Deserialize, Serialize};

    use crate::{ChannelError, Decoder, Frame, encode};

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Released {
        id: u8,
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Grown {
        id: u8,
        #[serde(default, with = "super::failures")]
        failures: Vec<Grown>,
    }

    fn plain(id: u8) -> Grown {
        Grown { id, failures: Vec::new() }
    }

    fn grown() -> Vec<Grown> {
        vec![plain(1), Grown { id: 2, failures: vec![Grown { id: 3, failures: vec![plain(4)] }] }, plain(5)]
    }

    fn decoded<M: serde::de::DeserializeOwned>(mut by: Decoder, frame: &[u8]) -> Result<M, ChannelError> {
        by.extend(frame);
        let Some(Frame::Message(message)) = by.take()? else { panic!("expected a whole message") };
        Ok(message)
    }

    #[test]
    fn a_field_with_its_default_changes_no_byte() {
        let released = encode(&[Released { id: 1 }, Released { id: 2 }]).unwrap();
        assert_eq!(encode(&[plain(1), plain(2)]).unwrap(), released);
        assert_eq!(decoded::<[Grown; 2]>(Decoder::default(), &released).unwrap(), [plain(1), plain(2)]);
    }

    #[test]
    fn a_field_arrives_at_any_depth() {
        assert_eq!(decoded::<Vec<Grown>>(Decoder::strict(), &encode(&grown()).unwrap()).unwrap(), grown());
    }

    #[test]
    fn an_unknown_field_is_passed_over_in_a_reply_and_refused_by_name_in_a_request() {
        let frame = encode(&grown()).unwrap();
        let read = decoded::<Vec<Released>>(Decoder::default(), &frame).unwrap();
        assert_eq!(read, [1, 2, 5].map(|id| Released { id }));
        let refusal = decoded::<Vec<Released>>(Decoder::strict(), &frame).unwrap_err();
        assert!(matches!(&refusal, ChannelError::UnknownField(name) if name == "failures"), "{refusal}");
    }
}
