//! The two ends of one connection. Each target plays one end against the input, and gets its seeds
//! by letting the two talk to each other.

use std::time::Duration;

use plancast::{
    Coordinator, Deadline, Edge, Failure, Inbox, Keep, Key, Link, Peer, Plan, Query, Result, Round,
    Service, Session, StageId, Store, Task,
};
use tempfile::TempDir;

const NOW: Duration = Duration::ZERO;
/// The input's first byte: the size of the pieces that the rest arrives in, and two flags.
const PIECE: u8 = 0x3f;
/// Corrects the length in each frame's header, so that a message can grow or shrink.
const REFRAME: u8 = 0x40;
/// The service hears everything from two coordinators.
pub const TWICE: u8 = 0x80;

/// The pieces in which an input arrives.
pub fn pieces(input: &[u8]) -> Vec<Vec<u8>> {
    let Some((&options, stream)) = input.split_first() else {
        return Vec::new();
    };

    let mut stream = stream.to_vec();
    if options & REFRAME != 0 {
        // From the back, because a frame ends where the next begins.
        let mut end = stream.len();
        for start in (0..stream.len()).rev() {
            let is_control = stream.get(start + 3) == Some(&0);
            let header_len = if is_control { 20 } else { 28 };
            if stream[start..].starts_with(b"PCF") && end - start >= header_len {
                stream[start + 4..start + 8]
                    .copy_from_slice(&((end - start - header_len) as u32).to_le_bytes());
                end = start;
            }
        }
    }
    stream
        .chunks(usize::from(options & PIECE) * 4 + 1)
        .map(Vec::from)
        .collect()
}

/// A writer service on a new store, with workers that succeed, fail and never finish.
pub struct Host {
    pub service: Service,
    inboxes: [Inbox; 4],
    unfinished: Option<Task>,
    store: Store,
    _dir: TempDir,
}

impl Host {
    pub fn new() -> Result<Self> {
        let dir = tempfile::tempdir().unwrap();
        let options = Store::options()
            .size(192 << 10)
            .entries(12)
            .slots(8)
            .max_plan(1 << 20);
        let store = options.create(dir.path().join("store"))?;
        Ok(Self {
            service: Service::builder()
                .mailbox_dir(dir.path().join("spool"))
                .build(&store)?,
            inboxes: [
                store.inbox(0)?,
                store.inbox(1)?,
                store.inbox(2)?,
                store.inbox(3)?,
            ],
            unfinished: None,
            store,
            _dir: dir,
        })
    }

    /// Takes a piece from `peer`, does what follows from it, and returns the answer.
    pub fn answer(&mut self, peer: Peer, piece: &[u8]) -> Result<Vec<u8>> {
        self.service.receive(peer, piece)?;
        self.service.step().unwrap();

        for (worker, inbox) in self.inboxes.iter_mut().enumerate() {
            let Ok(Some(task)) = inbox.try_next() else {
                continue;
            };
            let _ = (task.payload(), task.task_params(), task.inputs(StageId(0)));

            // The width is the coordinator's to choose, and each partition is a file.
            let width = task.view()?.round()?.task_count(StageId(1))?;
            if width <= 4 {
                let _ = commit_empty_output(&task);
            }

            match worker {
                0 | 1 => task.succeed(b"rows")?,
                2 => task.fail(Failure::new(7, "no rows").with_data(b"detail"))?,
                _ => self.unfinished = Some(task),
            }
        }

        self.service.step().unwrap();
        let mut answer = Vec::new();
        while self.service.transmit(peer, &mut answer)? != 0 {}
        Ok(answer)
    }

    /// Once its peers have gone, the service must hold nothing, whatever they said.
    pub fn assert_idle(mut self) {
        self.unfinished = None;
        self.service.step().unwrap();
        let stats = self.service.stats();
        assert_eq!(
            [stats.peers, stats.queries, stats.plans, stats.tasks],
            [0; 4]
        );

        self.store.check(NOW).unwrap();
        for entry in self.store.stat().unwrap().entries {
            // Only keyed readers' claims, and so their plans, outlive a query.
            let is_plan = entry.key.is_digest();
            let is_claimed = entry.claims_left != 0 && entry.expires_in.is_some();
            assert!(
                !entry.leased && entry.holders.is_empty() && (is_plan || is_claimed),
                "{entry:?}"
            );
        }
    }
}

fn commit_empty_output(task: &Task) -> Result<()> {
    task.output(StageId(1))?.commit()
}

/// A coordinator with one query of each kind.
pub struct Client {
    pub link: Link,
    coordinator: Coordinator,
    queries: Vec<Query>,
}

impl Client {
    pub fn new() -> Result<Self> {
        let coordinator = Coordinator::builder().threadless().build()?;
        let link = coordinator.link("host")?;
        let host = link.host();

        let mut plan = Plan::builder();
        let [scan, join, top] = [plan.stage("scan")?, plan.stage("join")?, plan.stage("top")?];
        plan.edge(scan, join, Edge::Materialized);
        plan.edge(join, top, Edge::Streaming);
        let small = plan.build()?;

        // Large enough to be asked for, and to be compressed.
        let large = Plan::new(&vec![0; 257 << 10])?;

        let round = |query| Round::new(Key::new(1, query, 0));
        let staged = round(1)
            .staged()
            .place(scan, host, 0..2)
            .place(join, host, 0..2);
        let rounds = [
            (&small, staged.place_in_coordinator(top).params("$1")),
            (
                &small,
                round(2)
                    .queue()
                    .place(scan, host, 2..3)
                    .task_params(scan, 0, "own"),
            ),
            (&small, round(3).wait_for_space().place(top, host, 3..4)),
            (&small, round(4).readers(host, Keep::named([1, 2]))),
            (&large, round(5).readers(host, Keep::lease())),
        ];

        let mut queries = Vec::new();
        for (plan, round) in rounds {
            queries.push(coordinator.dispatch(plan, round, Deadline::NEVER)?);
        }

        Ok(Self {
            link,
            coordinator,
            queries,
        })
    }

    /// Takes a piece from the host, does what follows from it, and returns the answer.
    pub fn answer(&self, piece: &[u8]) -> Result<Vec<u8>> {
        self.link.receive(piece)?;
        if let Ok(Some(task)) = self.queries[0].next_local(NOW) {
            task.succeed(b"total").unwrap();
        }

        let mut answer = Vec::new();
        while self.link.transmit(&mut answer)? != 0 {}
        Ok(answer)
    }

    /// Once the link is down, every query must end, whatever the host said.
    pub fn assert_idle(self) {
        self.link.reset("the input has ended");
        self.answer(&[]).unwrap();

        for query in self.queries {
            // A failure that is a mere consequence waits half a second for its cause.
            query.cancel("enough");
            assert!(query.wait_done(NOW).unwrap());
            let _ = query.wait();
        }
        assert_eq!(self.coordinator.stats().queries, 0);
    }
}

/// Real conversations, as inputs: what the coordinator sent, and what the service did.
pub fn record() -> Result<[Vec<Vec<u8>>; 2]> {
    let mut host = Host::new()?;
    let mut client = Client::new()?;
    let peer = host.service.connect();

    let mut sent = Vec::new();
    let mut received = Vec::new();
    let mut reply = Vec::new();
    for turn in 0..10 {
        match turn {
            5 => {
                assert!(client.queries[0].wait_done(NOW)? && client.queries[0].error().is_none());
                client.queries[2].set_deadline(Duration::from_secs(60));
                client.queries[2].finish();
                client.coordinator.cancel(Key::new(1, 9, 0), "early")?;
            }
            7 => {
                client.queries.truncate(1);
                client.coordinator.end_session(Session::new(1), "over")?;
            }
            9 => drop(client.coordinator.close(NOW)),
            _ => {}
        }

        let said = client.answer(&reply)?;
        reply = host.answer(peer, &said)?;
        sent.extend(said);
        received.extend(&reply);
    }

    let options = [PIECE, PIECE | REFRAME, 7 | REFRAME | TWICE];
    Ok([sent, received].map(|stream| options.map(|first| [&[first], &stream[..]].concat()).into()))
}
