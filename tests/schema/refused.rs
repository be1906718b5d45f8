//! Types that must not compile. This is no module: `compile_errors.rs` gives it to the compiler.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicUsize;

use plancast::rkyv::{self, Archive, Serialize, with};
use plancast::Schema;

#[derive(Archive, Serialize, Schema)]
#[rkyv(crate = rkyv)]
struct Sizes {
    fine: u64,
    rows: usize, // error: use a type of fixed width
    delta: isize, // error: use a type of fixed width
    bytes: NonZeroUsize, // error: use a type of fixed width
    nested: Vec<Option<(u8, usize)>>, // error: use a type of fixed width
    keys: BTreeMap<usize, u8>, // error: use a type of fixed width
    #[rkyv(with = with::AsBox)] // error: use a type of fixed width
    boxed: usize,
    #[rkyv(with = with::Niche)] // error: use a type of fixed width
    niched: Option<NonZeroUsize>,
    #[rkyv(with = with::AtomicLoad<with::Relaxed>)] // error: use a type of fixed width
    counter: AtomicUsize,
}

#[derive(Archive, Serialize, Schema)]
#[rkyv(crate = rkyv)]
enum Limit<T> {
    Generic(T),
    Rows(usize), // error: use a type of fixed width
}

#[derive(Archive, Serialize, Schema)]
#[rkyv(crate = rkyv, attr(repr(align(64))))]
struct Line(u8); // error: lower its `repr(align)`

#[derive(Archive, Serialize, Schema)]
#[rkyv(crate = rkyv)]
struct Lines { // error: lower its `repr(align)`
    fine: u8,
    first: Line, // error: lower its `repr(align)`
}

#[derive(Archive, Serialize)]
#[rkyv(crate = rkyv)]
struct Underived(u8);

impl Schema for Underived { // error: derive `plancast::Schema` for it
    const NAME: &str = "engine.Underived/1";
}

#[derive(Archive, Serialize, Schema)]
#[rkyv(crate = rkyv)]
struct Outer {
    inner: Vec<Underived>, // error: derive `plancast::Schema` for it
}

#[derive(Schema)]
#[schema(nmae = "engine.Scan/1")] // error: expected `name`
struct Misspelt;

#[derive(Archive, Serialize, Schema)]
#[rkyv(crate = rkyv)]
struct Positions {
    #[schema(foreign = "map/1")]
    by_name: BTreeMap<String, usize>, // error: use a type of fixed width
}

#[derive(Schema)]
#[rkyv(as = Elsewhere)] // error: leave out `as`
enum Join {
    Semi,
    Anti,
}

// The compiler's own words must do for an `Archive` that is written by hand.
#[derive(Schema)]
struct ByHand {
    rows: u64, // error: `ByHandResolver`
}

struct ByHandResolver;

impl Archive for ByHand {
    type Archived = rkyv::Archived<u64>;
    type Resolver = ByHandResolver;

    fn resolve(&self, _: ByHandResolver, out: rkyv::Place<Self::Archived>) {
        out.write(self.rows.into());
    }
}

impl<S: rkyv::rancor::Fallible + ?Sized> Serialize<S> for ByHand {
    fn serialize(&self, _: &mut S) -> Result<ByHandResolver, S::Error> {
        Ok(ByHandResolver)
    }
}
