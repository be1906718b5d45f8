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
    let at = (0..30).map(|_| rng.usize(..cells.len())).find(|at| cells[*at] != [0; 4]);
    let at = at.map_or(rng.usize(..cells.len()), |at| at ^ [0, rng.usize(..8)][rng.usize(..2)]);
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
    let causes = [ErrorKind::Cancelled, ErrorKind::Consumed, ErrorKind::WriterDied];
    let errors = exercise(dir.path(), &image);
    assert!(errors.iter().all(|kind| causes.contains(kind)), "{errors:?}");
    assert!(image[TABLE_BYTES..64 << 10].iter().all(|byte| *byte == 0));
}

#[test]
fn random_damage_gives_errors_and_never_a_panic_or_a_hang() {
    let seeds = std::env::var("PLANCAST_SEEDS").map_or(1000, |seeds| seeds.parse().unwrap());
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let (path, (report, reports)) = (dir.path().to_owned(), channel());
    std::thread::spawn(move || {
        let whole = image(&path).unwrap();
        for seed in 0..seeds {
            let (mut image, mut rng) = (whole.clone(), Rng::with_seed(seed));
            (0..1 << rng.u8(..5)).for_each(|_| damage(&mut image, &mut rng));
            if seed % 50 == 0 {
                image.truncate(rng.usize(..image.len()));
            }
            report.send(exercise(&path, &image).contains(&ErrorKind::Damaged)).unwrap();
        }
    });
    let mut noticed = 0;
    for seed in 0..seeds {
        match reports.recv_timeout(Duration::from_secs(60)) {
            Ok(damaged) => noticed += u64::from(damaged),
            Err(RecvTimeoutError::Timeout) => panic!("seed {seed} hangs"),
            Err(RecvTimeoutError::Disconnected) => panic!("seed {seed} panics"),
        }
    }
    // The rest only changed a counter, a time or an unused record.
    assert!(noticed > seeds / 4, "only {noticed} of {seeds} were noticed");
}
