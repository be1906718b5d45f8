//! Deep values are refused, and overflow no stack. A fault here ends the whole test program.

use std::collections::{BTreeMap, HashMap};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use rkyv::with;

use super::*;

recursive_schemas! {
    enum Expr {
        Column(u32),
        Or(#[rkyv(omit_bounds)] Box<Expr>, #[rkyv(omit_bounds)] Box<Expr>),
        Call(#[rkyv(omit_bounds)] Vec<Expr>),
        Case(#[rkyv(omit_bounds)] BTreeMap<u32, Expr>),
        Row(#[rkyv(omit_bounds)] HashMap<u32, Expr>),
        Common(#[rkyv(omit_bounds)] Arc<Expr>, #[rkyv(omit_bounds)] Arc<Expr>),
        Not(#[rkyv(omit_bounds, with = with::Niche)] Option<Box<Expr>>),
        Cast(#[rkyv(omit_bounds)] Option<Box<(String, Option<[Expr; 1]>)>>),
    }

    /// It has the least that a level can have.
    struct Chain(#[rkyv(omit_bounds)] Option<Box<Chain>>);

    /// Each level takes kilobytes of the serializer's stack.
    struct Wide([String; 100], #[rkyv(omit_bounds)] Option<Box<Wide>>);
}

const LEAF: Expr = Expr::Column(0);

/// The ways to put an expression one level down.
const NESTINGS: [fn(Expr) -> Expr; 7] = [
    |inner| Expr::Or(inner.into(), LEAF.into()),
    |inner| Expr::Call(vec![inner]),
    |inner| Expr::Case([(0, inner)].into()),
    |inner| Expr::Row([(0, inner)].into()),
    // There are 2 to the power of the depth paths through this.
    |inner| {
        let shared = Arc::new(inner);
        Expr::Common(shared.clone(), shared)
    },
    |inner| Expr::Not(Some(inner.into())),
    |inner| Expr::Cast(Some((String::new(), Some([inner])).into())),
];

/// Dropping the value would recurse too.
fn nest<T>(depth: usize, leaf: T, nesting: impl Fn(T) -> T) -> ManuallyDrop<T> {
    ManuallyDrop::new((0..depth).fold(leaf, |inner, _| nesting(inner)))
}

fn on_stack<R: Send>(bytes: usize, body: impl FnOnce() -> R + Send) -> R {
    let thread = std::thread::Builder::new().stack_size(bytes);
    std::thread::scope(|scope| thread.spawn_scoped(scope, body).unwrap().join().unwrap())
}

const AMPLE: usize = 64 << 20;

#[test]
fn a_value_at_the_limit_is_built_and_read_and_a_deeper_one_is_not_built() {
    on_stack(AMPLE, || {
        for nesting in NESTINGS {
            let plan = Plan::new(&*nest(512, LEAF, nesting)).unwrap();
            read::<Expr>(&plan).unwrap();

            for depth in [513, 10_000] {
                let plan = Plan::new(&*nest(depth, LEAF, nesting));
                assert_refused(plan, ErrorKind::TooLarge, "limit of 512");
            }
        }
    });
}

#[test]
fn a_thread_of_the_usual_size_has_room_for_as_many_boxes_as_the_limit_allows() {
    on_stack(2 << 20, || {
        let plan = Plan::new(&*nest(512, LEAF, NESTINGS[0])).unwrap();
        read::<Expr>(&plan).unwrap();
    });
}

#[test]
fn whatever_is_built_around_a_large_map_can_be_read() {
    schemas! {
        #[schema(max_depth = 3)]
        struct Names(BTreeMap<u32, String>);
    }
    let built = (0..300).filter_map(|len| {
        let names = (0..len).map(|key| (key, "not inline".into()));
        Plan::new(&Names(names.collect())).ok()
    });

    // Two levels of nodes hold 35 entries, and the strings take the third.
    assert_eq!(built.filter(|plan| read::<Names>(plan).is_ok()).count(), 36);
    assert!(
        Plan::new(&Names(
            (0..36).map(|key| (key, "not inline".into())).collect()
        ))
        .is_err()
    );
}

#[test]
fn a_shared_part_counts_at_its_deepest_place() {
    on_stack(AMPLE, || {
        let shared = Arc::new(ManuallyDrop::into_inner(nest(300, LEAF, NESTINGS[1])));
        let again = nest(
            300,
            Expr::Common(shared.clone(), shared.clone()),
            NESTINGS[1],
        );
        let both = Expr::Common(shared, ManuallyDrop::into_inner(again).into());
        assert_refused(Plan::new(&both), ErrorKind::TooLarge, "limit of 512");
    });
}

#[test]
fn a_foreign_part_that_is_too_deep_is_refused_where_it_is_built() {
    schemas! {
        struct Filter(#[schema(foreign = "expr/1")] Expr);
    }
    let build = |depth| {
        Plan::new(&Filter(ManuallyDrop::into_inner(nest(
            depth,
            LEAF,
            NESTINGS[0],
        ))))
    };

    on_stack(AMPLE, || {
        read::<Filter>(&build(512).unwrap()).unwrap();
        assert_refused(build(513), ErrorKind::TooLarge, "limit of 512");
    });
}

/// Builds and reads `value` on ever larger stacks, in steps too small to miss one that overflows.
fn fits_or_is_refused<T: Schema + Sync>(value: &T) {
    let plan = on_stack(AMPLE, || Plan::new(value).unwrap());
    let build = || Plan::new(value).map(drop);
    let check = || read::<T>(&plan).map(drop);

    for step in [&build as &(dyn Fn() -> Result<()> + Sync), &check] {
        let mut bytes = 32 << 10;
        while let refusal @ Err(_) = on_stack(bytes, step) {
            assert_refused(refusal, ErrorKind::TooLarge, "this thread's stack");
            assert!(bytes < AMPLE);
            bytes += bytes / 16;
        }
    }
}

#[test]
fn no_value_overflows_a_stack_of_any_size_at_either_end() {
    for nesting in NESTINGS {
        fits_or_is_refused(&*nest(500, LEAF, nesting));
    }
    fits_or_is_refused(&*nest(500, Chain(None), |inner| Chain(Some(inner.into()))));

    let wide = |next| Wide([const { String::new() }; 100], next);
    fits_or_is_refused(&*nest(500, wide(None), |inner| wide(Some(inner.into()))));
}
