//! The cache: one process makes an entry, which stays until its room is wanted.

use plancast::{Cache, ErrorKind, Keep, Key, Lookup, Vacancy};
use shm_tests::*;

use crate::actors::*;

fn digest(number: u8) -> Key {
    Key::from_digest([number; 32])
}

#[track_caller]
fn vacancy(cache: &Cache, number: u8) -> Vacancy {
    match cache.lookup(digest(number), PATIENCE).unwrap() {
        Lookup::Miss(vacancy) => vacancy,
        Lookup::Hit(_) => panic!("entry {number} is cached"),
    }
}

/// Finds or makes an entry. Returns whether it made it.
#[track_caller]
fn ensure(cache: &Cache, number: u8, len: usize) -> bool {
    let key = digest(number);
    let (view, is_maker) = match cache.lookup(key, PATIENCE).unwrap() {
        Lookup::Hit(view) => (view, false),
        Lookup::Miss(vacancy) => (vacancy.fill(&content(key, len), PATIENCE).unwrap(), true),
    };
    assert_eq!(verify(&view), len);
    is_maker
}

fn numbers(cache: &Cache) -> Vec<u8> {
    let listed = cache.list().unwrap().into_iter();
    listed.map(|(key, _)| key.digest().unwrap()[0]).collect()
}

/// A paused process that has the vacancy of entry 1, and drops it when it proceeds.
fn maker(scene: &Scene) -> Process {
    let maker = scene.spawn(|me| {
        let _vacancy = vacancy(&me.store().cache()?, 1);
        me.pause();
        Ok(())
    });
    maker.paused();
    maker
}

/// A process that waits for entry 1, and sends whether it had to make it.
fn waiter(scene: &Scene) -> Process {
    let waiter = scene.spawn(|me| {
        me.send(&ensure(&me.store().cache()?, 1, SMALL));
        Ok(())
    });
    scene.await_waiter(&waiter);
    waiter
}

#[test]
fn when_a_maker_dies_or_gives_up_exactly_one_waiter_takes_its_turn() -> Outcome {
    for is_killed in [true, false] {
        let scene = Scene::new();
        let maker = maker(&scene);
        let waiters = [(); 8].map(|()| waiter(&scene));
        if is_killed {
            maker.kill()
        } else {
            maker.finish()
        }

        let made = within_a_second(|| waiters.each_ref().map(Process::recv::<bool>));
        assert_eq!(made.iter().filter(|made| **made).count(), 1);
        waiters.iter().for_each(Process::join);

        // The entry has outlived its maker.
        let cache = scene.store().cache()?;
        assert!(!ensure(&cache, 1, SMALL));
        cache.clear()?;
    }
    Ok(())
}

#[test]
fn a_stopped_maker_delays_only_its_own_key_and_only_until_the_deadline() -> Outcome {
    let scene = Scene::new();
    let maker = maker(&scene);
    maker.stop();

    let cache = scene.store().cache()?;
    assert_fails(
        cache.lookup(digest(1), BRIEFLY),
        ErrorKind::TimedOut,
        "still making it",
    );
    assert!(ensure(&cache, 2, SMALL));
    assert_eq!(numbers(&cache), [2]);
    maker.kill();
    Ok(cache.clear()?)
}

#[test]
fn the_least_recently_used_entry_goes_first_and_its_view_stays() -> Outcome {
    let scene = Scene::new();
    let cache = scene.store().cache()?.max_bytes(3 * SMALL as u64);
    for number in [1, 2, 3, 1] {
        ensure(&cache, number, SMALL);
    }
    let second = cache.peek(digest(2))?.unwrap();
    assert_eq!(numbers(&cache), [2, 3, 1]);

    ensure(&cache, 4, SMALL);
    assert_eq!(numbers(&cache), [3, 1, 4]);
    ensure(&cache, 5, 2 * SMALL);
    assert_eq!(numbers(&cache), [4, 5]);
    assert_eq!(verify(&second), SMALL);

    let too_large = vacancy(&cache, 6).fill(&vec![0; 3 * SMALL + 1], PATIENCE);
    assert_fails(too_large, ErrorKind::TooLarge, "limit of 15000");
    assert_eq!(numbers(&cache), [4, 5]);
    Ok(cache.clear()?)
}

#[test]
fn the_cache_leaves_half_of_the_entries_to_remember_cancels() -> Outcome {
    let scene = Scene::with(small_store().entries(16));
    let cache = scene.store().cache()?;
    for number in 0..100 {
        ensure(&cache, number, 10);
        if number == 50 {
            scene.store().writer()?.cancel(KEY, "early", PATIENCE)?;
        }
    }
    assert_eq!(numbers(&cache), Vec::from_iter(92..100));
    assert_fails(
        scene.store().reader()?.try_view(KEY),
        ErrorKind::Cancelled,
        "early",
    );
    Ok(cache.clear()?)
}

#[test]
fn a_publish_that_finds_no_room_takes_as_much_of_the_caches_as_it_needs() -> Outcome {
    let scene = Scene::with(small_store().max_overflow(0));
    let store = scene.store();
    let fifth = store.stat()?.capacity_bytes as usize / 5;
    let cache = store.cache()?.max_bytes(u64::MAX);
    for number in 1..=4 {
        ensure(&cache, number, fifth);
    }

    publish(&store.writer()?, KEY, 2 * fifth, 1);
    assert_eq!(numbers(&cache), [3, 4]);
    verify(&store.reader()?.wait(KEY, PATIENCE)?);
    Ok(cache.clear()?)
}

#[test]
fn evicting_a_stale_entry_spares_its_replacement() -> Outcome {
    let scene = Scene::new();
    let cache = scene.store().cache()?;
    let stale = vacancy(&cache, 1).fill("stale", PATIENCE)?;
    cache.evict(&stale)?;
    assert!(ensure(&cache, 1, SMALL));
    cache.evict(&stale)?;

    assert!(!ensure(&cache, 1, SMALL));
    assert_eq!(stale.bytes()?, b"stale");
    Ok(cache.clear()?)
}

#[test]
fn the_cache_and_other_entries_keep_apart() -> Outcome {
    let scene = Scene::new();
    let writer = scene.store().writer()?;
    let cache = scene.store().cache()?;
    writer.publish(digest(1), "leased", Keep::lease(), PATIENCE)?;
    assert!(ensure(&cache, 1, SMALL));
    assert_fails(
        cache.lookup(KEY, PATIENCE),
        ErrorKind::InvalidInput,
        "digest",
    );

    cache.clear()?;
    let leased = scene.store().reader()?.wait(digest(1), PATIENCE)?;
    assert_eq!(leased.bytes()?, b"leased");
    assert_fails(
        cache.evict(&leased),
        ErrorKind::InvalidInput,
        "another handle",
    );
    Ok(())
}
