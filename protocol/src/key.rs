//! The names that users see for tasks, and how they are compared without being spelled out.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{ClusterId, Digest, TaskId};

/// A task's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Key {
    Text(Box<str>),
    /// A Python number or tuple, as its `repr`. It never equals the text that is spelled alike.
    Literal(Box<str>),
}

impl Key {
    /// What keys are compared by. It agrees with [`KeySpec::digest`].
    #[doc(hidden)]
    pub fn digest(&self) -> Digest {
        match self {
            Self::Text(text) => match split_token(text) {
                Some((name, token)) => named_token(name, token),
                None => Digest::of(text.as_bytes()),
            },
            Self::Literal(repr) => Digest(0, 0).then(Digest::of(repr.as_bytes())),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Text(text) | Self::Literal(text)) = self;
        f.write_str(text)
    }
}

impl From<&str> for Key {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

/// How a task gets its key. The first two read `<function name>-<32 hex digits>`, spelled on demand.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeySpec {
    /// Shared with no other task: the digits come from the cluster and the task's id.
    Unique,
    /// A pure task: the digits are a hash of its function, arguments and inputs.
    Token(Digest),
    Given(Key),
}

impl KeySpec {
    pub fn key(&self, function_name: &str, cluster: ClusterId, task: TaskId) -> Key {
        let spell = |token: Digest| Key::Text(format!("{function_name}-{token}").into());
        match self {
            Self::Unique => spell(unique_token(cluster, task)),
            Self::Token(token) => spell(*token),
            Self::Given(key) => key.clone(),
        }
    }

    /// The digest of [`Self::key`]. For a unique key, its low half is the task's id.
    pub fn digest(&self, function_name: &str, cluster: ClusterId, task: TaskId) -> Digest {
        match self {
            Self::Unique => named_token(function_name, unique_token(cluster, task)),
            Self::Token(token) => named_token(function_name, *token),
            Self::Given(key) => key.digest(),
        }
    }
}

fn unique_token(cluster: ClusterId, task: TaskId) -> Digest {
    Digest(cluster.0.as_u64_pair().0, task.0)
}

fn named_token(name: &str, token: Digest) -> Digest {
    // The low half stays readable, and the high half depends on all three parts.
    let seed = xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), token.1);
    Digest(token.0 ^ seed, token.1)
}

fn split_token(text: &str) -> Option<(&str, Digest)> {
    let (name, digits) = text.rsplit_once('-')?;
    let canonical = digits.len() == 32 && digits.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
    canonical.then(|| Some((name, u128::from_str_radix(digits, 16).ok()?.into())))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_spelled_out_has_the_digest_of_its_spec() {
        let (cluster, task) = (ClusterId::random(), TaskId(77));
        for spec in [KeySpec::Unique, KeySpec::Token(Digest(1, 2)), KeySpec::Given("x".into())] {
            assert_eq!(spec.key("a-b", cluster, task).digest(), spec.digest("a-b", cluster, task));
        }
    }

    #[test]
    fn keys_that_differ_in_name_case_or_type_differ() {
        let digits = "ab".repeat(16);
        let digest = |text: String| Key::from(text.as_str()).digest();
        assert_ne!(digest(format!("f-{digits}")), digest(format!("g-{digits}")));
        assert_ne!(digest(format!("f-{digits}")), digest(format!("f-{}", digits.to_uppercase())));
        assert_ne!(Key::from("1").digest(), Key::Literal("1".into()).digest());
    }
}
