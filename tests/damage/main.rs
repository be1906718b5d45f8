//! A store that was damaged at rest gives errors: never a panic, a hang or a wild read.

mod exercise;

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use exercise::{TABLE_BYTES, exercise, image};
use fastrand::Rng;
use plancast::ErrorKind;

/// Changes one 32-bit cell, mostly in or beside a record that is in use.
fn damage(image: &mut [u8], rng: &mut Rng) {
    let (cells, _) = image[..TABLE_BYTES].as_chunks_mut::<4>();
    let at = (0..30)
        .map(|_| rng.usize(..cells.len()))
        .find(|at| cells[*at] != [0; 4]);
    let at = at.map_or(rng.usize(..cells.len()), |at| {
        at ^ [0, rng.usize(..8)][rng.usize(..2)]
    });
    let old = u32::from_le_bytes(cells[at]);

    let new = match rng.u8(..5) {
        0 => rng.u32(..),
        1 => u32::MAX,
        2 => rng.u32(..12),
        3 => old ^ 1 << rng.u32(..12),
        _ => old ^ 1 << rng.u32(..32),
    };
    cells[at] = new.to_le_bytes();
}

#[test]
fn the_undamaged_image_is_consistent_and_within_reach_of_the_damage() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let image = image(dir.path()).unwrap();
    let causes = [
        ErrorKind::Cancelled,
        ErrorKind::Consumed,
        ErrorKind::WriterDied,
    ];
    let errors = exercise(dir.path(), &image);
    assert!(
        errors.iter().all(|kind| causes.contains(kind)),
        "{errors:?}"
    );
    assert!(image[TABLE_BYTES..64 << 10].iter().all(|byte| *byte == 0));
}

/// Exercises each damaged copy of the image, and requires a fair share of them to be noticed. The
/// rest have only a changed counter, time or unused record.
fn survive<I: Iterator<Item = Vec<u8>> + Send + 'static>(copies: impl FnOnce(Vec<u8>) -> I) {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let copies = copies(image(dir.path()).unwrap());
    let (path, (report, reports)) = (dir.path().to_owned(), channel());

    let worker = std::thread::spawn(move || {
        for copy in copies {
            report
                .send(exercise(&path, &copy).contains(&ErrorKind::Damaged))
                .unwrap();
        }
    });

    let mut done = 0;
    let mut noticed = 0;
    loop {
        match reports.recv_timeout(Duration::from_secs(60)) {
            Ok(damaged) => (done, noticed) = (done + 1, noticed + u32::from(damaged)),
            Err(RecvTimeoutError::Timeout) => panic!("copy {done} hangs"),
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }

    assert!(worker.join().is_ok(), "copy {done} panics");
    assert!(noticed > done / 5, "only {noticed} of {done} were noticed");
}

#[test]
fn random_damage_gives_errors_and_never_a_panic_or_a_hang() {
    let seeds = std::env::var("PLANCAST_SEEDS").map_or(1000, |seeds| seeds.parse().unwrap());
    survive(|whole| {
        (0..seeds).map(move |seed| {
            let mut copy = whole.clone();
            let mut rng = Rng::with_seed(seed);
            for _ in 0..1 << rng.u8(..5) {
                damage(&mut copy, &mut rng);
            }
            if seed % 50 == 0 {
                copy.truncate(rng.usize(..copy.len()));
            }
            copy
        })
    });
}

/// That byte holds a word's state and cause, or the low part of a link.
#[test]
fn no_flipped_bit_in_the_first_byte_of_a_used_cell_causes_a_panic_or_a_hang() {
    survive(|whole| {
        let used = |at: &usize| whole[*at..][..4] != [0; 4];
        let cells: Vec<_> = (0..TABLE_BYTES).step_by(4).filter(used).collect();
        (0..cells.len() * 8).map(move |case| {
            let mut copy = whole.clone();
            copy[cells[case / 8]] ^= 1 << (case % 8);
            copy
        })
    });
}
