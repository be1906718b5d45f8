//! How `writer` and `dispatch` prove themselves on TCP.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::net::ToSocketAddrs;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;
use plancast::Credentials;

#[derive(clap::Args)]
#[group(id = "credentials")]
pub struct Args {
    /// A secret of 16 bytes or more that both ends hold, in a file of mode 600 [default on loopback: a file of this user's, made on first use]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// This end's TLS certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The authorities that the other end's certificate must come from, in PEM; a writer that has a token
    /// still asks every client for that
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

/// How far an address can be reached from, the nearest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    UnixSocket,
    Loopback,
    Network,
}

impl Reach {
    pub fn of(address: &str) -> Result<Self> {
        if address.contains('/') {
            return Ok(Self::UnixSocket);
        }
        let mut found = address
            .to_socket_addrs()
            .with_context(|| format!("cannot resolve {address}"))?;
        let is_loopback = found.all(|socket| socket.ip().to_canonical().is_loopback());
        Ok(if is_loopback {
            Self::Loopback
        } else {
            Self::Network
        })
    }
}

pub fn parse_address(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let has_port = |(host, port): (&str, &str)| !host.is_empty() && port.parse::<u16>().is_ok();
    if text.contains('/') || text.rsplit_once(':').is_some_and(has_port) {
        return Ok(text.into());
    }
    Err("write host:port, such as 127.0.0.1:7000, or a socket path with a slash, such as ./socket")
}

impl Args {
    /// The credentials for `address`, which is the furthest of those in use.
    pub fn load(&self, address: &str, reach: Reach) -> Result<Credentials> {
        let mut credentials = Credentials::new();
        if let Some(path) = &self.token_file {
            credentials = credentials.token_file(path)?;
        }
        if let Some((cert, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) {
            credentials = credentials.identity_files(cert, key)?;
        }
        if let Some(path) = &self.tls_ca {
            credentials = credentials.trust_file(path)?;
        }

        // Certificates identify the coordinator only if each end checks the other's.
        let is_mutual = self.tls_cert.is_some() && self.tls_ca.is_some();
        if self.token_file.is_some() || is_mutual || reach == Reach::UnixSocket {
            return Ok(credentials);
        }

        ensure!(
            reach == Reach::Loopback,
            "{address} is beyond loopback, so it needs credentials; give both ends --token-file, \
             or --tls-cert, --tls-key and --tls-ca"
        );
        let path = default_token().context("no token for loopback; give one with --token-file")?;
        Ok(credentials.token_file(path)?)
    }
}

pub fn random_hex<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|e| anyhow::anyhow!("cannot get random bytes: {e}"))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// This user's token, which lets a writer on loopback refuse the host's other users.
fn default_token() -> Result<PathBuf> {
    let dir = token_dir()?;
    let path = dir.join("token");
    if !path.exists() {
        let token = random_hex::<32>()?;
        // Racers each write a whole file, and all go on with the one that got the name.
        let create = || -> io::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(&dir)?;
            writeln!(file, "{token}")?;
            file.as_file().sync_all()?;
            match file.persist_noclobber(&path) {
                Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
                _ => Ok(()),
            }
        };
        create().with_context(|| format!("cannot create {}", path.display()))?;
    }
    Ok(path)
}

/// The state directory comes before the runtime one, which goes at logout while a writer may not.
fn token_dir() -> Result<PathBuf> {
    let user = geteuid().as_raw();
    // `su` and `sudo` can leave these variables pointing at another user's directories.
    let is_ours = |base: &Path| {
        let nearest = base.ancestors().find_map(|dir| dir.metadata().ok());
        base.is_absolute() && nearest.is_some_and(|dir| dir.uid() == user)
    };

    let bases = [
        ("XDG_STATE_HOME", ""),
        ("HOME", ".local/state"),
        ("XDG_RUNTIME_DIR", ""),
    ];
    let mut candidates = Vec::new();
    for (variable, below) in bases {
        let base = std::env::var_os(variable).map(|value| Path::new(&value).join(below));
        if let Some(base) = base
            && is_ours(&base)
        {
            candidates.push(base.join("plancast"));
        }
    }
    candidates.push(std::env::temp_dir().join(format!("plancast-{user}")));

    let dir = create_first(candidates)
        .context("neither the home nor the temporary directory can be written")?;
    let found = fs::symlink_metadata(&dir)?;
    ensure!(
        found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0,
        "{} must be a directory of this user's, with mode 700",
        dir.display()
    );
    Ok(dir)
}

/// The first of `dirs` that exists or can be created.
fn create_first(dirs: Vec<PathBuf>) -> Option<PathBuf> {
    for dir in dirs {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&dir);
        if created.is_ok() {
            return Some(dir);
        }
    }
    None
}
