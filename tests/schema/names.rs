//! Names, of types and of opaque bytes.

use plancast::Payload;

use super::*;

schemas! {
    struct Scan(u32);

    #[schema(name = "engine.Sort/2")]
    struct Sort(u32);
}

#[test]
fn a_type_has_its_own_name_unless_it_is_given_one() {
    assert_eq!((Scan::NAME, Sort::NAME), ("Scan", "engine.Sort/2"));

    let plan = Plan::new(&Scan(7)).unwrap();
    assert_refused(
        read::<Sort>(&plan),
        ErrorKind::WrongType,
        "expected engine.Sort/2",
    );
}

#[test]
fn a_reader_can_insist_on_the_name_of_opaque_bytes() -> Result<()> {
    let mut plan = Plan::builder();
    let named = plan.stage(&Payload::named("Scan", b"bytes"))?;
    let empty = plan.stage(&Payload::named("Scan", b""))?;
    let nameless = plan.stage(b"bytes")?;
    let typed = plan.stage(&Scan(7))?;
    let plan = plan.build()?;
    let stage = |id| plan.view().stage(id).unwrap();

    assert_eq!(stage(named).bytes_named("Scan")?, b"bytes");
    assert_eq!(stage(named).bytes(), b"bytes");
    assert_eq!(stage(empty).bytes_named("Scan")?, b"");

    let wrong = ErrorKind::WrongType;
    assert_refused(stage(named).bytes_named("Sort"), wrong, "other named bytes");
    assert_refused(stage(named).get::<Scan>(), wrong, "bytes_named");
    assert_refused(stage(nameless).bytes_named("Scan"), wrong, "no name");
    assert_refused(stage(typed).bytes_named("Scan"), wrong, "another type");
    Ok(())
}

#[test]
fn a_builder_prints_its_counts_and_none_of_its_data() -> Result<()> {
    let mut plan = Plan::builder();
    plan.stage("salary > 90000")?;
    assert_eq!(
        format!("{plan:?}"),
        "PlanBuilder { stages: 1, edges: 0, bytes: 78 }"
    );
    Ok(())
}
