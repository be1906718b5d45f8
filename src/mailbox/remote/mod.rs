//! The consumer's end of mailboxes that are on other hosts.

mod download;
mod stop;

pub(super) use download::Download;
pub(super) use stop::Stop;
