//! The store's public handles.

mod cache;
mod doorbell;
mod reader;
mod reservation;
mod store;
mod view;
mod writer;

pub use cache::{Cache, Lookup, Vacancy};
pub use doorbell::Doorbell;
pub use reader::Reader;
pub use reservation::Reservation;
pub use store::{Store, StoreOptions};
pub use view::{SharedBytes, View};
pub use writer::Writer;
