//! Processes of one executable share the check of a typed value, and never take another's for it.

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use plancast::{ErrorKind, Keep, Reader, Schema};
use rkyv::bytecheck::Verify;
use rkyv::rancor::{Fallible, Source};
use shm_tests::*;

const LEN: usize = 4096;

/// How many checks this process has made. Relaxed: it orders nothing.
static CHECKS: AtomicU32 = AtomicU32::new(0);

/// Defines a list whose checks are counted. All have one fingerprint, so each can read the others.
macro_rules! counted {
    ($type:ident, $archived:ident, $($options:tt)*) => {
        #[derive(rkyv::Archive, rkyv::Serialize, Schema)]
        #[rkyv(bytecheck(verify))]
        #[schema(name = "test.List/1", $($options)*)]
        struct $type(Vec<u8>);

        // SAFETY: it accepts everything, and the type has no invariant of its own.
        unsafe impl<C: Fallible + ?Sized> Verify<C> for $archived {
            fn verify(&self, _: &mut C) -> Result<(), C::Error> {
                CHECKS.fetch_add(1, Relaxed);
                Ok(())
            }
        }
    };
}
counted!(Vouched, ArchivedVouched, unsafe(share_checks));
counted!(Unvouched, ArchivedUnvouched,);

/// Its `Archive` is written by hand, just as rkyv's derive would, but with a check of its own.
#[derive(Schema)]
#[schema(name = "test.List/1")]
struct ByHand(Vec<u8>);

struct ByHandResolver(rkyv::Resolver<Vec<u8>>);

impl rkyv::Archive for ByHand {
    type Archived = ArchivedUnvouched;
    type Resolver = ByHandResolver;

    fn resolve(&self, _: ByHandResolver, _: rkyv::Place<ArchivedUnvouched>) {
        unreachable!("it is only read");
    }
}

impl<S: Fallible + ?Sized> rkyv::Serialize<S> for ByHand {
    fn serialize(&self, _: &mut S) -> Result<ByHandResolver, S::Error> {
        unreachable!("it is only read");
    }
}

#[derive(rkyv::Archive, rkyv::Serialize, Schema)]
struct Outer<T>(Option<Box<T>>);

#[derive(rkyv::Archive, rkyv::Serialize, Schema)]
#[schema(name = "test.List/1")]
struct Bytes(Vec<u8>);

/// It has the fingerprint of `Bytes`, but its check refuses most bytes.
#[derive(rkyv::Archive, rkyv::Serialize, Schema)]
#[rkyv(bytecheck(verify))]
#[schema(name = "test.List/1", unsafe(share_checks))]
struct Flags(Vec<u8>);

// SAFETY: the type has no invariant that unsafe code relies on.
unsafe impl<C: Fallible<Error: Source> + ?Sized> Verify<C> for ArchivedFlags {
    fn verify(&self, _: &mut C) -> Result<(), C::Error> {
        let are_flags = self.0.iter().all(|&byte| byte <= 1);
        are_flags
            .then_some(())
            .ok_or_else(|| Source::new(std::fmt::Error))
    }
}

/// Only an arena of 2 MiB is aligned alike in every process.
fn scene() -> Scene {
    Scene::with(small_store().size(4 << 20))
}

/// A reader trusts only checks from a later tick of the kernel's coarse clock than its attach.
fn trusting(reader: Reader) -> Reader {
    std::thread::sleep(Duration::from_millis(25));
    reader
}

fn count_checks<T>(me: &Child) -> Outcome
where
    Outer<T>: Schema,
{
    let reader = trusting(me.store().reader()?);
    me.pause();
    reader.wait(KEY, PATIENCE)?.get::<Outer<T>>()?;
    me.send(&CHECKS.load(Relaxed));
    Ok(())
}

/// How many checks each of three processes makes, one after the other.
fn checks_by(body: Body) -> Vec<u32> {
    let scene = scene();
    let readers = [(); 3].map(|()| scene.spawn(body));
    readers.iter().for_each(Process::paused);

    let writer = scene.store().writer().unwrap();
    let value = Outer(Some(Box::new(Bytes(vec![7; LEN]))));
    writer
        .publish(KEY, &value, Keep::claims(3), PATIENCE)
        .unwrap();

    let mut checks = Vec::new();
    for reader in readers {
        reader.proceed();
        checks.push(reader.recv());
        reader.join();
    }
    checks
}

#[test]
fn only_the_first_process_checks_a_value_unless_a_type_in_it_has_a_verify_that_nobody_vouches_for()
{
    assert_eq!(checks_by(count_checks::<Vouched>), [1, 0, 0]);
    assert_eq!(checks_by(count_checks::<Unvouched>), [1, 1, 1]);
    assert_eq!(checks_by(count_checks::<ByHand>), [1, 1, 1]);
}

#[test]
fn the_check_of_one_type_does_not_vouch_for_another_with_the_same_fingerprint() -> Outcome {
    let scene = scene();
    let writer = scene.store().writer()?;
    let reader = trusting(scene.store().reader()?);
    writer.publish(KEY, &Bytes(vec![7; LEN]), Keep::claims(1), PATIENCE)?;

    let view = reader.wait(KEY, PATIENCE)?;
    view.get::<Bytes>()?;
    assert_fails(view.get::<Flags>(), ErrorKind::Damaged, "damaged");
    Ok(())
}

#[test]
fn the_check_of_one_entry_does_not_vouch_for_the_next_in_its_place() -> Outcome {
    let scene = scene();
    let writer = scene.store().writer()?;
    let reader = trusting(scene.store().reader()?);

    // A digest leaves no tombstone, so its entry and its bytes are the next to be used.
    let key = plancast::Key::from_digest([7; 32]);
    for _ in 0..100 {
        writer.publish(key, &Bytes(vec![1; LEN]), Keep::lease(), PATIENCE)?;
        reader.wait(key, PATIENCE)?.get::<Flags>()?;
        writer.end_lease(key)?;

        writer.publish(key, &Bytes(vec![7; LEN]), Keep::lease(), PATIENCE)?;
        let view = reader.wait(key, PATIENCE)?;
        assert_fails(view.get::<Flags>(), ErrorKind::Damaged, "damaged");
        writer.end_lease(key)?;
    }
    Ok(())
}

#[test]
fn damage_at_rest_is_found_although_the_value_was_checked_before() -> Outcome {
    let scene = scene();
    let writer = scene.store().writer()?;
    let store = scene.store();
    writer.publish(KEY, &Flags(vec![1; LEN]), Keep::claims(2), PATIENCE)?;
    trusting(store.reader()?)
        .wait(KEY, PATIENCE)?
        .get::<Flags>()?;

    let bytes = std::fs::read(scene.store_path())?;
    let flags = bytes.chunks(512).position(|block| block == [1; 512]);
    let file = std::fs::File::options()
        .write(true)
        .open(scene.store_path())?;
    file.write_all_at(&[7], flags.unwrap() as u64 * 512)?;

    let view = trusting(store.reader()?).wait(KEY, PATIENCE)?;
    assert_fails(view.get::<Flags>(), ErrorKind::Damaged, "damaged");
    Ok(())
}
