//! `plancast inspect`.

mod formats;
mod refusals;
mod shapes;
mod support;
mod wrapping;
