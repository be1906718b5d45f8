//! `plancast doctor`: whether this host is fit to hold a store, and what to do if it is not.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC, statfs};
use plancast::{Keep, Key, Store};
use serde::Serialize;

use crate::output;
use crate::units::{parse_size, size};

/// Where logind looks for its settings, the weakest first.
const SYSTEMD_DIRS: [&str; 4] = [
    "/usr/lib/systemd",
    "/usr/local/lib/systemd",
    "/run/systemd",
    "/etc/systemd",
];
/// How the file of a store that is known by a name begins.
const STORE_PREFIX: &str = "plancast.";
/// logind leaves the files of system users alone.
const LAST_SYSTEM_UID: u32 = 999;

#[derive(clap::Args)]
pub struct Args {
    /// Where the store is to be
    #[arg(long, default_value = "/dev/shm")]
    dir: PathBuf,
    /// How large it is to be
    #[arg(long, default_value = "32MiB", value_parser = parse_size)]
    size: u64,
    /// Print a line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: &'static str,
    found: String,
    remedy: Option<&'static str>,
}

impl Finding {
    fn new(check: &'static str, found: impl Into<String>) -> Self {
        Self {
            check,
            status: "ok",
            found: found.into(),
            remedy: None,
        }
    }

    fn warn_if(self, bad: bool, remedy: &'static str) -> Self {
        if bad {
            Self {
                status: "warn",
                remedy: Some(remedy),
                ..self
            }
        } else {
            self
        }
    }

    fn fail_if(self, bad: bool, remedy: &'static str) -> Self {
        if bad {
            Self {
                status: "fail",
                remedy: Some(remedy),
                ..self
            }
        } else {
            self
        }
    }
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let mut findings = vec![kernel()?, self.space(), self.trial(), remove_ipc()];
        findings.extend(self.limits()?);
        findings.push(self.leaks());

        if self.json {
            output::json(&serde_json::json!({ "checks": findings }))?;
        } else {
            for Finding {
                check,
                status,
                found,
                remedy,
            } in &findings
            {
                output::line(&format!("{status:<4}  {check:<13}  {found}"))?;
                if let Some(remedy) = remedy {
                    output::line(&format!("{:21}{remedy}", ""))?;
                }
            }
        }

        let failed = findings
            .iter()
            .filter(|finding| finding.status == "fail")
            .count();
        ensure!(failed == 0, "{failed} of {} checks failed", findings.len());
        Ok(())
    }

    fn space(&self) -> Finding {
        let dir = self.dir.display();
        let found = match statfs(&self.dir) {
            Ok(found) => found,
            Err(errno) => {
                return Finding::new("tmpfs", format!("{dir}: {}", errno.desc())).fail_if(
                    true,
                    "Mount a tmpfs there, or name another directory with --dir.",
                );
            }
        };
        if found.filesystem_type() == OVERLAYFS_SUPER_MAGIC {
            return Finding::new(
                "tmpfs",
                format!("{dir} is on overlayfs, where stores are refused"),
            )
            .fail_if(true, "Use a tmpfs, such as /dev/shm.");
        }

        let [total, free] = [found.blocks(), found.blocks_available()]
            .map(|blocks| blocks.saturating_mul(found.block_size() as u64));
        let is_tmpfs = found.filesystem_type() == TMPFS_MAGIC;
        let text = format!(
            "{dir} is {} tmpfs, with {}; the store takes {}",
            if is_tmpfs { "a" } else { "not a" },
            match total {
                0 => "no size limit".into(),
                _ => format!("{} of {} free", size(free), size(total)),
            },
            size(self.size)
        );

        Finding::new("tmpfs", text)
            .warn_if(
                !is_tmpfs,
                "Plans would be written to disk. Use a tmpfs, such as /dev/shm.",
            )
            .fail_if(
                total != 0 && free < self.size,
                "Enlarge it (Docker: --shm-size; otherwise mount -o remount,size=...), or remove \
                 unused stores (plancast list).",
            )
    }

    fn trial(&self) -> Finding {
        match try_a_store(&self.dir) {
            Ok(()) => Finding::new(
                "store",
                "a trial store was created, written, read and removed",
            ),
            Err(error) => Finding::new("store", format!("{error:#}")).fail_if(
                true,
                "A store needs a writable directory that is not on overlayfs, /proc, O_TMPFILE, \
                 OFD locks and MADV_WIPEONFORK, which gVisor lacks. Check the mount and the \
                 sandbox's policy.",
            ),
        }
    }

    /// Compares the memory that each store in the directory takes with what its entries account for.
    fn leaks(&self) -> Finding {
        let mut examined = 0;
        let mut leaks = Vec::new();
        for file in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            let file_name = file.file_name();
            let Some(name) = file_name
                .to_str()
                .and_then(|it| it.strip_prefix(STORE_PREFIX))
            else {
                continue;
            };
            // Another user's store, or a damaged one, is a matter for `plancast check`.
            let Ok(stat) = Store::open(file.path()).and_then(|store| store.stat()) else {
                continue;
            };

            examined += 1;
            if stat.leaked_bytes != 0 {
                leaks.push(format!("{} in {name:?}", size(stat.leaked_bytes)));
            }
        }

        leaks.sort();
        let found = match &leaks[..] {
            [] => format!("none; stores examined: {examined}"),
            _ => format!("memory that belongs to no entry: {}", leaks.join(", ")),
        };
        Finding::new("leaks", found).warn_if(
            !leaks.is_empty(),
            "A copy that fills the file's holes leaves such memory. Remove the store, and create it \
             again.",
        )
    }

    fn limits(&self) -> Result<[Finding; 4]> {
        let limit = |check, resource, show: fn(u64) -> String| -> Result<_> {
            let (soft, _) = getrlimit(resource).context("cannot read this process's limits")?;
            let found = if soft == RLIM_INFINITY {
                "unlimited".into()
            } else {
                show(soft)
            };
            Ok((Finding::new(check, found), soft))
        };

        let (files, most_files) = limit("open files", Resource::RLIMIT_NOFILE, |n| n.to_string())?;
        let (tasks, most_tasks) = limit("processes", Resource::RLIMIT_NPROC, |n| n.to_string())?;
        let (length, longest) = limit("file size", Resource::RLIMIT_FSIZE, size)?;
        let (space, most_space) = limit("address space", Resource::RLIMIT_AS, size)?;

        let unlimited_size = "The store's file grows, sparsely, with every plan that overflows. \
                              Set `ulimit -f unlimited` (systemd: LimitFSIZE=infinity).";
        Ok([
            files.warn_if(
                most_files < 1024,
                "Each connection and mailbox takes one. Raise `ulimit -n` (systemd: LimitNOFILE=).",
            ),
            tasks.warn_if(
                most_tasks < 1024,
                "Each worker is a process. Raise `ulimit -u` (systemd: LimitNPROC=).",
            ),
            length
                .warn_if(longest != RLIM_INFINITY, unlimited_size)
                .fail_if(longest < self.size, unlimited_size),
            // A writer maps the arena twice.
            space.warn_if(
                most_space < self.size.saturating_mul(2).saturating_add(crate::input::MAX_PLAN),
                "The store and its largest plan may not fit. Raise `ulimit -v` (systemd: LimitAS=).",
            ),
        ])
    }
}

/// Uses a small store for real, as a sandbox can refuse calls that the kernel's version promises.
fn try_a_store(parent: &Path) -> Result<()> {
    const STORE_BYTES: usize = 256 << 10;
    let timeout = Duration::from_secs(5);
    let dir = tempfile::TempDir::with_prefix_in("plancast-doctor-", parent)?;
    let options = Store::options().size(STORE_BYTES as u64);
    let store = options.create(dir.path().join("store"))?;

    // The last two go to the overflow, whose memory `check` then expects to be back.
    for (query, len) in (1..).zip([100, STORE_BYTES, STORE_BYTES]) {
        let key = Key::new(1, query, 0);
        let plan = vec![query as u8; len];
        store
            .writer()?
            .publish(key, &plan, Keep::claims(1), timeout)?;
        let view = store.reader()?.wait(key, timeout)?;
        ensure!(view.bytes()? == plan, "the plan changed");
    }
    Ok(store.check(timeout)?)
}

fn kernel() -> Result<Finding> {
    let names = nix::sys::utsname::uname().context("cannot read the kernel's version")?;
    let release = names.release().to_string_lossy();
    let numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map_while(|n| n.parse::<u32>().ok());
    Ok(Finding::new("kernel", format!("Linux {release}")).fail_if(
        numbers.lt([4, 14]),
        "Use Linux 4.14 or later. gVisor reports an old version whatever the host runs, and is not \
         supported: use another container runtime.",
    ))
}

fn remove_ipc() -> Finding {
    let finding = |found| Finding::new("RemoveIPC", found);
    if !Path::new("/run/systemd/system").exists() {
        finding("systemd does not run here (in a container, check the host)")
    } else if !removes_ipc(&SYSTEMD_DIRS.map(Path::new)) {
        finding("off")
    } else if nix::unistd::geteuid().as_raw() <= LAST_SYSTEM_UID {
        finding("on, but it spares system users such as this one")
    } else {
        finding("on: logind deletes this user's stores at logout").warn_if(
            true,
            "Run as a system user, or set RemoveIPC=no in /etc/systemd/logind.conf and restart \
             systemd-logind.",
        )
    }
}

/// logind reads its main file, then the drop-ins by name. A file hides weaker ones of its name.
fn removes_ipc(dirs: &[&Path]) -> bool {
    let main = dirs
        .iter()
        .map(|dir| dir.join("logind.conf"))
        .rfind(|path| path.exists());
    let drop_ins: BTreeMap<_, _> = dirs
        .iter()
        .flat_map(|dir| {
            fs::read_dir(dir.join("logind.conf.d"))
                .into_iter()
                .flatten()
                .flatten()
        })
        .map(|file| (file.file_name(), file.path()))
        .filter(|(_, path)| {
            path.extension()
                .is_some_and(|extension| extension == "conf")
        })
        .collect();
    let files = main
        .into_iter()
        .chain(drop_ins.into_values())
        .flat_map(fs::read);
    let text = files.collect::<Vec<_>>().join(&b'\n');

    let setting = |line: &str| {
        let (_, value) = line
            .split_once('=')
            .filter(|(name, _)| name.trim() == "RemoveIPC")?;
        match value.trim().to_lowercase().as_str() {
            "1" | "yes" | "y" | "true" | "t" | "on" => Some(true),
            "0" | "no" | "n" | "false" | "f" | "off" => Some(false),
            _ => None,
        }
    };
    String::from_utf8_lossy(&text)
        .lines()
        .rev()
        .find_map(setting)
        .unwrap_or(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remove_ipc_is_on_until_the_strongest_setting_turns_it_off() {
        let vendor = tempfile::tempdir().unwrap();
        let local = tempfile::tempdir().unwrap();
        let dirs = [vendor.path(), local.path()];
        let after = |dir: usize, file: &str, text: &str| {
            fs::create_dir_all(dirs[dir].join("logind.conf.d")).unwrap();
            fs::write(dirs[dir].join(file), text).unwrap();
            removes_ipc(&dirs)
        };
        assert!(after(1, "logind.conf", "[Login]\n#RemoveIPC=no\n"));
        assert!(!after(1, "logind.conf", "[Login]\r\n RemoveIPC = No\r\n"));
        assert!(after(
            0,
            "logind.conf.d/10-a.conf",
            "[Login]\nRemoveIPC=yes"
        ));
        assert!(after(
            1,
            "logind.conf.d/20-b.conf.bak",
            "[Login]\nRemoveIPC=no"
        ));
        assert!(!after(1, "logind.conf.d/10-a.conf", ""));
    }
}
