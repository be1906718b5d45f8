//! Two builds are played by two definitions of one name.

use std::marker::PhantomData;

use rkyv::with::{AsBox, Niche};

use super::*;

/// Writes `$value` with the first definitions of `Root`, and reads it with the second.
macro_rules! exchange {
    ($value:expr, { $($written:item)* }, { $($read:item)* }) => {{
        let plan = {
            recursive_schemas!($($written)*);
            Plan::new(&$value).unwrap()
        };
        recursive_schemas!($($read)*);
        read::<Root>(&plan).map(drop)
    }};
}

#[track_caller]
fn assert_differ(result: Result<()>) {
    assert_refused(
        result,
        ErrorKind::WrongType,
        "the two builds differ in the type Root",
    );
}

#[test]
fn a_field_that_is_moved_added_renamed_or_retyped_is_noticed() {
    macro_rules! read_as {
        ($($field:tt)*) => {
            exchange!(
                Root { limit: 10, offset: 1000 },
                { struct Root { limit: u64, offset: u64 } },
                { struct Root { $($field)* } }
            )
        };
    }
    read_as!(limit: u64, offset: u64).unwrap();
    assert_differ(read_as!(offset: u64, limit: u64));
    assert_differ(read_as!(limit: u64, offset: u64, ties: ()));
    assert_differ(read_as!(limit: u64, skip: u64));
    assert_differ(read_as!(limit: u64, offset: i64));
}

#[test]
fn a_change_in_an_enum_inside_a_recursive_field_is_noticed() {
    macro_rules! read_as {
        ($($variant:tt)*) => {
            exchange!(
                Root(vec![Input(Join::Semi, None)]),
                {
                    struct Root(#[rkyv(omit_bounds)] Vec<Input>);
                    struct Input(Join, #[rkyv(omit_bounds)] Option<Box<Root>>);
                    enum Join { Inner, Semi, Anti }
                },
                {
                    struct Root(#[rkyv(omit_bounds)] Vec<Input>);
                    struct Input(Join, #[rkyv(omit_bounds)] Option<Box<Root>>);
                    enum Join { $($variant)* }
                }
            )
        };
    }
    read_as!(Inner, Semi, Anti).unwrap();
    assert_differ(read_as!(Left, Inner, Semi, Anti));
    assert_differ(read_as!(Inner, Anti, Semi));
    assert_differ(read_as!(Inner = 1, Semi = 0, Anti = 2));
    assert_differ(read_as!(Inner, Semi, Anti(())));
}

#[test]
fn generic_arguments_count_even_if_they_take_no_bytes() {
    struct Tables;
    struct Columns;
    schemas! {
        struct Root<T, M, const SCALE: u8>(T, PhantomData<M>);
    }

    let plan = Plan::new(&Root::<u32, Tables, 2>(7, PhantomData)).unwrap();
    assert_eq!(read::<Root<u32, Tables, 2>>(&plan).unwrap().0, 7);
    assert_differ(read::<Root<f32, Tables, 2>>(&plan).map(drop));
    assert_differ(read::<Root<u32, Columns, 2>>(&plan).map(drop));
    assert_differ(read::<Root<u32, Tables, 3>>(&plan).map(drop));
}

#[test]
fn wrappers_and_foreign_fields_count() {
    assert_differ(exchange!(
        Root(None),
        {
            struct Root(#[rkyv(with = Niche)] Option<Box<u32>>);
        },
        {
            struct Root(#[rkyv(with = AsBox)] Option<Box<u32>>);
        }
    ));
    assert_differ(exchange!(
        Root(7),
        {
            struct Root(#[schema(foreign = "id/1")] u32);
        },
        {
            struct Root(#[schema(foreign = "id/2")] u32);
        }
    ));
    assert_differ(exchange!(
        Root(7),
        {
            struct Root(#[schema(foreign = "id/1")] u32);
        },
        {
            struct Root(#[schema(foreign = "id/1")] i32);
        }
    ));
}

#[test]
fn a_change_in_a_type_of_ones_own_inside_a_foreign_one_is_noticed() {
    const WIDTH: usize = 1;
    #[derive(rkyv::Archive, rkyv::Serialize)]
    struct Small<T, const N: usize>([T; N]);

    macro_rules! read_as {
        ($($field:tt)*) => {
            exchange!(
                Root(Small([(0, Limit { rows: 10, offset: 1000 })])),
                {
                    struct Root(#[schema(foreign = "small/1")] Small<(u8, Limit), WIDTH>);
                    struct Limit { rows: u64, offset: u64 }
                },
                {
                    struct Root(#[schema(foreign = "small/1")] Small<(u8, Limit), WIDTH>);
                    struct Limit { $($field)* }
                }
            )
        };
    }
    read_as!(rows: u64, offset: u64).unwrap();
    assert_differ(read_as!(offset: u64, rows: u64));
}

#[test]
fn a_field_that_is_moved_in_the_type_that_another_is_archived_as_is_noticed() {
    macro_rules! archived_as {
        ($module:ident: $($field:ident)*) => {
            mod $module {
                #[derive(rkyv::Portable, rkyv::bytecheck::CheckBytes)]
                #[bytecheck(crate = rkyv::bytecheck)]
                #[repr(C)]
                pub struct Bounds { $(pub $field: u8),* }

                schemas! {
                    #[rkyv(as = Bounds)]
                    pub struct Root { pub limit: u8, pub offset: u8 }
                }
            }
        };
    }
    archived_as!(older: limit offset);
    archived_as!(newer: offset limit);

    let plan = Plan::new(&older::Root {
        limit: 1,
        offset: 2,
    })
    .unwrap();
    assert_eq!(read::<older::Root>(&plan).unwrap().limit, 1);
    assert_differ(read::<newer::Root>(&plan).map(drop));
}

#[test]
fn two_types_of_one_name_in_one_schema_are_told_apart() {
    mod unsigned {
        schemas! { pub struct Id(pub u32); }
    }
    mod signed {
        schemas! { pub struct Id(pub i32); }
    }
    assert_differ(exchange!(
        Root(unsigned::Id(1), signed::Id(-1)),
        {
            struct Root(unsigned::Id, signed::Id);
        },
        {
            struct Root(unsigned::Id, unsigned::Id);
        }
    ));
}

#[test]
fn a_type_may_move_to_another_module_or_be_renamed_under_its_old_name() {
    mod planner {
        pub struct Marker;
        schemas! { pub struct Id(pub u32); }
    }
    mod executor {
        pub struct Marker;
        schemas! { #[schema(name = "Id")] pub struct TableId(pub u32); }
    }
    exchange!(
        Root(planner::Id(7), PhantomData),
        {
            struct Root(planner::Id, PhantomData<planner::Marker>);
        },
        {
            struct Root(executor::TableId, PhantomData<executor::Marker>);
        }
    )
    .unwrap();
}
