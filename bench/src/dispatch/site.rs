//! One host's files, and its writer process.

use std::path::PathBuf;

use anyhow::Result;
use plancast::{Credentials, Server, Service, Store};
use serde::{Deserialize, Serialize};

use crate::harness::processes::{Role, answer};
use crate::harness::scratch::Paths;

/// One host's share of an experiment's [`Paths`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Site {
    pub paths: Paths,
    host: u32,
}

impl Site {
    pub fn new(paths: &Paths, host: u32) -> Self {
        Self {
            paths: paths.clone(),
            host,
        }
    }

    pub fn store(&self) -> PathBuf {
        self.paths.path(format!("store-{}", self.host))
    }

    pub fn mailboxes(&self) -> PathBuf {
        self.paths.on_disk(format_args!("mailboxes-{}", self.host))
    }
}

/// The token goes in a directory that only this user can read.
pub fn create_token(paths: &Paths) -> Result<()> {
    let token: String = std::iter::repeat_with(fastrand::alphanumeric)
        .take(32)
        .collect();
    Ok(std::fs::write(paths.path("token"), token)?)
}

pub fn credentials(paths: &Paths) -> Result<Credentials> {
    let token = std::fs::read(paths.path("token"))?;
    Ok(Credentials::new().token(&token)?.allow_plaintext())
}

/// Serves its site, and answers with the address.
#[derive(Serialize, Deserialize)]
pub struct Writer {
    pub site: Site,
    pub ip: String,
}

impl Role for Writer {
    fn run(self) -> Result<()> {
        let Self { site, ip } = self;
        let service = Service::builder()
            .mailbox_dir(site.mailboxes())
            .build(&Store::open(site.store())?)?;
        let server = Server::builder()
            .credentials(credentials(&site.paths)?)
            .bind(service, &format!("{ip}:0"))?;

        answer(&server.address())?;
        Ok(server.run()?)
    }
}
