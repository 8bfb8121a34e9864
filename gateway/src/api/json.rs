//! Parsing a JSON body, in memory that is in proportion to its size whatever it holds.

use isoexec_protocol::Kind;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use super::error::{Result, invalid};

/// A body this small cannot parse into much.
const SMALL_BYTES: usize = 32 << 10;
/// Several times what the largest batch of paths needs.
const MAX_VALUES: usize = 200_000;
const MAX_OBJECTS: usize = 40_000;

pub fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let text = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii() {
        b"" | b"null" => b"{}",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..] => {
            return Err(invalid("body", "JSON must be UTF-8, not UTF-16"));
        }
        text => text,
    };
    // The parser quotes a misplaced string in its error, escaped to six times its size. So it first gets a short one.
    if text.len() > SMALL_BYTES
        && let Some(outline) = outline(text)?
    {
        parse::<T>(&outline)?;
    }
    parse(text)
}

/// `text` with a note in place of each long string, if it has any. Fails if it has too many values.
fn outline(text: &[u8]) -> Result<Option<Vec<u8>>> {
    let (mut values, mut objects) = (0, 0);
    let (mut outline, mut copied) = (Vec::new(), 0);
    let mut at = 0;
    while let Some(&byte) = text.get(at) {
        at += 1;
        match byte {
            b',' | b'[' => values += 1,
            b'{' => objects += 1,
            b'"' => {
                let length = string_length(&text[at..]);
                if length > SMALL_BYTES {
                    outline.extend_from_slice(&text[copied..at]);
                    outline.extend(format!("(a string of {length} bytes)").bytes());
                    copied = at + length;
                }
                at += length + 1;
            }
            _ => {}
        }
        if values > MAX_VALUES || objects > MAX_OBJECTS {
            let limit = format!("the body has over {MAX_VALUES} values or {MAX_OBJECTS} objects");
            return Err(Kind::TooLarge.because(limit).into());
        }
    }
    Ok((copied > 0).then(|| [&outline, &text[copied..]].concat()))
}

/// How far it is to the quote that ends a string, or else to the end.
fn string_length(text: &[u8]) -> usize {
    let is_escaped = |at: usize| text[..at].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1;
    memchr::memchr_iter(b'"', text).find(|&at| !is_escaped(at)).unwrap_or(text.len())
}

fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    // Only a body that fails is looked at more closely, since that costs time.
    serde_json::from_slice(text).or_else(|error| {
        let as_given = serde_json::from_slice::<Value>(text).ok();
        let mended = as_given.and_then(|mut value| make_numbers_whole(&mut value).then(|| value.to_string()));
        let text = mended.as_ref().map_or(text, String::as_bytes);
        match serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(text)) {
            Ok(parsed) if mended.is_some() => Ok(parsed),
            Err(error) if error.path().iter().any(|segment| !matches!(segment, Segment::Unknown)) => {
                Err(invalid(error.path(), error.inner()))
            }
            _ => Err(invalid("body", error)),
        }
    })
}

/// Python writes a timeout of thirty seconds as `30.0` as readily as `30`. Says whether there was any such number.
fn make_numbers_whole(value: &mut Value) -> bool {
    let each = |any, inner| make_numbers_whole(inner) | any;
    match value {
        Value::Number(number) => {
            let whole = number.to_string().strip_suffix(".0").and_then(|whole| whole.parse().ok());
            whole.map(|whole| *number = whole).is_some()
        }
        Value::Array(items) => items.iter_mut().fold(false, each),
        Value::Object(fields) => fields.values_mut().fold(false, each),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_strings_are_read_whole_and_their_punctuation_is_not_counted() {
        let texts = ["{,\"\\".repeat(MAX_VALUES + 1), "short\\".into(), "é".repeat(SMALL_BYTES)];
        assert_eq!(parse_json::<Vec<String>>(&serde_json::to_vec(&texts).unwrap()).unwrap(), texts);
    }
}
