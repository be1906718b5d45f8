//! Puts C's names in the library's messages, whose remedies name Rust's.

/// Each Rust item that a message of a C call can name, and what does its job in C.
const NAMES: &[(&str, &str)] = &[(
    "Inbox::set_max_outcome",
    "the `max_outcome` of plancast_inbox_open()",
)];

pub(crate) fn for_c(message: &str) -> String {
    let replace = |message: String, (rust, c): &(&str, &str)| message.replace(rust, c);
    NAMES.iter().fold(message.into(), replace)
}
