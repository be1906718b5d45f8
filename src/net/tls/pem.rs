//! Certificates and keys from PEM files, however an editor or a script saved them.

use std::fmt::Display;
use std::fs::File;
use std::path::Path;

use rustls::RootCertStore;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::error::error;
use crate::net::secrets::{open_private, read_text};
use crate::{Error, Result};

/// Many times a whole system's bundle of authorities.
const MAX_PEM_BYTES: u64 = 16 << 20;

pub(super) fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let file = File::open(path).map_err(|e| unusable(path, &e).caused_by(e))?;
    let found: Vec<_> = CertificateDer::pem_slice_iter(read(file, path)?.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|e| unusable(path, e))?;
    if found.is_empty() {
        return Err(unusable(path, "it holds no certificate"));
    }
    Ok(found)
}

pub(super) fn authorities(path: &Path) -> Result<RootCertStore> {
    let mut authorities = RootCertStore::empty();
    for certificate in certificates(path)? {
        authorities
            .add(certificate)
            .map_err(|e| unusable(path, e))?;
    }
    Ok(authorities)
}

pub(super) fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let text = read(open_private(path, "key")?, path)?;
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|e| match e {
        _ if text.contains("ENCRYPTED") => unusable(
            path,
            "its key has a passphrase; make a copy without one, with `openssl pkey`",
        ),
        pem::Error::NoItemsFound => unusable(path, "it holds no private key"),
        other => unusable(path, other),
    })
}

/// The file's text, with each marker at the start of a line, where the parser looks for it. Pasting
/// indents lines, and joining files can leave a byte order mark, or no line break, between them.
fn read(file: File, path: &Path) -> Result<String> {
    let text = read_text(file, MAX_PEM_BYTES).map_err(|e| unusable(path, &e).caused_by(e))?;
    let text = text.replace("-----BEGIN ", "\n-----BEGIN ");
    let lines = text.split(['\r', '\n', '\u{feff}']).map(str::trim);
    Ok(lines.flat_map(|line| [line, "\n"]).collect())
}

fn unusable(path: &Path, why: impl Display) -> Error {
    error!(
        InvalidInput,
        "cannot use {} as a PEM file: {why}",
        path.display()
    )
}
