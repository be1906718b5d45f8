//! Dispatch as engines do it today: protobuf, over a TCP connection to every worker.

use std::io::{BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use anyhow::{Context, Result, ensure};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::end_to_end::{WORKERS, WORKERS_PER_STAGE, Work};
use super::tree::{Common, Node, Tree};
use crate::Role;
use crate::harness::board::Board;
use crate::harness::race::{Entrant, Sender, Team};
use crate::harness::scratch::Place;
use crate::harness::{sockets, sys};

/// With `per_stage`, each worker is sent only its own stage and the common section.
pub fn enter(name: &str, per_stage: bool) -> Result<Entrant<Work>> {
    let mut team = Team::new(WORKERS)?;
    let (place, (listener, address)) = (team.scratch.clone(), sockets::listen()?);
    let role = |worker| {
        let stage = if per_stage { 0 } else { (worker / WORKERS_PER_STAGE) as usize };
        Role::SocketWorker(SocketWorker { place: place.clone(), address, stage })
    };
    let streams = team.recruit(role, || sockets::accept(&listener))?;
    streams.iter().try_for_each(|stream| stream.set_nonblocking(true))?;
    Ok(Entrant::new(name, team, Dispatcher { streams, per_stage, expected: 0 }))
}

struct Dispatcher {
    streams: Vec<TcpStream>,
    per_stage: bool,
    expected: u64,
}

/// A length, then a [`Tree`] of these stages, encoded with no copy of them.
fn frame(common: &Common, stages: &[Node]) -> Vec<u8> {
    use prost::encoding::message::{encode, encode_repeated};
    let mut frame = vec![0; 4];
    encode(1, common, &mut frame);
    encode_repeated(2, stages, &mut frame);
    let len = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    frame
}

impl Sender<Work> for Dispatcher {
    fn prepare(&mut self, work: &mut Work, round: u32) -> Result<u64> {
        self.expected = work.stamp(round);
        Ok(self.expected)
    }

    fn send(&mut self, Work { tree, .. }: &Work, _: u32) -> Result<()> {
        let stages_in_a_frame = if self.per_stage { 1 } else { tree.stages.len() };
        let frames: Vec<_> = tree
            .stages
            .chunks(stages_in_a_frame)
            .map(|stages| frame(&tree.common, stages))
            .collect();
        let workers_to_a_frame = self.streams.len() / frames.len();
        sockets::scatter(&self.streams, |worker| &frames[worker / workers_to_a_frame])
    }

    /// Collects the outcomes. Doing it only now spares the baseline a wake-up for each.
    fn finish(&mut self) -> Result<()> {
        let mut sum = 0_u64;
        for stream in &self.streams {
            sum = sum.wrapping_add(sockets::read_word(stream)?);
        }
        ensure!(sum == self.expected, "the outcomes differ from what was sent");
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct SocketWorker {
    place: Place,
    address: SocketAddr,
    stage: usize,
}

impl SocketWorker {
    pub fn play(self) -> Result<()> {
        sys::keep_heap();
        let (board, stream) = (Board::open(&self.place)?, sockets::connect(self.address)?);
        let (mut input, mut frame) = (BufReader::with_capacity(128 << 10, &stream), Vec::new());
        board.serve(|_| {
            let mut len = [0; 4];
            input.read_exact(&mut len)?;
            frame.resize(u32::from_le_bytes(len) as usize, 0);
            input.read_exact(&mut frame)?;
            let tree = Tree::decode(&frame[..])?;
            let stage = tree.stages.get(self.stage).context("a stage is missing")?;
            let sum = stage.walk().wrapping_add(tree.common.query);
            board.acknowledge(sum);
            drop(tree);
            Ok((&stream).write_all(&sum.to_le_bytes())?)
        })
    }
}
