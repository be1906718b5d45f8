//! Leaves out of a launch message the session options that the executor has anyway.
//!
//! Ballista sends every option with every task, and the executor applies them to its own
//! defaults. The scheduler cannot see those defaults. It guesses that they equal its own, and
//! sends a digest of the result that it expects. An executor that arrives at another result
//! rejects the task, and gets it again with all options.

use ballista_core::extension::SessionConfigHelperExt;
use ballista_core::serde::protobuf::KeyValuePair;
use datafusion::prelude::SessionConfig;

/// Their defaults are the machine's number of cores, so the guess would often be wrong.
const ALWAYS_SENT: [&str; 2] = [
    "datafusion.execution.target_partitions",
    "datafusion.execution.planning_concurrency",
];

pub(crate) struct Cut {
    pub kept: Vec<KeyValuePair>,
    pub digest: u64,
}

impl Cut {
    /// `None` if an executor with these `defaults` needs `all` of the options.
    pub fn new(defaults: &SessionConfig, all: &[KeyValuePair]) -> Option<Self> {
        let apply = |options| defaults.clone().update_from_key_value_pair(options);
        let unchanged = checked(defaults);
        let is_unchanged = |option: &KeyValuePair| {
            let found = unchanged.binary_search_by(|other| other.key.cmp(&option.key));
            found.is_ok_and(|index| unchanged[index] == *option)
        };

        let kept: Vec<_> = all
            .iter()
            .filter(|option| option.value.is_some())
            .filter(|option| ALWAYS_SENT.contains(&&*option.key) || !is_unchanged(option))
            .cloned()
            .collect();

        // Setting one option can change others, which a later one would have set back.
        let expected = digest(&apply(all));
        if digest(&apply(&kept)) != expected {
            return None;
        }
        Some(Self {
            kept,
            digest: expected,
        })
    }
}

pub(crate) fn digest(config: &SessionConfig) -> u64 {
    let mut hasher = blake3::Hasher::new();
    for option in checked(config) {
        hasher.update(&prost::Message::encode_length_delimited_to_vec(&option));
    }
    let mut digest = [0; 8];
    hasher.finalize_xof().fill(&mut digest);
    u64::from_le_bytes(digest)
}

/// The options that may be left out, sorted by key. A user's extension may exist on one side
/// only, or hold an executor's secrets, so its options are always sent and never hashed.
fn checked(config: &SessionConfig) -> Vec<KeyValuePair> {
    let mut options = config.to_key_value_pairs();
    options.retain(|option| {
        matches!(
            option.key.split_once('.'),
            Some(("datafusion" | "ballista", _))
        )
    });
    options.sort_unstable_by(|a, b| a.key.cmp(&b.key));
    options
}

#[cfg(test)]
mod tests {
    use ballista_core::utils::default_config_producer as defaults;

    use super::*;

    fn cut(session: &SessionConfig) -> Cut {
        Cut::new(&defaults(), &session.to_key_value_pairs()).unwrap()
    }

    #[test]
    fn an_executor_with_other_cores_arrives_at_the_sessions_options() {
        let session = defaults().with_batch_size(77);
        let cut = cut(&session);
        assert_eq!(cut.kept.len(), 1 + ALWAYS_SENT.len());

        let executor = defaults()
            .with_target_partitions(999)
            .set_usize(ALWAYS_SENT[1], 999);
        let executor = executor.update_from_key_value_pair(&cut.kept);
        assert_eq!(checked(&executor), checked(&session));
        assert_eq!(digest(&executor), cut.digest);
    }

    #[test]
    fn an_executor_with_another_default_notices() {
        let cut = cut(&defaults());
        let executor = defaults()
            .with_batch_size(77)
            .update_from_key_value_pair(&cut.kept);
        assert_ne!(digest(&executor), cut.digest);
    }

    #[test]
    fn options_of_an_extension_are_kept() {
        let own = KeyValuePair {
            key: "s3.region".into(),
            value: Some("north".into()),
        };
        let all = [defaults().to_key_value_pairs(), vec![own.clone()]].concat();
        assert!(Cut::new(&defaults(), &all).unwrap().kept.contains(&own));
    }

    #[test]
    fn nothing_is_cut_when_one_option_would_overwrite_another() {
        let set = |key: &str, value: &str| KeyValuePair {
            key: format!("datafusion.optimizer.{key}"),
            value: Some(value.into()),
        };
        let all = [
            set("enable_dynamic_filter_pushdown", "true"),
            set("enable_join_dynamic_filter_pushdown", "false"),
        ];
        assert!(Cut::new(&defaults(), &all).is_none());
    }
}
