//! Opens one input's mailboxes, each in the way that its place and format call for.

use std::collections::VecDeque;
use std::sync::Arc;

use super::batches::BatchSource;
use super::catalog::{Mailbox, Stored};
use super::handle::Handle;
use super::input::SharedInput;
use super::local;
use super::records::Piece;
use super::remote::{Download, PieceKey, RemotePiece, Route, Stop, keyed_pieces};
use super::v1::PartitionReader;
use super::v2::PieceReader;
use crate::Result;
use crate::error::error;
use crate::net::{ClientSecrets, Credentials};

pub(super) struct Opener {
    pub(super) input: Arc<SharedInput>,
    credentials: Credentials,
    pub(super) stop: Stop,
}

pub(super) struct Opened {
    pub(super) source: BatchSource,
    /// Whether reading may have to wait for another host.
    pub(super) may_wait: bool,
}

impl Opener {
    pub(super) fn new(input: &Arc<SharedInput>, credentials: &Credentials) -> Self {
        Self {
            input: Arc::clone(input),
            credentials: credentials.clone(),
            stop: Stop::new(&input.context),
        }
    }

    pub(super) fn is_local(&self, mailbox: &Mailbox) -> bool {
        mailbox.host == self.input.context.locations.host
    }

    /// Opens the catalog's mailbox at `position`, and waits for its host's first answer.
    pub(super) fn open(&self, position: usize) -> Result<Opened> {
        let mailbox = &self.input.catalog.mailboxes[position];
        if self.is_local(mailbox) {
            return Ok(Opened {
                source: local::open(&self.input.context, mailbox)?,
                may_wait: false,
            });
        }
        match mailbox.stored {
            Stored::V1 { len } => self.open_v1(mailbox, len),
            Stored::V2 { .. } => self.open_v2(position, mailbox),
        }
    }

    fn open_v1(&self, mailbox: &Mailbox, len: u64) -> Result<Opened> {
        let Mailbox {
            id, ticket, host, ..
        } = *mailbox;
        let address = self.address(mailbox)?;
        let handle = Handle { id, host, len };
        let download = Download::open(
            address,
            &self.credentials,
            ticket,
            handle,
            self.stop.clone(),
        )
        .map_err(|error| error.on_host(address))?;

        let mut reader = PartitionReader::new(download, id, ticket, len);
        Ok(Opened {
            source: Box::new(move |batch| reader.next(&mut batch.bytes)),
            may_wait: true,
        })
    }

    fn open_v2(&self, position: usize, mailbox: &Mailbox) -> Result<Opened> {
        let mut readers: VecDeque<_> = keyed_pieces(position, mailbox)
            .map(|(key, piece)| self.start_piece(key, &piece))
            .collect::<Result<_>>()?;

        let mut may_wait = false;
        for reader in &readers {
            reader.source().wait()?;
            may_wait |= !reader.source().is_small();
        }
        Ok(Opened {
            source: Box::new(move |batch| PieceReader::next_of(&mut readers, &mut batch.bytes)),
            may_wait,
        })
    }

    /// Starts to read a remote piece. It does not wait.
    pub(super) fn start_piece(
        &self,
        key: PieceKey,
        piece: &Piece,
    ) -> Result<PieceReader<RemotePiece>> {
        let mailboxes = &self.input.catalog.mailboxes;
        let mailbox = &mailboxes[key.mailbox];
        let route = Route {
            mailboxes,
            address: self.address(mailbox)?,
            secrets: ClientSecrets::of(&self.credentials)?,
        };

        let bytes = self.input.prefetch.open(&route, key, piece, &self.stop)?;
        let output = mailbox.id.output();
        Ok(PieceReader::new(bytes, output, mailbox.ticket, piece))
    }

    fn address(&self, mailbox: &Mailbox) -> Result<&str> {
        let addresses = &self.input.context.locations.addresses;
        match addresses.get(mailbox.host as usize) {
            Some(address) => Ok(address),
            None => Err(error!(Damaged, "{} is on an unknown host", mailbox.id)),
        }
    }
}
