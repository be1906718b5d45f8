//! Times contenders in turns, so that whatever else the machine does falls on all of them alike.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::unistd::getpid;

use super::board::Board;
use super::processes::{self, Processes, Role};
use super::samples::Samples;
use super::scratch::Scratch;
use super::sys::now;
use super::watchdog::heartbeat;

/// Long enough for the last reader of a round to fall asleep again.
pub const PAUSE: Duration = Duration::from_micros(150);
const TURN: Duration = Duration::from_millis(15);
const MOST_ROUNDS_IN_A_TURN: u32 = 25;
const FEWEST_SAMPLES: usize = 3;

/// The factor of `--effort`.
#[derive(Clone, Copy)]
pub struct Effort(pub f64);

impl Effort {
    /// A time to spend sampling.
    pub fn budget(self, milliseconds: u64) -> Duration {
        Duration::from_millis(milliseconds).mul_f64(self.0)
    }

    /// The size to use. With very little effort, a run only shows that the parts work.
    pub fn size<T>(self, full: T, tiny: T) -> T {
        if self.0 >= 0.1 { full } else { tiny }
    }

    /// A number of repetitions, which is at least one.
    pub fn times(self, count: u32) -> u32 {
        (f64::from(count) * self.0).ceil() as u32
    }
}

/// The sending side of a contender, for work of type `W`.
pub trait Sender<W> {
    /// Makes the work unique to the round, and gives the sum that the readers must come to. Untimed.
    fn prepare(&mut self, work: &mut W, round: u32) -> Result<u64>;

    fn send(&mut self, work: &W, round: u32) -> Result<()>;

    /// Whatever is left to do once every reader has acknowledged.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn pause(&self) -> Duration {
        PAUSE
    }
}

/// A contender's processes, and what they share.
pub struct Testbed {
    // Declared first: the processes die before their files go.
    pub processes: Processes,
    pub board: Board,
    pub scratch: Scratch,
    /// How many acknowledge each round.
    pub readers: u32,
    /// Whether they run [`Board::serve`].
    pub gated: bool,
}

impl Testbed {
    pub fn new(readers: u32) -> Result<Self> {
        let scratch = Scratch::new()?;
        let board = Board::open(&scratch)?;
        Ok(Self {
            processes: Processes::default(),
            board,
            scratch,
            readers,
            gated: true,
        })
    }

    /// Starts the readers, and waits until all are ready.
    pub fn start_readers<R: Role>(&mut self, role: impl Fn(u32) -> R) -> Result<()> {
        self.connect_readers(role, || Ok(()))?;
        Ok(())
    }

    /// The same, but calls `accept` after each start, so the connections are in the readers' order.
    pub fn connect_readers<R: Role, T>(
        &mut self,
        role: impl Fn(u32) -> R,
        accept: impl Fn() -> Result<T>,
    ) -> Result<Vec<T>> {
        let ready = self.board.expect(self.readers);

        let mut connections = Vec::new();
        for index in 0..self.readers {
            self.processes.spawn(role(index))?;
            connections.push(accept()?);
        }

        self.board.wait(ready);
        Ok(connections)
    }

    /// Of the readers and of this process.
    fn cpu(&self) -> Result<Duration> {
        Ok(self.processes.cpu()? + processes::cpu(getpid())?)
    }
}

/// A contender that is ready to be timed.
pub struct Trial<W> {
    name: String,
    // Declared before the sender, so that no reader sees its connection close.
    pub testbed: Testbed,
    sender: Box<dyn Sender<W>>,
    round: u32,
    last_round_took: Duration,
}

impl<W> Trial<W> {
    pub fn new(
        name: impl Into<String>,
        testbed: Testbed,
        sender: impl Sender<W> + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            testbed,
            sender: Box::new(sender),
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
        if self.testbed.gated {
            let board = &self.testbed.board;
            let through = board.expect(self.testbed.readers);
            board.gate.set_and_wake(self.round + warm_ups + rounds);
            board.wait(through);
        }
        self.run_rounds(work, warm_ups)?;

        // Reading the clocks of hundreds of processes takes time, which is charged to nobody.
        let before = self.testbed.cpu()?;
        let mut samples = self.run_rounds(work, rounds)?;
        let own = processes::cpu(getpid())?;
        samples.cpu = own + self.testbed.processes.cpu()? - before;
        Ok(samples)
    }

    /// Runs rounds, with a pause before each and after the last.
    fn run_rounds(&mut self, work: &mut W, rounds: u32) -> Result<Samples> {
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
        let countdown = self.testbed.board.expect(self.testbed.readers);

        let start = now();
        self.sender.send(work, self.round)?;
        let (sum, acknowledged) = self.testbed.board.wait(countdown);
        self.sender.finish()?;
        self.last_round_took = now() - start;

        ensure!(
            sum == expected,
            "the readers' checksums come to {sum:#x}, not {expected:#x}"
        );

        samples.ready.push(acknowledged - start);
        samples.done.push(self.last_round_took);
        Ok(())
    }
}

/// Gives each trial about `budget` of warm rounds, in short turns of shuffled order.
pub fn interleave<W>(
    trials: &mut [Trial<W>],
    work: &mut W,
    budget: Duration,
) -> Result<Vec<Samples>> {
    // A first round tells how many fit in a turn.
    for trial in trials.iter_mut().filter(|trial| trial.round == 0) {
        trial.once(work)?;
    }

    let mut samples = vec![Samples::default(); trials.len()];
    let mut spent = vec![Duration::ZERO; trials.len()];
    let mut order: Vec<_> = (0..trials.len()).collect();
    let mut random = fastrand::Rng::with_seed(1);

    while !order.is_empty() {
        random.shuffle(&mut order);
        for &index in &order {
            let trial = &mut trials[index];
            let fit = TURN.div_duration_f64(trial.last_round_took + PAUSE) as u32;
            let rounds = fit.clamp(1, MOST_ROUNDS_IN_A_TURN);
            // One untimed round refills the caches, unless a round is too long for that to matter.
            let warm_ups = fit.min(1);

            let start = Instant::now();
            samples[index].absorb(trial.turn(work, warm_ups, rounds)?);
            // Charging quick trials for a whole turn keeps them going for as long as the rest.
            spent[index] += start.elapsed().max(TURN);
        }
        order.retain(|&index| spent[index] < budget || samples[index].done.len() < FEWEST_SAMPLES);
    }
    Ok(samples)
}
