//! What another writer that pulls a plan can make this one do.

use plancast::Peer;

use super::*;

const CHUNK_BYTES: usize = 64 << 10;

const HELLO: [u8; 8] = [0x0a, 6, 0x08, 2, 0x10, 2, 0x28, 1];
/// A receipt for far more than was ever sent.
const FALSE_RECEIPT: [u8; 7] = [0x58, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];

/// A writer that has a plan, and a peer of it that speaks by hand.
struct Source {
    fixture: Fixture,
    puller: Peer,
    pull: Vec<u8>,
    _lease: (Wire, Plan),
}

impl Source {
    fn of(content: &[u8]) -> Self {
        let mut fixture = Fixture::new(Store::options().size(16 << 20));
        let wire = fixture.connect();
        let plan = Plan::new(content).unwrap();
        let query = wire.for_one_reader(&plan, 1);
        fixture.settle(&wire);
        query.wait().unwrap();

        let entries = fixture.store.stat().unwrap().entries;
        let stored = entries.iter().find(|entry| entry.key.is_digest()).unwrap();
        let hex = stored.key.to_string();
        let mut pull = vec![0xd2, 0x02, 36, 0x08, 1, 0x12, 32];
        pull.extend((0..32).map(|at| u8::from_str_radix(&hex[2 * at..][..2], 16).unwrap()));

        let mut source = Self {
            puller: fixture.service.connect(),
            fixture,
            pull,
            _lease: (wire, plan),
        };
        source.hear(&HELLO);
        source.take_output();
        source
    }

    fn hear(&mut self, message: &[u8]) {
        let len = (message.len() as u32).to_le_bytes();
        let frame = [&b"PCF\0"[..], &len, &[0; 12], message].concat();
        self.fixture.service.receive(self.puller, &frame).unwrap();
    }

    fn take_output(&mut self) -> Vec<u8> {
        let service = &mut self.fixture.service;
        let mut output = Vec::new();
        while service.transmit(self.puller, &mut output).unwrap() != 0 {}
        output
    }

    fn take_chunk_count(&mut self) -> usize {
        let output = self.take_output();
        let mut rest = &output[..];
        let mut count = 0;
        while let Some((header, body)) = rest.split_first_chunk::<28>() {
            rest = &body[u32::from_le_bytes(*header[4..].first_chunk().unwrap()) as usize..];
            count += 1;
        }
        count
    }
}

#[test]
fn a_puller_that_sends_receipts_and_reads_nothing_is_sent_little() {
    let mut source = Source::of(&noise(1 << 20, 1));
    for _ in 0..30 {
        source.hear(&source.pull.clone());
        for _ in 0..20 {
            source.hear(&FALSE_RECEIPT);
        }
    }

    let waiting = source.take_output().len();
    assert!((4 << 20..5 << 20).contains(&waiting), "{waiting}");
}

#[test]
fn a_plan_that_compresses_to_nothing_is_still_passed_on_in_short_turns() {
    let mut source = Source::of(&vec![0; 100 * CHUNK_BYTES - 1000]);
    source.hear(&source.pull.clone());
    assert_eq!(source.take_chunk_count(), 16);

    while source.fixture.service.step().unwrap().is_zero() {}
    assert_eq!(source.take_chunk_count(), 84);
}
