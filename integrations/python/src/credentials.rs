//! `plancast.Credentials`, as the library's.

use std::path::PathBuf;

use plancast::Credentials;
use pyo3::prelude::*;

#[derive(Default, FromPyObject)]
pub struct CredentialFiles {
    token_file: Option<PathBuf>,
    tls_ca: Option<PathBuf>,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
    allow_plaintext: bool,
}

impl CredentialFiles {
    pub fn load(self) -> plancast::Result<Credentials> {
        let mut credentials = Credentials::new();
        if let Some(token) = self.token_file {
            credentials = credentials.token_file(token)?;
        }
        if let Some(authorities) = self.tls_ca {
            credentials = credentials.trust_file(authorities)?;
        }
        if let Some((chain, key)) = self.tls_cert.zip(self.tls_key) {
            credentials = credentials.identity_files(chain, key)?;
        }
        if self.allow_plaintext {
            credentials = credentials.allow_plaintext();
        }
        Ok(credentials)
    }
}
