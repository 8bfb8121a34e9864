//! The `WWW-Authenticate` header, in which a registry says how to log in.

use std::collections::BTreeMap;

/// One way to log in. The scheme and the parameters' names are in lower case.
#[derive(Debug, PartialEq, Eq)]
pub struct Challenge {
    pub scheme: String,
    parameters: BTreeMap<String, String>,
}

impl Challenge {
    /// All that one header holds. A word with no `=` after it begins the next.
    pub fn parse(header: &str) -> Vec<Self> {
        let mut challenges = Vec::<Self>::new();
        let mut rest = header;
        loop {
            rest = rest.trim_start_matches([' ', '\t', ',', '=']);
            let (word, after) = rest.split_at(rest.find([' ', '\t', ',', '=']).unwrap_or(rest.len()));
            if word.is_empty() {
                return challenges;
            }
            let word = word.to_ascii_lowercase();
            rest = after.trim_start();
            if let Some(text) = rest.strip_prefix('=') {
                let (value, after) = split_value(text.trim_start());
                rest = after;
                if let Some(challenge) = challenges.last_mut() {
                    challenge.parameters.insert(word, value);
                }
            } else {
                challenges.push(Self { scheme: word, parameters: BTreeMap::new() });
            }
        }
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }
}

/// The quoted or bare value at the start of `text`, and what follows it.
fn split_value(text: &str) -> (String, &str) {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_at(text.find([' ', ',']).unwrap_or(text.len()));
        return (value.into(), rest);
    };
    let mut value = String::new();
    let mut letters = quoted.chars();
    loop {
        match letters.next() {
            Some('"') | None => return (value, letters.as_str()),
            Some('\\') => value.extend(letters.next()),
            Some(letter) => value.push(letter),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn challenge(scheme: &str, parameters: &[(&str, &str)]) -> Challenge {
        let parameters = parameters.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Challenge { scheme: scheme.into(), parameters }
    }

    #[test]
    fn commas_part_parameters_and_challenges_but_not_quoted_values() {
        let header = r#"Negotiate, BASIC Realm = "a \"b\"", Bearer realm=https://a.test/t?x=1,scope="repository:a:pull,push""#;
        assert_eq!(
            Challenge::parse(header),
            [
                challenge("negotiate", &[]),
                challenge("basic", &[("realm", "a \"b\"")]),
                challenge(
                    "bearer",
                    &[("realm", "https://a.test/t?x=1"), ("scope", "repository:a:pull,push")]
                ),
            ]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_quoted_value_comes_back_whatever_follows(value in r#"[a ,="\\é]{0,9}"#, junk in r#"[ ,="\\é\t]{0,9}"#) {
            let quoted = value.replace('\\', r"\\").replace('"', "\\\"");
            let challenges = Challenge::parse(&format!("Bearer realm=\"{quoted}\"{junk}"));
            prop_assert_eq!(challenges[0].parameter("realm"), Some(&*value));
        }
    }
}
