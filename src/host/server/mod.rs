//! A service on a socket.
//!
//! `event_loop` joins the listener, the service and the `clients`, each of which is a `client`, and
//! the `sources` that this writer has dialled itself. An
//! event costs the same however many connections there are, and a turn of the loop stops giving
//! out work after a few milliseconds: what is left waits in a queue for the next.

mod builder;
mod client;
mod clients;
mod event_loop;
mod handle;
mod sources;

pub use builder::ServerBuilder;
pub use event_loop::Server;
pub use handle::ServerHandle;
