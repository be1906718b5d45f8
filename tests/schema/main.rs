//! Typed values: what `#[derive(Schema)]` accepts, tells apart and refuses.

#![forbid(unsafe_code)] // The derive must work in a crate that says so.

/// Derives what a typed value needs for each item.
macro_rules! schemas {
    ($($item:item)*) => {$(
        #[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
        #[allow(dead_code)]
        $item
    )*};
}

/// As `schemas`, for types that contain themselves.
macro_rules! recursive_schemas {
    ($($item:item)*) => {
        schemas! {$(
            #[rkyv(serialize_bounds(
                __S: rkyv::ser::Writer + rkyv::ser::Allocator + rkyv::ser::Sharing,
                __S::Error: rkyv::rancor::Source,
            ))]
            #[rkyv(bytecheck(bounds(
                __C: rkyv::validation::ArchiveContext + rkyv::validation::SharedContext,
                __C::Error: rkyv::rancor::Source,
            )))]
            $item
        )*}
    };
}

mod compile_errors;
mod depth;
mod fingerprints;
mod names;
mod types;

use plancast::{ErrorKind, Plan, Result, Schema};

fn read<T: Schema>(plan: &Plan) -> Result<&rkyv::Archived<T>> {
    plan.view().common()?.get::<T>()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("it was accepted");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}
