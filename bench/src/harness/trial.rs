//! Times contenders in turns, so that whatever else the machine does falls on all of them alike.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::unistd::getpid;

use super::board::Board;
use super::fleet::{self, Fleet};
use super::scratch::Scratch;
use super::supervisor::heartbeat;
use super::sys::now;
use crate::Role;

/// Long enough for the last reader of a round to fall asleep again.
pub const PAUSE: Duration = Duration::from_micros(150);
const TURN: Duration = Duration::from_millis(15);
const MOST_ROUNDS_IN_A_TURN: u32 = 25;
const FEWEST_SAMPLES: usize = 3;

/// The sending side of a contender, for work of type `W`.
pub trait Sender<W> {
    /// Makes the work unique to the round, and gives the sum that the readers must come to. Untimed.
    fn prepare(&mut self, work: &mut W, round: u32) -> Result<u64>;

    fn send(&mut self, work: &W, round: u32) -> Result<()>;

    /// Whatever is left to do once every reader has acknowledged.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// Replaces [`Samples::ready`], where the span of interest is another.
    fn lap(&self) -> Option<Duration> {
        None
    }

    fn pause(&self) -> Duration {
        PAUSE
    }
}

/// A contender's processes, and what they share.
pub struct Team {
    // Declared first: the processes die before their files go.
    pub fleet: Fleet,
    pub board: Board,
    pub scratch: Scratch,
    /// How many acknowledge each round.
    pub readers: u32,
    /// Whether they run [`Board::serve`].
    pub gated: bool,
}

impl Team {
    pub fn new(readers: u32) -> Result<Self> {
        let scratch = Scratch::new()?;
        let board = Board::open(&scratch)?;
        Ok(Self {
            fleet: Fleet::default(),
            board,
            scratch,
            readers,
            gated: true,
        })
    }

    /// Starts the readers, calling `connect` after each, and waits until all are ready.
    pub fn recruit<T>(
        &mut self,
        role: impl Fn(u32) -> Role,
        mut connect: impl FnMut() -> Result<T>,
    ) -> Result<Vec<T>> {
        let ready = self.board.expect(self.readers);
        let start = |index| self.fleet.spawn(role(index)).and_then(|()| connect());
        let connections = (0..self.readers).map(start).collect::<Result<_>>()?;
        self.board.wait(ready);
        Ok(connections)
    }

    /// Of the readers and of this process.
    fn cpu(&self) -> Result<Duration> {
        Ok(self.fleet.cpu()? + fleet::cpu(getpid())?)
    }
}

/// Times, in microseconds.
#[derive(Clone, Default)]
pub struct Series(Vec<f64>);

impl Series {
    pub fn push(&mut self, time: Duration) {
        self.0.push(time.as_secs_f64() * 1e6);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    pub fn p99(&self) -> f64 {
        self.quantile(0.99)
    }

    /// By nearest rank.
    fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let rank = (share * sorted.len() as f64).ceil() as usize;
        sorted
            .get(rank.saturating_sub(1))
            .copied()
            .unwrap_or(f64::NAN)
    }
}

#[derive(Clone, Default)]
pub struct Samples {
    /// From the start of a round until the last reader has acknowledged.
    pub ready: Series,
    /// Until the sender has heard so too, and has finished.
    pub done: Series,
    cpu: Duration,
}

impl Samples {
    /// The mean per round, in microseconds, over every process.
    pub fn cpu(&self) -> f64 {
        self.cpu.as_secs_f64() * 1e6 / self.done.len() as f64
    }

    pub fn absorb(&mut self, other: Self) {
        self.ready.0.extend(other.ready.0);
        self.done.0.extend(other.done.0);
        self.cpu += other.cpu;
    }
}

pub struct Entrant<W> {
    name: String,
    // Declared before the sender, so that no reader sees its connection close.
    pub team: Team,
    sender: Box<dyn Sender<W>>,
    round: u32,
    last_round_took: Duration,
}

impl<W> Entrant<W> {
    pub fn new(name: impl Into<String>, team: Team, sender: impl Sender<W> + 'static) -> Self {
        let (name, sender) = (name.into(), Box::new(sender));
        Self {
            name,
            team,
            sender,
            round: 0,
            last_round_took: Duration::MAX,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Times one round, with nothing before it. In new processes, that is the cold figure.
    pub fn once(&mut self, work: &mut W) -> Result<Samples> {
        self.turn(work, 0, 1)
    }

    fn turn(&mut self, work: &mut W, warm_ups: u32, rounds: u32) -> Result<Samples> {
        heartbeat();
        if self.team.gated {
            let through = self.team.board.expect(self.team.readers);
            self.team
                .board
                .gate
                .set_and_wake(self.round + warm_ups + rounds);
            self.team.board.wait(through);
        }
        self.play(work, warm_ups)?;
        // Reading the clocks of hundreds of processes takes time, which is charged to nobody.
        let before = self.team.cpu()?;
        let mut samples = self.play(work, rounds)?;
        let own = fleet::cpu(getpid())?;
        samples.cpu = own + self.team.fleet.cpu()? - before;
        Ok(samples)
    }

    /// Plays rounds, with a pause before each and after the last.
    fn play(&mut self, work: &mut W, rounds: u32) -> Result<Samples> {
        let mut samples = Samples::default();
        for _ in 0..rounds {
            self.round += 1;
            self.time_round(work, &mut samples)
                .with_context(|| format!("{}, round {}", self.name, self.round))?;
        }
        std::thread::sleep(PAUSE);
        Ok(samples)
    }

    fn time_round(&mut self, work: &mut W, samples: &mut Samples) -> Result<()> {
        let expected = self.sender.prepare(work, self.round)?;
        std::thread::sleep(self.sender.pause());
        let countdown = self.team.board.expect(self.team.readers);
        let start = now();
        self.sender.send(work, self.round)?;
        let (sum, acknowledged) = self.team.board.wait(countdown);
        self.sender.finish()?;
        self.last_round_took = now() - start;
        ensure!(
            sum == expected,
            "the readers' checksums come to {sum:#x}, not {expected:#x}"
        );
        samples.done.push(self.last_round_took);
        samples
            .ready
            .push(self.sender.lap().unwrap_or(acknowledged - start));
        Ok(())
    }
}

/// Gives each entrant about `budget` of warm rounds, in short turns of shuffled order.
pub fn race<W>(
    entrants: &mut [Entrant<W>],
    work: &mut W,
    budget: Duration,
) -> Result<Vec<Samples>> {
    let mut results = vec![(Samples::default(), Duration::ZERO); entrants.len()];
    let mut order: Vec<_> = (0..entrants.len()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for entrant in entrants.iter_mut().filter(|entrant| entrant.round == 0) {
        entrant.once(work)?;
    }
    while !order.is_empty() {
        random.shuffle(&mut order);
        for &index in &order {
            let (entrant, (samples, spent)) = (&mut entrants[index], &mut results[index]);
            let fit = TURN.div_duration_f64(entrant.last_round_took + PAUSE) as u32;
            // One untimed round refills the caches, unless a round is too long for that to matter.
            let (warm_ups, rounds) = (fit.min(1), fit.clamp(1, MOST_ROUNDS_IN_A_TURN));
            let start = Instant::now();
            samples.absorb(entrant.turn(work, warm_ups, rounds)?);
            // Charging quick entrants for a whole turn keeps them in the race as long as the rest.
            *spent += start.elapsed().max(TURN);
        }
        order.retain(|&i| results[i].1 < budget || results[i].0.done.len() < FEWEST_SAMPLES);
    }
    Ok(results.into_iter().map(|(samples, _)| samples).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_by_nearest_rank() {
        let series = Series((1..=200).rev().map(f64::from).collect());
        assert_eq!((series.median(), series.p99()), (100.0, 198.0));
        assert_eq!(Series(vec![3.0, 1.0, 2.0]).p99(), 3.0);
    }
}
